"""A greedy search for the setup that most shortens the model's typical request.

It tests one change after another against the best setup so far. It knows nothing of engines or of
the clock: both come from a `Harness`, which tests simulate.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, Protocol

from stoker.bench.compare import MeanEstimate, Thresholds, judge, paired_rounds
from stoker.bench.trials import Phase, Rates, TrialSize, TrialTimeoutError
from stoker.errors import StokerError
from stoker.launch.config import Choice
from stoker.telemetry.timings import Reply

_FEWEST_ROUNDS = 3
# The confidence is high because there are many tests, and each is judged after every round.
_GAIN = Thresholds(least_mean=1.03, least_low=1.01, confidence=0.99, fewest_rounds=_FEWEST_ROUNDS)
LEAST_WORK = TrialSize(prompt_tokens=64, reply_tokens=16)
# A hung engine gets this long to stop before it is killed.
STOP_SECONDS = 3.5
_ROUNDS_KEPT_FOR_CONFIRMATION = _FEWEST_ROUNDS + 1
_FEWEST_REPLIES = 10
_MOST_CLIENTS = 8


@dataclass(frozen=True)
class TrafficMix:
    """The typical request; by default that of a model with little traffic. It is in `--json`."""

    read_tokens: float = 500
    """The tokens that are prefilled, since no cache held them."""
    written_tokens: float = 300
    depth: float = 2000
    """The tokens in the context when decoding begins."""
    repeated_share: float = 0.15
    concurrent_share: float = 0.1
    clients: int = 4
    """How many requests decode at once, when several do."""
    replies: int = 0
    """The number of recorded replies that it is drawn from."""

    def seconds_by_phase(self, rates: Rates) -> dict[Phase, float]:
        """Returns the request's time in each phase that was measured."""
        together = self.written_tokens * self.concurrent_share * ("concurrency" in rates)
        alone = self.written_tokens - together
        tokens: dict[Phase, float] = {
            "prefill": self.read_tokens,
            "decode": alone * (1 - self.repeated_share),
            "repetition": alone * self.repeated_share,
            "concurrency": together,
        }
        return {phase: tokens[phase] / rate for phase, rate in rates.items()}

    def seconds(self, rates: Rates) -> float:
        return sum(self.seconds_by_phase(rates).values())


def mix_of(replies: Sequence[Reply]) -> TrafficMix:
    """Returns the typical request in the recorded replies."""
    if len(replies) < _FEWEST_REPLIES:
        return TrafficMix()
    written = max(sum(reply.written_tokens for reply in replies), 1)
    overlapping = [
        (reply, count) for reply in replies if (count := _decoding_at_once(reply, replies)) > 1
    ]
    clients = math.ceil(fmean(count for _, count in overlapping)) if overlapping else 1
    watched = sum(reply.written_tokens for reply in replies if reply.repeated_tokens is not None)
    repeated = sum(reply.repeated_tokens or 0 for reply in replies)
    return TrafficMix(
        read_tokens=max(fmean(reply.read_tokens for reply in replies), 1),
        written_tokens=written / len(replies),
        depth=fmean(reply.cached_tokens + reply.read_tokens for reply in replies),
        repeated_share=min(repeated / watched, 1) if watched else TrafficMix.repeated_share,
        concurrent_share=sum(reply.written_tokens for reply, _ in overlapping) / written,
        clients=min(clients, _MOST_CLIENTS),
        replies=len(replies),
    )


def _decoding_at_once(reply: Reply, replies: Sequence[Reply]) -> int:
    """Returns how many replies were being decoded halfway through this one, itself included."""
    middle = reply.ended - reply.written_seconds / 2
    return sum(other.ended - other.written_seconds < middle < other.ended for other in replies)


@dataclass(frozen=True)
class SetupChange:
    """A step from one setup to the next: other values for some knobs, or another engine."""

    label: str
    choices: tuple[Choice[Any], ...] = ()
    engine: str = ""
    work: TrialSize = LEAST_WORK
    """The smallest trial in which its effect shows."""
    conflicts_with: str = ""
    """The user's own setting that it contradicts, if any. It is then measured, but never kept."""
    is_reset: bool = False
    """Whether it goes back to what stoker would have chosen."""


Setup = tuple[SetupChange, ...]
"""The changes that lead from the starting config to this one."""
Verdict = Literal["faster", "no-gain", "failed", "out-of-time"]


class Harness(Protocol):
    """What the search needs in order to time setups."""

    def now(self) -> float: ...

    def changes(self, setup: Setup) -> Iterable[SetupChange]:
        """Returns the changes to try on a setup, with the likeliest gain first."""

    def expected_seconds(self, setup: Setup, work: TrialSize) -> float: ...

    def longest_seconds(self, work: TrialSize) -> float:
        """Returns a trial's timeout. One that takes longer hangs, or is too slow to be of use."""

    async def measure(self, setup: Setup, work: TrialSize, seed: int, seconds: float) -> Rates:
        """Runs a trial. Raises StokerError if the setup cannot run, or its output is wrong."""


