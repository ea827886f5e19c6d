"""Shares one KV cache between requests that run side by side.

When slots share one cache, the engine fails every running request once they fill it together.
So each request claims what it holds and a little more, and the youngest is preempted in time.
Requests start in order of age and are preempted in the reverse, so the oldest never is.

`Pool` decides, with no I/O and no clock. `SharedContext` drives it: it counts prompts when they
matter, and starts and interrupts requests through their `Reservation`.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from stoker.telemetry.requests import RequestRecord

Result = TypeVar("Result")

# A draft holds its cells while it is verified, and a step that accepts it fills them all.
_DRAFTS_AHEAD = 3


@dataclass(eq=False)
class Claim:
    """What one request holds of the cache, and may come to hold."""

    prompt_tokens: int | None = None
    """None until counted."""
    generated: int = 0
    limit: int | None = None
    """The most tokens of reply that the caller allows."""
    choices: int = 1
    runs_alone: bool = False
    is_streamed: bool = True
    """Without reports of its progress, all that it may generate is reserved from the start."""
    is_running: bool = False


class Pool:
    """Decides which claims run, so that together they fit in `capacity` cells."""

    def __init__(self, capacity: int, longest_draft: int = 0) -> None:
        self.capacity = capacity
        self.claims: list[Claim] = []
        """Oldest first."""
        # The margin covers what the engine generates between a report and a preemption.
        drafted = _DRAFTS_AHEAD * longest_draft
        self._margin = min(64, capacity // 16) + drafted
        self._bounded_reply = min(256, capacity // 8) + drafted

    def balance(self) -> list[Claim]:
        """Starts and preempts claims, and returns those that changed."""
        running = [claim for claim in self.claims if claim.is_running]
        changed = []
        while len(running) > 1 and not self._fits(running, self._margin):
            changed.append(running.pop())
        for claim in [] if changed else [s for s in self.claims if not s.is_running]:
            if running and not self._fits([*running, claim], self._bounded_reply):
                break
            running.append(claim)
            changed.append(claim)
        for claim in changed:
            claim.is_running = not claim.is_running
        return changed

    def is_safe(self, claim: Claim) -> bool:
        """Whether it will never be preempted, whatever it and the older ones generate."""
        with_older = self.claims[: self.claims.index(claim) + 1]
        return len(with_older) == 1 or self._fits(with_older, self.capacity)

    def _fits(self, claims: list[Claim], ahead: int) -> bool:
        return sum(self._cells(claim, ahead) for claim in claims) <= self.capacity

    def _cells(self, claim: Claim, ahead: int) -> int:
        if claim.prompt_tokens is None or claim.runs_alone:
            return self.capacity + 1
        reply = claim.generated + (ahead if claim.is_streamed else self.capacity)
        if claim.limit is not None:
            reply = min(reply, claim.limit)
        return claim.prompt_tokens + claim.choices * reply


class PreemptedError(Exception):
    """The pool needed the room. The request is scheduled again later."""


class SharedContext:
    """Keeps each request's reservation in step with what the pool decides."""

    def __init__(self, capacity: int, longest_draft: int = 0) -> None:
        self.pool = Pool(capacity, longest_draft)
        self._reservations: dict[Claim, Reservation] = {}

    @contextlib.contextmanager
    def reserve(
        self,
        claim: Claim,
        count_prompt: Callable[[], Awaitable[int]],
        record: RequestRecord,
    ) -> Iterator["Reservation"]:
        reservation = self._reservations[claim] = Reservation(self, claim, count_prompt, record)
        self.pool.claims.append(claim)
        try:
            self.balance()
            yield reservation
        finally:
            reservation.close()
            del self._reservations[claim]
            self.pool.claims.remove(claim)
            self.balance()

    def balance(self) -> None:
        # A request that is alone needs no count, which keeps that off its way to the first token.
        if len(self._reservations) > 1:
            for reservation in self._reservations.values():
                reservation.begin_counting()
        for claim in self.pool.balance():
            self._reservations[claim].follow_claim()


class Reservation:
    """One request's handle on its claim."""

    def __init__(
        self,
        context: SharedContext,
        claim: Claim,
        count_prompt: Callable[[], Awaitable[int]],
        record: RequestRecord,
    ) -> None:
        self._record = record
        self._context = context
        self._claim = claim
        self._count_prompt = count_prompt
        self._counting: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._interrupt: asyncio.Timeout | None = None

    @property
    def may_be_preempted(self) -> bool:
        return not self._context.pool.is_safe(self._claim)

    async def wait_for_room(self) -> None:
        while not self._claim.is_running:
            with self._record.waiting():
                await self._started.wait()

    async def unless_preempted(self, work: Awaitable[Result]) -> Result:
        """Awaits the work, or cancels it and raises PreemptedError once the claim has no room."""
        try:
            async with asyncio.timeout(None if self._claim.is_running else 0) as self._interrupt:
                return await work
        except TimeoutError:
            raise PreemptedError from None
        finally:
            self._interrupt = None

    def report(self, prompt_tokens: int | None, generated: int) -> None:
        if prompt_tokens is not None:
            self._claim.prompt_tokens = prompt_tokens
        self._claim.generated = generated
        self._context.balance()

    def run_alone(self) -> None:
        """Claims the whole cache, for a request whose size was underestimated."""
        self._claim.runs_alone = True
        self._context.balance()

    def begin_counting(self) -> None:
        if self._claim.prompt_tokens is None and self._counting is None:
            self._counting = asyncio.create_task(self._count())

    def follow_claim(self) -> None:
        if self._claim.is_running:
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
        if self._claim.prompt_tokens is None:
            self.report(tokens, self._claim.generated)

    def _interrupt_at(self, when: float | None) -> None:
        if self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(when)
