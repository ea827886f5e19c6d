"""The wait for a first token when the engine that read the conversation is gone.

Each sample has a server of its own, so that nothing of one server (a save, or just its memory) is
in the way of another.
"""

import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

from stoker.bench.benchmark import Benchmark, rotations
from stoker.bench.conversations import Conversation, long_system, short_system
from stoker.bench.model_pair import NEED_A_ROUTER, ModelPair, has_router, unload
from stoker.bench.page_cache import PageCache, cached_share
from stoker.bench.prompts import greeting
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import Launch, Server, blaming, serving, snapshots_of
from stoker.bench.timing import Message, timed_request
from stoker.bench.workloads import RESTART, SHARED_PROMPT, SWAP, TURNS, UNLOAD, Workload
from stoker.models.model import Model
from stoker.notes import OnProgress, Progress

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
