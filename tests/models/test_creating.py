import json
from dataclasses import replace

import gguf as reference
import numpy as np
import pytest

from stoker.errors import InputError
from stoker.fetch.create import Creation, create_model
from stoker.gguf.header import encoded_metadata
from stoker.gguf.model import model_facts
from stoker.models.model import ModelfileInstructions
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.checkpoints import write_case
from tests.support.ggufs import gguf, model, projector, shards, write_files
from tests.support.hub import sha256
from tests.support.ollama_stores import snapshot

ADAPTER = gguf({"general.architecture": "llama", "general.type": "adapter"})
BASE = ModelfileInstructions(
    template="{{ .System }}{{ .Prompt }}",
    system="Be brief.",
    parameters={"stop": ("a", "b"), "top_k": 5},
    messages=({"role": "user", "content": "Hi"},),
    licenses=("MIT",),
    renderer="gemma4",
)


def create(name="m", on_progress=ignore_progress, **fields):
    return create_model(name, Creation(**fields), load_settings(), on_progress)


@pytest.fixture
def upload(store):
    def upload(files):
        for data in files.values():
            with store.upload(f"sha256:{sha256(data)}") as blob:
                blob.write(data)
                blob.finish()
        return {name: f"sha256:{sha256(data)}" for name, data in files.items()}

    return upload


@pytest.fixture
def upload_folder(upload):
    return lambda folder: upload({path.name: path.read_bytes() for path in folder.iterdir()})


def test_files_are_told_apart_by_their_headers(store, upload):
    parts = list(shards("x").values())
    made = create(
        files=upload({"a": parts[2], "b": projector(), "c": parts[0], "mmproj.gguf": parts[1]}),
        adapters=upload({"lora.gguf": ADAPTER}),
        draft_files=upload({"draft.gguf": model()}),
    )
    paths = (*made.weights, made.projector, *made.adapters, made.draft)
    assert [path.read_bytes() for path in paths] == [*parts, projector(), ADAPTER, model()]
    store.remove("m")
    assert list(store.root.glob("blobs/*")) == []


def test_local_and_uploaded_files_give_one_model(upload, tmp_path):
    paths = write_files(tmp_path, shards("x"))
    local = create("a", files={"any": paths[1]}, instructions=BASE)
    assert local.id == create("b", files=upload(shards("x")), instructions=BASE).id
    assert local.instructions == BASE


def test_a_model_inherits_what_it_does_not_say(upload):
    base = create("base", files=upload({"m": model()}), instructions=BASE, settings={"CTX": "64"})
    given = ModelfileInstructions(
        system="One.\r\nTwo.", parameters={"stop": ("c",)}, licenses=("Mine",)
    )
    reports = []
    made = create("m", reports.append, base="BASE", instructions=given, settings={"NGL": "0"})
    assert made.instructions == replace(
        BASE,
        system="One.\nTwo.",
        parameters={"stop": ("c",), "top_k": 5},
        licenses=("MIT", "Mine"),
    )
    assert (made.parent, made.identity) == ("base:latest", base.identity)
    assert made.settings == {"CTX": "64", "NGL": "0"}
    assert [report.task.partition(" sha256:")[0] for report in reports] == [
        *["using existing layer"] * 4,
        *["creating new layer"] * 3,
        "writing manifest",
    ]


def test_creating_again_replaces_its_own_settings_and_keeps_those_of_config(store, upload):
    files = upload({"m": model()})
    create(files=files, settings={"CTX": "64", "NGL": "0"})
    store.change_settings("m", {"NGL": "1", "THREADS": "2"}, reset=False)
    assert create(files=files).settings == {"NGL": "1", "THREADS": "2"}


def test_a_model_can_be_made_from_one_of_ollamas(theirs):
    theirs.name("base/latest", theirs.manifest(("model", model()), ("params", {"top_k": 5})))
    before = snapshot(theirs.root)
    made = create(base="base", instructions=ModelfileInstructions(parameters={"seed": 1}))
    assert made.instructions.parameters == {"seed": 1, "top_k": 5}
    assert not made.weights[0].samefile(theirs.blob_path(model()))
    assert snapshot(theirs.root) == before


FIRST_SHARD = next(iter(shards("x").values()))
REFUSALS = {
    "neither 'from' or 'files'": {},
    "^notes.txt is": {"files": {"notes.txt": b"some text"}},
    "several models": {"files": {"a": model(1), "b": model(2)}},
    "^Missing shard: a is shard 1 of 3": {"files": {"a": FIRST_SHARD}},
    "and no model": {"files": {"a": projector()}},
    "not a LoRA adapter": {"base": "m", "adapters": {"a": model(1)}},
    "an adapter for 'gemma'": {"base": "m", "adapters": {"a": ADAPTER.replace(b"llama", b"gemma")}},
    "as GGUF only": {"base": "m", "adapters": {"adapter_model.safetensors": b"{}"}},
    "Missing shard: d": {"base": "m", "draft_files": {"d": FIRST_SHARD}},
    "requires a DRAFT model": {"base": "m", "draft_quantization": "q8_0"},
    "line 2": {"base": "m", "instructions": ModelfileInstructions(template="\n{{ if .System }")},
    "cannot quantise to 'q9'": {"base": "m", "quantization": "q9"},
    "not a valid model name": {"base": "/etc/passwd"},
    "without its subfolders": {"files": {"model.safetensors": b"{}", "modules.json": b"[]"}},
    "the model has no config.json": {"files": {"model.safetensors": b"{}"}},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause_and_leaves_the_model(store, upload, cause):
    before = create(files=upload({"m": model()}))
    fields = {k: upload(v) if isinstance(v, dict) else v for k, v in REFUSALS[cause].items()}
    with pytest.raises(InputError, match=cause):
        create(**fields)
    assert store.models() == [before]


@pytest.mark.parametrize("name", ["", "/a", "../a", "a/../../b", "a//b", "a/", "C:a", "a\\b", "."])
def test_a_name_cannot_lead_out_of_the_model(upload, name):
    with pytest.raises(InputError, match="file path must be relative"):
        create(files=upload({name: model()}))


def test_a_file_that_was_not_uploaded_is_named(store):
    with pytest.raises(InputError, match=r"m\.gguf .* has not been uploaded"):
        create(files={"m.gguf": f"sha256:{sha256(model())}"})


def test_an_uploaded_index_cannot_name_other_files(upload_folder, tmp_path):
    folder = write_case(tmp_path / "source", "qwen3")
    elsewhere = next(folder.glob("*.safetensors"))
    index = {"weight_map": {"tensor": str(elsewhere)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="not a file of this model"):
        create(files=upload_folder(folder))


@pytest.mark.parametrize("quantization", ["q4_K", "q4_K_S", "q8_0"])
def test_a_gguf_is_quantised_as_its_safetensors_are(upload_folder, tmp_path, quantization):
    files = upload_folder(write_case(tmp_path / "source", "llama3"))
    assert model_facts(create("full", files=files).weights).quantization == "F16"
    [direct] = create("direct", files=files, quantization=quantization).weights
    [later] = create("later", base="full", quantization=quantization).weights
    assert encoded_metadata(later) == encoded_metadata(direct)
    tensors = (reference.GGUFReader(path).tensors for path in (later, direct))
    for ours, theirs in zip(*tensors, strict=True):
        assert (ours.name, ours.tensor_type) == (theirs.name, theirs.tensor_type)
        assert np.array_equal(ours.data, theirs.data)
    with pytest.raises(InputError, match="only supported for F16, BF16 and F32"):
        create(base="later", quantization="q4_0")
