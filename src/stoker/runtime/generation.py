"""Runs a generation on an instance, taking turns with others where they share a context."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from stoker.errors import StokerError
from stoker.runtime.continuation import Continuation, choice_count, is_last, token_limit
from stoker.runtime.instance import CHAT, EngineRefusalError, Instance, Json
from stoker.runtime.pool import Share
from stoker.runtime.quirks import without_echo, without_text
from stoker.runtime.shared_context import PausedError, Seat, SharedContext

Result = TypeVar("Result")

_PING_SECONDS = 15
_OVERFLOW = "Context size has been exceeded"
_OVERFLOW_RETRIES = 2
_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra")


async def generate_whole(instance: Instance, path: str, body: Json) -> Any:
    """For the few replies that cannot be streamed. A pause begins such a reply again."""
    if instance.shared_context is None:
        reply = await instance.call(path, body)
    else:
        with _seat(instance.shared_context, instance, path, body, is_watched=False) as seat:
            reply = await _take_turns(seat, lambda: instance.call(path, body), lambda: True)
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


async def _read(
    instance: Instance, path: str, body: Json, send: Callable[[list[Json]], None]
) -> None:
    if instance.shared_context is None:
        async with contextlib.aclosing(instance.stream(path, body)) as batches:
            async for chunks in batches:
                send(chunks)
        return
    reply = Continuation(path, body)

    async def attempt() -> None:
        async with contextlib.aclosing(instance.stream(path, reply.request())) as batches:
            async for chunks in batches:
                if ready := reply.receive(chunks, seat.may_be_paused):
                    send(ready)
                if reply.is_finishing:
                    seat.finish_turn()
                seat.report(reply.prompt_tokens, reply.written)
        if rest := reply.flush():
            send(rest)

    def pause() -> bool:
        reply.pause()
        seat.report(reply.prompt_tokens, reply.written)
        return reply.can_continue

    with _seat(instance.shared_context, instance, path, body, is_watched=True) as seat:
        await _take_turns(seat, attempt, pause)


async def _take_turns(
    seat: Seat, attempt: Callable[[], Awaitable[Result]], pause: Callable[[], bool]
) -> Result:
    """`pause` readies the next attempt, and says whether there can be one."""
    overflows = 0
    while True:
        try:
            async with seat.turn():
                return await attempt()
        except PausedError:
            if not pause():
                raise StokerError(
                    "The reply was interrupted for lack of context. Try again."
                ) from None
        except EngineRefusalError as error:
            # Some size was underestimated, as older engines do with images.
            overflows += 1
            if _OVERFLOW not in str(error) or overflows > _OVERFLOW_RETRIES or not pause():
                raise
            seat.run_alone()


def _seat(
    context: SharedContext, instance: Instance, path: str, body: Json, is_watched: bool
) -> AbstractContextManager[Seat]:
    share = Share(limit=token_limit(body), choices=choice_count(body), is_watched=is_watched)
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
