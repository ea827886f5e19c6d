"""What a run is to measure, and the order in which its servers take turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from stoker.bench.servers import Launch, Peer
from stoker.bench.workloads import Sizes, Workload
from stoker.models.model import Model
from stoker.notes import OnProgress, Progress

Rival = TypeVar("Rival")


@dataclass(frozen=True)
class Benchmark:
    model: Model
    second_model: Model | None
    peers: Sequence[Peer]
    """stoker comes first."""
    flags: Sequence[str]
    """The user's. The peers' commands end with them."""
    workloads: Sequence[Workload]
    rounds: int | None
    """None leaves each workload its own number."""
    sizes: Sizes
    load_timeout: float

    @property
    def launches(self) -> list[Launch]:
        return [peer for peer in self.peers if isinstance(peer, Launch)]

    def rounds_of(self, workload: Workload) -> int:
        return self.rounds or workload.rounds


def rotations(
    name: str, rivals: Sequence[Rival], count: int, on_progress: OnProgress
) -> Iterator[Iterator[Rival]]:
    """For each of `count` rounds, the rivals in an order that rotates."""
    steps = count * len(rivals)

    def in_order(number: int) -> Iterator[Rival]:
        for place in range(len(rivals)):
            yield rivals[(number + place) % len(rivals)]
            on_progress(Progress(name, number * len(rivals) + place + 1, steps, "steps"))

    on_progress(Progress(name, 0, steps, "steps"))
    return map(in_order, range(count))
