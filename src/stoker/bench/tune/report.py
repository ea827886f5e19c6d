"""What a tuning run found, as it is shown and as `--json` prints it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from stoker.bench.trials import Phase
from stoker.bench.tune.mix import Mix
from stoker.bench.tune.search import Findings, Outcome, Verdict
from stoker.notes import Note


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
    mix: Mix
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
