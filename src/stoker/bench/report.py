"""Runs a benchmark, and gathers its results with all that is needed to repeat it.

`BenchReport` is stored as JSON, so its fields and those of its parts are keys that must not change.
"""

import asyncio
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from random import Random

from stoker import __version__
from stoker.bench import prompts
from stoker.bench.bandwidth import Bandwidth, read_speed, share_of
from stoker.bench.benchmark import Benchmark, BenchSession, Sizes, Workload
from stoker.bench.results import Result, fairness_notes
from stoker.bench.servers import (
    ExternalPeer,
    LiveServer,
    Peer,
    naming_errors,
    parse_peer,
    scratch_folder,
    serving,
    stoker_peer,
    with_own_caches,
)
from stoker.bench.timing import Api, timed_request
from stoker.bench.workloads.depth import check_room
from stoker.bench.workloads.memory import Footprint, measure_footprint
from stoker.bench.workloads.steady import decode_sample
from stoker.bench.workloads.warm import announce_duration, has_router
from stoker.engine.info import Device, Engine, Kernels
from stoker.engine.registry import Engines
from stoker.errors import InputError, StokerError
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import model_facts
from stoker.hardware import detect
from stoker.hardware.types import Hardware
from stoker.launch import failures
from stoker.models.model import Model
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings

FORMAT = 1
_CONTACT_SECONDS = 10
_BARE = Kernels(reason="the engine was started bare")


@dataclass(frozen=True)
class ModelUsed:
    name: str
    architecture: str
    parameters: int
    quantization: str
    size: int


@dataclass(frozen=True)
class EngineUsed:
    name: str
    kind: str
    build: int
    commit: str
    identity: str
    backends: tuple[str, ...]
    simd: tuple[str, ...]
    devices: tuple[Device, ...]
    kernels: Kernels = field(default_factory=Kernels)


@dataclass(frozen=True)
class ServerUsed:
    """A managed server has a command and an engine, and an external one a URL and a model."""

    label: str
    api: Api
    command: tuple[str, ...] | None = None
    engine: EngineUsed | None = None
    url: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class BenchReport:
    format: int
    version: str
    date: str
    hardware: Hardware
    model: ModelUsed
    second_model: str | None
    servers: list[ServerUsed]
    sizes: Sizes
    results: list[Result]
    bandwidth: Bandwidth | None
    footprint: Footprint | None
    notes: list[Note]
    bandwidth_at_depth: Bandwidth | None = None


def choose_peers(
    settings: Settings,
    engine: Engine,
    model: Model,
    against: Sequence[str],
    flags: Sequence[str],
    api: Api,
) -> list[Peer]:
    """Returns stoker and then the servers of `--against`, each with a distinct label."""

    def find_engine(selector: str | None) -> Engine:
        return Engines(settings).get(selector) if selector else engine

    peers: list[Peer] = [stoker_peer("stoker", model, engine, flags, api)]
    for text in against:
        peer = parse_peer(text, model, flags, api, find_engine)
        if any(other.label == peer.label for other in peers):
            peer = replace(peer, label=f"{peer.label}#{len(peers) + 1}")
        peers.append(peer)
    return peers


def run_benchmark(bench: Benchmark, settings: Settings, on_progress: OnProgress) -> BenchReport:
    model, second = bench.model, bench.second_model
    facts = _chat_facts(model)
    check_room(bench, facts)
    if second:
        _chat_facts(second)
        if second.identity == model.identity or second.weights[0].samefile(model.weights[0]):
            raise InputError("--second-model is the first model again. Leave it out for a copy.")
    hardware = detect()
    with scratch_folder(settings) as scratch:
        bench = replace(bench, peers=with_own_caches(bench.peers, scratch))
        session = BenchSession(bench, facts, scratch, on_progress)
        measured = asyncio.run(_measure(session))
    notes = [*fairness_notes(measured.results), *session.notes, *_left_out(bench)]
    rates, shares = _decode_rates(measured), []
    if rates and bench.managed[0].engine.devices:
        notes.append(Note("no-bandwidth", "Memory bandwidth is not measured on a GPU."))
    elif rates:
        on_progress(Progress("Measuring the memory's bandwidth"))
        limit, cores = read_speed(hardware), hardware.cpu.cores
        shares = [share_of(limit, cores, facts, rate, depth) for depth, rate in rates.items()]
    return BenchReport(
        format=FORMAT,
        version=__version__,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        hardware=hardware,
        model=ModelUsed(
            model.name, facts.architecture, facts.parameters, facts.quantization, model.size
        ),
        second_model=second.name if second else None,
        servers=[_describe(peer, model, settings) for peer in bench.peers],
        sizes=bench.sizes,
        results=measured.results,
        bandwidth=next((share for share in shares if not share.depth), None),
        footprint=measured.footprint,
        notes=notes,
        bandwidth_at_depth=next((share for share in shares if share.depth), None),
    )


