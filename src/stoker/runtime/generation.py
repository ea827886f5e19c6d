"""Runs a generation on an instance, taking turns with others where they share a context."""

import asyncio
import contextlib
from functools import partial
from typing import Any

from stoker.runtime.continuation import is_last
from stoker.runtime.instance import CHAT, Instance, Json
from stoker.runtime.quirks import without_echo, without_text
from stoker.runtime.recording.meter import Meter
from stoker.runtime.request_shape import choice_count, split_prompts, token_limit
from stoker.runtime.shared_context import SharedContext
from stoker.runtime.turns import Send, call_in_turns, read_in_turns


async def generate_whole(instance: Instance, path: str, body: Json) -> Any:
    """For the few replies that cannot be streamed."""
    if instance.shared_context is None:
        reply = await instance.call(path, body)
    else:
        reply = await call_in_turns(instance.shared_context, instance, path, body)
    Meter(instance, body).see_whole(reply)
    return without_echo(reply, body) if path == CHAT else reply


async def generate(instance: Instance, path: str, body: Json, send: Send) -> None:
    """Sends the reply's chunks as they arrive. `send` must not wait: the engine does not."""
    writes_nothing, meter = token_limit(body) == 0, Meter(instance, body)
    shows_timings = body.get("timings_per_token")
    body = body | {"timings_per_token": True}

    async def forward(chunks: list[Json]) -> None:
        meter.see_chunks(chunks)
        for chunk in chunks:
            if not (shows_timings or is_last(chunk)):
                chunk.pop("timings", None)
        await send([without_text(chunk) for chunk in chunks] if writes_nothing else chunks)

    context, bodies = instance.shared_context, split_prompts(body)
    if context is None:
        async with contextlib.aclosing(instance.stream(path, body)) as batches:
            async for chunks in batches:
                await forward(chunks)
    elif len(bodies) == 1:
        await read_in_turns(context, instance, path, bodies[0], forward)
    else:
        await _read_each_prompt(context, instance, path, bodies, forward)


async def _read_each_prompt(
    context: SharedContext, instance: Instance, path: str, bodies: list[Json], send: Send
) -> None:
    """The prompts of one request take their turns as if they were requests of their own."""
    choices, waiting = choice_count(bodies[0]), enumerate(bodies)
    identity: Json = {}

    async def send_as_one(number: int, chunks: list[Json]) -> None:
        for chunk in chunks:
            chunk |= {k: identity.setdefault(k, chunk[k]) for k in ("id", "created") if k in chunk}
            for part in chunk.get("choices", [chunk]):
                part["index"] = number * choices + part.get("index", 0)
        await send(chunks)

    async def work() -> None:
        for number, body in waiting:
            await read_in_turns(context, instance, path, body, partial(send_as_one, number))

    at_once = max(instance.abilities.slots // choices, 1)
    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
