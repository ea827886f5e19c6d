"""Nothing that happens to a snapshot fails a request or changes its reply."""

import copy
import os
import resource
import shutil
import signal

import pytest

from tests.support.conversations import Conversation, files, saved
from tests.support.server import serving, wait_until


def _flip(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 4)


def _shorten(path):
    os.truncate(path, path.stat().st_size - 1)


def _spoil_record(path):
    path.with_suffix(".json").write_text("{")


@pytest.mark.parametrize(
    "damage",
    [
        _flip,
        *(pytest.param(d, marks=pytest.mark.full) for d in (_shorten, os.remove, _spoil_record)),
    ],
)
def test_a_damaged_snapshot_is_dropped(start, home, damage):
    talk = Conversation(1)
    with start() as server:
        talk.turn(server)
    (damaged,) = files(home, "*.kv")
    damage(damaged)
    with start() as server:
        assert talk.turn(server) == 0
        assert "stopped" not in server.log
    assert not files(home, f"{damaged.stem}.*")
    assert len(saved()) == 1


@pytest.mark.full
def test_other_weights_engines_and_cache_types_get_no_snapshot(weights, built_engine, tmp_path):
    model, talk = shutil.copy2(weights, tmp_path / "model.gguf"), Conversation(1)

    def cached(*flags, **env):
        with serving("-m", model, "-c", 2048, *flags, env=env) as server:
            tokens = copy.deepcopy(talk).turn(server)
            assert "Dropped" not in server.log
            return tokens

    assert cached() == 0
    assert cached("-c", 1024, "-t", 1, "--temp", 0.3, "-np", 1, STOKER_SPEC="off") > 320
    assert cached("-np", 2) == 0
    assert cached("-ctk", "q8_0") == 0
    assert cached(STOKER_ENGINE=built_engine) == 0
    assert cached("--rope-freq-base", 50000, STOKER_ENGINE=built_engine) == 0
    _flip(model)
    shutil.copystat(weights, model)
    assert cached() == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.full
def test_a_write_that_fails_loses_only_that_snapshot(start, home):
    kept, lost = Conversation(1), Conversation(2)
    with start() as server:
        kept.turn(server)
    before = files(home)
    with start() as server:
        resource.prlimit(server.engines()[0].pid, resource.RLIMIT_FSIZE, (2**20, 2**20))
        lost.turn(server)
        wait_until(lambda: "not being saved" in server.log or "was not saved" in server.log)
        assert files(home) == before
        assert kept.turn(server) > 320


@pytest.mark.full
def test_a_kill_during_a_save_loses_only_that_snapshot(start, home):
    talk = Conversation(1)
    with start() as server:
        talk.turn(server)
    with start() as server:
        talk.turn(server)
        (engine,) = server.engines()
        engine.send_signal(signal.SIGSTOP)
        wait_until(lambda: files(home, "*.part"))
        server.process.kill()
    with start() as server:
        assert talk.turn(server) > 320
        assert not files(home, "*.part")


@pytest.mark.full
def test_shutdown_does_not_wait_for_a_save_that_hangs(start, home):
    with start() as server:
        Conversation(1).turn(server)
        server.engines()[0].send_signal(signal.SIGSTOP)
    assert server.process.returncode == 0
    assert files(home) == []


@pytest.mark.full
def test_a_folder_that_cannot_be_made_turns_saving_off(start, home):
    (home / "cache").mkdir(parents=True)
    (home / "cache/conversations").touch()
    talk = Conversation(1)
    with start() as server:
        talk.turn(server)
        assert talk.turn(server) > 320
        assert "not being saved" in server.log
