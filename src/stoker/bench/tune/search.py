"""Tries one change after another against the best so far, then all of them against the start.

Whether one setup beats another by more than the noise. Time and trials come from a `Rig`.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean, stdev
from typing import Any, Literal, Protocol

from stoker.bench.results import Estimate, t_critical
from stoker.bench.trials import TrialTimeoutError, Work, paired_rounds
from stoker.bench.tune.mix import Rates, TrafficMix
from stoker.errors import StokerError
from stoker.launch.config import Choice

# Strict, as there are many contests and each is looked at after every round.
CONFIDENCE = 0.99
FEWEST_ROUNDS = 3
LEAST_WORK = Work(prompt_tokens=64, reply_tokens=16)
_WORTHWHILE_GAIN = 1.03
_ASSURED_GAIN = 1.01
# A hung engine gets so long to stop before it is killed.
STOP_SECONDS = 3.5


@dataclass(frozen=True)
class Move:
    """One step from a setup: other values for some knobs, or another engine."""

    label: str
    choices: tuple[Choice[Any], ...] = ()
    engine: str = ""
    work: Work = LEAST_WORK
    """The least in which its effect shows."""
    against: str = ""
    """The user's own setting, if it questions one. It is then measured, but never kept."""
    is_return: bool = False
    """Whether it goes back to what stoker would have chosen."""


Setup = tuple[Move, ...]
"""The steps from the starting point."""
Verdict = Literal["faster", "no-gain", "failed", "out-of-time"]


class Rig(Protocol):
    def now(self) -> float: ...

    def moves(self, setup: Setup) -> Iterable[Move]:
        """The likeliest gain first."""

    def expected_seconds(self, setup: Setup, work: Work) -> float: ...

    def longest_seconds(self, work: Work) -> float:
        """A trial that takes longer hangs, or is far too slow to be of use."""

    async def measure(self, setup: Setup, work: Work, seed: int, seconds: float) -> Rates:
        """Raises StokerError if it cannot be planned, fails, or is not sane."""


@dataclass(frozen=True)
class Rules:
    most_rounds: int
    least_rounds: int
    """Before these are run, it is not given up for looking no better."""


@dataclass(frozen=True)
class Run:
    took: float
    rates: Rates | None
    """None if it was stopped for taking too long."""


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    pairs: tuple[tuple[Run, Run], ...] = ()
    """The challenger's run and the holder's."""
    gain: Estimate | None = None
    reason: str = ""


class _OutOfTimeError(Exception):
    pass


async def contest(
    rig: Rig,
    mix: TrafficMix,
    challenger: Setup,
    holder: Setup,
    work: Work,
    rules: Rules,
    deadline: float,
) -> Outcome:
    """Ends as soon as the challenger has won, or no longer looks as if it could."""

    async def run(setup: Setup, number: int) -> Run:
        began, longest = rig.now(), rig.longest_seconds(work)
        seconds = min(longest, deadline - began - STOP_SECONDS)
        if seconds < min(rig.expected_seconds(setup, work), longest):
            raise _OutOfTimeError
        try:
            rates = await rig.measure(setup, work, number, seconds)
        except TrialTimeoutError:
            if seconds < longest:
                raise _OutOfTimeError from None
            if setup is challenger:
                raise
            return Run(seconds, None)
        return Run(rig.now() - began, rates)

    pairs: list[tuple[Run, Run]] = []
    gain = None
    try:
        async for pair in paired_rounds(challenger, holder, run, rules.most_rounds):
            pairs.append(pair)
            gain = _estimate([_gain(mix, *each) for each in pairs])
            if gain.value < _WORTHWHILE_GAIN:
                if len(pairs) >= rules.least_rounds:
                    break
            elif len(pairs) >= FEWEST_ROUNDS and gain.low > _ASSURED_GAIN:
                return Outcome("faster", tuple(pairs), gain)
    except _OutOfTimeError:
        return Outcome("out-of-time", tuple(pairs), gain)
    except StokerError as error:
        return Outcome("failed", tuple(pairs), reason=str(error))
    return Outcome("no-gain", tuple(pairs), gain)


