import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import StokerError
from stoker.fetch.importing import import_model
from stoker.models.layers import read_instructions
from stoker.models.manifests import (
    CONFIG,
    GGUF_KINDS,
    LICENSE,
    MESSAGES,
    TEMPLATE,
    WEIGHTS,
    Layer,
    parse_manifest,
    registry_form,
)
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.ggufs import model, projector, write_files
from tests.support.hub import sha256

DIGESTS = st.binary(max_size=4).map(sha256)
KINDS = st.sampled_from([*GGUF_KINDS, TEMPLATE, LICENSE, "application/x-other"])
LAYERS = st.lists(st.builds(Layer, KINDS, DIGESTS, st.integers(0, 2**40)), max_size=6)
KEYS = st.sampled_from(["layers", "config", "manifests", "digest", "size", "runner", "mediaType"])
DOCUMENTS = st.recursive(
    st.sampled_from([None, -1, 7, "", "ggml", "a/b", f"sha256:{sha256(b'{}')}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(LAYERS)
def test_layers_survive_the_registry_form(layers):
    layers = (Layer(WEIGHTS, "a" * 64, 0), *layers, Layer(CONFIG, "c" * 64, 2))
    form = registry_form(layers, "base:latest")
    parsed = parse_manifest(form.text.encode(), bytes)
    assert (parsed.layers, parsed.registry_form, parsed.parent) == (layers, form, "base:latest")


@given(DOCUMENTS)
def test_any_document_gives_safe_layers_or_an_error(document):
    with suppress(StokerError):
        layers = parse_manifest(json.dumps(document).encode(), lambda _: b"{}").layers
        assert all(layer.sha256.isalnum() and layer.size >= 0 for layer in layers)


@pytest.mark.parametrize("origin", ["/Users/me/.ollama/models/blobs/sha256-ab", "model.gguf"])
def test_a_file_is_no_parent(origin):
    form = registry_form([Layer(WEIGHTS, "a" * 64, 1), Layer(CONFIG, "c" * 64, 2)], origin)
    assert parse_manifest(form.text.encode(), bytes).parent == ""


def test_an_import_has_a_digest_that_only_its_files_decide(store, tmp_path):
    for name in "ab":
        write_files(tmp_path / name, {f"{name}.gguf": model(), "mmproj.gguf": projector()})
        import_model(tmp_path / name, name, load_settings(), ignore_progress)
    store.change_settings("b", {"EXTRA_ARGS": "--secret"}, reset=False)
    export = store.export("b")
    assert store.find("a").id == store.find("b").id == sha256(export.manifest)
    contents = [path.read_bytes() for path in export.blobs.values()]
    assert [(b.digest, b.size) for b in export.blobs] == [
        (f"sha256:{sha256(data)}", len(data)) for data in contents
    ]
    assert contents[:2] == [model(), projector()]
    assert json.loads(contents[2])["model_family"] == "llama"
    assert b"secret" not in export.manifest + contents[2]
    assert store.copy("b", "a").settings == {"EXTRA_ARGS": "--secret"}


def test_one_text_listed_many_times_cannot_fill_memory(tmp_path):
    with pytest.raises(StokerError, match=r"license layer is over the limit of 64\.0 MiB"):
        read_instructions([Layer(LICENSE, sha256(b""), 2**20)] * 65, lambda _: tmp_path)


@pytest.mark.parametrize("call", [{}, {"function": {}}, {"function": {"name": 1}}])
def test_a_stored_call_that_no_chat_could_use_is_refused(call, tmp_path):
    size = (tmp_path / "layer").write_text(json.dumps([{"role": "a", "tool_calls": [call]}]))
    with pytest.raises(StokerError, match="messages layer is damaged"):
        read_instructions([Layer(MESSAGES, sha256(b""), size)], lambda _: tmp_path / "layer")
