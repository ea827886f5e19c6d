"""Runs one request on the engine, taking turns with others where the slots share a KV cache.

There, a request waits until the cache has room for it, and may be preempted when another one
grows. It then waits again, and goes on from the text that it had written.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager, aclosing
from itertools import count
from typing import Any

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

_OVERFLOW_RETRIES = 2
_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra")


async def generate(lease: Lease, path: str, body: Json) -> Batches[Chunk]:
    """Yields the chunks of a streamed reply as they arrive."""
    writes_nothing, meter = token_limit(body) == 0, lease.meter(body)
    shows_timings = body.get("timings_per_token")
    body = body | {"timings_per_token": True}
    if lease.instance.shared_context is None:
        batches = lease.stream(path, body)
    elif slots_needed(body) == 1:
        batches = _stream_in_turns(lease, path, split_prompts(body)[0])
    else:
        batches = _stream_several(lease, path, split_prompts(body))
    async with aclosing(batches):
        async for chunks in batches:
            for chunk in chunks:
                if not (shows_timings or chunk.is_last):
                    chunk.raw.pop("timings", None)
            try:
                yield list(map(quirks.without_text, chunks)) if writes_nothing else chunks
            finally:  # The client has its tokens before they are counted.
                meter.see(chunks)


async def _stream_in_turns(lease: Lease, path: str, body: Json) -> Batches[Chunk]:
    """Streams the reply to one prompt once it has room, and again after each preemption.

    The engine goes on while this waits at a `yield`, so its reader must not keep it there for long.
    """
    body = await _fit_choices(lease.instance, path, body)
    continuation, overflows = Continuation(path, body), count(1)
    with _reserve(lease, path, body, is_streamed=True) as reservation:
        while True:
            await reservation.wait_for_room()
            try:
                async with aclosing(lease.stream(path, continuation.request())) as batches:
                    while chunks := await _next(batches, reservation, continuation.is_finishing):
                        if ready := continuation.receive(chunks, reservation.may_be_preempted):
                            yield ready
                        reservation.report(continuation.prompt_tokens, continuation.written)
                break
            except (PreemptedError, EngineRefusalError) as error:
                continuation.pause()
                _prepare_retry(reservation, error, overflows, continuation.can_continue)
                reservation.report(continuation.prompt_tokens, continuation.written)
    if rest := continuation.flush():
        yield rest


def _next(
    batches: Batches[Chunk], reservation: Reservation, is_finishing: bool
) -> Awaitable[list[Chunk] | None]:
    """After the last token, a preemption would free nothing."""
    batch = anext(batches, None)
    return batch if is_finishing else reservation.unless_preempted(batch)


async def _stream_several(lease: Lease, path: str, bodies: list[Json]) -> Batches[Chunk]:
    """Streams several choices, or several prompts, which take turns as if each were a request.

    Tasks read them, since the others go on growing while the reader checks one that has ended.
    """
    choices, waiting = choice_count(bodies[0]), enumerate(bodies)
    queue, identity = asyncio.Queue[list[Chunk] | None](), Json()

    def as_part(number: int, raw: Json) -> Chunk:
        raw |= {key: identity.setdefault(key, raw[key]) for key in raw.keys() & {"id", "created"}}
        for part in raw.get("choices", [raw]):
            part["index"] = number * choices + part.get("index", 0)
        return Chunk.of(raw)

    async def work() -> None:
        for number, body in waiting:
            async with aclosing(_stream_in_turns(lease, path, body)) as batches:
                async for chunks in batches:
                    queue.put_nowait([as_part(number, chunk.raw) for chunk in chunks])

    at_once = max(lease.instance.abilities.slots // choices, 1)
    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    outcome = asyncio.gather(*workers)
    outcome.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while chunks := await queue.get():
            yield chunks
        outcome.result()
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(outcome, *workers, return_exceptions=True)


async def generate_whole(lease: Lease, path: str, body: Json) -> Any:
    """Returns one of the few replies that cannot be streamed."""
    is_shared = lease.instance.shared_context is not None
    reply = await (_call_in_turns(lease, path, body) if is_shared else lease.call(path, body))
    lease.meter(body).see_whole(reply)
    return quirks.without_echo(reply, body) if path == CHAT else reply


async def _call_in_turns(lease: Lease, path: str, body: Json) -> Any:
    """Calls the engine once there is room. A preemption begins the reply again."""
    body, overflows = await _fit_choices(lease.instance, path, body), count(1)
    with _reserve(lease, path, body, is_streamed=False) as reservation:
        while True:
            await reservation.wait_for_room()
            try:
                return await reservation.unless_preempted(lease.call(path, body))
            except (PreemptedError, EngineRefusalError) as error:
                _prepare_retry(reservation, error, overflows, can_continue=True)


def _prepare_retry(
    reservation: Reservation, error: Exception, overflows: Iterator[int], can_continue: bool
) -> None:
    """Raises unless the attempt only lacked room, and the reply can go on in another."""
    if isinstance(error, PreemptedError):
        if not can_continue:
            raise StokerError("The reply was interrupted for lack of context. Try again.") from None
        return
    is_full = quirks.CACHE_FULL.search(str(error))
    if not (is_full and can_continue and next(overflows) <= _OVERFLOW_RETRIES):
        raise error
    reservation.run_alone()  # Some size was underestimated, as older engines do with images.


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
