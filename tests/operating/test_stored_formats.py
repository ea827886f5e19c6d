"""What an earlier release stored opens whole."""

import importlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest

import stoker as package
from stoker.cli.run.history import ChatRecords
from stoker.files import load_record
from stoker.kvcache.snapshots import Folder
from stoker.models.store import Store
from stoker.server.keys import KeyFile, Keyring
from stoker.settings import load_settings
from stoker.telemetry.timings import recorded_replies
from tests.support import ggufs
from tests.support.commands import stoker
from tests.support.hub import sha256
from tests.support.ollama_stores import OllamaFolder

FIRST = Path(__file__).parents[1] / "data/formats/1"
RECORDS = {
    "keys.json": "server.keys:_Record",
    "engine-in-use.json": "engine.registry:Choice",
    "engines/*/engine.json": "engine.registry:Record",
    "models/manifests/**/*.json": "models.manifests:Manifest",
    "models/stamps/*": "models.blobs:_Stamp",
    "models/ollama/hidden/**/*.json": "models.ollama:_Hidden",
    "chats/0*.json": "client.records:Chat",
    "chats/inputs.json": "client.records:_Inputs",
    "tuning/*/profile-*.json": "launch.profiles:Profile",
    "tuning/*/traffic.json": "telemetry.timings:_Traffic",
    "tuning/*/speeds.json": "doctor.speed:_Record",
    "cache/conversations/*.json": "kvcache.snapshots:Snapshot",
    "cache/engine-probes/*.json": "engine.probe:Probed",
    "cache/failed-speculation/*.json": "launch.failures:_Failure",
}
VALID_KEY = "sk-stoker-bb068ad1a446981848bf10bcf233d7898eddba83758b1662"
REVOKED_KEY = "sk-stoker-23aca04d2e7a3f743a554173f2e8c4410c73cbacd7713046"


def kept(stored, read):
    """`read`, without the fields that later releases added."""
    if isinstance(stored, dict):
        return {name: kept(stored[name], read[name]) for name in stored if name in read}
    if isinstance(stored, list):
        return [kept(*pair) for pair in zip(stored, read, strict=True)]
    return read


@pytest.mark.parametrize(("pattern", "kind"), RECORDS.items())
def test_no_field_of_a_record_is_lost(pattern, kind):
    module, name = f"stoker.{kind}".split(":")
    paths = list((FIRST / "home").glob(pattern))
    assert paths
    for path in paths:
        stored = json.loads(path.read_text())
        read = load_record(
            path, getattr(importlib.import_module(module), name), stored.pop("format")
        )
        assert kept(stored, msgspec.to_builtins(read)) == stored


def test_every_module_that_stores_a_record_has_a_fixture():
    source = Path(package.__file__).parent
    storing = {
        ".".join(path.relative_to(source).with_suffix("").parts)
        for path in source.rglob("*.py")
        if " save_record(" in path.read_text().replace("def save_record", "")
    }
    only_read = {"models.blobs"}
    assert storing == {kind.partition(":")[0] for kind in RECORDS.values()} - only_read


@pytest.fixture
def paths(home):
    shutil.copytree(FIRST / "home", home)
    (home / f"models/blobs/sha256-{sha256(ggufs.model())}").write_bytes(ggufs.model())
    return load_settings().paths


def test_the_models_are_found_with_their_instructions(paths, tmp_path):
    ollama = OllamaFolder(tmp_path / "ollama")
    ollama.name("gone/latest")
    ollama.name("kept/latest")
    listed = json.loads(stoker("list", "--json", env={"OLLAMA_MODELS": ollama.root}).stdout)
    assert {m["name"] for m in listed["models"]} == {"base:latest", "team/brief:v1", "kept:latest"}
    model = Store(paths).find("team/brief:v1")
    said = model.instructions
    assert (said.system, said.template) == ("Be brief.", "{{ .System }} {{ .Prompt }}")
    assert (said.parameters, said.licenses) == ({"temperature": 0.5, "stop": ("END",)}, ("MIT",))
    assert [message["content"] for message in said.messages] == ["Hi", "Hello"]
    assert model.settings == {"CTX": "1024"}
    assert [reply.read_tokens for reply in recorded_replies(paths, model)] == [431]


def test_keys_chats_and_snapshots_are_found_where_they_were_put(paths):
    keyring = Keyring((), KeyFile(paths))
    holder = keyring.holder([VALID_KEY])
    assert (holder.name, holder.manages, holder.rate, holder.concurrency) == ("ada", True, 60, 2)
    assert keyring.holder([REVOKED_KEY]) is None
    records = ChatRecords(paths, recording=False)
    assert [message.text for message in records.resume("base").messages] == ["Hi", "Hello"]
    assert records.inputs() == ["Hi"]
    (snapshot,) = Folder(paths).snapshots()
    assert Folder(paths).is_intact(snapshot)
    assert (snapshot.owner, snapshot.weights) == (holder.owner, Store(paths).find("base").identity)


def test_the_choice_of_an_engine_can_be_undone(paths):
    assert "mine" in stoker("engine", "list").stdout
    rolled = stoker("engine", "rollback")
    assert "embedded" in rolled.stdout + rolled.stderr


def test_a_benchmarks_report_is_shown_again():
    stored = json.loads((FIRST / "bench.json").read_text())
    shown = json.loads(stoker("bench", "--from", FIRST / "bench.json", "--json").stdout)
    for report in (stored, shown):
        report["hardware"]["cpu"]["simd"].sort()  # A set.
    assert kept(stored, shown) == stored
