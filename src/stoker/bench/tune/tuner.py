"""Runs `stoker tune`: searches, stores the profile, and reports.

Nothing is written before the end, so an interrupted run changes nothing.
"""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

from stoker import hardware
from stoker.bench.trials import (
    Phase,
    Rates,
    TrialResult,
    TrialSize,
    TrialTimeoutError,
    run_trial,
    sanity_fault,
)
from stoker.bench.tune.search import (
    LEAST_WORK,
    STOP_SECONDS,
    ABResult,
    SearchResult,
    Setup,
    SetupChange,
    Step,
    TrafficMix,
    Verdict,
    mix_of,
    search,
)
from stoker.bench.tune.setups import SetupPlanner, TuneTarget, candidates
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.errors import EngineError, StokerError
from stoker.files import locked
from stoker.launch.flags import read_flags
from stoker.launch.gather import engine_for
from stoker.launch.plan import LaunchPlan, as_option
from stoker.launch.tuning import BetterEngine, Profiles, TunedValue, by_knob
from stoker.models.store import Store
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings
from stoker.telemetry.timings import recorded_replies

_MOST_WORK = TrialSize(prompt_tokens=8192, reply_tokens=128)
_TRIALS_IN_BUDGET = 150
_LONGEST_WORK_SECONDS = 4
_TIMEOUT_FACTOR = 4
_TIMEOUT_EXTRA_SECONDS = 5


@dataclass(frozen=True)
class TimeBudget:
    began: float
    """The start of the run, by `time.monotonic`."""
    seconds: float

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began


@dataclass(frozen=True)
class CandidateReport:
    """The test of one change. The fields are keys of `--json`."""

    candidate: str
    verdict: Verdict
    rounds: int
    gain: float | None
    """How many times as fast a typical request is."""
    interval: tuple[float, float] | None
    is_lower_bound: bool
    """Whether the other side was so slow that it had to be stopped."""
    reason: str

    @classmethod
    def of(cls, candidate: str, outcome: ABResult) -> "CandidateReport":
        gain = outcome.gain
        return cls(
            candidate,
            outcome.verdict,
            len(outcome.pairs),
            gain.value if gain else None,
            (gain.low, gain.high) if gain and math.isfinite(gain.high) else None,
            any(baseline.rates is None for _, baseline in outcome.pairs),
            outcome.reason,
        )

    @property
    def times(self) -> str:
        return f"{'over ' * self.is_lower_bound}{self.gain:.2f}x" if self.gain else ""

    @property
    def summary(self) -> str:
        rounds = f"{self.times} in {self.rounds} round{'s' * (self.rounds != 1)}"
        summaries: dict[Verdict, str] = {
            "faster": f"faster, {rounds}",
            "no-gain": f"no clear gain, {rounds}",
            "failed": f"dropped. {self.reason}",
            "out-of-time": f"out of time at {rounds}" if self.rounds else "no time to try it",
        }
        return summaries[self.verdict]


@dataclass(frozen=True)
class TuneReport:
    """What a run found. The fields are keys of `--json`."""

    model: str
    engine: str
    """The engine that the model runs on from now on."""
    budget: float
    seconds: float
    mix: TrafficMix
    candidates: list[CandidateReport]
    confirmation: CandidateReport | None
    changes: list[str]
    gain: float
    """How many times as fast all the changes together make a typical request."""
    before: dict[Phase, float]
    """Tokens a second. It is empty if the start always timed out; `gain` is then a lower bound."""
    after: dict[Phase, float]
    notes: list[Note]


@dataclass(frozen=True)
class TrialTiming:
    """A finished trial, from which the duration of others is predicted."""

    sample: TrialResult
    fixed_seconds: float
    """The time for loading, stopping and the fixed prompts, whatever the size of the work."""

    def seconds(self, work: TrialSize) -> float:
        return self.fixed_seconds + _seconds_of(work, self.sample.rates)


