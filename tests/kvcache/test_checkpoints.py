"""Snapshots of hybrid and sliding-window models: small after many turns, and still of use."""

import asyncio
import struct
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from stoker.engine.protocol import Chunk
from stoker.kvcache.allocator import SlotAllocator
from stoker.kvcache.callers import Caller, of_model
from stoker.kvcache.prompts import PromptDigest
from stoker.kvcache.slots import Costs
from stoker.kvcache.snapshots import Snapshot, thin_checkpoints
from stoker.kvcache.transfers import SnapshotStore, Transfers
from stoker.launch.config import ModelConfig
from stoker.settings import load_settings
from stoker.telemetry.requests import RequestRecord
from stoker.units import MIB
from tests.support.conversations import Conversation, saved, text
from tests.support.server import serving
from tests.support.tiny_models import write_tiny_model

SYSTEM = text(0, 800)
# The bytes of a checkpoint in each tiny model, and at most those that a token adds to a file.
CHECKPOINT, TOKEN = {"qwen35": 5 * 35 * 1024, "gemma3": 5 * 256 * 128}, 160
MARKER = b"SCKP\1\0\0\0"


def _agent(seed):
    return Conversation(seed, SYSTEM, words=20, grammar="root ::= [a-z]{6}")


def _computed(talk, server):
    reused = talk.turn(server)
    return talk.reply.json["usage"]["prompt_tokens"] - reused


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("qwen35", ()),
        ("gemma3", ()),
        pytest.param("qwen35", ("--ctx-checkpoints", 4), marks=pytest.mark.full),
    ],
)
def test_twenty_turns_leave_a_small_snapshot_that_serves_the_next_turn_and_a_new_task(
    engine, architecture, flags, tmp_path
):
    if engine == "old":
        pytest.skip("it saves no checkpoints")
    launch = ("-m", write_tiny_model(architecture, tmp_path / "tiny.gguf"), "-c", 8192, *flags)
    talk = _agent(1)
    with serving(*launch) as server:
        assert max([_computed(talk, server) for _ in range(20)][1:]) < 50
    (snapshot,) = saved()
    assert snapshot["size"] < snapshot["tokens"] * TOKEN + 5.5 * CHECKPOINT[architecture]

    with serving(*launch) as server:
        talk.messages[-1]["content"] = "A reply that the client has edited."
        assert _computed(talk, server) < 100
        resumed = talk.reply.json["choices"]
    with serving(*launch) as server:
        assert _computed(_agent(2), server) < 600 < snapshot["tokens"] / 10
        assert "Restored" in server.log
        body = {"messages": talk.messages[:-1], **talk.fields, "cache_prompt": False}
        assert server.call("/v1/chat/completions", body).json["choices"] == resumed


def _slot_file(positions, state=b"state", draft=b""):
    def checkpoint(tokens):
        buffers = (str(tokens).encode() * 100_000, b"", b"spec")
        lengths = b"".join(struct.pack("<Q", len(each)) + each for each in buffers)
        return struct.pack("<qii", tokens, tokens - 1, tokens - 1) + lengths

    listed = struct.pack("<I", len(positions)) + b"".join(map(checkpoint, positions))
    return state + MARKER + listed + draft


@pytest.mark.parametrize(
    "around",
    [
        {},
        {"draft": b"SDFT" + bytes(range(256)) * 5000},
        {"state": bytes(MIB - 3)},
        {"state": MARKER + b"\1\0\0\0" + b"\xff" * 40 + MARKER + bytes(4)},
    ],
)
def test_the_first_and_the_last_checkpoints_are_kept_with_a_few_between(around, tmp_path):
    (path := tmp_path / "slot").write_bytes(_slot_file(range(3000, 30_000, 3000), **around))
    for _ in range(2):
        thin_checkpoints(path)
        assert path.read_bytes() == _slot_file([3000, 6000, 15_000, 24_000, 27_000], **around)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-1],
        lambda data: data + b"more",
        lambda data: data.replace(MARKER, b"SCKP\2\0\0\0"),
        lambda data: b"",
    ],
)
def test_a_file_of_another_layout_is_left_as_it_is(change, tmp_path):
    (path := tmp_path / "slot").write_bytes(data := change(_slot_file(range(8))))
    thin_checkpoints(path)
    assert path.read_bytes() == data


