"""Input that cannot be converted is named, and leaves nothing behind."""

import contextlib
import copy
import errno
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.convert import convert, inspect_config
from stoker.convert.files import read_tensors
from stoker.convert.tokenizer_files import read_sentencepiece
from stoker.errors import InputError, StokerError
from stoker.notes import ignore_progress
from tests.support.checkpoints import checkpoint_files, with_header, write_case, write_checkpoint
from tests.support.vocabularies import mistral_tokenizer, sentencepiece_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
USE_A_GGUF = r".*Use a GGUF"
NORM = "model.norm.weight"


def refused(folder, message, quantization="F16", error=InputError):
    output = folder.with_name("output")
    with pytest.raises(error, match=message):
        convert(folder, output, quantization, ignore_progress)
    assert not list(output.glob("*"))


def entry(shape, begin, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM"),
        ({"architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised.*awq"),
        ({"quantization": {"bits": 4}}, "already quantised"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"num_key_value_heads": 3}, "attention heads"),
        ({"architectures": ["BertModel"], "position_embedding_type": "alibi"}, "absolute"),
        ({"architectures": ["BertForSequenceClassification"]}, "2 labels"),
        (
            {
                "architectures": ["Idefics3ForConditionalGeneration"],
                "text_config": {"model_type": "gemma"},
            },
            "gemma",
        ),
    ],
)
def test_the_config_alone_shows_an_unsupported_model(changes, message):
    config = checkpoint_files("llama3")["config.json"]
    inspect_config(config)
    with pytest.raises(InputError, match=message + USE_A_GGUF):
        inspect_config(config | changes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is damaged"),
        ("config.json", b"[" * 100_000, "config.json is damaged"),
        ("config.json", b"<!DOCTYPE html><html>", "web page"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", LFS_POINTER, "git lfs pull"),
        ("tokenizer_config.json", rb'{"eos_token": "\ud800"}', "tokenizer_config.json is damaged"),
        ("chat_template.jinja", LFS_POINTER, "git lfs pull"),
        ("model.safetensors", None, "no model.safetensors" + USE_A_GGUF),
        ("model.safetensors", b"", "empty"),
        ("model.safetensors", LFS_POINTER, "git lfs pull"),
        ("model.safetensors", b"\xff" * 64, "does not begin with a safetensors header"),
        ("model.safetensors", with_header(b"{}" + b" " * 9)[:-5], "truncated inside its header"),
        ("model.safetensors", with_header({"a": entry([2], 0, 8)}, bytes(7)), "truncated at"),
        ("model.safetensors", with_header({"a": entry([2**40], 0, 8)}, bytes(8)), "its shape"),
        ("model.safetensors", with_header({"a": entry([-2], 0, 8)}, bytes(8)), "not valid"),
        ("model.safetensors", with_header(b'{"a":' + b"[" * 100_000), "not valid"),
        (
            "model.safetensors",
            with_header({"a": entry([2], 0, 8), "b": entry([1], 4, 8)}, bytes(8)),
            "overlap",
        ),
        ("modules.json", b'[{"type": "models.Dense"}]', "Dense" + USE_A_GGUF),
        ("modules.json", b'[{"type": "Pooling", "path": "1_Pooling"}]', "config.json is missing"),
        ("modules.json", b'[{"type": "Pooling", "path": "../x"}]', "not a file of this model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    path = write_case(tmp_path / "model", "llama3") / name
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_bytes(content)
    refused(path.parent, message)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(tmp_path, with_index):
    folder = write_case(tmp_path / "model", "qwen3")
    (folder / "model-00001-of-00003.safetensors").unlink()
    if not with_index:
        (folder / "model.safetensors.index.json").unlink()
    refused(folder, "model-00001-of-00003.safetensors is missing")


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", "C:\\x", "a\0"])
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, name):
    files = checkpoint_files("qwen3") | {
        "model.safetensors.index.json": {"weight_map": {"a": name}}
    }
    folder = write_checkpoint(tmp_path / "model", files)
    (folder / "model.safetensors").rename(tmp_path / "other.safetensors")
    refused(folder, "not a file of this model")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("config.json", "num_hidden_layers"), 2**31 - 1, "no tensor layers.2.input_layernorm"),
        (("config.json", "num_hidden_layers"), 1, "extra tensor 'model.layers.1"),
        (("config.json", "vocab_size"), 500, r"embed_tokens.weight has the shape \[448, 256\]"),
        (("config.json", "hidden_size"), "wide", "hidden_size"),
        (("weights", NORM), np.full(256, np.nan, np.float32), "output_norm.weight holds NaN"),
        (("weights", "lm_head.weight"), np.full((448, 256), 1e6, np.float32), "too large for F16"),
        (("tokenizer.json", "model", "vocab", "new"), 448, "has 449 tokens"),
        (("tokenizer.json", "normalizer"), {"type": "NFKC"}, "NFKC" + USE_A_GGUF),
        (
            ("tokenizer.json", "pre_tokenizer", "pretokenizers", 0, "pattern", "Regex"),
            r"\w+",
            "splits text" + USE_A_GGUF,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_disagree_are_refused(tmp_path, place, value, message):
    files = checkpoint_files("qwen3")
    put(files, place, value)
    refused(write_checkpoint(tmp_path / "model", files), message)


def put(document, place, value):
    for key in place[:-1]:
        document = document[key]
    document[place[-1]] = value


def test_a_separate_output_matrix_must_be_there(tmp_path):
    files = checkpoint_files("qwen3")
    del files["weights"]["lm_head.weight"]
    refused(write_checkpoint(tmp_path / "model", files), "no tensor lm_head.weight")


def test_fp8_weights_point_to_a_gguf(tmp_path):
    folder = write_checkpoint(tmp_path / "model", checkpoint_files("qwen3"), "F8_E4M3")
    refused(folder, "F8_E4M3" + USE_A_GGUF)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sentencepiece_model([("a", 0, 1)], model_type=1), "not BPE"),
        (sentencepiece_model([("a", 0, 1)]), "without a token for each byte"),
        (mistral_tokenizer()["tokenizer.model"][:2000], "not a whole SentencePiece model"),
    ],
    ids=["unigram", "no bytes", "truncated"],
)
def test_an_unusable_sentencepiece_model_is_refused(tmp_path, model, message):
    files = checkpoint_files("mistral") | {"tokenizer.model": model}
    refused(write_checkpoint(tmp_path / "model", files), message)


