"""From samples to comparisons, with a note wherever a comparison is not like for like.

Paired comparisons with 95% intervals from Student's t distribution.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stoker.bench.page_cache import PageCache
from stoker.bench.prompts import FOLLOW_UP_TOKENS
from stoker.bench.timing import Timed
from stoker.bench.workloads import DEEP_DECODE, FOLLOW_UP, Unit, Workload
from stoker.notes import Note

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


@dataclass(frozen=True)
class Sample:
    value: float
    requests: Sequence[Timed]
    page_cache: PageCache | None = None


@dataclass(frozen=True)
class Series:
    server: str
    median: float
    samples: Sequence[Sample]
    """The nth sample of every server had the same prompts."""
    ratio: Estimate | None = None
    """stoker's rate or memory over this server's."""
    difference: Estimate | None = None
    """stoker's time less this server's."""
    sooner: Estimate | None = None
    """This server's wait over stoker's."""

    @property
    def requests(self) -> list[Timed]:
        return [request for sample in self.samples for request in sample.requests]


@dataclass(frozen=True)
class Result:
    workload: str
    title: str
    unit: Unit
    series: Sequence[Series]
    """stoker's comes first."""


def compare(workload: Workload, samples: Mapping[str, Sequence[Sample]]) -> Result:
    """Compares the first server with each of the others."""
    series: list[Series] = []
    for server, taken in samples.items():
        values = [sample.value for sample in taken]
        ratio = difference = sooner = None
        if series:
            ours = [sample.value for sample in series[0].samples]
            if workload.unit == "ms":
                difference = paired_difference(ours, values)
            elif workload.unit == "s":
                sooner = paired_ratio(values, ours)
            else:
                ratio = paired_ratio(ours, values)
        series.append(Series(server, statistics.median(values), taken, ratio, difference, sooner))
    return Result(workload.name, workload.title, workload.unit, series)


def fairness_notes(results: Sequence[Result]) -> list[Note]:
    affected: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for series in result.series:
            for code in _faults(result, series):
                affected.setdefault((code, series.server), []).append(result.workload)
    return [
        Note(code, _TEXTS[code].format(server=server, workloads=", ".join(names)), "warning")
        for (code, server), names in affected.items()
    ]


_TEXTS = {
    "prompt-skipped": (
        "{server} reused or cut part of a prompt in {workloads}, so it did less work there. "
        "Give it a context that holds the prompt, and turn off any reuse of chunks."
    ),
    "prompt-differs": (
        "{server} counted other prompt lengths than stoker in {workloads}. "
        "Check that it has the same model and chat template."
    ),
    "reply-differs": (
        "{server} wrote replies of other lengths than stoker in {workloads}. "
        "Its rates use its own token counts; a smaller --reply-tokens evens them out."
    ),
    "not-restored": (
        "{server} read most of a conversation again in {workloads}. It does not keep short ones, "
        "nor any when its conversation cache is off, too small, or on a full disk."
    ),
    "not-cached": (
        "{server} read more than the new question in {workloads}, or reports no cached tokens. "
        "Check that its prompt cache is on, and that its context holds the conversation."
    ),
    "drafted": (
        "{server} drafted tokens in {workloads}. They are not counted, so its rate there is too "
        "low. Add -- --spec-type none."
    ),
}
FAIRNESS_CODES = frozenset(_TEXTS)
_MOST_NEW_TOKENS = 2 * FOLLOW_UP_TOKENS


def _faults(result: Result, series: Series) -> Iterator[str]:
    pairs = list(zip(result.series[0].requests, series.requests, strict=True))
    # Conversations hold replies, which can differ.
    tolerance = 0.02 if result.unit == "s" else 0
    if not all(math.isclose(a.prompt_tokens, b.prompt_tokens, rel_tol=tolerance) for a, b in pairs):
        yield "prompt-differs"
    if result.workload == FOLLOW_UP.name:
        if any(request.new_tokens > _MOST_NEW_TOKENS for request in series.requests):
            yield "not-cached"
        return
    if result.unit == "s":
        if series is result.series[0] and any(map(_was_read_again, series.requests)):
            yield "not-restored"
        return
    is_fresh = result.workload != DEEP_DECODE.name
    if is_fresh and not all(request.read_whole_prompt for request in series.requests):
        yield "prompt-skipped"
    if any(request.drafted_tokens for request in series.requests):
        yield "drafted"
    if any(a.reply_tokens != b.reply_tokens for a, b in pairs):
        yield "reply-differs"


def _was_read_again(request: Timed) -> bool:
    return (request.cached_tokens or 0) < request.prompt_tokens / 2