def _transfers(isolates=False):
    store = SnapshotStore(load_settings())
    return Transfers(
        store, "key", SimpleNamespace(name="m", identity="w"), None, Costs(1), isolates
    )


def _prompt(*texts):
    return PromptDigest({"prompt": "".join(texts)})


SNAPSHOT = Snapshot("a", "m", "w", "key", "ada", 900, 1, 1, None, _prompt(SYSTEM).answered(""))


def test_a_save_teaches_the_size_of_the_next():
    async def save():
        (part := store.folder.begin("a")).write_bytes(data := _slot_file(range(8)))
        store.commit(part, replace(SNAPSHOT, size=len(data)), (), 1e12, costs)
        await store.settle()

    store, costs = SnapshotStore(load_settings()), Costs(10, has_checkpoints=True)
    asyncio.run(save())
    (snapshot,) = store.folder.snapshots()
    assert costs.size(900) == snapshot.size == len(_slot_file([0, 1, 6, 7]))
    assert store.folder.is_intact(snapshot)


def test_useless_restores_for_a_prefix_end_those_for_that_prefix_alone(monkeypatch):
    async def listed():
        return [SNAPSHOT]

    monkeypatch.setattr(transfers := _transfers(), "snapshots", listed)
    for task in "abc":
        assert asyncio.run(transfers.snapshots_for(_prompt(SYSTEM[:2000], task)))
        transfers.judge(SNAPSHOT, _prompt(SYSTEM[:2000], task), reused=0)
    assert not asyncio.run(transfers.snapshots_for(_prompt(SYSTEM[:2000], "d")))
    assert asyncio.run(transfers.snapshots_for(_prompt(SYSTEM[:3000], "d")))
    assert asyncio.run(transfers.snapshots_for(_prompt(SYSTEM, "d")))
    assert transfers.are_useful


@pytest.mark.parametrize(("reused", "is_remembered"), [(0, True), (100, False)])
def test_the_next_server_knows_an_engine_that_cannot_use_snapshots(reused, is_remembered):
    transfers = _transfers()
    for _ in range(3):
        assert transfers.are_useful
        transfers.judge(SNAPSHOT, _prompt(SYSTEM, "Go on."), reused)
    assert not transfers.are_useful
    assert _transfers().are_useful != is_remembered


@pytest.mark.parametrize("topic", ["everything", of_model("m")])
def test_clearing_the_cache_has_snapshots_tried_again(topic):
    transfers = _transfers()
    for _ in range(3):
        transfers.judge(SNAPSHOT, _prompt(SYSTEM, "Go on."), 0)
    assert not transfers.are_useful
    SnapshotStore(load_settings()).folder.forget(topic)
    assert transfers.are_useful
    assert _transfers().are_useful


def test_one_keys_misses_cost_another_key_nothing(monkeypatch):
    async def listed():
        return [SNAPSHOT, others]

    others, prompt = replace(SNAPSHOT, scope="bob"), _prompt(SYSTEM, "Go on.")
    monkeypatch.setattr(transfers := _transfers(isolates=True), "snapshots", listed)
    for _ in range(3):
        transfers.judge(SNAPSHOT, prompt, 0)
    assert asyncio.run(transfers.snapshots_for(prompt)) == [others]
    assert transfers.are_useful
    assert _transfers().are_useful


@pytest.mark.parametrize("choices", [1, 2])
def test_a_miss_counts_only_if_the_request_was_bound_to_the_restored_slot(choices):
    async def ask():
        plan = SimpleNamespace(
            slots=2, context_per_request=4096, is_unified=False, config=ModelConfig()
        )
        slots = SlotAllocator(plan, None, Costs(1), transfers, separates=True, isolates=True)
        body = {"prompt": SYSTEM + "Go on.", "n": choices}
        async with slots.use("/completion", body, Caller("ada"), RequestRecord.unreported()) as use:
            use.see([Chunk.of({"content": "a", "stop": True, "timings": {"cache_n": 0}})])

    transfers = create_autospec(Transfers, instance=True)
    transfers.snapshots_for.return_value = [SNAPSHOT]
    asyncio.run(ask())
    assert (transfers.restore.called, transfers.judge.called) == (True, choices == 1)
