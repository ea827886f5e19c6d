"""One request's figures, and the meter that counts its replies. Neither holds any text."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.protocol import Chunk, Json, Timings, choice_count, chunks_of_whole
from stoker.telemetry.recorder import Tally, Work

_NOTHING_YET = Timings()


class Failure(NamedTuple):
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
    failure: Failure | None = None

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
