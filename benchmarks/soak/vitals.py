"""What the server holds as the soak goes on, and whether that is flat."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from stoker.units import MIB

MOST_GROWTH_BYTES = 4 * MIB


@dataclass(frozen=True)
class Vitals:
    requests: int
    seconds: float
    resident_bytes: int
    engines_bytes: int
    descriptors: int
    processes: int

    @classmethod
    def of(cls, server: psutil.Process, requests: int, seconds: float) -> "Vitals":
        children, engines_bytes = server.children(recursive=True), 0
        for child in children:
            with contextlib.suppress(psutil.Error):
                engines_bytes += child.memory_info().rss
        resident = server.memory_info().rss
        return cls(requests, seconds, resident, engines_bytes, server.num_fds(), len(children))


def growth(samples: Sequence[Vitals]) -> float:
    """Compares the last quarter with the second. The first fills caches and imports modules."""
    sizes, quarter = [sample.resident_bytes for sample in samples], len(samples) // 4
    return statistics.median(sizes[-quarter:]) - statistics.median(sizes[quarter : 2 * quarter])


def leaks(before: Vitals, samples: Sequence[Vitals], after: Vitals) -> Iterator[str]:
    """`before` and `after` are taken with no client connected and no model loaded."""
    if (grown := growth(samples)) > MOST_GROWTH_BYTES:
        yield f"Memory grew by {grown / MIB:.1f} MiB."
    if after.descriptors > before.descriptors:
        yield f"{after.descriptors - before.descriptors} descriptors stayed open."
    if after.processes > before.processes:
        yield f"{after.processes - before.processes} processes stayed."
