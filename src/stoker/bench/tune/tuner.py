"""One tuning run. Nothing is written before its end, so an interrupted one changes nothing.

What a tuning run found, as it is shown and as `--json` prints it.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import filelock

from stoker.bench.trials import Phase, TrialTimeoutError
from stoker.bench.tune.harness import EngineHarness, Pace, first_pace
from stoker.bench.tune.mix import TrafficMix, mix_of
from stoker.bench.tune.search import STOP_SECONDS, Findings, Outcome, Step, Verdict, search
from stoker.bench.tune.setups import Asked, SetupPlanner
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.errors import StokerError
from stoker.launch.flags import read_flags
from stoker.launch.gather import engine_for
from stoker.launch.profiles import BetterEngine, Profiles, TunedValue
from stoker.launch.render import as_option
from stoker.launch.tuning import by_knob
from stoker.models.store import Store
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings
from stoker.telemetry.timings import recorded_replies


@dataclass(frozen=True)
class Comparison:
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
    def of(cls, candidate: str, outcome: Outcome) -> "Comparison":
        gain = outcome.gain
        return cls(
            candidate,
            outcome.verdict,
            len(outcome.pairs),
            gain.value if gain else None,
            (gain.low, gain.high) if gain and math.isfinite(gain.high) else None,
            any(holder.rates is None for _, holder in outcome.pairs),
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
class Report:
    model: str
    engine: str
    """The one that the model runs on from now."""
    budget: float
    seconds: float
    mix: TrafficMix
    candidates: list[Comparison]
    confirmation: Comparison | None
    changes: list[str]
    gain: float
    """Of all the changes together, for a typical request."""
    before: dict[Phase, float]
    """Tokens a second. Empty if the start had to be stopped every time, and `gain` is a floor."""
    after: dict[Phase, float]
    notes: list[Note]


def median_rates(outcome: Outcome, side: int) -> dict[Phase, float]:
    measured = [rates for pair in outcome.pairs if (rates := pair[side].rates)]
    phases = measured[0] if measured else ()
    return {phase: median(rates[phase] for rates in measured) for phase in phases}


def notes_on(findings: Findings, model: str, stored: set[str]) -> Iterator[Note]:
    advised = (s for s in findings.steps if s.move.against and s.outcome.verdict == "faster")
    best = {s.move.against: s for s in sorted(advised, key=lambda step: gain_of(step.outcome))}
    for setting, step in best.items():
        times = Comparison.of("", step.outcome).times
        remedy = "Change or remove it where you set it."
        if setting in stored:
            remedy = f"`stoker tune {model} --overrule` replaces it."
        text = f"Your {setting} is kept, but {step.move.label} measured {times} as fast. {remedy}"
        yield Note("setting-slower", text, "warning")
    outcomes = [*(step.outcome for step in findings.steps), findings.confirmation]
    if count := sum(outcome.verdict == "out-of-time" for outcome in outcomes if outcome):
        text = f"The budget left {count} comparison{'s' * (count != 1)} undecided. Raise --budget."
        yield Note("budget-spent", text)


def gain_of(outcome: Outcome) -> float:
    return outcome.gain.value if outcome.gain else 1


@dataclass(frozen=True)
class Budget:
    began: float
    """On `time.monotonic`."""
    seconds: float

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began


def tune(
    asked: Asked, in_use: Engine, budget: Budget, on_progress: OnProgress, *, overrules: bool
) -> Report:
    model, settings = asked.model, asked.settings
    with _only_tuner(settings):
        mix, notes = _mix(asked)
        profiles = Profiles(model, settings)
        needed, _ = engine_for(model, in_use, settings)
        start = profiles.better_engine(profiles.load(needed)) or needed
        setups = SetupPlanner(asked, start, _installed(asked), overrules=overrules)
        first, findings = asyncio.run(_measure(setups, mix, settings, budget, on_progress))
        engine = setups.launch(tuple(step.move for step in findings.kept)).engine
        _store(findings.kept, profiles, needed, engine)
        if overrules:
            notes += _remove_beaten_settings(findings.kept, asked)
    before = after = dict(first.sample.rates)
    confirmation, proofs = findings.confirmation, findings.proofs
    if proofs:
        before, after = median_rates(proofs[0], side=1), median_rates(proofs[-1], side=0)
    return Report(
        model.name,
        engine.name,
        budget.seconds,
        budget.spent,
        mix,
        [Comparison.of(step.move.label, step.outcome) for step in findings.steps],
        Comparison.of("all changes", confirmation) if confirmation else None,
        [step.move.label for step in findings.kept],
        math.prod(map(gain_of, proofs)),
        before,
        after,
        [*notes, *notes_on(findings, model.name, asked.stored_words)],
    )


@contextlib.contextmanager
def _only_tuner(settings: Settings) -> Iterator[None]:
    settings.paths.cache.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(settings.paths.cache / "tune.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise StokerError(
            "Another `stoker tune` is running, and each would spoil the other's timings. "
            "Wait for it to end."
        ) from None
    with held:
        yield


def _mix(asked: Asked) -> tuple[TrafficMix, list[Note]]:
    try:
        return mix_of(recorded_replies(asked.settings.paths, asked.model)), []
    except StokerError as error:
        return TrafficMix(), [
            Note("traffic-unreadable", f"The default mix was used. {error}", "warning")
        ]


def _installed(asked: Asked) -> dict[str, Engine]:
    """Those that work and can read the model, each program once."""
    engines, found = Engines(asked.settings), dict[str, Engine]()
    for name in engines.names():
        with contextlib.suppress(StokerError, OSError):
            engine = engines.get(name)
            if engine_for(asked.model, engine, asked.settings)[0] is engine:
                found.setdefault(engine.identity, engine)
    return {engine.name: engine for engine in found.values()}


async def _measure(
    setups: SetupPlanner,
    mix: TrafficMix,
    settings: Settings,
    budget: Budget,
    on_progress: OnProgress,
) -> tuple[Pace, Findings]:
    def on_step(step: Step) -> None:
        summary = Comparison.of(step.move.label, step.outcome).summary
        on_progress(Progress(f"{step.move.label}: {summary}"))

    ticking, logs = asyncio.create_task(_tick(budget, on_progress)), settings.paths.logs
    try:
        left = max(budget.seconds - budget.spent - STOP_SECONDS, 0)
        try:
            first = await first_pace(setups.usual, mix, logs, left)
        except TrialTimeoutError:
            raise StokerError(
                f"Not even one trial ended within the budget of {budget.seconds:g} s, so nothing "
                "was changed. Raise --budget."
            ) from None
        rig = EngineHarness(setups, mix, logs, first, budget.seconds)
        return first, await search(rig, mix, budget.began + budget.seconds, on_step)
    finally:
        ticking.cancel()


async def _tick(budget: Budget, on_progress: OnProgress) -> None:
    while True:
        on_progress(Progress("Seconds used", int(budget.spent), round(budget.seconds), "steps"))
        await asyncio.sleep(1)


def _store(kept: Sequence[Step], profiles: Profiles, in_use: Engine, best: Engine) -> None:
    """The better engine's profile is written first, as the other one points to it."""
    if not kept:
        return
    profile, flags = profiles.load(best), read_flags(best.help)
    found = (
        TunedValue(option.flag, option.values, gain_of(step.outcome))
        for step in kept
        for option in map(as_option, step.move.choices)
    )
    values = {flags.spellings(value.flag): value for value in (*profile.values, *found)}
    switches = [step for step in kept if step.move.engine]
    onward = None if switches else profile.better_engine
    profiles.save(best, replace(profile, values=tuple(values.values()), better_engine=onward))
    if switches and best.identity != in_use.identity:
        gain = math.prod(gain_of(step.outcome) for step in switches)
        better = BetterEngine(best.name, best.identity, gain)
        profiles.save(in_use, replace(profiles.load(in_use), better_engine=better))


def _remove_beaten_settings(kept: Sequence[Step], asked: Asked) -> list[Note]:
    beaten = by_knob(choice for step in kept for choice in step.move.choices)
    if not (changes := asked.removals(beaten)):
        return []
    Store(asked.settings.paths).change_settings(asked.model.name, changes, reset=False)
    old = ", ".join(f"{key}={asked.model.settings[key]}" for key in changes)
    return [Note("setting-overruled", f"Tuned values have replaced {old} in the model's settings.")]
