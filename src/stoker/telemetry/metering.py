"""Counts a reply from the engine's timings, for the request's record and its model's."""

from collections.abc import Callable, Iterable

from stoker.engine.protocol import Chunk, Json, Timings, choice_count, chunks_of_whole
from stoker.telemetry.recorder import Work
from stoker.telemetry.requests import RequestRecord

_NOTHING_YET = Timings()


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
        read_tokens=max(now.prompt_n - before.prompt_n, 0) if prefills else 0,
        read_seconds=max(now.prompt_ms - before.prompt_ms, 0) / 1000 if prefills else 0,
        cached_tokens=max(now.cache_n - before.cache_n, 0) if prefills else 0,
        written_tokens=tokens,
        written_seconds=max(now.predicted_ms - before.predicted_ms, 0) / 1000,
        drafted_tokens=max(now.draft_n - before.draft_n, 0),
        accepted_tokens=max(now.draft_n_accepted - before.draft_n_accepted, 0),
        timed_tokens=tokens if before.predicted_n else max(tokens - 1, 0),
    )
