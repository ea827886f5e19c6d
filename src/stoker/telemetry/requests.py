"""Counts requests, without any of their text.

A `Meter` turns the engine's timings into `Work`, and adds that to the request's `RequestRecord`.
The record adds to its model's `Tally`, which has the totals since the server started and the
`History` of the last minutes. The `Recorder` keeps the tallies.
"""

import bisect
import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.protocol import Chunk, Json, Timings, choice_count, chunks_of_whole
from stoker.models.model import Model
from stoker.telemetry.reports import Activity, ModelActivity

STEP_SECONDS = 2
STEPS = 300
MOST_MODELS = 100
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKENS_PER_SECOND = (1, 2, 3, 5, 7.5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500)
_NOTHING_YET = Timings()


@dataclass(slots=True)
class Work:
    """What the engine did, by its own counts and clock."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    decode_seconds: float = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    timed_tokens: int = 0
    """Those generated in `decode_seconds`. A reply's first token comes from the prefill."""
    pooled_tokens: int = 0
    """The part of `prefill_tokens` that was embedded or ranked, which no cache can serve."""

    @property
    def prompt_tokens(self) -> int:
        return self.prefill_tokens + self.cached_tokens

    @property
    def decode_rate(self) -> float | None:
        return _rate(self.timed_tokens, self.decode_seconds)

    @property
    def prefill_rate(self) -> float | None:
        # A single token says nothing of the rate.
        return _rate(self.prefill_tokens, self.prefill_seconds) if self.prefill_tokens > 1 else None

    def add(self, other: "Work") -> None:
        self.prefill_tokens += other.prefill_tokens
        self.prefill_seconds += other.prefill_seconds
        self.cached_tokens += other.cached_tokens
        self.generated_tokens += other.generated_tokens
        self.decode_seconds += other.decode_seconds
        self.drafted_tokens += other.drafted_tokens
        self.accepted_tokens += other.accepted_tokens
        self.timed_tokens += other.timed_tokens
        self.pooled_tokens += other.pooled_tokens


@dataclass(slots=True)
class _Step:
    number: int
    running_before: int
    waiting_before: int
    """The counts that held, unchanged, from the previous step until this one."""
    running: int
    waiting: int
    work: Work = field(default_factory=Work)