@dataclass(frozen=True)
class RoundLimits:
    most_rounds: int
    least_rounds: int
    """A candidate that looks no better still gets this many rounds."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    rates: Rates | None
    """It is None if the trial timed out."""


@dataclass(frozen=True)
class ABResult:
    verdict: Verdict
    pairs: tuple[tuple[Measurement, Measurement], ...] = ()
    """The candidate's and the baseline's measurement in each round."""
    gain: MeanEstimate | None = None
    reason: str = ""


@dataclass(frozen=True)
class Step:
    change: SetupChange
    outcome: ABResult

    @property
    def is_taken(self) -> bool:
        return self.outcome.verdict == "faster" and not self.change.conflicts_with


@dataclass(frozen=True)
class SearchResult:
    steps: tuple[Step, ...]
    confirmation: ABResult | None
    """It is None if no step needed one."""

    @property
    def kept(self) -> tuple[Step, ...]:
        return tuple(s for s in self.steps if s.is_taken and (s.change.is_reset or self._confirmed))

    @property
    def evidence(self) -> tuple[ABResult, ...]:
        """The tests that lead from the start to what is kept."""
        return (*(step.outcome for step in self.kept if step.change.is_reset), *self._confirmed)

    @property
    def _confirmed(self) -> tuple[ABResult, ...]:
        outcome = self.confirmation
        return (outcome,) if outcome and outcome.verdict == "faster" else ()


# Most steps end after one round. A reset is likely to win, so one bad round must not end it.
_STEP = RoundLimits(most_rounds=8, least_rounds=1)
_RESET = RoundLimits(most_rounds=12, least_rounds=3)
_CONFIRMATION = RoundLimits(most_rounds=12, least_rounds=4)


async def search(
    harness: Harness, mix: TrafficMix, deadline: float, on_step: Callable[[Step], None]
) -> SearchResult:
    """Tests each change until the deadline, and then confirms the winners together.

    The winners were picked from many for doing well, so some may owe that to luck. They are kept
    only if they also beat the start in fresh rounds.
    """
    best: Setup = ()
    steps: dict[str, Step] = {}
    while harness.now() < deadline and (change := _next_change(harness, best, steps)):
        step = steps[change.label] = Step(change, await _try(harness, mix, best, change, deadline))
        on_step(step)
        if step.is_taken:
            best = (*best, change)
    confirmation = None
    if best != (start := _start_of(best)):
        work = _work_for(best)
        confirmation = await _ab_test(harness, mix, best, start, work, _CONFIRMATION, deadline)
    return SearchResult(tuple(steps.values()), confirmation)


def _next_change(harness: Harness, best: Setup, tried: Container[str]) -> SetupChange | None:
    return next((change for change in harness.changes(best) if change.label not in tried), None)


def _start_of(setup: Setup) -> Setup:
    """Returns what the confirmation must beat. A reset is part of it, so its gain hides no loss."""
    return tuple(change for change in setup if change.is_reset)


async def _try(
    harness: Harness, mix: TrafficMix, best: Setup, change: SetupChange, deadline: float
) -> ABResult:
    """Tests a change, unless there is too little time to win the test and then confirm it."""
    candidate = (*best, change)
    final = best if change.conflicts_with else candidate
    if final != (start := _start_of(final)):
        each = _round_seconds(harness, final, start, _work_for(final))
        deadline -= _ROUNDS_KEPT_FOR_CONFIRMATION * each
    needed = _FEWEST_ROUNDS * _round_seconds(harness, candidate, best, change.work)
    if harness.now() + needed > deadline:
        return ABResult("out-of-time")
    limits = _RESET if change.is_reset else _STEP
    return await _ab_test(harness, mix, candidate, best, change.work, limits, deadline)


def _round_seconds(harness: Harness, ours: Setup, theirs: Setup, work: TrialSize) -> float:
    return harness.expected_seconds(ours, work) + harness.expected_seconds(theirs, work)


def _work_for(setup: Setup) -> TrialSize:
    """Returns the smallest trial in which all the setup's changes show."""
    return LEAST_WORK.at_least(*(change.work for change in setup))


async def _ab_test(
    harness: Harness,
    mix: TrafficMix,
    candidate: Setup,
    baseline: Setup,
    work: TrialSize,
    limits: RoundLimits,
    deadline: float,
) -> ABResult:
    """Runs paired rounds until the candidate has won, or no longer looks as if it could."""

    async def run(setup: Setup, number: int) -> Measurement:
        began, longest = harness.now(), harness.longest_seconds(work)
        seconds = min(longest, deadline - began - STOP_SECONDS)
        if seconds < min(harness.expected_seconds(setup, work), longest):
            raise _OutOfTimeError
        try:
            rates = await harness.measure(setup, work, number, seconds)
        except TrialTimeoutError:
            if seconds < longest:
                raise _OutOfTimeError from None
            if setup is candidate:
                raise
            return Measurement(seconds, None)
        return Measurement(harness.now() - began, rates)

    pairs: list[tuple[Measurement, Measurement]] = []
    gain = None
    try:
        seeds = range(limits.most_rounds)
        async for ours, theirs in paired_rounds((candidate, baseline), run, seeds):
            pairs.append((ours, theirs))
            significance, gain = judge([_gain(mix, *pair) for pair in pairs], _GAIN)
            if significance == "significant":
                return ABResult("faster", tuple(pairs), gain)
            if significance == "negligible" and len(pairs) >= limits.least_rounds:
                break
    except _OutOfTimeError:
        return ABResult("out-of-time", tuple(pairs), gain)
    except StokerError as error:
        return ABResult("failed", tuple(pairs), reason=str(error))
    return ABResult("no-gain", tuple(pairs), gain)


def _gain(mix: TrafficMix, candidate: Measurement, baseline: Measurement) -> float:
    """Returns the candidate's speed-up, which is a lower bound if the baseline timed out."""
    if candidate.rates is None or baseline.rates is None:
        return baseline.seconds / candidate.seconds
    return mix.seconds(baseline.rates) / mix.seconds(candidate.rates)


class _OutOfTimeError(Exception):
    """The next trial would not end before the deadline."""
