"""Runs a generation on an instance, taking turns with others where they share a context."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from stoker.runtime.continuation import is_last
from stoker.runtime.instance import CHAT, Instance, Json
from stoker.runtime.quirks import without_echo, without_text
from stoker.runtime.request_shape import (
    choice_count,
    split_prompts,
    token_limit,
)
from stoker.runtime.shared_context import SharedContext
from stoker.runtime.turns import Send, call_in_turns, read_in_turns

_PING_SECONDS = 15


async def generate_whole(instance: Instance, path: str, body: Json) -> Any:
    """For the few replies that cannot be streamed."""
    if instance.shared_context is None:
        reply = await instance.call(path, body)
    else:
        reply = await call_in_turns(instance.shared_context, instance, path, body)
    return without_echo(reply, body) if path == CHAT else reply


async def generate(instance: Instance, path: str, body: Json) -> AsyncGenerator[list[Json], None]:
    """As `Instance.stream`, but the engine is read at its own pace, since a client may stall."""
    queue = asyncio.Queue[list[Json] | None]()
    reader = asyncio.create_task(_read(instance, path, body, queue.put_nowait))
    reader.add_done_callback(lambda _: queue.put_nowait(None))
    pinger = asyncio.create_task(_ping(queue))
    try:
        while (chunks := await queue.get()) is not None:
            if chunks and is_last(chunks[-1]) and "timings" in chunks[-1]:
                instance.speed.record(chunks[-1]["timings"])
            yield [without_text(chunk) for chunk in chunks] if token_limit(body) == 0 else chunks
        reader.result()
    finally:
        pinger.cancel()
        reader.cancel()


async def _ping(queue: asyncio.Queue[list[Json] | None]) -> None:
    """Some clients give up on a silent stream, as one is during a long prefill or a pause."""
    while True:
        await asyncio.sleep(_PING_SECONDS)
        queue.put_nowait([])


async def _read(instance: Instance, path: str, body: Json, send: Send) -> None:
    if instance.shared_context is None:
        async with contextlib.aclosing(instance.stream(path, body)) as batches:
            async for chunks in batches:
                send(chunks)
    else:
        await _read_each_prompt(instance.shared_context, instance, path, body, send)


async def _read_each_prompt(
    context: SharedContext, instance: Instance, path: str, body: Json, send: Send
) -> None:
    """The prompts of one request take their turns as if they were requests of their own."""
    bodies, choices = split_prompts(body), choice_count(body)
    if len(bodies) == 1:
        await read_in_turns(context, instance, path, bodies[0], send)
        return
    waiting = iter(enumerate(bodies))
    identity: Json = {}

    def send_as_one(number: int, chunks: list[Json]) -> None:
        for chunk in chunks:
            chunk |= {k: identity.setdefault(k, chunk[k]) for k in ("id", "created") if k in chunk}
            for part in chunk.get("choices", [chunk]):
                part["index"] = number * choices + part.get("index", 0)
        send(chunks)

    async def work() -> None:
        for number, each in waiting:
            await read_in_turns(context, instance, path, each, partial(send_as_one, number))

    workers = [
        asyncio.create_task(work()) for _ in range(max(instance.abilities.slots // choices, 1))
    ]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
