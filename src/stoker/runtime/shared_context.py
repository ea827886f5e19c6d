"""Drives a `Pool`: counts prompts when they matter, and starts and interrupts their requests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from stoker.runtime.pool import Pool, Share
from stoker.runtime.recording.requests import current_request


class PausedError(Exception):
    """The pool needed the room. The request gets another turn."""


class SharedContext:
    def __init__(self, capacity: int, longest_draft: int = 0) -> None:
        self.pool = Pool(capacity, longest_draft)
        self._seats: dict[Share, Seat] = {}

    @contextlib.contextmanager
    def seat(self, share: Share, count_prompt: Callable[[], Awaitable[int]]) -> Iterator["Seat"]:
        seat = self._seats[share] = Seat(self, share, count_prompt)
        self.pool.shares.append(share)
        try:
            self.balance()
            yield seat
        finally:
            seat.close()
            del self._seats[share]
            self.pool.shares.remove(share)
            self.balance()

    def balance(self) -> None:
        # A request that is alone needs no count, which keeps that off its way to the first token.
        if len(self._seats) > 1:
            for seat in self._seats.values():
                seat.begin_counting()
        for share in self.pool.balance():
            self._seats[share].follow_share()


class Seat:
    def __init__(
        self, context: SharedContext, share: Share, count_prompt: Callable[[], Awaitable[int]]
    ) -> None:
        self._context = context
        self._share = share
        self._count_prompt = count_prompt
        self._counting: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._interrupt: asyncio.Timeout | None = None

    @property
    def may_be_paused(self) -> bool:
        return not self._context.pool.is_safe(self._share)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits for room, then runs the block until it ends or raises PausedError."""
        while not self._share.is_running:
            with current_request().waiting():
                await self._started.wait()
        try:
            async with asyncio.timeout(None) as self._interrupt:
                yield
        except TimeoutError:
            raise PausedError from None
        finally:
            self._interrupt = None

    def finish_turn(self) -> None:
        """The engine has written the last token, so a pause would free nothing."""
        self._interrupt_at(None)
        self._interrupt = None

    def report(self, prompt_tokens: int | None, written: int) -> None:
        if prompt_tokens is not None:
            self._share.prompt_tokens = prompt_tokens
        self._share.written = written
        self._context.balance()

    def run_alone(self) -> None:
        self._share.runs_alone = True
        self._context.balance()

    def begin_counting(self) -> None:
        if self._share.prompt_tokens is None and self._counting is None:
            self._counting = asyncio.create_task(self._count())

    def follow_share(self) -> None:
        if self._share.is_running:
            self._started.set()
            self._interrupt_at(None)
        else:
            self._started.clear()
            self._interrupt_at(0)

    def close(self) -> None:
        if self._counting:
            self._counting.cancel()

    async def _count(self) -> None:
        tokens = await self._count_prompt()
        if self._share.prompt_tokens is None:
            self.report(tokens, self._share.written)

    def _interrupt_at(self, when: float | None) -> None:
        if self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(when)