class EngineHarness:
    """Runs the search's trials on real engines, sized to the model's speed and to the budget."""

    def __init__(
        self, setups: SetupPlanner, mix: TrafficMix, logs: Path, default: TrialTiming, budget: float
    ) -> None:
        self._setups, self._mix, self._logs, self._default = setups, mix, logs, default
        self._work = _sized(default, mix, setups.default, budget)
        self._timings: dict[Setup, TrialTiming] = {}
        self._stopped: set[Setup] = set()
        cores = hardware.usable_cores()
        self._cpus = cores, _logical_cpus(cores)

    def now(self) -> float:
        return time.monotonic()

    def changes(self, setup: Setup) -> Iterator[SetupChange]:
        shares = self._mix.seconds_by_phase(self._timing(setup).sample.rates)
        found = candidates(self._setups.launch(setup), self._cpus, self._mix, shares)
        return self._setups.changes(setup, found)

    def expected_seconds(self, setup: Setup, work: TrialSize) -> float:
        if setup in self._stopped:
            return self.longest_seconds(work)
        return self._timing(setup).seconds(self._work.at_least(work))

    def longest_seconds(self, work: TrialSize) -> float:
        usual = self._default.seconds(self._work.at_least(work))
        return _TIMEOUT_FACTOR * usual + _TIMEOUT_EXTRA_SECONDS

    async def measure(self, setup: Setup, work: TrialSize, seed: int, seconds: float) -> Rates:
        launch = self._setups.launch(setup)
        try:
            timing = await _timed(launch, self._work.at_least(work), self._logs, seconds, seed)
        except TrialTimeoutError:
            self._stopped.add(setup)
            raise
        self._stopped.discard(setup)
        if setup and (fault := sanity_fault(timing.sample, self._default.sample)):
            raise EngineError(f"Its output is not sane: {fault}.")
        self._timings[setup] = timing
        return timing.sample.rates

    def _timing(self, setup: Setup) -> TrialTiming:
        """Returns the last trial of the setup, or else of the nearest one that it comes from."""
        known = (self._timings.get(setup[:length]) for length in range(len(setup), 0, -1))
        return next(filter(None, known), None) or self._timings.get(setup, self._default)


async def _timed(
    launch: LaunchPlan, work: TrialSize, logs: Path, seconds: float, seed: int
) -> TrialTiming:
    began = time.monotonic()
    sample = await run_trial(launch, work, logs, seconds=seconds, seed=seed)
    return TrialTiming(sample, max(time.monotonic() - began - _seconds_of(work, sample.rates), 0))


def _seconds_of(work: TrialSize, rates: Rates) -> float:
    tokens = {"prefill": work.prompt_tokens, "concurrency": work.clients * work.reply_tokens}
    return sum(tokens.get(phase, work.reply_tokens) / rate for phase, rate in rates.items())


def _sized(default: TrialTiming, mix: TrafficMix, launch: LaunchPlan, budget: float) -> TrialSize:
    """Returns work that is half prefill and half decode, and longer where loading is slow."""
    seconds = max(min(budget / _TRIALS_IN_BUDGET, _LONGEST_WORK_SECONDS), default.fixed_seconds / 2)
    rates, clients = default.sample.rates, _clients(mix, launch)
    per_token = _seconds_of(TrialSize(0, 1, clients), rates)
    prompt = min(seconds / 2 * rates["prefill"], mix.depth, _MOST_WORK.prompt_tokens)
    reply = min(seconds / 2 / per_token, _MOST_WORK.reply_tokens) if per_token else 0
    return TrialSize(
        max(round(prompt), LEAST_WORK.prompt_tokens),
        max(round(reply), LEAST_WORK.reply_tokens),
        clients,
    )


def _clients(mix: TrafficMix, launch: LaunchPlan) -> int:
    return min(mix.clients, launch.slots)


def _logical_cpus(cores: int) -> int:
    """Returns the usable cores' logical CPUs: none beyond an affinity mask or a quota."""
    is_whole_machine = cores == psutil.cpu_count(logical=False)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(allowed or cores, cores) if is_whole_machine else cores


def tune(
    target: TuneTarget,
    in_use: Engine,
    budget: TimeBudget,
    on_progress: OnProgress,
    *,
    overrules: bool,
) -> TuneReport:
    model, settings = target.model, target.settings
    with _only_tuner(settings):
        mix, notes = _mix(target)
        profiles = Profiles(model, settings)
        needed, _ = engine_for(model, in_use, settings)
        start = profiles.better_engine(profiles.load(needed)) or needed
        setups = SetupPlanner(target, start, _installed(target), overrules=overrules)
        first, found = asyncio.run(_measure(setups, mix, settings, budget, on_progress))
        engine = setups.launch(tuple(step.change for step in found.kept)).engine
        _store(found.kept, profiles, needed, engine)
        if overrules:
            notes += _remove_beaten_settings(found.kept, target)
    before = after = dict(first.sample.rates)
    confirmation, evidence = found.confirmation, found.evidence
    if evidence:
        before, after = _median_rates(evidence[0], side=1), _median_rates(evidence[-1], side=0)
    return TuneReport(
        model.name,
        engine.name,
        budget.seconds,
        budget.spent,
        mix,
        [CandidateReport.of(step.change.label, step.outcome) for step in found.steps],
        CandidateReport.of("all changes", confirmation) if confirmation else None,
        [step.change.label for step in found.kept],
        math.prod(map(_gain_of, evidence)),
        before,
        after,
        [*notes, *_notes_on(found, model.name, target.stored_words)],
    )


def _median_rates(outcome: ABResult, side: int) -> dict[Phase, float]:
    measured = [rates for pair in outcome.pairs if (rates := pair[side].rates)]
    phases = measured[0] if measured else ()
    return {phase: median(rates[phase] for rates in measured) for phase in phases}


