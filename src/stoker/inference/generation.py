"""Runs one request on the engine, taking turns with others where the slots share a KV cache.

There, a request waits until the cache has room for it, and may be preempted when another one
grows. It then waits again, and goes on from the text that it had written. Preemption cancels a
task, so a task of its own reads the engine (`_run_prompt`), and hands the chunks on in a queue.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, aclosing
from functools import partial
from typing import Any, TypeVar

from stoker.engine import quirks
from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import (
    CHAT,
    Chunk,
    Json,
    choice_count,
    slots_needed,
    split_prompts,
    token_limit,
    with_token_limit,
)
from stoker.errors import StokerError
from stoker.inference.continuation import Continuation
from stoker.inference.events import Batches
from stoker.kvcache.pool import Claim, PreemptedError, Reservation
from stoker.scheduler.instance import Instance
from stoker.scheduler.lease import Lease

Result = TypeVar("Result")
_Emit = Callable[[list[Chunk]], None]
_OVERFLOW_RETRIES = 2
_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra")


async def generate(lease: Lease, path: str, body: Json) -> Batches[Chunk]:
    """Yields the chunks of a streamed reply as they arrive."""
    writes_nothing, meter = token_limit(body) == 0, lease.meter(body)
    shows_timings = body.get("timings_per_token")
    body = body | {"timings_per_token": True}
    is_shared = lease.instance.shared_context is not None
    batches = _stream_in_turns(lease, path, body) if is_shared else lease.stream(path, body)
    async with aclosing(batches):
        async for chunks in batches:
            for chunk in chunks:
                if not (shows_timings or chunk.is_last):
                    chunk.raw.pop("timings", None)
            try:
                yield list(map(quirks.without_text, chunks)) if writes_nothing else chunks
            finally:  # The client has its tokens before they are counted.
                meter.see(chunks)


async def generate_whole(lease: Lease, path: str, body: Json) -> Any:
    """Returns one of the few replies that cannot be streamed. Preemption begins it again."""
    if lease.instance.shared_context is None:
        reply = await lease.call(path, body)
    else:
        fitted = await _fit_choices(lease.instance, path, body)
        with _reserve(lease, path, fitted, is_streamed=False) as reservation:
            reply = await _take_turns(reservation, lambda: lease.call(path, fitted), lambda: True)
    lease.meter(body).see_whole(reply)
    return quirks.without_echo(reply, body) if path == CHAT else reply


async def _stream_in_turns(lease: Lease, path: str, body: Json) -> Batches[Chunk]:
    queue = asyncio.Queue[list[Chunk] | None]()
    bodies = split_prompts(body)
    if len(bodies) == 1:
        reader = asyncio.create_task(_run_prompt(lease, path, bodies[0], queue.put_nowait))
    else:
        reader = asyncio.create_task(_run_prompts(lease, path, bodies, queue.put_nowait))
    reader.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while (chunks := await queue.get()) is not None:
            yield chunks
        reader.result()
    finally:
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)


async def _run_prompt(lease: Lease, path: str, body: Json, emit: _Emit) -> None:
    """Streams one prompt's reply from the lease, again after each preemption, into `emit`."""
    body = await _fit_choices(lease.instance, path, body)
    reply = Continuation(path, body)

    async def attempt() -> None:
        async with aclosing(lease.stream(path, reply.request())) as batches:
            async for chunks in batches:
                if ready := reply.receive(chunks, reservation.may_be_preempted):
                    emit(ready)
                if reply.is_finishing:
                    reservation.end_preemption()
                    await asyncio.sleep(0)  # The client gets the end before the tidying up.
                reservation.report(reply.prompt_tokens, reply.written)
        if rest := reply.flush():
            emit(rest)

    def pause() -> bool:
        reply.pause()
        reservation.report(reply.prompt_tokens, reply.written)
        return reply.can_continue

    with _reserve(lease, path, body, is_streamed=True) as reservation:
        await _take_turns(reservation, attempt, pause)


async def _run_prompts(lease: Lease, path: str, bodies: list[Json], emit: _Emit) -> None:
    """The prompts of one request take their turns as if they were requests of their own."""
    choices, waiting = choice_count(bodies[0]), enumerate(bodies)
    identity: Json = {}

    def emit_as_one(number: int, chunks: list[Chunk]) -> None:
        for raw in (chunk.raw for chunk in chunks):
            raw |= {
                key: identity.setdefault(key, raw[key]) for key in raw.keys() & {"id", "created"}
            }
            for part in raw.get("choices", [raw]):
                part["index"] = number * choices + part.get("index", 0)
        emit([Chunk.of(chunk.raw) for chunk in chunks])

    async def work() -> None:
        for number, body in waiting:
            await _run_prompt(lease, path, body, partial(emit_as_one, number))

    at_once = max(lease.instance.abilities.slots // choices, 1)
    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def _take_turns(
    reservation: Reservation, attempt: Callable[[], Awaitable[Result]], pause: Callable[[], bool]
) -> Result:
    """Tries until an attempt ends. `pause` readies the next, and says whether there can be one."""
    overflows = 0
    while True:
        try:
            async with reservation.scheduled():
                return await attempt()
        except PreemptedError:
            if not pause():
                raise StokerError(
                    "The reply was interrupted for lack of context. Try again."
                ) from None
        except EngineRefusalError as error:
            # Some size was underestimated, as older engines do with images.
            overflows += 1
            is_full = quirks.CACHE_FULL.search(str(error))
            if not is_full or overflows > _OVERFLOW_RETRIES or not pause():
                raise
            reservation.run_alone()


async def _fit_choices(instance: Instance, path: str, body: Json) -> Json:
    """Choices are decoded side by side, so each must end at its part of the context."""
    choices = min(slots_needed(body), instance.abilities.slots)
    if choices == 1 or instance.shared_context is None:
        return body
    room = instance.shared_context.pool.capacity - await _count_prompt(instance, path, body)
    part, limit = max(room // choices - 1, 1), token_limit(body)
    return with_token_limit(body, part) if limit is None or limit > part else body


def _reserve(
    lease: Lease, path: str, body: Json, is_streamed: bool
) -> AbstractContextManager[Reservation]:
    claim = Claim(limit=token_limit(body), choices=slots_needed(body), is_streamed=is_streamed)
    return lease.reserve(claim, lambda: _count_prompt(lease.instance, path, body))


async def _count_prompt(instance: Instance, path: str, body: Json) -> int:
    """Returns 0 for a request that the engine will refuse, so that it need not wait to hear so."""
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
