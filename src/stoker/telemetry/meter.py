"""The one reader of a reply's `timings`: for the request's record, for `ps` and for the tuner."""

from collections.abc import Iterable

from stoker.inference.continuation import is_last
from stoker.inference.request_shape import choice_count
from stoker.scheduler.instance import Instance, Json
from stoker.telemetry.recorder import Work
from stoker.telemetry.requests import current_request


class Meter:
    def __init__(self, instance: Instance, body: Json) -> None:
        self._instance = instance
        self._body = body
        self._request = current_request()
        self._latest: dict[int, Json] = {}
        """By choice. The engine's figures are running totals."""
        self._choice = 0

    def see_chunks(self, chunks: Iterable[Json]) -> None:
        for chunk in chunks:
            # The chunk with the usage has no choice, and follows the one that it is about.
            for part in chunk.get("choices", (chunk,)):
                self._choice = part.get("index", 0)
            if timings := chunk.get("timings"):
                self._count(timings, is_last(chunk))

    def see_whole(self, reply: Json | list[Json]) -> None:
        for self._choice, part in enumerate(reply if isinstance(reply, list) else [reply]):
            if timings := part.get("timings"):
                self._count(timings, True)

    def _count(self, timings: Json, is_final: bool) -> None:
        before = self._latest.get(self._choice, {})
        self._latest[self._choice] = timings
        # The choices of one prompt all report it.
        reads = not before.get("predicted_n") and self._choice % choice_count(self._body) == 0
        self._request.add(_work_since(before, timings, reads))
        if reads and timings.get("predicted_n"):
            is_hit = timings.get("cache_n", 0) >= timings.get("prompt_n", 0)
            self._request.tally.cache_hits += is_hit
            self._request.tally.cache_misses += not is_hit
        if is_final:
            self._instance.speed.record(timings)
            self._instance.traffic.record(self._body, timings)
            self._instance.watch.record(self._body, timings)


def _work_since(before: Json, timings: Json, reads: bool) -> Work:
    def growth(name: str) -> int:
        return max((timings.get(name) or 0) - (before.get(name) or 0), 0)

    tokens = growth("predicted_n")
    return Work(
        read_tokens=growth("prompt_n") if reads else 0,
        read_seconds=growth("prompt_ms") / 1000 if reads else 0,
        cached_tokens=growth("cache_n") if reads else 0,
        written_tokens=tokens,
        written_seconds=growth("predicted_ms") / 1000,
        drafted_tokens=growth("draft_n"),
        accepted_tokens=growth("draft_n_accepted"),
        timed_tokens=tokens if before.get("predicted_n") else max(tokens - 1, 0),
    )
