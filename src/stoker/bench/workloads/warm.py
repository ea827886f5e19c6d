"""The wait for a first token when the engine that read the conversation is gone.

Each sample has a server of its own, so that nothing of one server (a save, or just its memory) is
in the way of another.

Two models under names that stoker and llama-server's router find, without importing either.
"""

import asyncio
import os
import re
import shutil
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

import msgspec

from stoker.bench.benchmark import Benchmark, rotations
from stoker.bench.page_cache import PageCache, cached_share
from stoker.bench.prompts import greeting
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import STOKER_COMMAND, Launch, Server, blaming, serving, snapshots_of
from stoker.bench.timing import Message, timed_request
from stoker.bench.workloads import RESTART, SHARED_PROMPT, SWAP, TURNS, UNLOAD, Workload
from stoker.bench.workloads.conversations import Conversation, long_system, short_system
from stoker.client.http import Client
from stoker.errors import EngineError, InputError
from stoker.files import require_space
from stoker.gguf.header import encoded_metadata, read_header
from stoker.gguf.model import shard_name
from stoker.models.blobs import clone
from stoker.models.model import Model
from stoker.notes import OnProgress, Progress

NEED_A_ROUTER = (UNLOAD, SWAP, TURNS)
_POLL_SECONDS = 0.02
_UNLOAD_SECONDS = 60
_NAMES = ("first", "second")
_OWNER = "stoker-bench"
# Text for people, of which llama.cpp ignores at least the letter case.
_LABELS = ("general.name", "general.basename", "general.size_label", "general.license")
_PREAMBLE_BYTES = 24


class _Status(msgspec.Struct):
    value: str


class _Listed(msgspec.Struct):
    id: str
    status: _Status


class _Listing(msgspec.Struct):
    data: list[_Listed]


def has_router(peer: Launch) -> bool:
    return peer.is_stoker or (peer.engine.kind != "embedded" and "--models-max" in peer.engine.help)


class ModelPair:
    """Links in the layouts of `--models-dir` and of Hugging Face's cache.

    stoker identifies a linked file by its target, so a tuned profile still applies.
    """

    def __init__(self, bench: Benchmark, scratch: Path) -> None:
        self._flags = ("--models-max", "1", *bench.flags)
        self._folder, self._hub = scratch / "models", scratch / "hub"
        second = bench.second_model or bench.model
        if not bench.second_model and {SWAP, TURNS} & set(bench.workloads):
            second = twin_of(bench.model, scratch)
        self.models = (bench.model, second)
        if set(NEED_A_ROUTER) & set(bench.workloads):
            for name, model in zip(_NAMES, self.models, strict=True):
                _link(model, self._folder / name)
                _link(model, self._hub / f"models--{_OWNER}--{name}/snapshots/main")

    def router(self, peer: Launch) -> tuple[Launch, Sequence[str]]:
        """The peer as a server that holds either model, but one at a time; and their names."""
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


async def unload(peer: Launch, client: Client, model: str) -> None:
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


def _link(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True)
    total = len(model.weights)
    for number, shard in enumerate(model.weights, 1):
        name = shard_name("model", number, total) if total > 1 else "model.gguf"
        (folder / name).symlink_to(shard.resolve())
    if model.projector:
        (folder / "mmproj.gguf").symlink_to(model.projector.resolve())


def twin_of(model: Model, folder: Path) -> Model:
    """A copy with one letter of its metadata in the other case: as fast, but another model."""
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
        # Or else the disk would be busy with it during the first samples.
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


Sampler = Callable[[Launch], Awaitable[Sample]]
Turn = tuple[Conversation, str]
"""A conversation, and the model that it is with."""

CONVERSATIONS = 4


def rivals_in(workload: Workload, bench: Benchmark) -> list[Launch]:
    return [peer for peer in bench.launches if workload not in NEED_A_ROUTER or has_router(peer)]