def _gain(mix: TrafficMix, challenger: Run, holder: Run) -> float:
    """Of a holder that had to be stopped, only the least by which it was slower is known."""
    if challenger.rates is None or holder.rates is None:
        return holder.took / challenger.took
    return mix.seconds(holder.rates) / mix.seconds(challenger.rates)


def _estimate(gains: Sequence[float]) -> Estimate:
    """Until there are enough rounds to tell the noise, nothing is ruled out."""
    if len(gains) < FEWEST_ROUNDS:
        return Estimate(geometric_mean(gains), 0, math.inf)
    logs = [math.log(gain) for gain in gains]
    mean = fmean(logs)
    margin = t_critical(len(logs) - 1, CONFIDENCE) * stdev(logs) / math.sqrt(len(logs))
    return Estimate(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


# Most steps end after one round. Where the start is known to be odd, an unlucky one must not do.
_STEP = Rules(most_rounds=8, least_rounds=1)
_RETURN = Rules(most_rounds=12, least_rounds=3)
_CONFIRMATION = Rules(most_rounds=12, least_rounds=4)
_ROUNDS_KEPT_FOR_CONFIRMATION = FEWEST_ROUNDS + 1


@dataclass(frozen=True)
class Step:
    move: Move
    outcome: Outcome

    @property
    def is_taken(self) -> bool:
        return self.outcome.verdict == "faster" and not self.move.against


@dataclass(frozen=True)
class Findings:
    steps: tuple[Step, ...]
    confirmation: Outcome | None
    """None if no step needed it."""

    @property
    def kept(self) -> tuple[Step, ...]:
        return tuple(s for s in self.steps if s.is_taken and (s.move.is_return or self._confirmed))

    @property
    def proofs(self) -> tuple[Outcome, ...]:
        """The comparisons that lead from the start to what is kept."""
        return (*(step.outcome for step in self.kept if step.move.is_return), *self._confirmed)

    @property
    def _confirmed(self) -> tuple[Outcome, ...]:
        outcome = self.confirmation
        return (outcome,) if outcome and outcome.verdict == "faster" else ()


async def search(
    rig: Rig, mix: TrafficMix, deadline: float, on_step: Callable[[Step], None]
) -> Findings:
    """Winners were picked from many for doing well, so only fresh rounds can tell their worth."""
    best: Setup = ()
    steps: dict[str, Step] = {}
    while rig.now() < deadline and (move := _next_move(rig, best, steps)):
        step = steps[move.label] = Step(move, await _try(rig, mix, best, move, deadline))
        on_step(step)
        if step.is_taken:
            best = (*best, move)
    confirmation = None
    if best != (start := _start_of(best)):
        work = _work_for(best)
        confirmation = await contest(rig, mix, best, start, work, _CONFIRMATION, deadline)
    return Findings(tuple(steps.values()), confirmation)


def _next_move(rig: Rig, best: Setup, tried: Container[str]) -> Move | None:
    return next((move for move in rig.moves(best) if move.label not in tried), None)


def _start_of(setup: Setup) -> Setup:
    """The return from a bad start was not picked, and its gain must not vouch for the others."""
    return tuple(move for move in setup if move.is_return)


async def _try(rig: Rig, mix: TrafficMix, best: Setup, move: Move, deadline: float) -> Outcome:
    """A step is not begun unless there is time to win it, and then to confirm it."""
    challenger = (*best, move)
    final = best if move.against else challenger
    if final != (start := _start_of(final)):
        each = _round_seconds(rig, final, start, _work_for(final))
        deadline -= _ROUNDS_KEPT_FOR_CONFIRMATION * each
    if rig.now() + FEWEST_ROUNDS * _round_seconds(rig, challenger, best, move.work) > deadline:
        return Outcome("out-of-time")
    rules = _RETURN if move.is_return else _STEP
    return await contest(rig, mix, challenger, best, move.work, rules, deadline)


def _round_seconds(rig: Rig, ours: Setup, theirs: Setup, work: Work) -> float:
    return rig.expected_seconds(ours, work) + rig.expected_seconds(theirs, work)


def _work_for(setup: Setup) -> Work:
    return replace(
        LEAST_WORK,
        prompt_tokens=max(move.work.prompt_tokens for move in setup),
        reply_tokens=max(move.work.reply_tokens for move in setup),
    )
