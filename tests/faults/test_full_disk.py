"""A really full disk: a small tmpfs that only this test's own commands can see."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.dialects import WHOLE
from benchmarks.tiny_model import write_tiny_model
from tests.faults.clients import ask
from tests.support.checkpoints import write_case
from tests.support.commands import STOKER, stoker
from tests.support.hub import sha256
from tests.support.server import wait_until

MOUNT = 'mount -t tmpfs -o size=16m none "$0" && echo mounted && read _'


@pytest.fixture
def disk(home, monkeypatch):
    """The home as the commands see it."""
    home.mkdir(exist_ok=True)
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs Linux's namespaces")
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", MOUNT, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system gives users no namespaces")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        for module in ("commands", "server"):
            monkeypatch.setattr(f"tests.support.{module}.STOKER", [*enter, *STOKER])
        yield Path(f"/proc/{holder.pid}/root{home}")


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    assert shutil.disk_usage(disk).free == 0


def contents(disk):
    files = (*disk.glob("models/blobs/*"), *disk.glob("models/manifests/*/*/*/*"))
    return {path: path.read_bytes() for path in files}


def test_models_still_load_and_answer(disk, weights, start):
    stoker("import", weights, "tiny")
    fill(disk)
    with start() as server:
        assert ask(server, prompt="a" * 400) == WHOLE
        assert "cannot be written: No space left" in server.log
        wait_until(lambda: "not being saved" in server.log)
    assert stoker("run", "tiny", "--max-tokens", 2, "Hi").stdout.strip()


@pytest.mark.full
def test_what_cannot_be_stored_is_refused_and_nothing_is_lost(disk, weights, start, registry):
    other = write_tiny_model(weights.with_name("other.gguf"), seed=1)
    published = registry.publish("me/model", {"model": other.read_bytes()})
    for name in ("tiny", "spare"):
        stoker("import", weights, name)
    before = contents(disk)
    fill(disk)
    for words in (
        ("import", other, "tiny"),
        ("import", write_case(weights.with_name("checkpoint"), "mistral"), "tiny"),
        ("pull", "--insecure", published),
        ("cp", "tiny", "twin"),
        ("config", "tiny", "CTX=512"),
    ):
        assert "Free some space" in " ".join(stoker(*words, status=1).stderr.split()), words
    with start() as server:
        for path, body in {
            "/api/pull": {"model": published, "insecure": True},
            "/api/copy": {"source": "tiny", "destination": "twin"},
            "/api/create": {"model": "tiny", "from": "spare", "system": "Be brief."},
            f"/api/blobs/sha256:{sha256(other.read_bytes())}": other.read_bytes(),
        }.items():
            assert "space" in server.call(path, body).lines[-1]["error"], path
    assert contents(disk) == before
    stoker("rm", "spare")
    (disk / "filler").unlink()
    stoker("pull", "--insecure", published)
