"""Runs the workloads, and gathers their results with all that is needed to repeat them."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from stoker import __version__
from stoker.bench import prompts
from stoker.bench.bandwidth import bytes_per_token, cache_bytes, read_speed
from stoker.bench.compare import Input, Output, paired_rounds
from stoker.bench.memory import measure_footprint
from stoker.bench.report import (
    FORMAT,
    Bandwidth,
    BenchReport,
    EngineUsed,
    Footprint,
    ModelUsed,
    Result,
    Sample,
    ServerUsed,
    Sizes,
    Unit,
    compare_servers,
    fairness_notes,
)
from stoker.bench.servers import ExternalPeer, LiveServer, ManagedPeer, Peer, serving
from stoker.engine.info import Kernels
from stoker.errors import InputError, StokerError
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import model_facts
from stoker.hardware import Hardware, detect
from stoker.launch import failures
from stoker.models.model import Model
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings

WARM_UP_TOKENS = 8
SETTLE_SECONDS = 0.05
"""An engine's threads spin for a moment after a request, on the cores that the next one needs."""
SPARE_TOKENS = 32
"""A long conversation's length is only this near to the one that was asked for."""
_CONTACT_SECONDS = 10
_BARE = Kernels(reason="the engine was started bare")

Labelled = TypeVar("Labelled", bound=Peer | LiveServer)
Samples = Mapping[str, Sequence[Sample]]
"""Each server's samples by its label, with stoker's first."""


@dataclass(frozen=True)
class Workload:
    """One row of the table in `stoker.bench.workloads`."""

    name: str
    unit: Unit
    title: str
    sample: Callable[["Benchmark", "Workload"], Awaitable[Samples]]
    group: str = ""
    """`--workload` takes this name for all the workloads that have it."""
    rounds: int = 5
    shares_servers: bool = False
    """Whether it uses `Benchmark.servers`. Otherwise it starts and stops servers of its own."""
    takes_urls: bool = False
    """Whether it also measures the servers that someone else started."""
    needs_router: bool = False
    """Whether it leaves out the servers that cannot load and unload models."""
    prepare: Callable[["Benchmark"], Awaitable[None]] | None = None
    """It is called once, before any workload runs."""

    def result(self, samples: Samples) -> Result:
        return Result(self.name, self.title, self.unit, compare_servers(self.unit, samples))


@dataclass
class Benchmark:
    """What the user asked to have measured, and what the workloads share while they run."""

    model: Model
    second_model: Model | None
    peers: Sequence[Peer]
    """stoker comes first."""
    workloads: Sequence[Workload]
    sizes: Sizes
    settings: Settings
    scratch: Path
    on_progress: OnProgress
    servers: dict[str, LiveServer] = field(default_factory=dict)
    """Every peer's server by its label. They run while the workloads that share them do."""
    notes: list[Note] = field(default_factory=list)
    random: Random = field(default_factory=Random)
    """It is unseeded: a server that outlives this run must not meet its prompts in the next."""
    _made: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def facts(self) -> ModelFacts:
        return model_facts(self.model.weights)

    @property
    def managed(self) -> list[ManagedPeer]:
        return [peer for peer in self.peers if isinstance(peer, ManagedPeer)]

    def includes(self, *names: str) -> bool:
        """Returns whether any of the workloads with these names is to be measured."""
        return any(workload.name in names for workload in self.workloads)

    def group(self, name: str) -> list[Workload]:
        """Returns those of a group's workloads that are to be measured."""
        return [workload for workload in self.workloads if workload.group == name]

    def serving(self, peer: Peer) -> AbstractAsyncContextManager[LiveServer]:
        return serving(peer, self.settings.load_timeout)

    async def once(self, make: Callable[["Benchmark"], Awaitable[Output]]) -> Output:
        """Calls `make` only the first time, so that several workloads share slow preparation."""
        if make not in self._made:
            self._made[make] = await make(self)
        made: Output = self._made[make]
        return made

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


def require_timed(label: str, workload: str, value: float) -> float:
    """Returns the value if it is above 0, as a ratio needs it to be."""
    if value <= 0:
        raise StokerError(
            f"{label} ended its reply in {workload} too soon to be timed. "
            "Check that it has a chat model, or leave that workload out with --workload."
        )
    return value


def run_benchmark(bench: Benchmark) -> BenchReport:
    _check_models(bench)
    hardware, model, facts = detect(), bench.model, bench.facts
    results, rates, footprint = asyncio.run(_measure(bench))
    bench.notes += _left_out(bench)
    shares = _bandwidth_shares(bench, hardware, rates)
    return BenchReport(
        format=FORMAT,
        version=__version__,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        hardware=hardware,
        model=ModelUsed(
            model.name, facts.architecture, facts.parameters, facts.quantization, model.size
        ),
        second_model=bench.second_model.name if bench.second_model else None,
        servers=[_describe(peer, model, bench.settings) for peer in bench.peers],
        sizes=bench.sizes,
        results=results,
        bandwidth=next((share for share in shares if not share.depth), None),
        footprint=footprint,
        notes=[*fairness_notes(results), *bench.notes],
        bandwidth_at_depth=next((share for share in shares if share.depth), None),
    )


