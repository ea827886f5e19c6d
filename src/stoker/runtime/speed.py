"""An instance's recent speed, from the `timings` of its replies."""

from collections import deque
from collections.abc import Mapping
from typing import Any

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
