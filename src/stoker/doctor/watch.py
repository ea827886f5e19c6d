"""Watches a running model for the doctor: its load, and whether it has become slower.

A server imports this before it starts its engine, so the doctor's rules are imported only in the
threads that apply them.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from weakref import WeakSet

from stoker.engine.log import EngineLog, LoggedPlacement
from stoker.errors import EngineError, StokerError
from stoker.hardware import usable_cpus
from stoker.launch.gather import GPU_LOST
from stoker.notes import Note
from stoker.scheduler.launch import Launch
from stoker.scheduler.launcher import CPU_FALLBACK, GpuRequiredError, fell_back
from stoker.settings import Settings
from stoker.telemetry.timings import Span, TimedReply, TimingStore

log = logging.getLogger("stoker")

_AFTER_LOAD_SECONDS = 2
_SAMPLED_AT_ONCE = 24


class Watch:
    """The scheduler's `Watcher`. Its checks wait for a timer, and run off the event loop."""

    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        engine_log: EngineLog,
        timings: TimingStore,
        on_found: Callable[[str], None],
    ) -> None:
        """`on_found` gets the code of each warning, once."""
        self._settings = settings
        self._name, self._plan = launch.model.name, launch.plan
        self._engine_log = engine_log
        self._timings = timings
        self._on_found = on_found
        self._load_notes = launch.plan.notes
        self._speed_notes: tuple[Note, ...] = ()
        self._announced: set[Note] = set()
        self._sampled = WeakSet[TimedReply]()
        self._last_judged: TimedReply | None = None
        self._is_log_unread = False
        self._timer: asyncio.TimerHandle | None = None
        self._checks: set[asyncio.Task[None]] = set()
        self._checking = asyncio.Lock()
        timings.on_flush = self.catch_up

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._load_notes + self._speed_notes

    async def accept(self, placement: LoggedPlacement) -> None:
        """Only a launch that is known to be slow has its log read before the first request."""
        has_fallen_back = fell_back(self._plan, placement) or GPU_LOST in self._load_notes
        if has_fallen_back or self._is_suspect():
            await self._read_log(has_fallen_back)
        else:
            self._is_log_unread = True
            self._timer = asyncio.get_running_loop().call_later(_AFTER_LOAD_SECONDS, self._begin)
        if has_fallen_back and self._settings.requires_gpu:
            self._on_found(CPU_FALLBACK)
            raise GpuRequiredError(next(n.text for n in self.notes if n.code == CPU_FALLBACK))

    def announce(self) -> None:
        for note in self.notes:
            if note not in self._announced:
                self._announced.add(note)
                level = logging.WARNING if note.severity == "warning" else logging.INFO
                log.log(level, "%s: %s", self._name, note.text)
                if note.severity == "warning":
                    self._on_found(note.code)

    async def catch_up(self) -> None:
        if self._timings.replies:
            await self._begin()

    async def explain_failure(self, error: EngineError) -> str:
        def find_causes() -> tuple[Note | None, str | None]:
            from stoker.doctor.live import cause_of_failure, version_mismatch

            return cause_of_failure(self._plan, self._engine_log), version_mismatch(str(error))

        note, mismatch = await asyncio.to_thread(find_causes)
        if note:
            self._on_found(note.code)
        return "\n".join(filter(None, (note.text if note else None, mismatch, str(error))))

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await asyncio.gather(*self._checks)

    def _is_suspect(self) -> bool:
        lacks_simd = {"AVX", "NEON"}.isdisjoint(self._plan.engine.simd)
        return lacks_simd or self._plan.config.threads > usable_cpus()

    def _begin(self) -> asyncio.Future[None]:
        """Starts a check, which goes on even if whoever waits for it leaves."""
        self._checks.add(check := asyncio.create_task(self._check()))
        check.add_done_callback(self._checks.discard)
        return asyncio.shield(check)

    async def _check(self) -> None:
        async with self._checking:
            try:
                if self._is_log_unread:
                    self._is_log_unread = False
                    await self._read_log(has_fallen_back=False)
                replies = list(self._timings.replies)
                if replies and replies[-1] is not self._last_judged:
                    self._last_judged = replies[-1]
                    spans = list(self._timings.occupancy.spans)
                    self._speed_notes = await asyncio.to_thread(self._judge_speed, replies, spans)
            except (StokerError, OSError) as error:
                log.warning("The speed of %s is not recorded. %s", self._name, error)
            self.announce()

    async def _read_log(self, has_fallen_back: bool) -> None:
        def read() -> list[Note]:
            from stoker.doctor.live import notes_after_load

            return notes_after_load(self._plan, self._engine_log, has_fallen_back)

        found = await asyncio.to_thread(read)
        self._load_notes = (*(note for note in self._load_notes if note != GPU_LOST), *found)

    @cached_property
    def _setup(self) -> dict[str, str]:
        from stoker.doctor.speed import setup_of

        return setup_of(self._plan)

    def _judge_speed(
        self, replies: Sequence[TimedReply], spans: Sequence[Span]
    ) -> tuple[Note, ...]:
        from stoker.doctor.speed import SLOWER, samples_of, verdict, with_sample

        samples = []
        for reply in [each for each in replies[-_SAMPLED_AT_ONCE:] if each not in self._sampled]:
            if (taken := samples_of(reply, replies, spans, self._setup)) is not None:
                self._sampled.add(reply)
                samples += taken
        if samples:
            self._timings.update_samples(lambda old: reduce(with_sample, samples, list(old)))
        if (note := verdict(self._timings.samples, self._setup)) is None:
            return ()
        # While it lasts it keeps its first words, so that whoever has shown it knows it again.
        is_known = any(old.code in (note.code, SLOWER) for old in self._speed_notes)
        return self._speed_notes if is_known else (note,)
