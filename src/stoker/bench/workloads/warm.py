"""Workloads that time the return to a conversation after the engine that held it is gone.

Each sample has a server of its own, so that one server's memory or snapshot writes never slow
another's sample.
"""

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

from stoker.bench import prompts
from stoker.bench.benchmark import Benchmark, Samples, Workload
from stoker.bench.memory import cached_share
from stoker.bench.prompts import TURN_TOKENS, Message
from stoker.bench.report import PageCache, Sample, TimedRequest
from stoker.bench.servers import STOKER_COMMAND, LiveServer, ManagedPeer
from stoker.errors import InputError
from stoker.files import clone, require_space
from stoker.gguf.header import encoded_metadata, read_header
from stoker.gguf.model import shard_name
from stoker.models.model import Model
from stoker.notes import Progress

_CONVERSATIONS = 4
_OPENING_TURNS = 3
_REPLY_TOKENS = 16
_SHORT_SYSTEM_TOKENS = 16

_PROBE_WORDS = 96
# A long prompt is prefilled more slowly than the probe.
_SLOWDOWN = 1.25
# A short turn with its reply takes about as long as the prefill of this many tokens.
_TURN_COST = 120
_LOADS_PER_SAMPLE = {"unload": 2, "swap": 3, "turns": _CONVERSATIONS + 1}

_NAMES = ("first", "second")
_OWNER = "stoker-bench"
# These values are for people, and llama.cpp ignores at least their letter case.
_LABELS = ("general.name", "general.basename", "general.size_label", "general.license")
_PREAMBLE_BYTES = 24


