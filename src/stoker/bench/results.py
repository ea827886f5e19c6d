"""From samples to comparisons, with a note wherever a comparison is not like for like."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stoker.bench.statistics import Estimate, paired_difference, paired_ratio
from stoker.bench.timing import Timed
from stoker.bench.workloads import Unit, Workload
from stoker.facts.reports import Note


@dataclass(frozen=True)
class Sample:
    value: float
    requests: Sequence[Timed]


@dataclass(frozen=True)
class Series:
    server: str
    median: float
    samples: Sequence[Sample]
    """The nth sample of every server had the same prompts."""
    ratio: Estimate | None = None
    """stoker's rate over this server's."""
    difference: Estimate | None = None
    """stoker's time less this server's."""


@dataclass(frozen=True)
class Result:
    workload: str
    unit: Unit
    series: Sequence[Series]
    """stoker's comes first."""


def compare(workload: Workload, samples: Mapping[str, Sequence[Sample]]) -> Result:
    """Compares the first server with each of the others."""
    series: list[Series] = []
    for server, taken in samples.items():
        values = [sample.value for sample in taken]
        ratio = difference = None
        if series:
            ours = [sample.value for sample in series[0].samples]
            if workload.unit == "ms":
                difference = paired_difference(ours, values)
            else:
                ratio = paired_ratio(ours, values)
        series.append(Series(server, statistics.median(values), taken, ratio, difference))
    return Result(workload.name, workload.unit, series)


def fairness_notes(results: Sequence[Result]) -> list[Note]:
    affected: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for series in result.series:
            for code in _faults(_requests(result.series[0]), _requests(series)):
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
}


def _requests(series: Series) -> list[Timed]:
    return [request for sample in series.samples for request in sample.requests]


def _faults(ours: Sequence[Timed], theirs: Sequence[Timed]) -> Iterator[str]:
    pairs = list(zip(ours, theirs, strict=True))
    if not all(request.read_whole_prompt for request in theirs):
        yield "prompt-skipped"
    if any(a.prompt_tokens != b.prompt_tokens for a, b in pairs):
        yield "prompt-differs"
    if any(a.reply_tokens != b.reply_tokens for a, b in pairs):
        yield "reply-differs"
