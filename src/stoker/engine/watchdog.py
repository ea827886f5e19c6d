"""Tells a hung engine from a slow one.

Silence proves nothing: a prefill can be silent for an hour. But a slow engine uses the CPU or the
disk, and one that waits for a GPU or for remote workers still answers /health. One that spins uses
the CPU too, but finishes no batch in the time that the largest could take. Time is counted in
checks, not read from a clock, so that a pause of the whole machine is not held against the engine.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass

_CHECK_SECONDS = 5
_FROZEN_CHECKS = 3
# Its HTTP threads use a little even when nothing else runs, and the system counts in ticks.
_IDLE_CPU_SHARE = 0.01
_TICK_SECONDS = 0.016


@dataclass(frozen=True)
class ProcessUsage:
    """What an engine has used of the machine, with the children of a wrapper script."""

    resident_bytes: int = 0
    mapped_bytes: int = 0
    """Those of the resident bytes that are files."""
    cpu_seconds: float = 0
    disk_bytes: int = 0
    """Read and written. macOS does not tell, nor does every container."""


def usage_of(pid: int) -> ProcessUsage:
    import psutil

    try:
        leader = psutil.Process(pid)
        wanted = {"memory_info", "cpu_times", "io_counters"} & set(dir(leader))
        family = [each.as_dict(list(wanted)) for each in (leader, *leader.children(recursive=True))]
    except psutil.Error:
        return ProcessUsage()

    def total(group: str, *names: str) -> float:
        return float(sum(getattr(each.get(group), name, 0) for each in family for name in names))

    return ProcessUsage(
        round(total("memory_info", "rss")),
        round(total("memory_info", "shared")),
        total("cpu_times", "user", "system"),
        round(total("io_counters", "read_bytes", "write_bytes")),
    )


class Watchdog:
    """Checks an engine during and soon after requests, so an idle server never wakes for it."""

    def __init__(
        self,
        pid: int,
        patience_seconds: float,
        is_healthy: Callable[[], Awaitable[bool]],
        count_batches: Callable[[], Coroutine[None, None, object]],
        on_hung: Callable[[str], None],
    ) -> None:
        """`on_hung` gets the symptom, as a predicate of "the engine"."""
        self.longest_batch: Callable[[], float] = lambda: math.inf
        """The seconds that one batch may take. Whoever knows the model sets it."""
        self._pid = pid
        self._patience = patience_seconds
        self._interval = min(_CHECK_SECONDS, patience_seconds / _FROZEN_CHECKS)
        self._is_healthy = is_healthy
        self._count_batches = count_batches
        self._counting: asyncio.Task[object] | None = None
        self._batches: object = None
        self._on_hung = on_hung
        self._requests: set[object] = set()
        self._overdue: set[object] = set()
        """The requests that were open when the current check began."""
        self._was_asked = self._has_progressed = False
        self._idle_seconds = self._spun_seconds = 0.0
        """Kept between requests, or clients that give up early would hide a hang for ever."""
        self._usage = ProcessUsage()
        self._watching: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """Marks a request to the engine as open for the length of the block."""
        self._requests.add(request := object())
        self._was_asked = True
        if self._patience < math.inf and (self._watching is None or self._watching.done()):
            self._watching = asyncio.create_task(self._watch())
        try:
            yield
            # A prompt answer may come from an HTTP thread alone, as /tokenize does.
            self._has_progressed |= request in self._overdue
        finally:
            self._requests.remove(request)

    def see_tokens(self) -> None:
        self._has_progressed = True

    def close(self) -> None:
        self._patience = math.inf
        for task in (self._watching, self._counting):
            if task:
                task.cancel()

    async def _watch(self) -> None:
        while self._requests or self._was_asked:
            self._overdue, self._was_asked = set(self._requests), False
            await asyncio.sleep(self._interval)
            if self._has_progressed:
                self._has_progressed, self._idle_seconds, self._spun_seconds = False, 0, 0
            elif symptom := await self._symptom():
                self._on_hung(symptom)
                return

    async def _symptom(self) -> str | None:
        if await self._is_frozen():
            return "neither answered nor ran"
        if self._overdue & self._requests:
            await self._weigh_work()
        if self._idle_seconds >= self._patience:
            return f"did no work on a request for {self._patience:g} s (STOKER_HANG_TIMEOUT)"
        if self._spun_seconds >= self._patience + self.longest_batch():
            return f"ran for {self._spun_seconds:.0f} s without progress (STOKER_HANG_TIMEOUT)"
        return None

    async def _is_frozen(self) -> bool:
        if await self._is_healthy():
            return False
        before = await self._measure()
        for _ in range(_FROZEN_CHECKS):
            await asyncio.sleep(self._interval)
            now = await self._measure()
            if (now.cpu_seconds, now.disk_bytes) != (before.cpu_seconds, before.disk_bytes):
                return False
        return not await self._is_healthy()

    async def _weigh_work(self) -> None:
        before, self._usage = self._usage, await self._measure()
        cpu_seconds = self._usage.cpu_seconds - before.cpu_seconds
        if self._has_finished_a_batch() or self._usage.disk_bytes != before.disk_bytes:
            self._idle_seconds = self._spun_seconds = 0
        elif cpu_seconds > self._interval * _IDLE_CPU_SHARE + _TICK_SECONDS:
            # An engine that gets little of the CPU is charged only for what it got.
            self._idle_seconds = 0
            self._spun_seconds += min(cpu_seconds, self._interval)
        else:
            self._idle_seconds += self._interval

    def _has_finished_a_batch(self) -> bool:
        """Goes by the answer to the previous check's question, and asks again."""
        if self._counting and not self._counting.done():
            return False
        before = self._batches
        if self._counting:
            self._batches = self._counting.result() or before
        self._counting = asyncio.create_task(self._count_batches())
        return self._batches != before

    async def _measure(self) -> ProcessUsage:
        return await asyncio.to_thread(usage_of, self._pid)
