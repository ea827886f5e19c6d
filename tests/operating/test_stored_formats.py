"""What an earlier release stored opens whole."""

import ast
import importlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest

import stoker as package
from stoker.cli.run.history import ChatRecords
from stoker.errors import StokerError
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
SAMPLES = (
    "keys.json",
    "engine-in-use.json",
    "engines/*/engine.json",
    "models/manifests/**/*.json",
    "models/stamps/*",
    "models/ollama/hidden/**/*.json",
    "chats/0*.json",
    "chats/inputs.json",
    "tuning/*/profile-*.json",
    "tuning/*/traffic.json",
    "tuning/*/speeds.json",
    "cache/bandwidth.json",
    "cache/conversations/*.json",
    "cache/engine-downloads/failure.json",
    "cache/engine-probes/*.json",
    "cache/failed-speculation/*.json",
)
VALID_KEY = "sk-stoker-bb068ad1a446981848bf10bcf233d7898eddba83758b1662"
REVOKED_KEY = "sk-stoker-23aca04d2e7a3f743a554173f2e8c4410c73cbacd7713046"


def kept(stored, read):
    """`read`, without the fields that later releases added."""
    if isinstance(stored, dict):
        return {name: kept(stored[name], read[name]) for name in stored if name in read}
    if isinstance(stored, list):
        return [kept(*pair) for pair in zip(stored, read, strict=True)]
    return read


def types_read_in(node, owner=None):
    """Yields the name of the type in each call like `load_record(path, Type, _FORMAT)`."""
    match node:
        case ast.ClassDef(name):
            owner = name
        case ast.Call(ast.Name(function), [_, ast.Name(kind), ast.Name(version)]) if (
            function.startswith("load_") and version.endswith("FORMAT")
        ):
            yield owner if kind == "cls" else kind
    for child in ast.iter_child_nodes(node):
        yield from types_read_in(child, owner)


@pytest.fixture(scope="module")
def record_types():
    """Every type that the package reads from a record, wherever it is defined."""
    source, found = Path(package.__file__).parent, set()
    for path in source.rglob("*.py"):
        if "FORMAT" in (text := path.read_text("utf-8")):
            module = ".".join(path.relative_to(source.parent).with_suffix("").parts)
            for name in types_read_in(ast.parse(text)):
                found.add(getattr(importlib.import_module(module), name))
    return found


def reads_whole(kind, path):
    stored = json.loads(path.read_text())
    try:
        read = load_record(path, kind, stored.pop("format"))
    except StokerError:
        return False
    return kept(stored, msgspec.to_builtins(read)) == stored


@pytest.mark.parametrize("pattern", SAMPLES)
def test_no_field_of_a_record_is_lost(pattern, record_types):
    paths = list((FIRST / "home").glob(pattern))
    assert paths
    assert any(all(reads_whole(kind, path) for path in paths) for kind in record_types)


def test_every_type_of_record_has_a_sample(record_types):
    paths = [path for pattern in SAMPLES for path in (FIRST / "home").glob(pattern)]
    assert [kind for kind in record_types if not any(reads_whole(kind, p) for p in paths)] == []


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
