"""A workload's samples and result, and warnings where the servers did not do the same work.

These classes are part of the stored report, so their fields are JSON keys.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.bench.compare import MeanEstimate, paired_difference, paired_ratio
from stoker.bench.prompts import FOLLOW_UP_TOKENS
from stoker.bench.timing import TimedRequest
from stoker.notes import Note

Unit = Literal["tokens/s", "bytes", "ms", "s"]
"""Servers are compared by ratio, except in `ms`: those times are close, so they are subtracted."""

_WARNINGS = {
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
FAIRNESS_CODES = frozenset(_WARNINGS)
_MOST_NEW_TOKENS = 2 * FOLLOW_UP_TOKENS


@dataclass(frozen=True)
class PageCache:
    """The share of the files' pages that are in memory, or None where that is not known."""

    weights: float | None
    snapshots: float | None


@dataclass(frozen=True)
class Sample:
    value: float
    requests: Sequence[TimedRequest]
    page_cache: PageCache | None = None


@dataclass(frozen=True)
class Series:
    """One server's samples in one workload, and how stoker compares with it."""

    server: str
    median: float
    samples: Sequence[Sample]
    """The nth sample of every server had the same prompts."""
    ratio: MeanEstimate | None = None
    """stoker's rate or memory over this server's."""
    difference: MeanEstimate | None = None
    """stoker's time minus this server's."""
    sooner: MeanEstimate | None = None
    """This server's wait over stoker's."""

    @property
    def requests(self) -> list[TimedRequest]:
        return [request for sample in self.samples for request in sample.requests]


@dataclass(frozen=True)
class Result:
    workload: str
    title: str
    unit: Unit
    series: Sequence[Series]
    """stoker's series comes first."""


def compare_servers(unit: Unit, samples: Mapping[str, Sequence[Sample]]) -> list[Series]:
    """Compares the first server with each of the others."""
    series: list[Series] = []
    for server, taken in samples.items():
        values = [sample.value for sample in taken]
        ratio = difference = sooner = None
        if series:
            ours = [sample.value for sample in series[0].samples]
            if unit == "ms":
                difference = paired_difference(ours, values)
            elif unit == "s":
                sooner = paired_ratio(values, ours)
            else:
                ratio = paired_ratio(ours, values)
        series.append(Series(server, statistics.median(values), taken, ratio, difference, sooner))
    return series


def fairness_notes(results: Sequence[Result]) -> list[Note]:
    affected: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for series in result.series:
            for code in _unequal_work(result, series):
                affected.setdefault((code, series.server), []).append(result.workload)
    return [
        Note(code, _WARNINGS[code].format(server=server, workloads=", ".join(names)), "warning")
        for (code, server), names in affected.items()
    ]


def _unequal_work(result: Result, series: Series) -> Iterator[str]:
    """Yields the code of each warning that this server's requests call for."""
    pairs = list(zip(result.series[0].requests, series.requests, strict=True))
    # Conversations hold replies, which can differ.
    tolerance = 0.02 if result.unit == "s" else 0
    if not all(math.isclose(a.prompt_tokens, b.prompt_tokens, rel_tol=tolerance) for a, b in pairs):
        yield "prompt-differs"
    if result.workload == "follow-up":
        if any(request.new_tokens > _MOST_NEW_TOKENS for request in series.requests):
            yield "not-cached"
        return
    if result.unit == "s":
        if series is result.series[0] and any(map(_was_prefilled_again, series.requests)):
            yield "not-restored"
        return
    is_fresh = result.workload != "deep-decode"
    if is_fresh and not all(request.read_whole_prompt for request in series.requests):
        yield "prompt-skipped"
    if any(request.drafted_tokens for request in series.requests):
        yield "drafted"
    if any(a.reply_tokens != b.reply_tokens for a, b in pairs):
        yield "reply-differs"


def _was_prefilled_again(request: TimedRequest) -> bool:
    return (request.cached_tokens or 0) < request.prompt_tokens / 2
