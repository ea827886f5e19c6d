"""SIGKILL of a command just before each step by which it changes what is stored."""

import itertools
import shutil
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks.dialects import WHOLE
from benchmarks.tiny_model import write_tiny_model
from stoker.cli import main
from tests.faults.clients import ask
from tests.support.checkpoints import write_case
from tests.support.hub import sha256
from tests.support.ollama_stores import OllamaFolder, snapshot
from tests.support.transfers import store

pytestmark = pytest.mark.usefixtures("tiny")

DIE_AT_STEP = """
import os, signal, sys
from stoker.cli import main
steps = iter(range(int(sys.argv.pop(1)), -1, -1))
def die(event, arguments):
    if event in ("os.rename", "os.link", "os.symlink", "os.remove") and not next(steps, 0):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
main()
"""


def stored():
    assert store().damage() == []
    return {m.name: (sha256(m.weights[0].read_bytes()), dict(m.settings)) for m in store().models()}


@pytest.fixture
def kill_at_each_step(home, tmp_path):
    def run(words):
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, result.output
        return stored(), sorted(path.name for path in home.glob("models/blobs/*"))

    def kill_at_each_step(*words):
        words, original = list(map(str, words)), shutil.copytree(home, tmp_path / "original")
        before, (after, blobs) = stored(), run(words)
        assert before != after
        for step in itertools.count():
            shutil.rmtree(home)
            shutil.copytree(original, home)
            command = [sys.executable, "-c", DIE_AT_STEP, str(step), *words]
            if (status := subprocess.run(command, timeout=60).returncode) != -signal.SIGKILL:
                break
            assert stored() in (before, after), step
            assert run(words) == (after, blobs), step
            assert not list(home.glob("models/work/*")), step
        assert (status, stored()) == (0, after)
        assert step > 2

    return kill_at_each_step


@pytest.fixture
def newer(tmp_path):
    return write_tiny_model(tmp_path / "newer.gguf", seed=1).read_bytes()


@pytest.mark.full
def test_a_pull_over_an_older_version(kill_at_each_step, registry, newer, start):
    name = registry.publish("me/model", {"model": newer})
    store().copy("tiny", name)
    kill_at_each_step("pull", "--insecure", name)
    with start() as server:
        assert ask(server, model=name) == WHOLE


@pytest.mark.full
def test_a_conversion_over_an_older_model(kill_at_each_step, tmp_path):
    kill_at_each_step("import", write_case(tmp_path / "checkpoint", "mistral"), "tiny")


@pytest.mark.full
def test_a_copy_of_ollamas_model(kill_at_each_step, newer, tmp_path, monkeypatch, start):
    ollama = OllamaFolder(tmp_path / "ollama")
    ollama.name("theirs/latest", ollama.manifest(("model", newer)))
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.root))
    untouched = snapshot(ollama.root)
    kill_at_each_step("cp", "theirs", "mine")
    with start() as server:
        assert ask(server, model="mine") == WHOLE
    assert snapshot(ollama.root) == untouched
