"""Runs a generation on an instance, taking turns with others where they share a context.

One prompt's turns in a shared context: waiting, running, and going on after a pause.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from stoker.engine.quirks import without_echo, without_text
from stoker.errors import StokerError
from stoker.inference.continuation import Continuation, is_last
from stoker.inference.request_shape import (
    choice_count,
    slots_needed,
    split_prompts,
    token_limit,
    with_token_limit,
)
from stoker.kvcache.pool import Claim, PreemptedError, Reservation, SharedContext
from stoker.scheduler.instance import CHAT, EngineRefusalError, Instance, Json
from stoker.telemetry.meter import Meter

Result = TypeVar("Result")
Send = Callable[[list[Json]], Awaitable[None]]

# The engine halves a batch that finds no room, and gives up if that cuts a draft in two.
_OVERFLOW = re.compile("Context size has been exceeded|speculative batch index")
_OVERFLOW_RETRIES = 2
_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra")


async def call_in_turns(context: SharedContext, instance: Instance, path: str, body: Json) -> Any:
    """Unstreamed, so a pause begins it again."""
    body = await _fit_choices(context, instance, path, body)
    with _seat(context, instance, path, body, is_streamed=False) as seat:
        return await _take_turns(seat, lambda: instance.call(path, body), lambda: True)


async def read_in_turns(
    context: SharedContext, instance: Instance, path: str, body: Json, send: Send
) -> None:
    body = await _fit_choices(context, instance, path, body)
    reply = Continuation(path, body)

    async def attempt() -> None:
        async with contextlib.aclosing(instance.stream(path, reply.request())) as batches:
            async for chunks in batches:
                if ready := reply.receive(chunks, seat.may_be_preempted):
                    await send(ready)
                if reply.is_finishing:
                    seat.end_preemption()
                seat.report(reply.prompt_tokens, reply.written)
        if rest := reply.flush():
            await send(rest)

    def pause() -> bool:
        reply.pause()
        seat.report(reply.prompt_tokens, reply.written)
        return reply.can_continue

    with _seat(context, instance, path, body, is_streamed=True) as seat:
        await _take_turns(seat, attempt, pause)


async def _take_turns(
    seat: Reservation, attempt: Callable[[], Awaitable[Result]], pause: Callable[[], bool]
) -> Result:
    """`pause` readies the next attempt, and says whether there can be one."""
    overflows = 0
    while True:
        try:
            async with seat.turn():
                return await attempt()
        except PreemptedError:
            if not pause():
                raise StokerError(
                    "The reply was interrupted for lack of context. Try again."
                ) from None
        except EngineRefusalError as error:
            # Some size was underestimated, as older engines do with images.
            overflows += 1
            if not _OVERFLOW.search(str(error)) or overflows > _OVERFLOW_RETRIES or not pause():
                raise
            seat.run_alone()


async def _fit_choices(context: SharedContext, instance: Instance, path: str, body: Json) -> Json:
    """Choices are written side by side, so each ends at its part of the context."""
    choices = min(slots_needed(body), instance.abilities.slots)
    if choices == 1:
        return body
    room = context.pool.capacity - await _count_prompt(instance, path, body)
    part, limit = max(room // choices - 1, 1), token_limit(body)
    return with_token_limit(body, part) if limit is None or limit > part else body


def _seat(
    context: SharedContext, instance: Instance, path: str, body: Json, is_streamed: bool
) -> AbstractContextManager[Reservation]:
    share = Claim(limit=token_limit(body), choices=slots_needed(body), is_streamed=is_streamed)
    return context.seat(share, lambda: _count_prompt(instance, path, body))


async def _count_prompt(instance: Instance, path: str, body: Json) -> int:
    """0 for a request that the engine will refuse, so that it need not wait to hear so."""
    try:
        if path != CHAT:
            return await instance.count_tokens(list(_pieces([body.get(f) for f in _PROMPT_FIELDS])))
        tokens = await instance.count_chat_tokens(body)
    except StokerError:
        return 0
    return tokens if tokens < instance.abilities.context else 0


def _pieces(prompt: object) -> Iterator[str | int]:
    if isinstance(prompt, dict):
        prompt = prompt.get("text", prompt.get("prompt_string"))
    if isinstance(prompt, list):
        for part in prompt:
            yield from _pieces(part)
    elif isinstance(prompt, str | int):
        yield prompt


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
