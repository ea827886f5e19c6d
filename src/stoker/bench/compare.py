"""Paired comparisons: rounds in which each side is measured once, and what their ratios show.

A machine's speed drifts. Comparing only within a round cancels that, and rotating who goes first
favours no side. The intervals are from Student's t distribution.
"""

import math
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

CONFIDENCE = 0.95

Side = TypeVar("Side")
Input = TypeVar("Input")
Output = TypeVar("Output")
Significance = Literal["significant", "inconclusive", "negligible"]


@dataclass(frozen=True)
class MeanEstimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Thresholds:
    """What ratios must show for their effect to count as real."""

    least_mean: float
    """An effect is negligible if the geometric mean is below this."""
    least_low: float = 1
    """The whole confidence interval must lie above this."""
    confidence: float = CONFIDENCE
    fewest_rounds: int = 2
    """With fewer rounds the noise is unknown, and the interval is unbounded."""


async def paired_rounds(
    sides: Sequence[Side],
    measure: Callable[[Side, Input], Awaitable[Output]],
    inputs: Iterable[Input],
) -> AsyncIterator[list[Output]]:
    """Measures every side on each input, and yields each round's outputs in the order of `sides`.

    An input is drawn only when its round begins, so a generator can prepare the round.
    """
    places = range(len(sides))
    for number, shared in enumerate(inputs):
        outputs = {place: await measure(sides[place], shared) for place in rotated(places, number)}
        yield [outputs[place] for place in places]


def rotated(sides: Sequence[Side], number: int) -> list[Side]:
    """Returns the sides in the order in which they run in the round with that number."""
    first = number % len(sides)
    return [*sides[first:], *sides[:first]]


def judge(ratios: Sequence[float], thresholds: Thresholds) -> tuple[Significance, MeanEstimate]:
    """Returns whether the rounds' ratios exceed 1 by more than noise, and their mean."""
    if len(ratios) < thresholds.fewest_rounds:
        mean = MeanEstimate(statistics.geometric_mean(ratios), 0, math.inf)
    else:
        mean = paired_ratio(ratios, [1] * len(ratios), thresholds.confidence)
    if mean.value < thresholds.least_mean:
        return "negligible", mean
    return "significant" if mean.low > thresholds.least_low else "inconclusive", mean


def paired_difference(
    ours: Sequence[float], theirs: Sequence[float], confidence: float = CONFIDENCE
) -> MeanEstimate:
    """Returns the mean of `ours - theirs`. It needs two pairs or more."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean, count = statistics.fmean(differences), len(differences)
    margin = t_critical(count - 1, confidence) * statistics.stdev(differences) / math.sqrt(count)
    return MeanEstimate(mean, mean - margin, mean + margin)


def paired_ratio(
    ours: Sequence[float], theirs: Sequence[float], confidence: float = CONFIDENCE
) -> MeanEstimate:
    """Returns the geometric mean of `ours / theirs`."""
    logs = paired_difference([*map(math.log, ours)], [*map(math.log, theirs)], confidence)
    return MeanEstimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))


def t_critical(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Returns the t for which |T| < t with probability `confidence`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_mass(angle: float, freedom: int) -> float:
    """Returns P(|T| < sqrt(freedom) * tan(angle)), by the series for whole degrees of freedom."""
    is_odd = freedom % 2
    term, total = math.cos(angle) ** is_odd, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if is_odd else series