class History:
    """One model's last minutes, in steps. Only events write to it, so it needs no timer."""

    def __init__(self) -> None:
        self.running = 0
        self.waiting = 0
        self._steps = deque[_Step](maxlen=STEPS)

    def add(self, work: Work, now: float) -> None:
        self._step(now).work.add(work)

    def change(self, now: float, *, running: int = 0, waiting: int = 0) -> None:
        step = self._step(now)
        self.running += running
        self.waiting += waiting
        step.running = max(step.running, self.running)
        step.waiting = max(step.waiting, self.waiting)

    def activity(self, name: str, now: float) -> ModelActivity | None:
        last = int(now // STEP_SECONDS)
        known = {step.number: step for step in self._steps if step.number > last - STEPS}
        if not (known or self.running or self.waiting):
            return None
        steps, running, waiting = deque[_Step](), self.running, self.waiting
        for number in range(last, last - STEPS, -1):
            steps.appendleft(known.get(number) or _Step(number, running, waiting, running, waiting))
            running, waiting = steps[0].running_before, steps[0].waiting_before
        return ModelActivity(
            name,
            decode_rate=[step.work.decode_rate for step in steps],
            prefill_rate=[step.work.prefill_rate for step in steps],
            generated_tokens=[step.work.generated_tokens for step in steps],
            prompt_tokens=[step.work.prompt_tokens - step.work.pooled_tokens for step in steps],
            cached_tokens=[step.work.cached_tokens for step in steps],
            running=[step.running for step in steps],
            waiting=[step.waiting for step in steps],
        )

    def _step(self, now: float) -> _Step:
        number = int(now // STEP_SECONDS)
        if not self._steps or self._steps[-1].number != number:
            self._steps.append(
                _Step(number, self.running, self.waiting, self.running, self.waiting)
            )
        return self._steps[-1]


def _rate(tokens: int, seconds: float) -> float | None:
    return round(tokens / seconds, 2) if tokens and seconds > 0 else None


class Distribution:
    """A histogram."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """The values in each bucket, not cumulated. The last bucket is above all bounds."""
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
    """One model's totals since the server started."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.history = History()
        self.work = Work()
        self.requests = Counter[tuple[str, int]]()
        """By route and status."""
        self.request_seconds = Distribution(_SECONDS)
        self.queue_seconds = Distribution(_SECONDS)
        self.first_token_seconds = Distribution(_SECONDS)
        self.decode_rates = Distribution(_TOKENS_PER_SECOND)
        self.cache_hits = 0
        self.cache_misses = 0
        self.restores = 0
        self.restored_tokens = 0
        self.truncated_prompts = 0
        self.truncated_tokens = 0
        self.load_seconds = Distribution(_SECONDS)
        self.failed_loads = 0
        self.unloads = 0
        self.evictions = 0
        self.crashes = 0
        self.findings = Counter[str]()


class Recorder:
    """Keeps each model's tally. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.unnamed = Tally("")
        """The tally of requests that named no model, or an unknown one."""
        self._tallies: dict[str, Tally] = {}
        """By listed name, the least recently used first."""

    @property
    def tallies(self) -> list[Tally]:
        return list(self._tallies.values())

    def of(self, model: Model) -> Tally:
        name = model.listed_name
        tally = self._tallies.pop(name, None) or Tally(name)
        if len(self._tallies) >= MOST_MODELS:
            self._forget_one()
        self._tallies[name] = tally
        return tally

    def count_finding(self, model: Model, code: str) -> None:
        self.of(model).findings[code] += 1

    def activity(self) -> Activity:
        now = time.monotonic()
        models = (self._tallies[name].history.activity(name, now) for name in sorted(self._tallies))
        return Activity(STEP_SECONDS, [model for model in models if model])

    def _forget_one(self) -> None:
        idle = (t for t in self.tallies if not (t.history.running or t.history.waiting))
        if oldest := next(idle, None):
            del self._tallies[oldest.name]


class RequestFailure(NamedTuple):
    status: int
    """What the request would have got, had its stream not begun."""
    kind: str


@dataclass(slots=True)
class RequestRecord:
    """What each part on a request's way adds to. The request log prints it at the end."""

    id: str
    tally: Tally
    """Its model's tally, once the model is known."""
    began: float = field(default_factory=time.monotonic)
    work: Work = field(default_factory=Work)
    queue_seconds: float | None = None
    """The wait for a slot, with any load. None if it never asked for its model."""
    first_token_seconds: float | None = None
    restored_tokens: int = 0
    truncated_tokens: int = 0
    failure: RequestFailure | None = None

    @classmethod
    def unreported(cls) -> "RequestRecord":
        """Returns a record that nobody reads, for the server's own work such as its first load."""
        return cls("", Tally(""))

    @contextlib.contextmanager
    def waiting(self, is_queued: bool = True) -> Iterator[None]:
        began = time.monotonic()
        self.tally.history.change(began, waiting=is_queued)
        try:
            yield
        finally:
            now = time.monotonic()
            self.tally.history.change(now, waiting=-is_queued)
            self.queue_seconds = (self.queue_seconds or 0) + now - began

    @contextlib.contextmanager
    def running(self, holds_slot: bool) -> Iterator[None]:
        history = self.tally.history
        history.change(time.monotonic(), running=holds_slot)
        try:
            yield
        finally:
            history.change(time.monotonic(), running=-holds_slot)

    def add(self, work: Work) -> None:
        now, tally = time.monotonic(), self.tally
        self.work.add(work)
        tally.work.add(work)
        tally.history.add(work, now)
        if work.generated_tokens and self.first_token_seconds is None:
            # An unstreamed reply is seen only at its end.
            self.first_token_seconds = max(now - self.began - work.decode_seconds, 0)
            tally.first_token_seconds.add(self.first_token_seconds)

    def add_prefill(self, tokens: int, since: float) -> None:
        """Counts an embedding or a ranking, for which the engine gives no timings."""
        seconds = time.monotonic() - since
        self.add(Work(prefill_tokens=tokens, prefill_seconds=seconds, pooled_tokens=tokens))

    def restored(self, tokens: int) -> None:
        self.restored_tokens += tokens
        self.tally.restores += 1
        self.tally.restored_tokens += tokens

    def end(self, route: str, status: int) -> float:
        """Adds the request to its model's tally, and returns the seconds that it took."""
        seconds, tally = time.monotonic() - self.began, self.tally
        tally.requests[route, status] += 1
        if self.queue_seconds is not None:
            tally.queue_seconds.add(self.queue_seconds)
            tally.request_seconds.add(seconds)
        if rate := self.work.decode_rate:
            tally.decode_rates.add(rate)
        if self.truncated_tokens:
            tally.truncated_prompts += 1
            tally.truncated_tokens += self.truncated_tokens
        return seconds


class Meter:
    """Turns the running totals of one reply's choices into the work done since the last chunk."""

    def __init__(
        self, body: Json, record: RequestRecord, on_finished: Callable[[Json, Timings], None]
    ) -> None:
        self._body = body
        self._record = record
        self._on_finished = on_finished
        self._latest: dict[int, Timings] = {}
        self._choice = 0

    def see(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            # The chunk with the usage has no choice, and follows the one that it is about.
            if chunk.index is not None:
                self._choice = chunk.index
            if chunk.timings:
                self._count(chunk.timings, chunk.is_last)

    def see_whole(self, reply: Json | list[Json]) -> None:
        for self._choice, chunk in enumerate(chunks_of_whole(reply)):
            if chunk.timings:
                self._count(chunk.timings, True)

    def _count(self, timings: Timings, is_final: bool) -> None:
        before = self._latest.get(self._choice, _NOTHING_YET)
        self._latest[self._choice] = timings
        # The choices of one prompt all report its prefill.
        prefills = not before.predicted_n and self._choice % choice_count(self._body) == 0
        self._record.add(_work_since(before, timings, prefills))
        if prefills and timings.predicted_n:
            is_hit = timings.cache_n >= timings.prompt_n
            self._record.tally.cache_hits += is_hit
            self._record.tally.cache_misses += not is_hit
        if is_final:
            self._on_finished(self._body, timings)


def _work_since(before: Timings, now: Timings, prefills: bool) -> Work:
    tokens = max(now.predicted_n - before.predicted_n, 0)
    return Work(
        prefill_tokens=max(now.prompt_n - before.prompt_n, 0) if prefills else 0,
        prefill_seconds=max(now.prompt_ms - before.prompt_ms, 0) / 1000 if prefills else 0,
        cached_tokens=max(now.cache_n - before.cache_n, 0) if prefills else 0,
        generated_tokens=tokens,
        decode_seconds=max(now.predicted_ms - before.predicted_ms, 0) / 1000,
        drafted_tokens=max(now.draft_n - before.draft_n, 0),
        accepted_tokens=max(now.draft_n_accepted - before.draft_n_accepted, 0),
        timed_tokens=tokens if before.predicted_n else max(tokens - 1, 0),
    )
