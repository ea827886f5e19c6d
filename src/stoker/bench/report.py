"""A benchmark's report, from the timings of one request up to the comparison of the servers.

The report is stored as JSON, so the fields of these classes are keys that must not change.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from stoker.bench.compare import MeanEstimate, paired_difference, paired_ratio
from stoker.bench.prompts import FOLLOW_UP_TOKENS
from stoker.engine.info import Device, Kernels
from stoker.hardware import Hardware
from stoker.notes import Note

FORMAT = 1

Api = Literal["openai", "ollama"]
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
class TimedRequest:
    """A request's times in seconds, and its token counts as the server reported them."""

    sent: float
    first_token: float
    finished: float
    prompt_tokens: int
    cached_tokens: int | None
    reply_tokens: int
    read_whole_prompt: bool
    drafted_tokens: int = 0
    """The tokens of the reply that speculation supplied. It is 0 where drafts count as speed."""

    @property
    def new_tokens(self) -> int:
        return self.prompt_tokens - (self.cached_tokens or 0)

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / (self.first_token - self.sent)

    @property
    def decode_rate(self) -> float:
        """The first token comes out of the prefill, so it is not counted."""
        seconds = self.finished - self.first_token
        return (self.reply_tokens - self.drafted_tokens - 1) / seconds if seconds else 0

    def since(self, origin: float) -> "TimedRequest":
        return replace(
            self,
            sent=self.sent - origin,
            first_token=self.first_token - origin,
            finished=self.finished - origin,
        )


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


@dataclass(frozen=True)
class Sizes:
    reply_tokens: int
    prompt_words: int
    conversation_tokens: int
    turn_tokens: int
    system_tokens: int
    agent_tokens: int = 6000


@dataclass(frozen=True)
class Bandwidth:
    read_bytes_per_second: float
    cores: int
    bytes_per_token: int
    tokens_per_second: float
    """stoker's decode rate, without drafted tokens."""
    share: float
    depth: int = 0
    """The tokens in the context, whose cache is part of `bytes_per_token`."""


@dataclass(frozen=True)
class Footprint:
    """What stoker itself costs beside its engine."""

    resident_bytes: int
    idle_cpu_percent: float
    """100 is one whole core."""
    help_ms: float


@dataclass(frozen=True)
class ModelUsed:
    name: str
    architecture: str
    parameters: int
    quantization: str
    size: int


@dataclass(frozen=True)
class EngineUsed:
    name: str
    kind: str
    build: int
    commit: str
    identity: str
    backends: tuple[str, ...]
    simd: tuple[str, ...]
    devices: tuple[Device, ...]
    kernels: Kernels = field(default_factory=Kernels)


@dataclass(frozen=True)
class ServerUsed:
    """A managed server has a command and an engine, and an external one a URL and a model."""

    label: str
    api: Api
    command: tuple[str, ...] | None = None
    engine: EngineUsed | None = None
    url: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class BenchReport:
    format: int
    version: str
    date: str
    hardware: Hardware
    model: ModelUsed
    second_model: str | None
    servers: list[ServerUsed]
    sizes: Sizes
    results: list[Result]
    bandwidth: Bandwidth | None
    footprint: Footprint | None
    notes: list[Note]
    bandwidth_at_depth: Bandwidth | None = None


def compare_servers(unit: Unit, samples: Mapping[str, Sequence[Sample]]) -> list[Series]:
    """Compares the first server with each of the others."""
    values = {server: [sample.value for sample in taken] for server, taken in samples.items()}
    stoker, *others = (Series(s, statistics.median(values[s]), samples[s]) for s in samples)

    def compared(series: Series) -> Series:
        ours, theirs = values[stoker.server], values[series.server]
        if unit == "ms":
            return replace(series, difference=paired_difference(ours, theirs))
        if unit == "s":
            return replace(series, sooner=paired_ratio(theirs, ours))
        return replace(series, ratio=paired_ratio(ours, theirs))

    return [stoker, *map(compared, others)]


def fairness_notes(results: Sequence[Result]) -> list[Note]:
    """Returns warnings about the servers that did other work than was meant."""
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