def _notes_on(found: SearchResult, model: str, stored: set[str]) -> Iterator[Note]:
    advised = (s for s in found.steps if s.change.conflicts_with and s.outcome.verdict == "faster")
    best = {
        s.change.conflicts_with: s for s in sorted(advised, key=lambda step: _gain_of(step.outcome))
    }
    for setting, step in best.items():
        times = CandidateReport.of("", step.outcome).times
        remedy = "Change or remove it where you set it."
        if setting in stored:
            remedy = f"`stoker tune {model} --overrule` replaces it."
        text = f"Your {setting} is kept, but {step.change.label} measured {times} as fast. {remedy}"
        yield Note("setting-slower", text, "warning")
    outcomes = [*(step.outcome for step in found.steps), found.confirmation]
    if count := sum(outcome.verdict == "out-of-time" for outcome in outcomes if outcome):
        text = f"The budget left {count} comparison{'s' * (count != 1)} undecided. Raise --budget."
        yield Note("budget-spent", text)


def _gain_of(outcome: ABResult) -> float:
    return outcome.gain.value if outcome.gain else 1


@contextlib.contextmanager
def _only_tuner(settings: Settings) -> Iterator[None]:
    try:
        held = locked(settings.paths.cache / "tune.lock", timeout=0)
    except TimeoutError:
        raise StokerError(
            "Another `stoker tune` is running, and each would spoil the other's timings. "
            "Wait for it to end."
        ) from None
    with held:
        yield


def _mix(target: TuneTarget) -> tuple[TrafficMix, list[Note]]:
    try:
        return mix_of(recorded_replies(target.settings.paths, target.model)), []
    except StokerError as error:
        return TrafficMix(), [
            Note("traffic-unreadable", f"The default mix was used. {error}", "warning")
        ]


def _installed(target: TuneTarget) -> dict[str, Engine]:
    """Returns the engines that work and can load the model, each program once."""
    engines, found = Engines(target.settings), dict[str, Engine]()
    for name in engines.names():
        with contextlib.suppress(StokerError, OSError):
            engine = engines.get(name)
            if engine_for(target.model, engine, target.settings)[0] is engine:
                found.setdefault(engine.identity, engine)
    return {engine.name: engine for engine in found.values()}


async def _measure(
    setups: SetupPlanner,
    mix: TrafficMix,
    settings: Settings,
    budget: TimeBudget,
    on_progress: OnProgress,
) -> tuple[TrialTiming, SearchResult]:
    def on_step(step: Step) -> None:
        summary = CandidateReport.of(step.change.label, step.outcome).summary
        on_progress(Progress(f"{step.change.label}: {summary}"))

    ticking, logs = asyncio.create_task(_tick(budget, on_progress)), settings.paths.logs
    try:
        left = max(budget.seconds - budget.spent - STOP_SECONDS, 0)
        work = replace(LEAST_WORK, clients=_clients(mix, setups.default))
        try:
            # This trial brings the weights into memory, and gives the reference output.
            first = await _timed(setups.default, work, logs, left, seed=0)
        except TrialTimeoutError:
            raise StokerError(
                f"Not even one trial ended within the budget of {budget.seconds:g} s, so nothing "
                "was changed. Raise --budget."
            ) from None
        harness = EngineHarness(setups, mix, logs, first, budget.seconds)
        return first, await search(harness, mix, budget.began + budget.seconds, on_step)
    finally:
        ticking.cancel()


async def _tick(budget: TimeBudget, on_progress: OnProgress) -> None:
    while True:
        on_progress(Progress("Seconds used", int(budget.spent), round(budget.seconds), "steps"))
        await asyncio.sleep(1)


def _store(kept: Sequence[Step], profiles: Profiles, in_use: Engine, best: Engine) -> None:
    """Saves the kept values. The better engine's profile goes first, as the other points to it."""
    if not kept:
        return
    profile, flags = profiles.load(best), read_flags(best.help)
    found = (
        TunedValue(option.flag, option.values, _gain_of(step.outcome))
        for step in kept
        for option in map(as_option, step.change.choices)
    )
    values = {flags.spellings(value.flag): value for value in (*profile.values, *found)}
    switches = [step for step in kept if step.change.engine]
    onward = None if switches else profile.better_engine
    profiles.save(best, replace(profile, values=tuple(values.values()), better_engine=onward))
    if switches and best.identity != in_use.identity:
        gain = math.prod(_gain_of(step.outcome) for step in switches)
        better = BetterEngine(best.name, best.identity, gain)
        profiles.save(in_use, replace(profiles.load(in_use), better_engine=better))


def _remove_beaten_settings(kept: Sequence[Step], target: TuneTarget) -> list[Note]:
    beaten = by_knob(choice for step in kept for choice in step.change.choices)
    if not (changes := target.removals(beaten)):
        return []
    Store(target.settings.paths).change_settings(target.model.name, changes, reset=False)
    old = ", ".join(f"{key}={target.model.settings[key]}" for key in changes)
    return [Note("setting-overruled", f"Tuned values have replaced {old} in the model's settings.")]