class Conversation:
    """A chat that grows by a question in each round. Each stoker's history has its own replies.

    A bare engine keeps nothing across the events that are timed, so it never prefills the
    conversation beforehand. It is sent the first stoker's history, and asked for one token.
    """

    def __init__(self, system: Message, random: Random) -> None:
        self._system, self._random = system, random
        self._questions: list[Message] = []
        self._histories: dict[str, list[Message]] = {}

    def add_question(self, notes: str = "") -> None:
        self._questions.append(prompts.shop_question(self._random, notes))

    async def open(self, server: LiveServer, tokens: int) -> None:
        """Talks until one more question makes a prompt of about `tokens`."""
        held = len(self._system["content"].split()) + TURN_TOKENS // 2
        for turn in range(_OPENING_TURNS):
            if turn == len(self._questions):
                share = (tokens - TURN_TOKENS // 2 - held) // (_OPENING_TURNS - turn) - TURN_TOKENS
                self.add_question(
                    await prompts.shop_notes(self._random, share, server.count_tokens)
                )
            timed = await self._take_turn(server, turn)
            held = timed.prompt_tokens + timed.reply_tokens

    async def ask(self, server: LiveServer) -> TimedRequest:
        """Asks the newest question."""
        return await self._take_turn(server, len(self._questions) - 1)

    async def resume(self, server: LiveServer) -> None:
        """Loads the model. A stoker gets the previous question again, which fills its KV cache."""
        if server.peer.is_stoker:
            await self._take_turn(server, len(self._questions) - 2)
        else:
            await _greet(server)

    async def _take_turn(self, server: LiveServer, turn: int) -> TimedRequest:
        is_stoker = server.peer.is_stoker
        earlier = self._histories.get(server.label if is_stoker else "stoker", [])
        messages = [*earlier[: 2 * turn], self._questions[turn]]
        timed, reply = await server.chat(
            [self._system, *messages], _REPLY_TOKENS if is_stoker else 1
        )
        if is_stoker:
            self._histories[server.label] = [*messages, prompts.assistant(reply)]
        return timed


async def restart(bench: Benchmark, workload: Workload) -> Samples:
    chat = await bench.once(_long_conversation)
    return await _interleave(bench, workload, partial(_after_restart, bench), _growing([chat]))


async def unload(bench: Benchmark, workload: Workload) -> Samples:
    return await _after_eviction(bench, workload, lambda first, second: first.unload())


async def swap(bench: Benchmark, workload: Workload) -> Samples:
    return await _after_eviction(bench, workload, lambda first, second: _greet(second))


async def turns(bench: Benchmark, workload: Workload) -> Samples:
    models, random = await bench.once(_two_models), bench.random
    chats = [Conversation(prompts.shop_system(random), random) for _ in range(_CONVERSATIONS)]
    for peer in _stokers(bench):
        bench.on_progress(Progress(f"Starting {len(chats)} conversations with {peer.label}"))
        async with _router(bench, peer) as servers:
            for chat, server in zip(chats, cycle(servers)):
                await chat.open(server, bench.sizes.turn_tokens)

    async def measure(peer: ManagedPeer, chats: Sequence[Conversation]) -> Sample:
        async with _router(bench, peer) as servers:
            await chats[-1].resume(servers[-1])
            return await _mean_wait(chats, servers, _page_cache(peer, models))

    return await _interleave(bench, workload, measure, _growing(chats))


async def shared_prompt(bench: Benchmark, workload: Workload) -> Samples:
    tokens, random, system = bench.sizes.system_tokens - _SHORT_SYSTEM_TOKENS, bench.random, None
    for peer in _stokers(bench):
        bench.on_progress(Progress(f"Giving {peer.label} a long system prompt"))
        async with bench.serving(peer) as server:
            if system is None:
                notes = await prompts.shop_notes(random, tokens, server.count_tokens)
                system = prompts.shop_system(random, notes)
            await Conversation(system, random).open(server, 0)
    assert system is not None
    new_chats = (next(_growing([Conversation(system, random)])) for _ in count())
    return await _interleave(bench, workload, partial(_after_restart, bench), new_chats)


async def _after_restart(
    bench: Benchmark, peer: ManagedPeer, chats: Sequence[Conversation]
) -> Sample:
    cache = _page_cache(peer, [bench.model])
    async with bench.serving(peer) as server:
        timed = (await chats[0].ask(server)).since(server.started)
    return Sample(timed.first_token, [timed], cache)


async def _after_eviction(
    bench: Benchmark, workload: Workload, evict: Callable[[LiveServer, LiveServer], Awaitable[None]]
) -> Samples:
    """Times the long conversation's next turn, after `evict` has removed the first model."""
    chat = await bench.once(_long_conversation)

    async def measure(peer: ManagedPeer, chats: Sequence[Conversation]) -> Sample:
        async with _router(bench, peer) as (first, second):
            await chat.resume(first)
            await evict(first, second)
            return await _mean_wait(chats, [first], _page_cache(peer, [bench.model]))

    return await _interleave(bench, workload, measure, _growing([chat]))


async def _interleave(
    bench: Benchmark,
    workload: Workload,
    measure: Callable[[ManagedPeer, Sequence[Conversation]], Awaitable[Sample]],
    inputs: Iterator[Sequence[Conversation]],
) -> Samples:
    peers = _peers_in(workload, bench)
    return await bench.interleave(workload.name, peers, measure, inputs, workload.rounds)


def _peers_in(workload: Workload, bench: Benchmark) -> list[ManagedPeer]:
    return [peer for peer in bench.managed if peer.has_router or not workload.needs_router]


def _stokers(bench: Benchmark) -> list[ManagedPeer]:
    return [peer for peer in bench.managed if peer.is_stoker]


def _growing(chats: Sequence[Conversation]) -> Iterator[Sequence[Conversation]]:
    """Yields the chats for each round, each with one more question."""
    while True:
        for chat in chats:
            chat.add_question()
        yield chats


async def _long_conversation(bench: Benchmark) -> Conversation:
    chat = Conversation(prompts.shop_system(bench.random), bench.random)
    for peer in _stokers(bench):
        bench.on_progress(Progress(f"Starting a long conversation with {peer.label}"))
        async with bench.serving(peer) as server:
            await chat.open(server, bench.sizes.conversation_tokens)
    return chat


async def _greet(server: LiveServer) -> None:
    await server.ask(prompts.greeting(Random()), 1)


async def _mean_wait(
    chats: Sequence[Conversation], servers: Sequence[LiveServer], cache: PageCache
) -> Sample:
    """Asks each conversation's newest question, of the servers' models in turn."""
    requests = [await chat.ask(server) for chat, server in zip(chats, cycle(servers))]
    mean = statistics.fmean(request.first_token - request.sent for request in requests)
    return Sample(mean, [request.since(requests[0].sent) for request in requests], cache)


def _page_cache(peer: ManagedPeer, models: Sequence[Model]) -> PageCache:
    weights = [shard for model in models for shard in model.weights]
    return PageCache(cached_share(weights), cached_share(peer.snapshot_files()))


async def announce_duration(bench: Benchmark) -> None:
    """Says roughly how long the chosen warm workloads will take, judging by one short prompt."""
    chosen = bench.group("warm")
    if any(workload.needs_router for workload in chosen):
        await bench.once(_two_models)  # It may fail for lack of space, so it comes first.
    async with bench.serving(bench.managed[0]) as server:
        probe = await server.ask(prompts.long_list(bench.random, _PROBE_WORDS), 1)
    tokens, loads = _total_work(bench, chosen)
    seconds = tokens / probe.prefill_rate * _SLOWDOWN + loads * (probe.sent - server.started)
    duration = "a minute or less" if seconds <= 60 else f"{math.ceil(seconds / 60)} minutes"
    names = ", ".join(workload.name for workload in chosen)
    bench.on_progress(Progress(f"{names} will take about {duration}"))


def _total_work(bench: Benchmark, workloads: Sequence[Workload]) -> tuple[int, int]:
    """Returns how many tokens the workloads prefill, and how many times they load a model."""
    sizes = bench.sizes
    lengths = {"turns": _CONVERSATIONS * sizes.turn_tokens, "shared-prompt": sizes.system_tokens}
    tokens = loads = 0
    opened = {}
    for workload in workloads:
        name, rounds = workload.name, workload.rounds
        length, each = lengths.get(name, sizes.conversation_tokens), _LOADS_PER_SAMPLE.get(name, 1)
        for peer in _peers_in(workload, bench):
            loads += rounds * each
            tokens += rounds * (each * _TURN_COST if peer.is_stoker else length)
            if peer.is_stoker:
                opened[peer.label, name if name in lengths else "long"] = length
    return tokens + sum(opened.values()), loads


async def _two_models(bench: Benchmark) -> Sequence[Model]:
    """Links two models where stoker and llama-server's router find them without importing them.

    The links are in the layouts of `--models-dir` and of Hugging Face's cache. stoker identifies a
    linked file by its target, so a tuned profile still applies.
    """
    second = bench.second_model or bench.model
    if not bench.second_model and bench.includes("swap", "turns"):
        second = twin_of(bench.model, bench.scratch)
    for name, model in zip(_NAMES, (bench.model, second), strict=True):
        _link(model, bench.scratch / "models" / name)
        _link(model, bench.scratch / f"hub/models--{_OWNER}--{name}/snapshots/main")
    return bench.model, second


@asynccontextmanager
async def _router(bench: Benchmark, peer: ManagedPeer) -> AsyncIterator[list[LiveServer]]:
    """Starts the peer as a server that holds one model at a time, and yields it for each model."""
    models, names, variables = await bench.once(_two_models), list(_NAMES), peer.variables
    program = (*peer.engine.command, "--models-dir", str(bench.scratch / "models"))
    if peer.is_stoker:
        program = (*STOKER_COMMAND, "serve")
        variables = {**variables, "HF_HUB_CACHE": str(bench.scratch / "hub")}
        names = [
            model.name if model.origin in ("store", "ollama") else f"hf.co/{_OWNER}/{name}"
            for name, model in zip(_NAMES, models, strict=True)
        ]
    router = replace(peer, program=(*program, "--models-max", "1"), variables=variables)
    async with bench.serving(router) as server:
        yield [server.for_model(name) for name in names]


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
