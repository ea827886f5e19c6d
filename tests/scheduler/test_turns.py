"""Races of preemption, on a fake engine that fails all requests once they overfill its cache."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Chunk, choice_count
from stoker.inference.generation import generate
from stoker.kvcache.pool import SharedContext
from stoker.telemetry.requests import RequestRecord

CELLS, PROMPT = 256, 10
TURNS_A_TOKEN = 12


async def pause(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


@dataclass(eq=False)
class Running:
    begun: int
    limit: int
    choices: int
    written: int = 0
    events: asyncio.Queue = field(default_factory=asyncio.Queue)

    def decode(self):
        """Writes the next number in each choice."""
        self.written += 1
        timings = {"prompt_n": PROMPT + self.begun, "predicted_n": self.written, "predicted_ms": 1}
        event = {"content": f"{self.begun + self.written},", "stop": self.written == self.limit}
        for index in range(self.choices):
            self.events.put_nowait(event | {"index": index, "timings": timings})


class CountingEngine:
    """Stands for the lease too."""

    def __init__(self):
        self.running, self.starts, self.overflows = [], 0, 0
        self.context = SharedContext(CELLS)
        self.instance = SimpleNamespace(
            shared_context=self.context,
            abilities=SimpleNamespace(slots=4, context=CELLS),
            count_tokens=lambda _: asyncio.sleep(0, PROMPT),
        )

    def meter(self, body):
        return SimpleNamespace(see=lambda chunks: None)

    def reserve(self, claim, count_prompt):
        return self.context.reserve(claim, count_prompt, RequestRecord.unreported())

    async def stream(self, path, body):
        own = Running(body["prompt"].count(","), body["n_predict"], choice_count(body))
        self.running.append(own)
        self.starts += 1
        try:
            while event := await own.events.get():
                yield [Chunk.of(dict(event))]
                if event["stop"] and event["index"] == own.choices - 1:
                    return
            raise EngineRefusalError("Context size has been exceeded")
        finally:
            self.running = [other for other in self.running if other is not own]

    async def run(self):
        while True:
            await pause(TURNS_A_TOKEN)
            self.running = [each for each in self.running if each.written < each.limit]
            for each in self.running:
                each.decode()
            if sum(PROMPT + r.begun + r.written * r.choices for r in self.running) > CELLS:
                self.overflows += 1
                while self.running:
                    self.running.pop().events.put_nowait(None)


async def read(engine, body, pauses):
    """Checks that each choice counts from 1 to its limit, with no number lost or repeated."""
    texts = {}
    async with aclosing(generate(engine, "/completion", body)) as batches:
        async for chunks in batches:
            for chunk in chunks:
                texts[chunk.index] = texts.get(chunk.index, "") + chunk.text
            await pause(next(pauses, 0))
    whole = "".join(f"{number + 1}," for number in range(body["n_predict"]))
    assert list(texts.values()) == [whole] * len(body["prompt"]) * choice_count(body)


@pytest.mark.parametrize("seed", range(5))
def test_replies_are_whole_whoever_is_preempted_or_leaves(seed):
    chance = random.Random(seed)

    def request():
        prompt, more = chance.choice(["a", "a", ["a", "b"]]), chance.choice([{}, {"grammar": "x"}])
        return {"prompt": prompt, "n_predict": chance.randint(120, 200), **more}

    async def run():
        engine, others = CountingEngine(), asyncio.all_tasks()
        decoding = asyncio.create_task(engine.run())
        pauses = iter(lambda: chance.choice([0, 0, 0, 3, 15]), None)
        bodies = [request() for _ in range(5)]
        clients = [asyncio.create_task(read(engine, body, pauses)) for body in bodies]
        await pause(chance.randint(0, 1500))
        leaving = clients.pop(chance.randrange(5))
        leaving.cancel()
        await asyncio.gather(*clients)
        assert asyncio.all_tasks() == others | {decoding}
        assert (engine.overflows, engine.running, engine.context.pool.claims) == (0, [], [])
        assert engine.starts > len(clients)

    asyncio.run(asyncio.wait_for(run(), 60))


def test_others_make_room_for_choices_whose_reader_is_busy():
    async def run():
        engine = CountingEngine()
        decoding = asyncio.create_task(engine.run())
        body, busy = {"prompt": "a", "n_predict": 100, "n": 2}, iter([100 * TURNS_A_TOKEN])
        older = asyncio.create_task(read(engine, body, busy))
        await pause(TURNS_A_TOKEN)
        await asyncio.gather(older, read(engine, {"prompt": "a", "n_predict": 200}, iter([])))
        decoding.cancel()
        assert engine.overflows == 0
        assert engine.starts > 2

    asyncio.run(asyncio.wait_for(run(), 60))
