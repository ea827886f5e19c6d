"""A snapshot is its owner's conversation, kept within limits or not at all."""

import os

import pytest

from tests.support.commands import stoker
from tests.support.conversations import Conversation, files, saved, text
from tests.support.server import serving, wait_until

KEYS = ("--api-key", "first-secret,second-secret")


def _same_prompt(server, key, **fields):
    return Conversation(1, key=f"{key}-secret", **fields).turn(server)


@pytest.mark.parametrize("flags", [("-np", 1), pytest.param((), marks=pytest.mark.full)])
def test_one_key_gains_nothing_from_another(engine, start, home, flags):
    with start(*KEYS, *flags) as server:
        assert _same_prompt(server, "first") == 0
        assert _same_prompt(server, "second") == 0
        assert _same_prompt(server, "first") > 320
    with start("--api-key", "second-secret,third-secret", *flags) as server:
        assert _same_prompt(server, "third") == 0
        assert _same_prompt(server, "second") > 320
    assert len({snapshot["owner"] for snapshot in saved()}) == 3
    assert not any(b"secret" in path.read_bytes() for path in files(home, "*.json"))


@pytest.mark.full
def test_keys_stay_apart_without_snapshots_and_with_several_choices(start):
    with start(*KEYS, STOKER_CACHE="off") as server:
        assert _same_prompt(server, "first", n=4) == 0
        assert _same_prompt(server, "second") == 0
        assert _same_prompt(server, "second") > 320
        assert _same_prompt(server, "first", n=2) == 0


@pytest.mark.full
def test_a_preset_can_let_keys_share_and_can_turn_saving_off(start, home, tmp_path):
    (preset := tmp_path / "preset.env").write_text("CACHE_ISOLATE=off\nSLOT_PERSIST=off\n")
    with start(*KEYS, "--preset", preset) as server:
        assert _same_prompt(server, "first") == 0
        assert _same_prompt(server, "second") > 320
    assert files(home) == []


@pytest.mark.full
def test_switched_off_nothing_is_written(start, home):
    with start(STOKER_CACHE="off") as server:
        Conversation(1).turn(server)
    assert files(home) == []


def test_run_saves_unless_it_keeps_no_history(stored, home):
    stoker("run", "chat", text(1), "--max-tokens", 2, "--no-history")
    assert files(home) == []
    stoker("run", "chat", text(1), "--max-tokens", 2)
    (snapshot,) = saved()
    assert snapshot["owner"] is None
    assert snapshot["id"] in stoker("cache", "list").stdout
    assert "deleted 1 conversation " in stoker("cache", "clear", "chat").stdout
    assert files(home) == []


@pytest.mark.full
def test_run_without_history_leaves_nothing_with_a_server(stored, home):
    with serving() as server:
        env = {"STOKER_HOST": server.url}
        stoker("run", "chat", text(1), "--max-tokens", 2, "--no-history", env=env)
        assert "Loaded" in server.log
    assert files(home) == []


def test_the_oldest_go_to_keep_the_budget_and_the_rest_expire(start, home):
    talks = [Conversation(seed) for seed in range(3)]
    with start("--cache-ram", 0, STOKER_CACHE_SIZE="20M") as server:
        for talk in talks:
            talk.turn(server)
    assert len(saved()) == 2
    assert sum(path.stat().st_size for path in files(home)) <= 20 * 2**20
    with start() as server:
        assert talks[2].turn(server) > 320
    for path in files(home):
        os.utime(path, (0, path.stat().st_mtime - 7200))
    with serving(env={"STOKER_CACHE_EXPIRY": "1h"}):
        wait_until(lambda: not files(home))
