"""Paired comparisons with 95% intervals from Student's t distribution."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The mean of `ours - theirs`. Needs two pairs or more."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean, count = statistics.fmean(differences), len(differences)
    margin = t_critical(count - 1) * statistics.stdev(differences) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The geometric mean of `ours / theirs`."""
    logs = paired_difference([math.log(a) for a in ours], [math.log(b) for b in theirs])
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))


def t_critical(freedom: int, confidence: float = CONFIDENCE) -> float:
    """The t for which |T| < t with probability `confidence`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_mass(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)): a finite series for whole degrees of freedom."""
    is_odd = freedom % 2
    term, total = math.cos(angle) ** is_odd, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if is_odd else series
