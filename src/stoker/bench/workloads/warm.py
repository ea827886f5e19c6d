"""Workloads that time the return to a conversation after the engine that held it is gone.

Each sample has a server of its own, so that one server's memory or snapshot writes never slow
another's sample.
"""

import asyncio
import math
import os
import re
import shutil
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from pathlib import Path
from random import Random

import msgspec

from stoker.bench.benchmark import Benchmark, BenchSession, Samples, Workload
from stoker.bench.prompts import greeting, long_list
from stoker.bench.results import PageCache, Sample
from stoker.bench.servers import (
    STOKER_COMMAND,
    LiveServer,
    ManagedPeer,
    naming_errors,
    serving,
    snapshot_files,
)
from stoker.bench.timing import timed_request
from stoker.bench.workloads.conversations import Conversation, long_system, short_system
from stoker.bench.workloads.memory import cached_share
from stoker.client.http import Client
from stoker.errors import EngineError, InputError
from stoker.files import require_space
from stoker.gguf.header import encoded_metadata, read_header
from stoker.gguf.model import shard_name
from stoker.models.blobs import clone
from stoker.models.model import Model
from stoker.notes import Progress

_CONVERSATIONS = 4
_PROBE_WORDS = 96
# A long prompt is prefilled more slowly than the probe.
_SLOWDOWN = 1.25
# A short turn with its reply takes about as long as the prefill of this many tokens.
_TURN_TOKENS = 120
_LOADS_PER_SAMPLE = {"unload": 2, "swap": 3, "turns": _CONVERSATIONS + 1}

_POLL_SECONDS = 0.02
_UNLOAD_SECONDS = 60
_NAMES = ("first", "second")
_OWNER = "stoker-bench"
# These values are for people, and llama.cpp ignores at least their letter case.
_LABELS = ("general.name", "general.basename", "general.size_label", "general.license")
_PREAMBLE_BYTES = 24


def has_router(peer: ManagedPeer) -> bool:
    return peer.is_stoker or (not peer.engine.is_wheel and "--models-max" in peer.engine.help)


async def restart(session: BenchSession, workload: Workload) -> Samples:
    chat = await session.once(_long_conversation)
    return await _interleave(session, workload, partial(_after_restart, session), _growing([chat]))


async def unload(session: BenchSession, workload: Workload) -> Samples:
    pair, chat = await session.once(_model_pair), await session.once(_long_conversation)

    async def measure(peer: ManagedPeer, chats: Sequence[Conversation]) -> Sample:
        router, (model, _) = pair.router(peer)
        async with _serving(session, router) as server:
            await _resume(server, chat, model)
            await _unload(router, server.client, model)
            return await _mean_wait(server, [(chat, model)], _page_cache(peer, pair.models[:1]))

    return await _interleave(session, workload, measure, _growing([chat]))


async def swap(session: BenchSession, workload: Workload) -> Samples:
    pair, chat = await session.once(_model_pair), await session.once(_long_conversation)

    async def measure(peer: ManagedPeer, chats: Sequence[Conversation]) -> Sample:
        router, (model, other) = pair.router(peer)
        async with _serving(session, router) as server:
            await _resume(server, chat, model)
            await _greet(server, other)
            return await _mean_wait(server, [(chat, model)], _page_cache(peer, pair.models[:1]))

    return await _interleave(session, workload, measure, _growing([chat]))


async def turns(session: BenchSession, workload: Workload) -> Samples:
    pair, random = await session.once(_model_pair), session.random
    chats = [Conversation(short_system(random), random) for _ in range(_CONVERSATIONS)]
    for peer in _stokers(session):
        session.on_progress(Progress(f"Starting {len(chats)} conversations with {peer.label}"))
        router, models = pair.router(peer)
        async with _serving(session, router) as server:
            for chat, model in zip(chats, cycle(models)):
                await chat.open(server, model, session.bench.sizes.turn_tokens)

    async def measure(peer: ManagedPeer, chats: Sequence[Conversation]) -> Sample:
        router, models = pair.router(peer)
        pairs = list(zip(chats, cycle(models)))
        async with _serving(session, router) as server:
            await _resume(server, *pairs[-1])
            return await _mean_wait(server, pairs, _page_cache(peer, pair.models))

    return await _interleave(session, workload, measure, _growing(chats))


