"""The one store of finished replies' timings. It never holds any text.

Each loaded model has a `TimingStore`. `stoker ps` shows its recent rates, the doctor's watcher
compares its replies with earlier launches, and `stoker tune` reads the traffic that it has saved.
What outlasts a launch is in the model's tuning folder: `traffic.json` has the latest replies, and
`speeds.json` the samples that the doctor took from them.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stoker.engine.protocol import Json, Timings
from stoker.errors import StokerError
from stoker.files import load_renewable, locked, save_record
from stoker.models.in_place import tuning_folder
from stoker.models.model import Model
from stoker.settings import Paths, Settings

log = logging.getLogger("stoker")

KEPT_REPLIES = 500
KEPT_SPANS = 256
_RECENT_REPLIES = 20
_FLUSH_SECONDS = 10
_LOCK_SECONDS = 2
_FORMAT = 1
_TRAFFIC, _SPEEDS = "traffic.json", "speeds.json"
# The fields of a request that add work to each decode step.
_CONSTRAINTS = (
    *("grammar", "json_schema", "response_format", "tools"),
    *("n_probs", "logprobs", "lora", "dry_multiplier", "mirostat"),
)

Phase = Literal["reads", "writes"]
"""Prefill and decode, as `speeds.json` spells them."""


@dataclass(slots=True)
class Span:
    """A stretch of monotonic time."""

    began: float
    ended: float = math.inf

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def share_in(self, other: "Span") -> float:
        """Returns the part of this span that lies within the other."""
        common = min(self.ended, other.ended) - max(self.began, other.began)
        return common / self.seconds if common > 0 else 0


class Occupancy:
    """When the server's engines were at work, and so what a reply had to share the machine with."""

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
    """Returns how many spans were open on average, or infinity if that is no longer known."""
    if len(spans) == KEPT_SPANS and spans[0].began > during.began:
        return math.inf
    return sum(map(during.share_in, spans))


@dataclass(frozen=True, eq=False)
class TimedReply:
    """A finished reply of the running engine."""

    ended: float
    """Monotonic time."""
    timings: Timings
    is_constrained: bool
    """A grammar, token probabilities or the like added to each decode step."""
    times_prefill: bool
    """Whether its prefill shows the engine's speed."""

    @property
    def decode(self) -> Span:
        return Span(self.ended - self.timings.predicted_ms / 1000, self.ended)

    @property
    def prefill(self) -> Span:
        ended = self.decode.began
        return Span(ended - self.timings.prompt_ms / 1000, ended)

    @property
    def unix_time(self) -> float:
        return time.time() - time.monotonic() + self.ended


@dataclass(frozen=True)
class Reply:
    """A reply in `traffic.json`, which says "read" for prefill and "written" for decode."""

    ended: float
    """Unix time, which shows the replies that were generated side by side."""
    cached_tokens: int
    read_tokens: int
    read_seconds: float
    written_tokens: int
    written_seconds: float
    repeated_tokens: int | None
    """Those that n-gram drafts foresaw; None where other drafts, or none, were made."""


@dataclass(frozen=True)
class SpeedSample:
    """One phase of a reply in `speeds.json`, with the work that each forward pass had to do."""

    phase: Phase
    ended: float
    rate: float
    """Tokens a second, as the caller saw them."""
    pass_seconds: float
    width: float
    """The tokens in one pass: its own, its drafts, and those of other requests."""
    depth: int
    """The tokens that a pass attends to."""
    is_constrained: bool
    setup: Mapping[str, str]
    slowdown: float = 1
    """Against the slower quarter of its peers."""
    is_usual: bool = True
    """Only such samples are peers."""


@dataclass(frozen=True)
class _Traffic:
    replies: tuple[Reply, ...]


@dataclass(frozen=True)
class _Speeds:
    samples: tuple[SpeedSample, ...]


def recorded_replies(paths: Paths, model: Model) -> tuple[Reply, ...]:
    return _load_traffic(tuning_folder(paths, model.identity) / _TRAFFIC)