@dataclass(frozen=True)
class _Measured:
    results: list[Result]
    footprint: Footprint | None
    decode_rate: float | None
    """stoker's rate in a short context, without drafted tokens."""


async def _measure(session: BenchSession) -> _Measured:
    """Runs the workloads, and then measures stoker at rest.

    Those that start their own servers go first, while no other copy of the model holds memory.
    External peers are checked before that, so that a wrong URL costs no time.
    """
    bench, results = session.bench, dict[str, Result]()
    footprint = decode_rate = None
    async with AsyncExitStack() as stack:

        async def start(peers: Iterable[Peer]) -> None:
            for peer in peers:
                session.on_progress(Progress(f"Checking {peer.label}"))
                server = await stack.enter_async_context(serving(peer, bench.load_timeout))
                await _check(server, bench.load_timeout)
                session.servers[peer.label] = server

        async def run(workloads: Iterable[Workload]) -> None:
            for workload in workloads:
                results[workload.name] = workload.result(await workload.sample(session, workload))

        await start(peer for peer in bench.peers if isinstance(peer, ExternalPeer))
        await announce_duration(session)
        await run(each for each in bench.workloads if not each.shares_servers)
        shared = [each for each in bench.workloads if each.shares_servers]
        if shared or bench.includes("cold-start"):
            await start(bench.managed)
            await run(shared)
            stoker = session.servers[bench.peers[0].label]
            if "tg128" in results:
                decode_rate = results["tg128"].series[0].median
            elif "prose" in results:
                decode_rate = (await decode_sample(stoker, [0], bench.sizes.reply_tokens)).value
            session.on_progress(Progress("Measuring stoker at rest"))
            assert stoker.process_id is not None
            footprint = measure_footprint(stoker.process_id)
    return _Measured([results[each.name] for each in bench.workloads], footprint, decode_rate)


async def _check(server: LiveServer, load_timeout: float) -> None:
    """Sends one real request, which also loads the model where that happens on demand."""
    peer = server.peer
    if await server.client.health(_CONTACT_SECONDS) is None:
        raise StokerError(
            f"Nothing answers HTTP at {server.client.url}. Start that server, or correct the URL."
        )
    try:
        async with naming_errors(server), asyncio.timeout(load_timeout):
            await timed_request(server.client, peer.api, peer.model, prompts.greeting(Random()), 1)
    except TimeoutError:
        raise StokerError(
            f"{peer.label} gave no token within STOKER_LOAD_TIMEOUT. See its log."
        ) from None


def _decode_rates(measured: _Measured) -> dict[int, float]:
    """Returns stoker's rates by the tokens in the context halfway through the reply."""
    rates = {0: measured.decode_rate} if measured.decode_rate else {}
    for ours in (r.series[0] for r in measured.results if r.workload == "deep-decode"):
        depths = (request.prompt_tokens + request.reply_tokens / 2 for request in ours.requests)
        rates[round(statistics.fmean(depths))] = ours.median
    return rates


def _chat_facts(model: Model) -> ModelFacts:
    facts = model_facts(model.weights)
    if facts.kind != "generation":
        raise InputError(f"{model.name} does not generate text. Benchmark a chat model.")
    return facts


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
    single = ", ".join(peer.label for peer in bench.managed if not has_router(peer))
    routed = ", ".join(each.name for each in bench.workloads if each.needs_router)
    if single and routed:
        yield Note(
            "no-router",
            f"{single} is left out of {routed}: its engine has no router, so it cannot load and "
            "unload models. `stoker engine build` gives one that has.",
        )
