"""When the engines were at work, for any model, and so what a reply had to share them with."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
