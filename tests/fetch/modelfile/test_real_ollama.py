"""The real `ollama` program against stoker, and stoker's commands against the real server."""

import re
import shutil

import pytest

from tests.support.commands import stoker
from tests.support.ggufs import model, write_files
from tests.support.modelfiles import QUOTING
from tests.support.models import safetensors_folder
from tests.support.ollama import real_ollama
from tests.support.server import serving

pytestmark = pytest.mark.full

INSTRUCTIONS = '''
TEMPLATE """{{ .System }}
{{ .Prompt }}"""
SYSTEM """You say "arr".

Often.
Always.""""
PARAMETER stop <end>
MESSAGE user Hi
LICENSE MIT
'''


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"STOKER_HOME": tmp_path_factory.mktemp("home")}


@pytest.fixture(scope="module")
def ours(env):
    with serving("-c", 256, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def their_store(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture(scope="module")
def theirs(their_store):
    with real_ollama(their_store) as server:
        yield server


@pytest.fixture
def create(ollama, tmp_path):
    def run(server, name, text, *flags):
        (tmp_path / "Modelfile").write_bytes(text.encode())
        ollama(server, "create", name, *flags, cwd=tmp_path)

    return run


def texts(server, name):
    shown = server.call("/api/show", {"model": name}).json
    return [shown.get(key) for key in ("template", "system", "parameters", "messages", "license")]


def trimmed(output):
    return [line.rstrip() for line in output.splitlines()]


def without_time(row):
    return re.sub(r"(\d+|About an?|Less than a) \w+ (ago|from now)", "", row).split()


def test_both_read_and_write_quotes_alike(create, ours, theirs, env, tmp_path):
    write_files(tmp_path, {"m.gguf": model()})
    text = f"FROM m.gguf{INSTRUCTIONS}" + "".join(f"MESSAGE user {text}\n" for text in QUOTING)
    create(theirs, "quotes", text)
    stoker("create", "quotes", env=env, cwd=tmp_path)
    assert texts(ours, "quotes") == texts(theirs, "quotes")

    stoker("config", "quotes", "CTX=512", "EXTRA_ARGS=--swa-full", env=env)
    written = stoker("show", "quotes", "--modelfile", env=env).stdout
    for server in (theirs, ours):
        create(server, "again", written)
        assert texts(server, "again") == texts(ours, "quotes")

    create(ours, "windows", text.replace("\n", "\r\n"))
    digests = {m["name"]: m["digest"] for m in ours.call("/api/tags").json["models"]}
    assert digests["windows:latest"] == digests["quotes:latest"] == digests["again:latest"]


def test_ollamas_commands_manage_stoker(ollama, create, ours, env, models):
    create(ours, "real", f"FROM {models['chat'].weights[0]}{INSTRUCTIONS}")
    create(ours, "child", "FROM real\nSYSTEM Other")
    assert ollama(ours, "cp", "child", "copy").stdout == "copied 'child' to 'copy'\n"
    for part in ("--system", "--template", "--parameters", "--license", "--modelfile"):
        assert (
            ollama(ours, "show", "copy", part).stdout
            == stoker("show", "copy", part, env=env).stdout
        )
    described = trimmed(ollama(ours, "show", "real").stdout)
    assert trimmed(stoker("show", "real", env=env).stdout)[: len(described)] == described
    assert "token_embd.weight" in ollama(ours, "show", "real", "-v").stdout
    listings = (ollama(ours, "list").stdout, stoker("list", env=env).stdout)
    assert without_time(listings[0]) == without_time(listings[1])

    ours.call("/api/generate", {"model": "copy", "keep_alive": -1})
    rows = ollama(ours, "ps").stdout.splitlines()
    own_rows = stoker("ps", "--host", ours.url).stdout.splitlines()
    assert own_rows[0].split()[:6] == rows[0].split()
    for cells in (rows[1].split(), own_rows[1].split()):
        assert [cells[0], *cells[3:8]] == ["copy:latest", "MB", "100%", "CPU", "256", "Forever"]
    ollama(ours, "stop", "copy")
    assert len(ollama(ours, "ps").stdout.splitlines()) == 1
    assert ollama(ours, "rm", "copy", "child").stdout == "deleted 'copy'\ndeleted 'child'\n"
    assert "not found" in ollama(ours, "show", "copy", status=1).stderr


def test_safetensors_give_one_model_through_either_command(create, ours, env, tmp_path):
    # Ollama refuses the links of Hugging Face's cache.
    shutil.copytree(safetensors_folder("chat"), tmp_path / "weights")
    create(ours, "uploaded", "FROM weights")
    stoker("create", "local", env=env, cwd=tmp_path)
    digests = {m["name"]: m["digest"] for m in ours.call("/api/tags").json["models"]}
    assert digests["uploaded:latest"] == digests["local:latest"]
    asked = {"model": "uploaded", "prompt": "One, two,", "raw": True, "stream": False}
    reply = ours.call("/api/generate", asked | {"options": {"num_predict": 1, "temperature": 0}})
    assert reply.json["response"] == " three"


def test_stokers_commands_manage_ollama(ollama, theirs, their_store, models, tmp_path):
    def remotely(*args):
        return stoker(*args, "--host", theirs.url, cwd=tmp_path).stdout

    (tmp_path / "Modelfile").write_text(f"FROM {models['embed'].weights[0]}{INSTRUCTIONS}")
    remotely("create", "sent")
    remotely("cp", "sent", "copy")
    assert trimmed(remotely("show", "copy")) == trimmed(ollama(theirs, "show", "copy").stdout)
    assert without_time(remotely("list")) == without_time(ollama(theirs, "list").stdout)
    theirs.call("/api/embed", {"model": "copy", "input": "Hi"})
    assert without_time(remotely("ps")) == without_time(ollama(theirs, "ps").stdout)
    remotely("stop", "copy")
    assert remotely("rm", "copy") == "deleted 'copy'\n"

    in_place = {"OLLAMA_MODELS": their_store}
    assert stoker("config", "sent", "CTX=128", env=in_place).stdout == "CTX=128\n"
    assert stoker("config", "sent", env=in_place).stdout == "CTX=128\n"