def _check_models(bench: Benchmark) -> None:
    """Refuses what cannot be measured, before minutes go into a prefill."""
    model, second, context = bench.model, bench.second_model, bench.facts.context_length
    for each in filter(None, (model, second)):
        if model_facts(each.weights).kind != "generation":
            raise InputError(f"{each.name} does not generate text. Benchmark a chat model.")
    most = context - bench.sizes.reply_tokens - SPARE_TOKENS
    if bench.group("depth") and context and bench.sizes.conversation_tokens > most:
        raise InputError(
            f"{model.name} holds {context} tokens, the reply included. "
            f"Lower --conversation-tokens to {most} or less."
        )
    if second and (
        second.identity == model.identity or second.weights[0].samefile(model.weights[0])
    ):
        raise InputError("--second-model is the first model again. Leave it out for a copy.")


async def _measure(bench: Benchmark) -> tuple[list[Result], dict[int, float], Footprint | None]:
    """Returns the workloads' results, stoker's decode rates by depth, and its cost at rest.

    The workloads that start their own servers go first, while no other copy of the model holds
    memory. External peers are checked before that, so that a wrong URL costs no time.
    """
    results, footprint = dict[str, Result](), None
    async with AsyncExitStack() as stack:

        async def start(peers: Iterable[Peer]) -> None:
            for peer in peers:
                bench.on_progress(Progress(f"Checking {peer.label}"))
                bench.servers[peer.label] = await stack.enter_async_context(bench.serving(peer))
                await _check(bench.servers[peer.label], bench.settings.load_timeout)

        async def run(workloads: Iterable[Workload]) -> None:
            for workload in workloads:
                results[workload.name] = workload.result(await workload.sample(bench, workload))

        await start(peer for peer in bench.peers if isinstance(peer, ExternalPeer))
        for prepare in filter(None, (each.prepare for each in bench.workloads)):
            await bench.once(prepare)
        await run(each for each in bench.workloads if not each.shares_servers)
        shared = [each for each in bench.workloads if each.shares_servers]
        if shared or bench.includes("cold-start"):
            await start(bench.managed)
            await run(shared)
        rates = await _decode_rates(bench, results)
        if (stoker := bench.servers.get("stoker")) and stoker.process_id:
            bench.on_progress(Progress("Measuring stoker at rest"))
            footprint = measure_footprint(stoker.process_id)
    return [results[each.name] for each in bench.workloads], rates, footprint


async def _check(server: LiveServer, load_timeout: float) -> None:
    """Sends one real request, which also loads the model where that happens on demand."""
    if await server.client.health(_CONTACT_SECONDS) is None:
        raise StokerError(
            f"Nothing answers HTTP at {server.client.url}. Start that server, or correct the URL."
        )
    try:
        async with asyncio.timeout(load_timeout):
            await server.ask(prompts.greeting(Random()), 1)
    except TimeoutError:
        raise StokerError(
            f"{server.label} gave no token within STOKER_LOAD_TIMEOUT. See its log."
        ) from None


async def _decode_rates(bench: Benchmark, results: Mapping[str, Result]) -> dict[int, float]:
    """Returns stoker's rates without drafts, by the tokens in the context in mid-reply."""
    rates = {}
    if "tg128" in results:
        rates[0] = results["tg128"].series[0].median
    elif "prose" in results:
        timed = await bench.servers["stoker"].complete([0], bench.sizes.reply_tokens + 1)
        rates[0] = timed.decode_rate
    if "deep-decode" in results:
        ours = results["deep-decode"].series[0]
        depths = (request.prompt_tokens + request.reply_tokens / 2 for request in ours.requests)
        rates[round(statistics.fmean(depths))] = ours.median
    return {depth: rate for depth, rate in rates.items() if rate}


def _bandwidth_shares(
    bench: Benchmark, hardware: Hardware, rates: Mapping[int, float]
) -> list[Bandwidth]:
    if not rates:
        return []
    if bench.managed[0].engine.devices:
        bench.notes.append(Note("no-bandwidth", "Memory bandwidth is not measured on a GPU."))
        return []
    bench.on_progress(Progress("Measuring the memory's bandwidth"))
    limit, shares = read_speed(hardware), []
    for depth, rate in rates.items():
        size = bytes_per_token(bench.facts) + cache_bytes(bench.facts, depth)
        shares.append(Bandwidth(limit, hardware.cpu.cores, size, rate, rate * size / limit, depth))
    return shares


def _describe(peer: Peer, model: Model, settings: Settings) -> ServerUsed:
    if isinstance(peer, ExternalPeer):
        return ServerUsed(peer.label, peer.api, url=peer.endpoint.url, model=peer.model)
    engine = peer.engine
    if not peer.is_stoker:
        engine = replace(engine, kernels=_BARE)
    elif failures.kernel_failure(settings.paths, model, engine):
        engine = failures.as_stock(engine)
    shown = {each.name: getattr(engine, each.name) for each in fields(EngineUsed)}
    return ServerUsed(peer.label, peer.api, peer.command, EngineUsed(**shown))


def _left_out(bench: Benchmark) -> Iterator[Note]:
    """Yields notes on the servers that some workloads cannot measure."""
    running = ", ".join(peer.label for peer in bench.peers if isinstance(peer, ExternalPeer))
    started = ", ".join(each.name for each in bench.workloads if not each.takes_urls)
    if running and started:
        yield Note(
            "not-started",
            f"{running} is left out of {started}: that takes a server which the benchmark starts, "
            "as with --against llama-server.",
        )
    single = ", ".join(peer.label for peer in bench.managed if not peer.has_router)
    routed = ", ".join(each.name for each in bench.workloads if each.needs_router)
    if single and routed:
        yield Note(
            "no-router",
            f"{single} is left out of {routed}: its engine has no router, so it cannot load and "
            "unload models. `stoker engine build` gives one that has.",
        )
