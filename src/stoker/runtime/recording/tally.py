"""One model's totals since the server started."""

import bisect
from collections import Counter
from collections.abc import Sequence

from stoker.runtime.recording.history import History, Work

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKENS_PER_SECOND = (1, 2, 3, 5, 7.5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500)


class Distribution:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """Of the values up to each bound and above the one before; the last is of all higher."""
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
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
        self.cut_prompts = 0
        self.cut_tokens = 0
        self.load_seconds = Distribution(_SECONDS)
        self.failed_loads = 0
        self.unloads = 0
        self.evictions = 0
        self.crashes = 0
        self.findings = Counter[str]()