async def shared_prompt(session: BenchSession, workload: Workload) -> Samples:
    tokens, random, system = session.bench.sizes.system_tokens, session.random, None
    for peer in _stokers(session):
        session.on_progress(Progress(f"Giving {peer.label} a long system prompt"))
        async with _serving(session, peer) as server:
            system = system or await long_system(server, peer.model, random, tokens)
            await Conversation(system, random).open(server, peer.model, 0)
    assert system is not None
    new_chats = (next(_growing([Conversation(system, random)])) for _ in count())
    return await _interleave(session, workload, partial(_after_restart, session), new_chats)


async def announce_duration(session: BenchSession) -> None:
    """Says roughly how long the chosen warm workloads will take, judging by one short prompt."""
    bench = session.bench
    if not (chosen := [workload for workload in bench.workloads if workload.group == "warm"]):
        return
    if any(workload.needs_router for workload in chosen):
        await session.once(_model_pair)  # It may fail for lack of space, so it comes first.
    peer, prompt = bench.managed[0], long_list(session.random, _PROBE_WORDS)
    async with _serving(session, peer) as server:
        probe = await timed_request(server.client, peer.api, peer.model, prompt, 1)
    tokens, loads = _total_work(bench, chosen)
    seconds = tokens / probe.prefill_rate * _SLOWDOWN + loads * (probe.sent - server.started)
    duration = "a minute or less" if seconds <= 60 else f"{math.ceil(seconds / 60)} minutes"
    names = ", ".join(workload.name for workload in chosen)
    session.on_progress(Progress(f"{names} will take about {duration}"))


def _total_work(bench: Benchmark, workloads: Sequence[Workload]) -> tuple[int, int]:
    """Returns how many tokens the workloads prefill, and how many times they load a model."""
    sizes = bench.sizes
    lengths = {"turns": _CONVERSATIONS * sizes.turn_tokens, "shared-prompt": sizes.system_tokens}
    tokens = loads = 0
    opened = {}
    for workload in workloads:
        name, rounds = workload.name, bench.rounds_of(workload)
        length, each = lengths.get(name, sizes.conversation_tokens), _LOADS_PER_SAMPLE.get(name, 1)
        for peer in _peers_in(workload, bench):
            loads += rounds * each
            tokens += rounds * (each * _TURN_TOKENS if peer.is_stoker else length)
            if peer.is_stoker:
                opened[peer.label, name if name in lengths else "long"] = length
    return tokens + sum(opened.values()), loads


async def _interleave(
    session: BenchSession,
    workload: Workload,
    measure: Callable[[ManagedPeer, Sequence[Conversation]], Awaitable[Sample]],
    inputs: Iterator[Sequence[Conversation]],
) -> Samples:
    peers, rounds = _peers_in(workload, session.bench), session.bench.rounds_of(workload)
    return await session.interleave(workload.name, peers, measure, inputs, rounds)


def _peers_in(workload: Workload, bench: Benchmark) -> list[ManagedPeer]:
    return [peer for peer in bench.managed if not workload.needs_router or has_router(peer)]


def _stokers(session: BenchSession) -> list[ManagedPeer]:
    return [peer for peer in session.bench.managed if peer.is_stoker]


def _growing(chats: Sequence[Conversation]) -> Iterator[Sequence[Conversation]]:
    """Yields the chats for each round, each with one more question."""
    while True:
        for chat in chats:
            chat.add_question()
        yield chats


async def _long_conversation(session: BenchSession) -> Conversation:
    chat = Conversation(short_system(session.random), session.random)
    for peer in _stokers(session):
        session.on_progress(Progress(f"Starting a long conversation with {peer.label}"))
        async with _serving(session, peer) as server:
            await chat.open(server, peer.model, session.bench.sizes.conversation_tokens)
    return chat


@asynccontextmanager
async def _serving(session: BenchSession, peer: ManagedPeer) -> AsyncIterator[LiveServer]:
    async with serving(peer, session.bench.load_timeout) as server, naming_errors(server):
        yield server


async def _after_restart(
    session: BenchSession, peer: ManagedPeer, chats: Sequence[Conversation]
) -> Sample:
    cache = _page_cache(peer, [session.bench.model])
    async with _serving(session, peer) as server:
        timed = (await chats[0].ask(server, peer.model)).since(server.started)
    return Sample(timed.first_token, [timed], cache)


async def _resume(server: LiveServer, chat: Conversation, model: str) -> None:
    """Loads the model, and gives stoker the conversation as its last turn left it."""
    await (chat.repeat(server, model) if server.peer.is_stoker else _greet(server, model))


async def _mean_wait(
    server: LiveServer, chats: Sequence[tuple[Conversation, str]], cache: PageCache
) -> Sample:
    """Asks each conversation's newest question of the model that is paired with it."""
    requests = [await chat.ask(server, model) for chat, model in chats]
    mean = statistics.fmean(request.first_token - request.sent for request in requests)
    return Sample(mean, [request.since(requests[0].sent) for request in requests], cache)


