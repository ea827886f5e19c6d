"""The notes of one launch. Looking for them waits for a timer, and happens off the event loop.

The doctor's rules on what an engine wrote while it loaded. Everything here blocks.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from stoker.doctor.causes.gpus import GPU_FAILURES
from stoker.doctor.findings import Finding
from stoker.doctor.live import add_simd, add_threads, find_live, read_run, runs_in
from stoker.doctor.rules import FATAL
from stoker.doctor.speed import SLOWER, Reply, SpeedHistory, samples_of
from stoker.engine.log import EngineLog, Placement, read_log
from stoker.engine.probe import startup_output
from stoker.errors import StokerError
from stoker.hardware import usable_cpus
from stoker.launch.gather import GPU_LOST
from stoker.launch.plan import LaunchPlan
from stoker.notes import Note
from stoker.scheduler.launch import Launch
from stoker.scheduler.launcher import CPU_FALLBACK, GpuRequiredError, fell_back, planned_gpus
from stoker.settings import Settings
from stoker.telemetry.timings import KEPT_SPANS, Occupancy, Span

log = logging.getLogger("stoker")

_AFTER_LOAD_SECONDS = 2
_AFTER_REPLY_SECONDS = 10
_SAMPLED_AT_ONCE = 24


class Watch:
    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        engine_log: EngineLog,
        occupancy: Occupancy,
        on_found: Callable[[str], None],
    ) -> None:
        """`on_found` gets the code of each warning, once."""
        self._settings = settings
        self._launch = launch
        self._engine_log = engine_log
        self._occupancy = occupancy
        self._on_found = on_found
        self._history = SpeedHistory(settings, launch)
        self._of_load = launch.plan.notes
        self._of_speed: tuple[Note, ...] = ()
        self._told: set[Note] = set()
        self._replies = deque[Reply](maxlen=KEPT_SPANS)
        self._is_log_unread = self._has_new_replies = False
        self._timer: asyncio.TimerHandle | None = None
        self._looks: set[asyncio.Task[None]] = set()
        self._looking = asyncio.Lock()

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._of_load + self._of_speed

    async def accept(self, placement: Placement) -> None:
        """Only a launch that is known to be slow has its log read before the first request."""
        planned = self._launch.plan
        has_fallen_back = fell_back(planned, placement) or GPU_LOST in self._of_load
        if has_fallen_back or self._is_suspect():
            await self._read_log(has_fallen_back)
        else:
            self._is_log_unread = True
            self._look_in(_AFTER_LOAD_SECONDS)
        if has_fallen_back and self._settings.requires_gpu:
            self._on_found(CPU_FALLBACK)
            raise GpuRequiredError(next(n.text for n in self.notes if n.code == CPU_FALLBACK))

    def announce(self) -> None:
        for note in self.notes:
            if note not in self._told:
                self._told.add(note)
                level = logging.WARNING if note.severity == "warning" else logging.INFO
                log.log(level, "%s: %s", self._launch.model.name, note.text)
                if note.severity == "warning":
                    self._on_found(note.code)

    def record(self, request: Mapping[str, Any], timings: Mapping[str, Any]) -> None:
        # The first prompt pages the weights in, and an image counts as tokens but takes longer.
        times_reading = bool(self._replies) and not self._launch.model.projector
        self._replies.append(Reply.of(request, timings, times_reading))
        self._has_new_replies = True
        self._look_in(_AFTER_REPLY_SECONDS)

    async def catch_up(self) -> None:
        """Brings the notes up to the last reply. Before the first it costs nothing."""
        if self._replies:
            await self._look_now()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self.catch_up()
        await asyncio.gather(*self._looks)

    async def explain_failure(self) -> str:
        """A line with the cause of a failed load, or nothing."""

        note = await asyncio.to_thread(cause_of_failure, self._launch.plan, self._engine_log)
        if note:
            self._on_found(note.code)
        return f"{note.text}\n" if note else ""

    def _is_suspect(self) -> bool:
        planned = self._launch.plan
        lacks_simd = {"AVX", "NEON"}.isdisjoint(planned.engine.simd)
        return lacks_simd or planned.config.threads > usable_cpus()

    def _look_in(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._look_now)

    def _look_now(self) -> asyncio.Future[None]:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._looks.add(look := asyncio.create_task(self._look()))
        look.add_done_callback(self._looks.discard)
        return asyncio.shield(look)

    async def _look(self) -> None:
        async with self._looking:
            try:
                if self._is_log_unread:
                    self._is_log_unread = False
                    await self._read_log(has_fallen_back=False)
                if self._has_new_replies:
                    self._has_new_replies = False
                    await self._judge_speed()
            except (StokerError, OSError, msgspec.ValidationError) as error:
                name = self._launch.model.name
                log.warning("The speed of %s is not recorded. %s", name, error)
            self.announce()

    async def _read_log(self, has_fallen_back: bool) -> None:
        def read() -> list[Note]:

            return notes_after_load(self._launch.plan, self._engine_log, has_fallen_back)

        found = await asyncio.to_thread(read)
        self._of_load = (*(note for note in self._of_load if note != GPU_LOST), *found)

    async def _judge_speed(self) -> None:
        evidence = list(self._replies), list(self._occupancy.spans)
        note = await asyncio.to_thread(self._verdict, *evidence)
        # While it lasts it keeps its first words, so that whoever has shown it knows it again.
        if note is None:
            self._of_speed = ()
        elif all(old.code not in (note.code, SLOWER) for old in self._of_speed):
            self._of_speed = (note,)

    def _verdict(self, replies: Sequence[Reply], spans: Sequence[Span]) -> Note | None:
        samples = []
        for reply in [reply for reply in replies[-_SAMPLED_AT_ONCE:] if not reply.is_sampled]:
            if (taken := samples_of(reply, replies, spans, self._history.setup)) is not None:
                reply.is_sampled = True
                samples += taken
        if samples:
            self._history.add(samples)
        return self._history.verdict()


# The plan's notes that say the same as a finding, and know the reason too.
_SAID_BY_THE_PLAN = {
    "partial-offload": ("partial-offload", CPU_FALLBACK),
    "graph-splits": ("partial-offload", CPU_FALLBACK),
}


def examine(planned: LaunchPlan, log: str, file: str) -> list[Finding]:
    """Without what the plan or the advice on the engine has said, such as that no GPU is used."""
    # What a wrapper or a back end prints before the server's banner can look like an earlier run.
    runs = runs_in(log, file)
    run = runs[-1]
    engine = planned.engine
    if engine.simd:  # At its usual level, the log does not show it.
        add_simd(run, engine)
    elif run.simd is None:
        run.simd = read_run(startup_output(engine).log, engine.name).simd
    add_threads(run, planned.config.threads, usable_cpus())
    said = {note.code for note in planned.notes}
    expects_gpu = planned_gpus(planned) or GPU_LOST in planned.notes
    return [
        finding
        for finding in find_live(runs)
        if not finding.code.startswith("prompt-")  # stoker reports on prompts itself.
        and said.isdisjoint(_SAID_BY_THE_PLAN.get(finding.code, ()))
        and (expects_gpu or finding.code not in GPU_FAILURES)
    ]


def notes_after_load(planned: LaunchPlan, log: EngineLog, has_fallen_back: bool) -> list[Note]:
    """A fall to the CPU and its cause are one note."""
    findings = _examine_safely(planned, log.startup(), log)
    if not has_fallen_back:
        return list(map(_as_note, findings))
    causes = [finding for finding in findings if finding.code in GPU_FAILURES]
    others = [f for f in findings if f not in causes and f.code not in _SAID_BY_THE_PLAN]
    return [_fallback(planned, causes, log), *map(_as_note, others)]


def cause_of_failure(planned: LaunchPlan, log: EngineLog) -> Note | None:
    findings = _examine_safely(planned, read_log(log.path), log)
    return next((_as_note(f) for f in findings if f.code in FATAL), None)


def _examine_safely(planned: LaunchPlan, text: str, log: EngineLog) -> list[Finding]:
    """Findings are advice, so a rule that breaks on a log must not fail the load or a request."""
    try:
        return examine(planned, text, str(log.path))
    except Exception as error:
        logging.getLogger("stoker").warning("The doctor could not read %s: %r", log.path, error)
        return []


def _as_note(finding: Finding) -> Note:
    return Note(finding.code, f"{finding.summary} {finding.fix}", "warning")


def _fallback(planned: LaunchPlan, causes: Sequence[Finding], log: EngineLog) -> Note:
    wanted = ", ".join(planned_gpus(planned)) or "a GPU"
    cause = _as_note(causes[0]).text if causes else "`stoker doctor` checks the GPU and its driver."
    text = (
        f"The model was meant for {wanted}, but the engine put it on the CPU, which is many times "
        f"slower. {cause} The engine's log is {log.path}"
    )
    return Note(CPU_FALLBACK, text, "warning")
