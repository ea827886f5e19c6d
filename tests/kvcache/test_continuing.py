"""Conversations go on from where they were, on the real engine."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import stoker
from tests.support.conversations import GREEDY, Conversation, files, saved, text
from tests.support.server import serving, wait_until

WARM = 320


def test_a_restored_conversation_goes_on_as_one_left_resident(engine, start, home):
    resident = Conversation(1)
    with start() as server:
        assert resident.turn(server) == 0
        restored, resident.fields["max_tokens"] = copy.deepcopy(resident), 16
        restored.fields = resident.fields
        wait_until(lambda: files(home, "*.json"))
        cached = resident.turn(server)
        server.process.kill()
    with start() as server:
        assert restored.turn(server) == cached > WARM
    assert restored.messages == resident.messages
    assert len(saved()) == 1
    assert {path.stat().st_mode & 0o777 for path in files(home)} == {0o600}
    assert (home / "cache/conversations").stat().st_mode & 0o777 == 0o700


def test_every_dialect_is_warm_after_an_unload(stored):
    messages = [{"role": "user", "content": text(1)}]
    chat, greedy = {"model": "chat", "messages": messages, **GREEDY}, {"model": "chat", **GREEDY}
    responses = {"model": "chat", "input": messages, "max_output_tokens": 16}
    ollama = {"model": "chat", "messages": messages, "stream": False, "options": {"num_predict": 4}}
    with serving() as server:

        def after_unload(path, body):
            assert server.call("/stoker/stop", {"model": "chat"}).status == 200
            return server.call(path, body).json

        server.call("/v1/chat/completions", chat)
        assert after_unload("/v1/messages", chat)["usage"]["cache_read_input_tokens"] > WARM
        usage = after_unload("/v1/responses", responses)["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] > WARM
        after_unload("/api/chat", ollama)
        assert server.log.count("Restored") == 3
        server.call("/v1/completions", greedy | {"prompt": text(2)})
        timings = after_unload("/completion", greedy | {"prompt": f"{text(2)} and"})["timings"]
        assert timings["cache_n"] >= WARM


@pytest.mark.full
def test_conversations_take_turns_on_two_models_where_one_fits(weights, stored, tmp_path):
    other = shutil.copy(weights, tmp_path / "other.gguf")
    with other.open("ab") as file:
        file.write(bytes(32))
    stoker("import", other, "other")
    talks = [Conversation(seed // 2, model=("chat", "other")[seed % 2]) for seed in range(4)]
    with serving("--models-max", 1) as server:
        assert max(talk.turn(server) for talk in talks) < 64
        assert min(talk.turn(server) for talk in talks) > WARM
        stoker("cp", "chat", "alias")
        stoker("rm", "alias")
        assert server.call("/api/delete", {"model": "other"}, method="DELETE").status == 200
    assert [snapshot["model"] for snapshot in saved()] == ["chat", "chat"]
    stoker("rm", "chat")
    assert saved() == []


@pytest.mark.full
def test_a_new_conversation_borrows_a_system_prompt_and_leaves_the_snapshot(start):
    older, newer = (Conversation(seed, system=text(0), words=6) for seed in (1, 2))
    with start() as server:
        older.turn(server)
    (first,) = saved()
    with start() as server:
        assert newer.turn(server) > WARM
    assert first["id"] in {snapshot["id"] for snapshot in saved()}
    assert len(saved()) == 2


@pytest.mark.parametrize(
    "flags",
    [("-np", 1), *(pytest.param(f, marks=pytest.mark.full) for f in (("-np", 2), ("-c", 768)))],
)
@pytest.mark.full
def test_a_slot_is_saved_before_it_is_overwritten(start, flags):
    talks = [Conversation(seed) for seed in range(3)]
    with start("--cache-ram", 0, *flags) as server:
        for talk in talks:
            talk.turn(server)
        assert min(talk.turn(server) for talk in talks) > WARM


def test_short_conversations_keep_their_slots_and_are_not_saved(start, home):
    talks = [Conversation(seed, words=60) for seed in range(3)]
    with start("--cache-ram", 0) as server:
        for talk in talks:
            talk.turn(server)
        assert min(talk.turn(server) for talk in talks) > 60
    assert files(home) == []


@pytest.mark.full
def test_more_clients_than_slots_and_several_choices(engine, start):
    talks = [Conversation(seed, n=1 + (seed == 0), max_tokens=2) for seed in range(6)]
    with start() as server, ThreadPoolExecutor(6) as clients:
        list(clients.map(lambda talk: talk.turn(server), talks))
        list(clients.map(lambda talk: talk.turn(server), talks))
        for talk in talks[1:]:
            talk.turn(server)
        assert min(talk.turn(server) for talk in talks[1:]) > WARM
        assert "Dropped" not in server.log


@pytest.mark.full
def test_two_servers_share_a_home(start):
    talk = Conversation(1)
    with start() as second:
        with start() as first:
            talk.turn(first)
        assert talk.turn(second) > WARM
    assert len(saved()) == 1
