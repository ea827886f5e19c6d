"""One request's figures, which each part on its way adds to. Never any of its text."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.telemetry.recorder import Tally, Work


class Failure(NamedTuple):
    status: int
    """What the request would have got, had its stream not begun."""
    kind: str


@dataclass(slots=True)
class RequestRecord:
    id: str
    tally: Tally
    """Of its model, once that is known."""
    began: float = field(default_factory=time.monotonic)
    work: Work = field(default_factory=Work)
    queue_seconds: float | None = None
    """Loading included; None if it never asked for its model."""
    first_token_seconds: float | None = None
    restored_tokens: int = 0
    cut_tokens: int = 0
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
        if work.written_tokens and self.first_token_seconds is None:
            # An unstreamed reply is seen only at its end.
            self.first_token_seconds = max(now - self.began - work.written_seconds, 0)
            tally.first_token_seconds.add(self.first_token_seconds)

    def read(self, tokens: int, since: float) -> None:
        """For embeddings and ranks, of which the engine gives no timings."""
        self.add(Work(read_tokens=tokens, read_seconds=time.monotonic() - since))

    def restored(self, tokens: int) -> None:
        self.restored_tokens += tokens
        self.tally.restores += 1
        self.tally.restored_tokens += tokens

    def end(self, route: str, status: int) -> float:
        """Returns the seconds that it took."""
        seconds, tally = time.monotonic() - self.began, self.tally
        tally.requests[route, status] += 1
        if self.queue_seconds is not None:
            tally.queue_seconds.add(self.queue_seconds)
            tally.request_seconds.add(seconds)
        if rate := self.work.decode_rate:
            tally.decode_rates.add(rate)
        if self.cut_tokens:
            tally.cut_prompts += 1
            tally.cut_tokens += self.cut_tokens
        return seconds


_current = ContextVar[RequestRecord]("request")


def begin_request(record: RequestRecord) -> None:
    _current.set(record)


def current_request() -> RequestRecord:
    """The server's own work, such as its first load, gets a record that nobody reads."""
    return _current.get(None) or RequestRecord("", Tally(""))
