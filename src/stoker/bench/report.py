"""Sets up a benchmark from what the user asked, and gathers all that is needed to repeat it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from stoker import __version__
from stoker.bench.footprint import Footprint
from stoker.bench.peers import Peer, Running, parse_peer, stoker_launch
from stoker.bench.results import Result, fairness_notes
from stoker.bench.runner import Benchmark, measure
from stoker.bench.timing import Api
from stoker.bench.workloads import Sizes
from stoker.engine import Engines
from stoker.errors import InputError
from stoker.facts.engine import Engine
from stoker.facts.hardware import Hardware
from stoker.facts.model import Model
from stoker.facts.reports import Note, OnProgress
from stoker.gguf import model_facts
from stoker.hardware import detect
from stoker.settings import Settings

_FORMAT = 1


@dataclass(frozen=True)
class Report:
    format: int
    version: str
    date: str
    hardware: Hardware
    model: dict[str, object]
    servers: list[dict[str, object]]
    rounds: int
    sizes: Sizes
    results: list[Result]
    footprint: Footprint
    notes: list[Note]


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

    peers: list[Peer] = [stoker_launch("stoker", model, engine, None, flags, api)]
    for text in against:
        peer = parse_peer(text, model, flags, api, find_engine)
        if any(other.label == peer.label for other in peers):
            peer = replace(peer, label=f"{peer.label}#{len(peers) + 1}")
        peers.append(peer)
    return peers


def run_benchmark(bench: Benchmark, model: Model, on_progress: OnProgress) -> Report:
    facts = model_facts(model.weights)
    if facts.kind != "generation":
        raise InputError(f"{model.name} does not generate text. Benchmark a chat model.")
    hardware = detect()
    results, footprint = asyncio.run(measure(bench, on_progress))
    return Report(
        format=_FORMAT,
        version=__version__,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        hardware=hardware,
        model={
            "name": model.name,
            "architecture": facts.architecture,
            "parameters": facts.parameters,
            "quantization": facts.quantization,
            "size": model.size,
        },
        servers=[_describe(peer) for peer in bench.peers],
        rounds=bench.rounds,
        sizes=bench.sizes,
        results=results,
        footprint=footprint,
        notes=[*fairness_notes(results), *_not_started_notes(bench)],
    )


def _describe(peer: Peer) -> dict[str, object]:
    if isinstance(peer, Running):
        return {"label": peer.label, "api": peer.api, "url": peer.endpoint.url, "model": peer.model}
    shown = ("name", "kind", "build", "commit", "identity", "backends", "simd", "devices")
    engine = {field: getattr(peer.engine, field) for field in shown}
    return {"label": peer.label, "api": peer.api, "command": peer.command, "engine": engine}


def _not_started_notes(bench: Benchmark) -> list[Note]:
    labels = [peer.label for peer in bench.peers if isinstance(peer, Running)]
    names = [workload.name for workload in bench.workloads if workload.starts_server]
    if not (labels and names):
        return []
    text = (
        f"{', '.join(names)} leaves out {', '.join(labels)}: only a server that the benchmark "
        "starts can be timed from its start, as with --against llama-server."
    )
    return [Note("not-started", text)]
