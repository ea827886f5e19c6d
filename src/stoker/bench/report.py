"""Sets up a benchmark from what the user asked, and gathers all that is needed to repeat it."""

import asyncio
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime

from stoker import __version__
from stoker.bench.bandwidth import Bandwidth, read_speed, share_of
from stoker.bench.benchmark import Benchmark
from stoker.bench.results import Result, fairness_notes
from stoker.bench.runner import Measured, measure
from stoker.bench.servers import Peer, Running, isolated, parse_peer, scratch_folder, stoker_launch
from stoker.bench.timing import Api
from stoker.bench.workloads import DEEP_DECODE, DEPTH, STEADY, Sizes
from stoker.bench.workloads.depth import check_room
from stoker.bench.workloads.memory import Footprint
from stoker.bench.workloads.warm import NEED_A_ROUTER, has_router
from stoker.engine.info import Device, Engine, Kernels
from stoker.engine.registry import Engines
from stoker.errors import InputError
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import model_facts
from stoker.hardware import detect
from stoker.hardware.types import Hardware
from stoker.launch import failures
from stoker.models.model import Model
from stoker.notes import Note, OnProgress, Progress
from stoker.settings import Settings

FORMAT = 1
_BARE = Kernels(reason="the engine was started bare")


@dataclass(frozen=True)
class Subject:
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
class Participant:
    """A server that was started has a command and an engine; one that ran, a URL and a model."""

    label: str
    api: Api
    command: tuple[str, ...] | None = None
    engine: EngineUsed | None = None
    url: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Report:
    format: int
    version: str
    date: str
    hardware: Hardware
    model: Subject
    second_model: str | None
    servers: list[Participant]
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
    def find_engine(selector: str | None) -> Engine:
        return Engines(settings).get(selector) if selector else engine

    peers: list[Peer] = [stoker_launch("stoker", model, engine, flags, api)]
    for text in against:
        peer = parse_peer(text, model, flags, api, find_engine)
        if any(other.label == peer.label for other in peers):
            peer = replace(peer, label=f"{peer.label}#{len(peers) + 1}")
        peers.append(peer)
    return peers


def run_benchmark(bench: Benchmark, settings: Settings, on_progress: OnProgress) -> Report:
    model, second = bench.model, bench.second_model
    facts = _chat_facts(model)
    check_room(bench, facts)
    if second:
        _chat_facts(second)
        if second.identity == model.identity or second.weights[0].samefile(model.weights[0]):
            raise InputError("--second-model is the first model again. Leave it out for a copy.")
    hardware = detect()
    with scratch_folder(settings) as scratch:
        bench = replace(bench, peers=isolated(bench.peers, scratch))
        measured = asyncio.run(measure(bench, facts, scratch, on_progress))
    notes = [*fairness_notes(measured.results), *measured.notes, *_left_out(bench)]
    rates, shares = _decode_rates(measured), []
    if rates and bench.launches[0].engine.devices:
        notes.append(Note("no-bandwidth", "Memory bandwidth is not measured on a GPU."))
    elif rates:
        on_progress(Progress("Measuring the memory's bandwidth"))
        limit, cores = read_speed(hardware), hardware.cpu.cores
        shares = [share_of(limit, cores, facts, rate, depth) for depth, rate in rates.items()]
    return Report(
        format=FORMAT,
        version=__version__,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        hardware=hardware,
        model=Subject(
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


def _decode_rates(measured: Measured) -> dict[int, float]:
    """Gives stoker's rates by the tokens in the context, halfway through the reply."""
    rates = {0: measured.decode_rate} if measured.decode_rate else {}
    for ours in (r.series[0] for r in measured.results if r.workload == DEEP_DECODE.name):
        depths = (request.prompt_tokens + request.reply_tokens / 2 for request in ours.requests)
        rates[round(statistics.fmean(depths))] = ours.median
    return rates


def _chat_facts(model: Model) -> ModelFacts:
    facts = model_facts(model.weights)
    if facts.kind != "generation":
        raise InputError(f"{model.name} does not generate text. Benchmark a chat model.")
    return facts


def _describe(peer: Peer, model: Model, settings: Settings) -> Participant:
    if isinstance(peer, Running):
        return Participant(peer.label, peer.api, url=peer.endpoint.url, model=peer.model)
    engine = peer.engine
    if not peer.is_stoker:
        engine = replace(engine, kernels=_BARE)
    elif failures.kernel_failure(settings.paths, model, engine):
        engine = failures.as_stock(engine)
    shown = {each.name: getattr(engine, each.name) for each in fields(EngineUsed)}
    return Participant(peer.label, peer.api, peer.command, EngineUsed(**shown))


def _left_out(bench: Benchmark) -> Iterator[Note]:
    running = ", ".join(peer.label for peer in bench.peers if isinstance(peer, Running))
    started = ", ".join(each.name for each in bench.workloads if each not in (*STEADY, *DEPTH))
    if running and started:
        yield Note(
            "not-started",
            f"{running} is left out of {started}: that takes a server which the benchmark starts, "
            "as with --against llama-server.",
        )
    single = ", ".join(peer.label for peer in bench.launches if not has_router(peer))
    routed = ", ".join(each.name for each in bench.workloads if each in NEED_A_ROUTER)
    if single and routed:
        yield Note(
            "no-router",
            f"{single} is left out of {routed}: its engine has no router, so it cannot load and "
            "unload models. `stoker engine build` gives one that has.",
        )
