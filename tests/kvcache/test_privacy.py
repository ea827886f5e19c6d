"""A snapshot is its owner's conversation, kept within limits or not at all."""

import asyncio
import http.client
import json
import os
import re
from types import SimpleNamespace

import aiohttp
import pytest

from stoker.engine.protocol import Chunk
from stoker.kvcache.allocator import SlotAllocator
from stoker.kvcache.callers import Caller
from stoker.kvcache.slots import Costs
from stoker.launch.config import ModelConfig
from stoker.telemetry.requests import RequestRecord
from tests.support.commands import stoker
from tests.support.conversations import Conversation, files, saved, text
from tests.support.requests import user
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


ASKED = text(1, 60)
CHAT = {"messages": user(ASKED), "max_tokens": 1}
OLLAMA = {"stream": False, "_count_cached": True, "options": {"num_predict": 1}}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": ASKED, "max_output_tokens": 1},
    "/api/chat": {"messages": user(ASKED), **OLLAMA},
    "/api/generate": {"prompt": ASKED, **OLLAMA},
    "/v1/completions": {"prompt": ASKED, "max_tokens": 1},
    "/completion": {"prompt": ASKED, "n_predict": 1, "id_slot": 0},
}
_REUSED = r'"(?:cache_n|cached_tokens|cache_read_input_tokens|prompt_eval_cached_count)":(\d+)'


def _bearer(key):
    return {"Authorization": f"Bearer {key}"}


def _reused(server, key, route, **fields):
    """The most that any field of the reply admits to."""
    reply = server.call(route, {"model": "chat", **ROUTES[route], **fields}, _bearer(key))
    assert reply.status == 200, reply.text
    return max(map(int, re.findall(_REUSED, reply.text)), default=0)


@pytest.mark.full
def test_no_dialect_shows_one_key_what_another_sent(engine, start):
    keys = [f"key-{number}" for number in range(len(ROUTES))]
    with start("--api-key", ",".join(keys), "-np", 2) as server:
        for key, route in zip(keys, ROUTES, strict=True):
            assert _reused(server, key, route) == 0, route
            assert _reused(server, key, route) >= 59, route
        begun = [*user("Hi"), {"role": "assistant", "content": "Rosebud"}]
        _reused(server, keys[0], "/v1/chat/completions", messages=begun, stop=["Rosebud"])
        slots = server.call("/slots", None, _bearer(keys[1]))
        assert (len(slots.json), "Rosebud" in slots.text) == (2, False)


@pytest.mark.full
@pytest.mark.parametrize("fields", [{"prompt": ""}, {"grammar": "?"}, {"prompt": [5] * 3000}])
def test_a_request_that_computes_nothing_does_not_win_anothers_slot(start, fields):
    with start("--api-key", "first,second", "-np", 1) as server:
        _reused(server, "first", "/completion")
        server.call("/completion", ROUTES["/completion"] | fields, _bearer("second"))
        assert _reused(server, "second", "/completion") == 0


@pytest.mark.parametrize("was_open", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_key_that_is_made_later_gains_nothing_either(start, was_open):
    def new_key(name):
        return stoker("key", "create", name).stdout.strip()

    first = "none" if was_open else new_key("first")
    with start("-np", 1) as server:
        assert _reused(server, first, "/completion") == 0
        assert _reused(server, first, "/completion") >= 59
        assert "second key" not in server.log
        second = new_key("second")
        assert _reused(server, second, "/completion") == 0
        assert _reused(server, second, "/completion") >= 59
        (engine,) = server.engines()
        assert "--cache-ram 0" in " ".join(engine.cmdline())


@pytest.mark.full
@pytest.mark.parametrize("runs_late", [False, True])
def test_an_abandoned_no_store_request_is_not_saved_as_the_next_one(start, runs_late):
    """No client can delay a request inside the engine, so the late one is sent to its socket."""
    secret = {"prompt": text(2, 900), "n_predict": 1}

    async def run_in_the_slot(socket):
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket)) as session:
            body = {"prompt": text(2, 300), "n_predict": 1, "id_slot": 0}
            await session.post("http://localhost/completion", json=body, raise_for_status=True)

    with start("-np", 1) as server:
        abandoned = http.client.HTTPConnection(server.url.removeprefix("http://"))
        abandoned.request("POST", "/completion", json.dumps(secret), {"Cache-Control": "no-store"})
        wait_until(lambda: "processing task" in server.engine_log)
        abandoned.close()
        Conversation(1).turn(server)
        if runs_late:
            command = server.engines()[0].cmdline()
            asyncio.run(run_in_the_slot(command[command.index("--host") + 1]))
    assert len(saved()) == (0 if runs_late else 1)


def test_a_transcription_first_overwrites_the_slots_of_other_keys():
    """No small model hears, so the engine is played."""
    overwritten = []

    async def engine(path, body):
        overwritten.append(body["id_slot"])

    async def transcribe_after_a_chat():
        planned = SimpleNamespace(
            slots=2,
            padded_context=512,
            context_per_request=512,
            is_unified=True,
            config=ModelConfig(),
        )
        slots = SlotAllocator(planned, engine, Costs(1), None, separates=True, isolates=True)
        record = RequestRecord.unreported()
        async with slots.use("/completion", {"prompt": ASKED}, Caller("first"), record) as chat:
            chat.see([Chunk.of({"content": "a"})])
        for _ in range(2):
            async with slots.use("/v1/audio/transcriptions", b"", Caller("second"), record):
                assert overwritten == [chat.body["id_slot"]]

    asyncio.run(transcribe_after_a_chat())


@pytest.mark.full
def test_several_keys_get_no_drafts_from_a_shared_table(start):
    with start(*KEYS, "--spec-type", "ngram-mod,ngram-simple") as server:
        (engine,) = server.engines()
        assert "--spec-type ngram-simple " in " ".join(engine.cmdline())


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


@pytest.mark.full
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


@pytest.mark.full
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
