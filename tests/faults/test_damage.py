"""Records and blobs as a failing disk or a power cut leaves them."""

import os
import shlex

import pytest

from benchmarks.dialects import WHOLE
from benchmarks.tiny_model import write_tiny_model
from stoker.cli.run.history import ChatRecords
from stoker.engine.programs import embedded_program
from stoker.settings import load_settings
from tests.faults.clients import ask
from tests.support.commands import stoker
from tests.support.engines import write_program
from tests.support.ollama_stores import OllamaFolder

DAMAGES = {
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "of other types": lambda data: data.replace(b'": ', b'": [[]], "was": '),
}
LONG = "a" * 400


def damage(paths, kinds=DAMAGES):
    """Each kind of damage in turn."""
    originals = {path: path.read_bytes() for path in paths}
    assert originals
    for kind in kinds:
        for path, data in originals.items():
            path.write_bytes(DAMAGES[kind](data))
        yield


@pytest.mark.full
def test_records_that_can_be_made_again_are(start, tiny, home):
    for copied in home.glob("cache/engine-probes/*.json"):  # Some are for other tests' settings.
        copied.unlink()
    with start() as server:
        for number in range(4):
            assert ask(server, tokens=100, prompt=f"{number}{LONG}") == WHOLE
    patterns = ("cache/engine-probes/*.json", "cache/conversations/*.json", "tuning/*/*.json")
    records = [path for pattern in patterns for path in home.glob(pattern)]
    assert {"engine-probes", "conversations"} < {path.parent.name for path in records}
    assert {"traffic.json", "speeds.json"} < {path.name for path in records}
    for _ in damage(records, ["zeroed"]):
        spoiled = {path: path.read_bytes() for path in records}
        with start() as server:
            for number in range(4):
                assert ask(server, tokens=100, prompt=f"{number}{LONG}") == WHOLE
        assert [p for p in records if p.exists() and p.read_bytes() == spoiled[p]] == []


@pytest.mark.parametrize(
    "pattern", [pytest.param("manifests/*/*/other/*.json", marks=pytest.mark.full), "blobs/*"]
)
def test_a_damaged_model_is_named_harms_no_other_and_can_be_imported_again(
    start, tiny, home, tmp_path, pattern
):
    known, original = set(home.rglob("*")), tmp_path / "other.gguf"
    stoker("import", write_tiny_model(original, seed=1), "other")
    paths = set(home.glob(f"models/{pattern}")) - known
    kinds = DAMAGES
    if "blobs" in pattern:
        paths, kinds = filter(_is_gguf, paths), ["cut short", "zeroed"]
    with start() as server:
        for _ in damage(paths, kinds):
            assert "other:latest" in stoker("verify", status=1).stderr
            assert "The model other:latest cannot be used" in ask(server, model="other")
            assert ask(server) == WHOLE
            assert server.call("/api/tags").status == 200
        original.unlink()
        stoker("import", write_tiny_model(original, seed=1), "other")
        assert ask(server, model="other") == WHOLE


def _is_gguf(path):
    return path.read_bytes().startswith(b"GGUF")


@pytest.mark.full
def test_a_blob_that_is_cut_under_a_running_engine(start, tiny, weights):
    whole = weights.read_bytes()
    with start() as server:
        assert ask(server) == WHOLE
        os.truncate(tiny.weights[0], 100)
        assert "cannot be used" in ask(server)
        weights.unlink()
        weights.write_bytes(whole)
        stoker("import", weights, "tiny")


@pytest.mark.full
def test_a_damaged_engine_record_or_choice_is_named_and_can_be_replaced(home, tmp_path):
    script = f'#!/bin/sh\nexec {shlex.join(embedded_program().command)} "$@"\n'
    stoker("engine", "add", write_program(tmp_path / "llama-server", script), "mine")
    stoker("engine", "use", "mine")
    for record in (home / "engines/mine/engine.json", home / "engine-in-use.json"):
        for _ in damage([record], ["zeroed"]):
            refusal = stoker("serve", "--port", 0, status=1).stderr
            assert str(record) in refusal.replace("\n", "")
    stoker("engine", "use", "embedded")
    stoker("engine", "rm", "mine")


def test_damaged_typed_input_is_begun_again(home):
    records = ChatRecords(load_settings().paths, recording=True)
    records.add_input("lost")
    for _ in damage([home / "chats/inputs.json"]):
        records.add_input("kept")
        assert records.inputs() == ["kept"]


@pytest.mark.full
def test_a_damaged_chat_is_kept_and_stops_no_other(tiny, home):
    stoker("run", "tiny", "--max-tokens", 1, "Hi")
    (chat,) = home.glob("chats/*-*.json")
    for _ in damage([chat], ["zeroed"]):
        assert chat.name in stoker("run", "--continue", "Go on", status=1).stderr
    stoker("run", "tiny", "--max-tokens", 1, "Hi")
    assert chat.exists()


@pytest.mark.full
def test_a_model_of_ollamas_shows_again_if_what_hid_it_is_damaged(home, tmp_path, monkeypatch):
    OllamaFolder(tmp_path / "ollama").name("theirs/latest")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    stoker("rm", "theirs")
    assert "theirs" not in stoker("list").stdout
    for _ in damage(load_settings().paths.data.glob("models/ollama/**/*.json")):
        assert "theirs" in stoker("list").stdout