class WarmWorkloads:
    def __init__(self, bench: Benchmark, scratch: Path, on_progress: OnProgress) -> None:
        self._bench, self._on_progress = bench, on_progress
        self._random = Random()
        self._stokers = [peer for peer in bench.launches if peer.is_stoker]
        self._long: Conversation | None = None
        self._pair = ModelPair(bench, scratch)

    async def measure(self, workload: Workload) -> Result:
        samplers = await self._prepare(workload)
        rivals, count = rivals_in(workload, self._bench), self._bench.rounds_of(workload)
        samples: dict[str, list[Sample]] = {peer.label: [] for peer in rivals}
        for order in rotations(workload.name, rivals, count, self._on_progress):
            sample = next(samplers)
            for peer in order:
                samples[peer.label].append(await sample(peer))
        return compare(workload, samples)

    async def _prepare(self, workload: Workload) -> Iterator[Sampler]:
        """Does the untimed talking, and gives a sampler for each round."""
        if workload == SHARED_PROMPT:
            return self._sharing(await self._long_system())
        if workload == TURNS:
            chats = await self._several_conversations()
            return self._growing(chats, partial(self._taking_turns, chats))
        chat = await self._long_conversation()
        samplers = {RESTART: self._restarted, UNLOAD: self._unloaded, SWAP: self._swapped}
        return self._growing([chat], partial(samplers[workload], chat))

    @staticmethod
    def _growing(chats: Sequence[Conversation], sampler: Sampler) -> Iterator[Sampler]:
        while True:
            for chat in chats:
                chat.add_question()
            yield sampler

    def _sharing(self, system: Message) -> Iterator[Sampler]:
        while True:
            chat = Conversation(system, self._random)
            chat.add_question()
            yield partial(self._restarted, chat)

    async def _long_conversation(self) -> Conversation:
        if self._long is None:
            self._long = Conversation(short_system(self._random), self._random)
            for peer in self._stokers:
                self._on_progress(Progress(f"Starting a long conversation with {peer.label}"))
                async with self._serving(peer) as server:
                    await self._long.open(server, peer.model, self._bench.sizes.conversation_tokens)
        return self._long

    async def _several_conversations(self) -> list[Conversation]:
        random = self._random
        chats = [Conversation(short_system(random), random) for _ in range(CONVERSATIONS)]
        for peer in self._stokers:
            self._on_progress(Progress(f"Starting {len(chats)} conversations with {peer.label}"))
            launch, models = self._pair.router(peer)
            async with self._serving(launch) as server:
                for chat, model in zip(chats, cycle(models)):
                    await chat.open(server, model, self._bench.sizes.turn_tokens)
        return chats

    async def _long_system(self) -> Message:
        tokens, system = self._bench.sizes.system_tokens, None
        for peer in self._stokers:
            self._on_progress(Progress(f"Giving {peer.label} a long system prompt"))
            async with self._serving(peer) as server:
                system = system or await long_system(server, peer.model, self._random, tokens)
                await Conversation(system, self._random).open(server, peer.model, 0)
        assert system is not None
        return system

    async def _restarted(self, chat: Conversation, peer: Launch) -> Sample:
        cache = _page_cache(peer, [self._bench.model])
        async with self._serving(peer) as server:
            timed = (await chat.ask(server, peer.model)).since(server.started)
        return Sample(timed.first_token, [timed], cache)

    async def _unloaded(self, chat: Conversation, peer: Launch) -> Sample:
        launch, (model, _) = self._pair.router(peer)
        async with self._serving(launch) as server:
            await _resume(peer, server, chat, model)
            await unload(launch, server.client, model)
            return await _waits(server, [(chat, model)], _page_cache(peer, [self._bench.model]))

    async def _swapped(self, chat: Conversation, peer: Launch) -> Sample:
        launch, (model, other) = self._pair.router(peer)
        async with self._serving(launch) as server:
            await _resume(peer, server, chat, model)
            await _greet(server, other)
            return await _waits(server, [(chat, model)], _page_cache(peer, [self._bench.model]))

    async def _taking_turns(self, chats: Sequence[Conversation], peer: Launch) -> Sample:
        launch, models = self._pair.router(peer)
        turns = list(zip(chats, cycle(models)))
        async with self._serving(launch) as server:
            await _resume(peer, server, *turns[-1])
            return await _waits(server, turns, _page_cache(peer, self._pair.models))

    @asynccontextmanager
    async def _serving(self, peer: Launch) -> AsyncIterator[Server]:
        async with serving(peer, self._bench.load_timeout) as server, blaming(server):
            yield server


async def _resume(peer: Launch, server: Server, chat: Conversation, model: str) -> None:
    """Leaves the server as the conversation's last turn would, as far as that outlives an event."""
    await (chat.repeat(server, model) if peer.is_stoker else _greet(server, model))


async def _greet(server: Server, model: str) -> None:
    await timed_request(server.client, server.peer.api, model, greeting(Random()), 1)


async def _waits(server: Server, turns: Sequence[Turn], cache: PageCache) -> Sample:
    requests = [await chat.ask(server, model) for chat, model in turns]
    mean = statistics.fmean(request.first_token - request.sent for request in requests)
    return Sample(mean, [request.since(requests[0].sent) for request in requests], cache)


def _page_cache(peer: Launch, models: Sequence[Model]) -> PageCache:
    weights = [shard for model in models for shard in model.weights]
    return PageCache(cached_share(weights), cached_share(snapshots_of(peer)))
