"""What a benchmark measures, and what a workload's function is given to measure it with."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from stoker.bench.compare import Input, Output, paired_rounds
from stoker.bench.results import Result, Sample, Unit, compare_servers
from stoker.bench.servers import LiveServer, ManagedPeer, Peer
from stoker.gguf.header import ModelFacts
from stoker.models.model import Model
from stoker.notes import Note, OnProgress, Progress

WARM_UP_TOKENS = 8
# An engine's threads spin for a moment after a request, on the cores that the next server needs.
_SETTLE_SECONDS = 0.05

Labelled = TypeVar("Labelled", bound=Peer | LiveServer)
State = TypeVar("State")
Samples = Mapping[str, Sequence[Sample]]
"""Each server's samples by its label, with stoker's first."""
Sampler = Callable[["BenchSession", "Workload"], Awaitable[Samples]]


@dataclass(frozen=True)
class Sizes:
    reply_tokens: int
    prompt_words: int
    conversation_tokens: int
    turn_tokens: int
    system_tokens: int
    agent_tokens: int = 6000


@dataclass(frozen=True)
class Workload:
    """One row of the table in `stoker.bench.workloads`."""

    name: str
    unit: Unit
    title: str
    sample: Sampler
    group: str = ""
    """`--workload` takes this name for all the workloads that have it."""
    rounds: int = 5
    shares_servers: bool = False
    """Whether it uses `BenchSession.servers`. Otherwise it starts and stops servers of its own."""
    takes_urls: bool = False
    """Whether it also measures the servers that someone else started."""
    needs_router: bool = False
    """Whether it leaves out the servers that cannot load and unload models."""

    def result(self, samples: Samples) -> Result:
        return Result(self.name, self.title, self.unit, compare_servers(self.unit, samples))


@dataclass(frozen=True)
class Benchmark:
    """What the user asked to have measured."""

    model: Model
    second_model: Model | None
    peers: Sequence[Peer]
    """stoker comes first."""
    flags: Sequence[str]
    """The user's engine flags, with which each managed peer's command ends."""
    workloads: Sequence[Workload]
    rounds: int | None
    """None leaves each workload its own number."""
    sizes: Sizes
    load_timeout: float

    @property
    def managed(self) -> list[ManagedPeer]:
        return [peer for peer in self.peers if isinstance(peer, ManagedPeer)]

    def rounds_of(self, workload: Workload) -> int:
        return self.rounds or workload.rounds

    def includes(self, *names: str) -> bool:
        """Returns whether any of the workloads with these names is to be measured."""
        return any(workload.name in names for workload in self.workloads)


@dataclass
class BenchSession:
    """A benchmark under way."""

    bench: Benchmark
    facts: ModelFacts
    scratch: Path
    on_progress: OnProgress
    servers: dict[str, LiveServer] = field(default_factory=dict)
    """Every peer's server by its label. They run while the workloads that share them do."""
    notes: list[Note] = field(default_factory=list)
    random: Random = field(default_factory=Random)
    """It is unseeded: a server that outlives this run must not meet its prompts in the next."""
    _states: dict[object, Any] = field(default_factory=dict)

    async def once(self, make: Callable[["BenchSession"], Awaitable[State]]) -> State:
        """Calls `make` only the first time, so that several workloads share slow preparation."""
        if make not in self._states:
            self._states[make] = await make(self)
        state: State = self._states[make]
        return state

    async def interleave(
        self,
        name: str,
        peers: Sequence[Labelled],
        measure: Callable[[Labelled, Input], Awaitable[Output]],
        inputs: Iterable[Input],
        rounds: int,
    ) -> dict[str, list[Output]]:
        """Runs paired rounds under a progress bar, and returns each peer's outputs by its label."""
        steps, done = rounds * len(peers), count(1)

        async def step(peer: Labelled, shared: Input) -> Output:
            output = await measure(peer, shared)
            self.on_progress(Progress(name, next(done), steps, "steps"))
            return output

        self.on_progress(Progress(name, 0, steps, "steps"))
        taken = [outputs async for outputs in paired_rounds(peers, step, islice(inputs, rounds))]
        return {peer.label: [each[place] for each in taken] for place, peer in enumerate(peers)}


async def settle() -> None:
    """Waits until the server that ran last has left the cores."""
    await asyncio.sleep(_SETTLE_SECONDS)
