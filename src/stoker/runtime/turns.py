"""One prompt's turns in a shared context: waiting, running, and going on after a pause."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from stoker.errors import StokerError
from stoker.runtime.continuation import Continuation
from stoker.runtime.instance import CHAT, EngineRefusalError, Instance, Json
from stoker.runtime.pool import Share
from stoker.runtime.request_shape import (
    slots_needed,
    token_limit,
    with_token_limit,
)
from stoker.runtime.shared_context import PausedError, Seat, SharedContext

Result = TypeVar("Result")
Send = Callable[[list[Json]], Awaitable[None]]

# The engine halves a batch that finds no room, and gives up if that cuts a draft in two.
_OVERFLOW = re.compile("Context size has been exceeded|speculative batch index")
_OVERFLOW_RETRIES = 2
_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra")


async def call_in_turns(context: SharedContext, instance: Instance, path: str, body: Json) -> Any:
    """Unstreamed, so a pause begins it again."""
    body = await _fit_choices(context, instance, path, body)
    with _seat(context, instance, path, body, is_watched=False) as seat:
        return await _take_turns(seat, lambda: instance.call(path, body), lambda: True)


async def read_in_turns(
    context: SharedContext, instance: Instance, path: str, body: Json, send: Send
) -> None:
    body = await _fit_choices(context, instance, path, body)
    reply = Continuation(path, body)

    async def attempt() -> None:
        async with contextlib.aclosing(instance.stream(path, reply.request())) as batches:
            async for chunks in batches:
                if ready := reply.receive(chunks, seat.may_be_paused):
                    await send(ready)
                if reply.is_finishing:
                    seat.finish_turn()
                seat.report(reply.prompt_tokens, reply.written)
        if rest := reply.flush():
            await send(rest)

    def pause() -> bool:
        reply.pause()
        seat.report(reply.prompt_tokens, reply.written)
        return reply.can_continue

    with _seat(context, instance, path, body, is_watched=True) as seat:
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
    context: SharedContext, instance: Instance, path: str, body: Json, is_watched: bool
) -> AbstractContextManager[Seat]:
    share = Share(limit=token_limit(body), choices=slots_needed(body), is_watched=is_watched)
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