def _page_cache(peer: ManagedPeer, models: Sequence[Model]) -> PageCache:
    weights = [shard for model in models for shard in model.weights]
    return PageCache(cached_share(weights), cached_share(snapshot_files(peer)))


async def _model_pair(session: BenchSession) -> "_ModelPair":
    return _ModelPair(session.bench, session.scratch)


async def _greet(server: LiveServer, model: str) -> None:
    await timed_request(server.client, server.peer.api, model, greeting(Random()), 1)


class _ModelPair:
    """Two models under names that stoker and llama-server's router find without importing them.

    They are links in the layouts of `--models-dir` and of Hugging Face's cache. stoker identifies a
    linked file by its target, so a tuned profile still applies.
    """

    def __init__(self, bench: Benchmark, scratch: Path) -> None:
        self._flags = ("--models-max", "1", *bench.flags)
        self._folder, self._hub = scratch / "models", scratch / "hub"
        second = bench.second_model or bench.model
        if not bench.second_model and bench.includes("swap", "turns"):
            second = twin_of(bench.model, scratch)
        self.models = (bench.model, second)
        if any(workload.needs_router for workload in bench.workloads):
            for name, model in zip(_NAMES, self.models, strict=True):
                _link(model, self._folder / name)
                _link(model, self._hub / f"models--{_OWNER}--{name}/snapshots/main")

    def router(self, peer: ManagedPeer) -> tuple[ManagedPeer, Sequence[str]]:
        """Returns the peer as a server that loads one model at a time, and the models' names."""
        if not peer.is_stoker:
            command = (*peer.engine.command, "--models-dir", str(self._folder), *self._flags)
            return replace(peer, command=command), _NAMES
        names = [
            model.name if model.origin in ("store", "ollama") else f"hf.co/{_OWNER}/{name}"
            for name, model in zip(_NAMES, self.models, strict=True)
        ]
        variables = {**peer.variables, "HF_HUB_CACHE": str(self._hub)}
        command = (*STOKER_COMMAND, "serve", *self._flags)
        return replace(peer, command=command, variables=variables), names


def _link(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True)
    total = len(model.weights)
    for number, shard in enumerate(model.weights, 1):
        name = shard_name("model", number, total) if total > 1 else "model.gguf"
        (folder / name).symlink_to(shard.resolve())
    if model.projector:
        (folder / "mmproj.gguf").symlink_to(model.projector.resolve())


def twin_of(model: Model, folder: Path) -> Model:
    """Makes a distinct but equally fast model, by changing the case of one letter of metadata."""
    original, copy = model.weights[0], folder / "twin.gguf"
    position = _harmless_letter(original)
    if not clone(original, copy):
        require_space(folder, original.stat().st_size, "A second copy of the model")
        shutil.copyfile(original, copy)
    with copy.open("r+b") as file:
        file.seek(position)
        letter = file.read(1)
        file.seek(position)
        file.write(letter.swapcase())
        file.flush()
        # Otherwise the disk would be busy with it during the first samples.
        os.fsync(file.fileno())
    return replace(model, weights=(copy, *model.weights[1:]), origin="file")


def _harmless_letter(path: Path) -> int:
    header, position = read_header(path), _PREAMBLE_BYTES
    for key, entry in encoded_metadata(path).items():
        position += len(entry)
        text = header.text(key).encode() if key in _LABELS else b""
        if (letter := re.search(rb"[A-Za-z]", text)) and entry.endswith(text):
            return position - len(text) + letter.start()
    raise InputError(
        f"{path} has no name to change for a copy. Give another model with --second-model."
    )


class _Status(msgspec.Struct):
    value: str


class _Listed(msgspec.Struct):
    id: str
    status: _Status


class _Listing(msgspec.Struct):
    data: list[_Listed]


async def _unload(peer: ManagedPeer, client: Client, model: str) -> None:
    """Returns when the model's process has ended. llama-server's router answers sooner."""
    if peer.is_stoker:
        await client.unload(model)
        return
    await client.fetch(dict, "/models/unload", {"model": model})
    for _ in range(round(_UNLOAD_SECONDS / _POLL_SECONDS)):
        if _Listed(model, _Status("unloaded")) in (await client.fetch(_Listing, "/models")).data:
            return
        await asyncio.sleep(_POLL_SECONDS)
    raise EngineError(f"{peer.label} did not unload its model. Run the benchmark again.")