def test_an_unknown_quantisation_lists_the_known(tmp_path):
    refused(write_case(tmp_path / "model", "qwen3"), "F16, Q8_0, Q4_0, Q4_K_M", "Q2_K")


def test_disk_space_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    refused(write_case(tmp_path / "model", "qwen3"), "Free some space", error=StokerError)


def test_a_disk_that_fills_up_later_is_named(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    refused(write_case(tmp_path / "model", "qwen3"), "No space left", error=StokerError)


def test_an_interrupt_leaves_nothing(tmp_path):
    def interrupt(progress):
        if progress.completed > progress.total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(write_case(tmp_path / "model", "qwen3"), tmp_path / "output", None, interrupt)
    assert not list((tmp_path / "output").iterdir())


@pytest.mark.parametrize(
    ("read", "valid"),
    [
        (read_tensors, with_header({"a": entry([2, 2], 0, 16), "b": entry([], 16, 20)}, bytes(20))),
        (read_sentencepiece, sentencepiece_model([("a", 0, 1), ("▁b", -1, 3)])),
    ],
    ids=["safetensors", "sentencepiece"],
)
@given(data=st.data())
def test_damaged_bytes_are_read_or_refused(tmp_path_factory, read, valid, data):
    start = data.draw(st.integers(0, len(valid)))
    end = data.draw(st.integers(start, min(len(valid), start + 4)))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(valid[:start] + data.draw(st.binary(max_size=4)) + valid[end:])
    with contextlib.suppress(InputError):
        read(path)


def places(document, above=()):
    keys = range(len(document)) if isinstance(document, list) else document
    for key in list(keys)[:16]:
        yield (*above, key)
        if isinstance(document[key], dict | list) and key not in ("weights", "merges"):
            yield from places(document[key], (*above, key))


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**31,
    2**70,
    1e-300,
    1e300,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    {},
]


@pytest.mark.parametrize("case", ["qwen2", "llama3", "mistral"])
@settings(max_examples=60)
@given(data=st.data())
def test_any_value_in_any_setting_is_converted_or_refused(tmp_path_factory, case, data):
    files = checkpoint_files(case, num_hidden_layers=1, hidden_size=32)
    place = data.draw(st.sampled_from([place for place in places(files) if len(place) > 1]))
    put(files, place, copy.deepcopy(data.draw(st.sampled_from(ODD_VALUES))))
    folder = write_checkpoint(tmp_path_factory.getbasetemp() / f"odd-{case}", files)
    with contextlib.suppress(InputError):
        assert convert(folder, folder / "output", "Q8_0", ignore_progress).weights.exists()


@pytest.mark.parametrize(("read", "limit"), [(read_tensors, 16), (read_sentencepiece, 32)])
def test_a_file_over_its_limit_is_named(read, limit, tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.write((limit * 2**20 + 1).to_bytes(8, "little"))
        file.truncate(40 * 2**20)
    with pytest.raises(InputError, match=f"over the limit of {limit}.0 MiB"):
        read(tmp_path / "file")
