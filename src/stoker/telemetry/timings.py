"""The counts and timings of a model's recent replies, for `stoker tune`. Never any text.

An instance's recent speed, from the `timings` of its replies.

When the engines were at work, for any model, and so what a reply had to share them with.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import StokerError
from stoker.files import load_renewable, save_record
from stoker.models.in_place import tuning_folder
from stoker.models.model import Model
from stoker.settings import Paths, Settings

log = logging.getLogger("stoker")

KEPT_REPLIES = 500
_FORMAT = 1
_FLUSH_SECONDS = 10
_LOCK_SECONDS = 2


@dataclass(frozen=True)
class Reply:
    ended: float
    """Unix time, from which it is seen which replies were written side by side."""
    cached_tokens: int
    read_tokens: int
    read_seconds: float
    written_tokens: int
    written_seconds: float
    repeated_tokens: int | None
    """Those that n-gram drafts foresaw; None where other drafts, or none, were made."""


@dataclass(frozen=True)
class _Traffic:
    replies: tuple[Reply, ...]


def recorded_replies(paths: Paths, model: Model) -> tuple[Reply, ...]:
    return _load(_path(paths, model))


class TrafficRecorder:
    """Appends in memory, and writes a little later, off the event loop."""

    def __init__(self, settings: Settings, model: Model, drafts: Sequence[str]) -> None:
        """`drafts` are the kinds of speculation that the engine uses."""
        self._path, self._model = _path(settings.paths, model), model
        self._is_on = settings.records_traffic
        self._sees_repetition = bool(drafts) and all(kind.startswith("ngram-") for kind in drafts)
        self._pending = deque[tuple[float, Mapping[str, Any]]](maxlen=KEPT_REPLIES)
        self._timer: asyncio.TimerHandle | None = None
        self._writing: asyncio.Future[None] | None = None

    def record(self, request: Mapping[str, Any], timings: Mapping[str, Any]) -> None:
        """Only a benchmark asks for a reply that goes on past its end, so that is left out."""
        if not self._is_on or request.get("ignore_eos"):
            return
        self._pending.append((time.time(), timings))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush)

    async def close(self) -> None:
        if self._writing:
            await self._writing
        if self._timer:
            self._timer.cancel()
            await self._flush()

    def _flush(self) -> asyncio.Future[None]:
        pending, self._timer = list(self._pending), None
        self._pending.clear()
        self._writing = asyncio.get_running_loop().run_in_executor(None, self._write, pending)
        return self._writing

    def _write(self, pending: Sequence[tuple[float, Mapping[str, Any]]]) -> None:
        import filelock  # Not at the top: it would delay every start.

        if not self._model.weights[0].exists():  # Removed while loaded: nothing of it may return.
            return
        try:
            replies = [self._reply(ended, timings) for ended, timings in pending]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                kept = (*_load(self._path), *replies)[-KEPT_REPLIES:]
                save_record(self._path, _Traffic(kept), _FORMAT)
        except (StokerError, OSError, msgspec.ValidationError) as error:
            log.warning("The traffic of %s is not recorded. %s", self._model.name, error)

    def _reply(self, ended: float, timings: Mapping[str, Any]) -> Reply:
        counted = msgspec.convert(timings, Timings)
        return Reply(
            round(ended, 3),
            counted.cache_n,
            counted.prompt_n,
            round(counted.prompt_ms / 1000, 3),
            counted.predicted_n,
            round(counted.predicted_ms / 1000, 3),
            counted.draft_n_accepted if self._sees_repetition else None,
        )


class Timings(msgspec.Struct):
    cache_n: int = 0
    prompt_n: int = 0
    prompt_ms: float = 0
    predicted_n: int = 0
    predicted_ms: float = 0
    draft_n: int = 0
    draft_n_accepted: int = 0


def _path(paths: Paths, model: Model) -> Path:
    return tuning_folder(paths, model.identity) / "traffic.json"


def _load(path: Path) -> tuple[Reply, ...]:
    traffic = load_renewable(path, _Traffic, _FORMAT)
    return traffic.replies if traffic else ()


_RECENT_REPLIES = 20


class Speed:
    def __init__(self) -> None:
        self._timings = deque[Mapping[str, Any]](maxlen=_RECENT_REPLIES)

    def record(self, timings: Mapping[str, Any]) -> None:
        self._timings.append(timings)

    @property
    def decode_rate(self) -> float | None:
        return self._rate("predicted")

    @property
    def prefill_rate(self) -> float | None:
        return self._rate("prompt")

    def _rate(self, phase: str) -> float | None:
        """Weighted by time. A single token says nothing of the rate."""
        samples = [
            (timings[f"{phase}_per_second"], timings[f"{phase}_ms"])
            for timings in self._timings
            if timings.get(f"{phase}_n", 0) > 1 and timings.get(f"{phase}_per_second")
        ]
        elapsed = sum(duration for _, duration in samples)
        return sum(rate * duration for rate, duration in samples) / elapsed if elapsed else None


KEPT_SPANS = 256


@dataclass(slots=True)
class Span:
    began: float
    ended: float = math.inf

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def share_in(self, other: "Span") -> float:
        """The part of this span that lies within the other."""
        common = min(self.ended, other.ended) - max(self.began, other.began)
        return common / self.seconds if common > 0 else 0


class Occupancy:
    def __init__(self) -> None:
        self.spans = deque[Span](maxlen=KEPT_SPANS)

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        self.spans.append(span := Span(time.monotonic()))
        try:
            yield
        finally:
            span.ended = time.monotonic()


def occupants(during: Span, spans: Sequence[Span]) -> float:
    """How many there were on average; infinite when that is no longer known."""
    if len(spans) == KEPT_SPANS and spans[0].began > during.began:
        return math.inf
    return sum(map(during.share_in, spans))
