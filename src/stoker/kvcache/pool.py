"""Shares one context between requests that run side by side. No I/O and no clock.

When slots share one cache, the engine fails every running request once they fill it together.
So each request reserves what it holds and a little more, and the youngest makes way in time.
Requests start in order of age and pause in the reverse, so the oldest is never paused.

Drives a `Pool`: counts prompts when they matter, and starts and interrupts their requests.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass

from stoker.telemetry.requests import RequestRecord, current_request

# A draft holds its cells while it is verified, and a step that accepts it writes them all.
_DRAFTS_AHEAD = 3


@dataclass(eq=False)
class Claim:
    prompt_tokens: int | None = None
    """None until counted."""
    written: int = 0
    limit: int | None = None
    """The most tokens of reply that the caller allows."""
    choices: int = 1
    runs_alone: bool = False
    is_streamed: bool = True
    """Without reports of its progress, all that it may write is reserved from the start."""
    is_running: bool = False


class Pool:
    def __init__(self, capacity: int, longest_draft: int = 0) -> None:
        self.capacity = capacity
        self.shares: list[Claim] = []
        """Oldest first."""
        # The margin covers what the engine writes between a report and a pause taking effect.
        drafted = _DRAFTS_AHEAD * longest_draft
        self._margin = min(64, capacity // 16) + drafted
        self._bounded_reply = min(256, capacity // 8) + drafted

    def balance(self) -> list[Claim]:
        """Starts and pauses shares, and returns those that changed."""
        running = [share for share in self.shares if share.is_running]
        changed = []
        while len(running) > 1 and not self._fits(running, self._margin):
            changed.append(running.pop())
        for share in [] if changed else [s for s in self.shares if not s.is_running]:
            if running and not self._fits([*running, share], self._bounded_reply):
                break
            running.append(share)
            changed.append(share)
        for share in changed:
            share.is_running = not share.is_running
        return changed

    def is_safe(self, share: Claim) -> bool:
        """It will never be paused, whatever it and the older ones write."""
        with_older = self.shares[: self.shares.index(share) + 1]
        return len(with_older) == 1 or self._fits(with_older, self.capacity)

    def _fits(self, shares: list[Claim], ahead: int) -> bool:
        return sum(self._reservation(share, ahead) for share in shares) <= self.capacity

    def _reservation(self, share: Claim, ahead: int) -> int:
        if share.prompt_tokens is None or share.runs_alone:
            return self.capacity + 1
        reply = share.written + (ahead if share.is_streamed else self.capacity)
        if share.limit is not None:
            reply = min(reply, share.limit)
        return share.prompt_tokens + share.choices * reply


class PreemptedError(Exception):
    """The pool needed the room. The request gets another turn."""


class SharedContext:
    def __init__(self, capacity: int, longest_draft: int = 0) -> None:
        self.pool = Pool(capacity, longest_draft)
        self._seats: dict[Claim, Reservation] = {}

    @contextlib.contextmanager
    def seat(
        self,
        share: Claim,
        count_prompt: Callable[[], Awaitable[int]],
        record: RequestRecord | None = None,
    ) -> Iterator["Reservation"]:
        seat = self._seats[share] = Reservation(
            self, share, count_prompt, record or current_request()
        )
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


class Reservation:
    def __init__(
        self,
        context: SharedContext,
        share: Claim,
        count_prompt: Callable[[], Awaitable[int]],
        record: RequestRecord,
    ) -> None:
        self._record = record
        self._context = context
        self._share = share
        self._count_prompt = count_prompt
        self._counting: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._interrupt: asyncio.Timeout | None = None

    @property
    def may_be_preempted(self) -> bool:
        return not self._context.pool.is_safe(self._share)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits for room, then runs the block until it ends or raises PreemptedError."""
        while not self._share.is_running:
            with self._record.waiting():
                await self._started.wait()
        try:
            async with asyncio.timeout(None) as self._interrupt:
                yield
        except TimeoutError:
            raise PreemptedError from None
        finally:
            self._interrupt = None

    def end_preemption(self) -> None:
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
