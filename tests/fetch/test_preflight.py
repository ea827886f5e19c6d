"""A model is planned, or its pull refused, from its header or its config alone."""

import json
import re

import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.errors import StokerError
from stoker.fetch.preflight import SMALLEST_CHECKED
from stoker.fetch.pull import pull_model
from stoker.models.in_place import list_files
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.commands import stoker
from tests.support.ggufs import gguf, model
from tests.support.models import safetensors_folder
from tests.support.transfers import store

NAME = "hf.co/Org/Repo"
PADDING = bytes(SMALLEST_CHECKED)
HINT = "its name is hf.co/Org/Repo"


def plan(*words):
    return json.loads(stoker("plan", *words, "--json").stdout)


def asked_for(requests):
    """The bytes that the requests named. One without a range would take the whole file."""
    spans = (re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"]) for request in requests)
    return sum(int(span[2]) + 1 - int(span[1]) for span in spans)


def refusal(name=NAME):
    with pytest.raises(StokerError) as raised:
        pull_model(name, load_settings(), ignore_progress, insecure=name != NAME)
    return str(raised.value)


def test_a_ggufs_plan_is_the_same_before_the_download(hub, models):
    [weights] = models["chat"].weights
    hub.push("Org/Repo", {"chat-Q8_0.gguf": weights.read_bytes()})
    absent, present = (plan(name, "--ram", "1G", "--vram", 0) for name in (NAME, weights))
    assert (absent["download_bytes"], present["download_bytes"]) == (weights.stat().st_size, None)
    for key in ("memory", "context", "largest_context"):
        assert absent[key] == present[key]
    assert asked_for(hub.cdn.requests) <= 4 * MIB

    hub.cdn.faults = ["no-ranges"] * 3
    shown = stoker("plan", NAME).stdout
    assert re.search(r"Download\n +1\d\d\.\d MiB\n.*Speed\n +about [\d.]+ tokens/s", shown, re.S)
    assert "model.gguf" not in shown
    refused = stoker("plan", NAME, "--ram", "200M", status=1).stderr
    assert re.search(r"The download is 1\d\d\.\d MiB, and would not fit", refused)
    assert store().models() == []


@pytest.mark.full
def test_a_checkpoints_plan_is_close_to_its_conversions(hub, models):
    folder = safetensors_folder("chat")
    hub.push("Org/Repo", {name: (folder / name).read_bytes() for name in list_files(folder)})
    absent, present = plan(NAME, "-c", 4096), plan(models["chat"].weights[0], "-c", 4096)
    assert hub.downloaded == ["config.json"]
    assert absent["download_bytes"] > (folder / "model.safetensors").stat().st_size
    assert absent["memory"]["total"] == pytest.approx(present["memory"]["total"], rel=0.05)
    read = [report["speed"]["bytes_per_token"] for report in (absent, present)]
    assert read[0] == pytest.approx(read[1], rel=0.05)


def test_a_registrys_model_is_planned_and_refused_from_its_header(registry, tmp_path):
    tiny = write_tiny_model(tmp_path / "tiny.gguf").read_bytes() + PADDING
    registry.publish("library/tiny", {"model": tiny})
    planned = stoker("plan", "tiny", "--json", env={"STOKER_REGISTRY": registry.url}).stdout
    assert json.loads(planned)["download_bytes"] >= len(tiny)
    name = registry.publish("me/new", {"model": gguf({"general.architecture": "new"}) + PADDING})
    assert "architecture 'new'" in refusal(name)
    assert sum(exchange.moved for exchange in registry.seen("GET", "/blobs/")) <= 2 * MIB


def with_unknown_tokenizer(path):
    data = write_tiny_model(path).read_bytes()
    before, key, after = data.partition(b"tokenizer.ggml.model")
    return before + key + after.replace(b"llama", b"novel", 1)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda _: gguf({"general.architecture": "new"}), "does not know its architecture 'new'"),
        (with_unknown_tokenizer, "does not know its tokenizer 'novel'"),
        (lambda _: gguf({"general.architecture": "llama"}, [("a", 144)]), "its tensor type 144"),
        (lambda _: gguf({"general.architecture": "gptoss"}), "only Ollama's patched engine"),
        (lambda _: b"<!DOCTYPE html>", "an HTML page"),
        (lambda _: model(elements=9 * MIB)[:1024], "truncated"),
    ],
    ids=["architecture", "tokenizer", "type", "ollama", "html", "truncated"],
)
def test_a_gguf_that_could_not_load_is_not_downloaded(hub, tmp_path, monkeypatch, make, named):
    monkeypatch.setattr("stoker.engine.registry.Engines.ollamas", lambda _: None)
    hub.push("Org/Repo", {"model.gguf": make(tmp_path / "tiny.gguf") + PADDING})
    assert named in refusal()
    assert asked_for(hub.cdn.requests) == MIB


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC.*`convert` extra"),
        ("generation_config.json", {"stop_strings": ["x"]}, "stop_strings"),
    ],
)
def test_a_checkpoints_small_files_are_checked_before_its_weights(hub, file, changes, named):
    folder = safetensors_folder("chat")
    files = {name: (folder / name).read_bytes() for name in list_files(folder) if ".json" in name}
    files[file] = json.dumps(json.loads(files[file]) | changes).encode()
    hub.push("Org/Repo", files | {"model.safetensors": b"x"})
    assert re.search(named, refusal())
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("command", ["pull", "plan", "run", "show"])
def test_a_name_without_its_host_gets_the_hint_once(registry, command):
    failed = stoker(command, "Org/Repo", env={"STOKER_REGISTRY": registry.url}, status=1, input="a")
    assert failed.stderr.count(HINT) == 1


@pytest.mark.parametrize("name", ["Org/Repo", "org.with.dots/Repo"])
def test_the_hint_is_given_whatever_failed(name, monkeypatch):
    monkeypatch.setattr("stoker.download.http.RETRY_DELAYS", ())
    assert f"its name is hf.co/{name}" in refusal(name)
    assert "hf.co" not in refusal("127.0.0.1:0/org/repo")