class TimingStore:
    """Keeps one launch's replies in memory, and saves them a little later, off the event loop."""

    def __init__(
        self, settings: Settings, model: Model, drafts: Sequence[str], occupancy: Occupancy
    ) -> None:
        """`drafts` are the kinds of speculation that the engine uses."""
        self.occupancy = occupancy
        self.replies = deque[TimedReply](maxlen=KEPT_SPANS)
        self.samples: Sequence[SpeedSample] = ()
        self.on_flush: Callable[[], Awaitable[None]] | None = None
        """Called soon after new replies, and never on an idle server."""
        self._model = model
        self._folder = tuning_folder(settings.paths, model.identity)
        self._is_saved = settings.records_traffic
        self._sees_repetition = bool(drafts) and all(kind.startswith("ngram-") for kind in drafts)
        self._unsaved = deque[TimedReply](maxlen=KEPT_REPLIES)
        self._timer: asyncio.TimerHandle | None = None
        self._flushes: set[asyncio.Task[None]] = set()

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second for one request, over the recent ones."""
        return _mean_rate(
            (each.predicted_n, each.predicted_per_second, each.predicted_ms)
            for each in self._recent()
        )

    @property
    def prefill_rate(self) -> float | None:
        return _mean_rate(
            (each.prompt_n, each.prompt_per_second, each.prompt_ms) for each in self._recent()
        )

    def record(self, body: Json, timings: Timings) -> None:
        """Adds the final timings of the reply to `body`."""
        # The first prompt pages the weights in, and an image counts as tokens but takes longer.
        times_prefill = bool(self.replies) and not self._model.projector
        is_constrained = any(map(body.get, _CONSTRAINTS))
        reply = TimedReply(time.monotonic(), timings, is_constrained, times_prefill)
        self.replies.append(reply)
        # Only a benchmark asks for a reply that goes on past its end, and that is not traffic.
        if self._is_saved and not body.get("ignore_eos"):
            self._unsaved.append(reply)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._begin_flush)

    def update_samples(self, change: Callable[[Sequence[SpeedSample]], list[SpeedSample]]) -> None:
        """Applies `change` to the samples of all launches so far. It blocks."""
        if not self._may_save():
            self.samples = change(self.samples)
            return
        with _locked(path := self._folder / _SPEEDS):
            saved = load_renewable(path, _Speeds, _FORMAT)
            self.samples = change(saved.samples if saved else ())
            save_record(path, _Speeds(tuple(self.samples)), _FORMAT)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._begin_flush()
        await asyncio.gather(*self._flushes)

    def _recent(self) -> Iterator[Timings]:
        return (each.timings for each in itertools.islice(reversed(self.replies), _RECENT_REPLIES))

    def _may_save(self) -> bool:
        """Nothing may return of a model that was removed while it was loaded."""
        return self._is_saved and self._model.weights[0].exists()

    def _begin_flush(self) -> None:
        unsaved, self._timer = list(self._unsaved), None
        self._unsaved.clear()
        self._flushes.add(flush := asyncio.create_task(self._flush(unsaved)))
        flush.add_done_callback(self._flushes.discard)

    async def _flush(self, unsaved: Sequence[TimedReply]) -> None:
        try:
            await asyncio.to_thread(self._save_traffic, unsaved)
        except (StokerError, OSError) as error:
            log.warning("The traffic of %s is not recorded. %s", self._model.name, error)
        if self.on_flush:
            await self.on_flush()

    def _save_traffic(self, unsaved: Sequence[TimedReply]) -> None:
        if unsaved and self._may_save():
            with _locked(path := self._folder / _TRAFFIC):
                replies = (*_load_traffic(path), *map(self._as_traffic, unsaved))
                save_record(path, _Traffic(replies[-KEPT_REPLIES:]), _FORMAT)

    def _as_traffic(self, reply: TimedReply) -> Reply:
        timings = reply.timings
        return Reply(
            round(reply.unix_time, 3),
            timings.cache_n,
            timings.prompt_n,
            round(timings.prompt_ms / 1000, 3),
            timings.predicted_n,
            round(timings.predicted_ms / 1000, 3),
            timings.draft_n_accepted if self._sees_repetition else None,
        )


def _locked(record: Path) -> AbstractContextManager[object]:
    """Locks a record for an update, since several servers may run one model."""
    return locked(record.with_suffix(".lock"), timeout=_LOCK_SECONDS)


def _load_traffic(path: Path) -> tuple[Reply, ...]:
    traffic = load_renewable(path, _Traffic, _FORMAT)
    return traffic.replies if traffic else ()


def _mean_rate(phases: Iterable[tuple[int, float, float]]) -> float | None:
    """Averages (tokens, rate, duration) by duration. A single token says nothing of the rate."""
    timed = [(rate, duration) for tokens, rate, duration in phases if tokens > 1 and rate]
    elapsed = sum(duration for _, duration in timed)
    return sum(rate * duration for rate, duration in timed) / elapsed if elapsed else None
