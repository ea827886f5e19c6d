"""A long conversation is read, and a short question in it is answered.

Reading takes minutes, so each reading serves every figure that was asked for.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

from stoker.bench import prompts
from stoker.bench.benchmark import Benchmark, rotations
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import SETTLE_SECONDS, Server, blaming, scored, serving
from stoker.bench.timing import SAMPLING, Message, Timed, timed_chat, timed_request
from stoker.bench.workloads import (
    DEEP_DECODE,
    DEEP_PREFILL,
    DEPTH,
    FOLLOW_UP,
    Workload,
    decode_rate,
    prefill_rate,
)
from stoker.bench.workloads.conversations import long_chat
from stoker.errors import InputError
from stoker.gguf.header import ModelFacts
from stoker.notes import Note, OnProgress

_WARM_UP_TOKENS = 8
# The conversation's length is only near the one that was asked for.
_SPARE_TOKENS = 32
# A small model copies from the context or loops, and n-gram drafts would then write its reply.
_REPEAT_PENALTY = 100


def check_room(bench: Benchmark, facts: ModelFacts) -> None:
    """Fails now, rather than after the reading."""
    most = (facts.context_length or 0) - bench.sizes.reply_tokens - _SPARE_TOKENS
    is_asked = any(workload in DEPTH for workload in bench.workloads)
    if is_asked and facts.context_length and bench.sizes.conversation_tokens > most:
        raise InputError(
            f"{bench.model.name} holds {facts.context_length} tokens, the reply included. "
            f"Lower --conversation-tokens to {most} or less."
        )


class DepthWorkloads:
    def __init__(self, bench: Benchmark, on_progress: OnProgress) -> None:
        self._bench, self._on_progress = bench, on_progress
        self._random = Random()
        self._chosen = [workload for workload in DEPTH if workload in bench.workloads]
        self._samples: dict[Workload, dict[str, list[Sample]]] = {
            workload: {peer.label: [] for peer in bench.peers} for workload in DEPTH
        }

    async def measure(self) -> dict[Workload, Result]:
        rounds, places = self._bench.rounds_of(self._chosen[0]), range(len(self._bench.peers))
        readings, questions = (rounds, 1) if DEEP_PREFILL in self._chosen else (1, rounds)
        for order in rotations(DEEP_PREFILL.name, places, readings, self._on_progress):
            async with self._fresh_servers() as servers:
                tokens = self._bench.sizes.conversation_tokens - prompts.FOLLOW_UP_TOKENS
                chat = await long_chat(servers[0], self._random, tokens)
                opening, in_order = self._with_question(chat, 0), []
                for place in order:
                    timed = await self._ask(servers[place], opening, 1)
                    self._record(DEEP_PREFILL, servers[place], prefill_rate(0, [timed]), timed)
                    in_order.append(servers[place])
                if self._chosen != [DEEP_PREFILL]:
                    await self._follow_up(in_order, chat, questions)
        return {workload: compare(workload, self._samples[workload]) for workload in self._chosen}

    def notes(self) -> list[Note]:
        """A single reading has no interval, so it is no result."""
        if DEEP_PREFILL in self._chosen:
            return []
        readings = {label: taken[0] for label, taken in self._samples[DEEP_PREFILL].items()}
        rates = ", ".join(f"{label} {each.value:.1f} tokens/s" for label, each in readings.items())
        tokens = next(iter(readings.values())).requests[0].prompt_tokens
        return [Note("read-once", f"The conversation of {tokens:,} tokens was read once: {rates}.")]

    @asynccontextmanager
    async def _fresh_servers(self) -> AsyncIterator[list[Server]]:
        """They hold no earlier conversation, which would share the cache with the next."""
        async with AsyncExitStack() as stack:
            servers, essay = [], prompts.essay(self._random)
            for peer in self._bench.peers:
                server = await stack.enter_async_context(serving(peer, self._bench.load_timeout))
                # Or else stoker would write a snapshot during another server's turn.
                server.client.forbid_saving()
                async with blaming(server):
                    await timed_request(server.client, peer.api, peer.model, essay, _WARM_UP_TOKENS)
                servers.append(server)
            yield servers

    async def _follow_up(
        self, servers: Sequence[Server], chat: Sequence[Message], count: int
    ) -> None:
        """Each question replaces the last, so that the depth stays the same."""
        reply_tokens = self._bench.sizes.reply_tokens if DEEP_DECODE in self._chosen else 1
        for number, order in enumerate(
            rotations(self._chosen[-1].name, servers, count, self._on_progress), start=1
        ):
            messages = self._with_question(chat, number)
            for server in order:
                timed = await self._ask(server, messages, reply_tokens)
                self._record(FOLLOW_UP, server, timed.first_token, timed)
                self._record(DEEP_DECODE, server, decode_rate(0, [timed]), timed)

    def _with_question(self, chat: Sequence[Message], number: int) -> list[Message]:
        return [*chat, {"role": "user", "content": prompts.follow_up(self._random, number)}]

    def _record(self, workload: Workload, server: Server, value: float, timed: Timed) -> None:
        if workload in (DEEP_PREFILL, *self._chosen):
            sample = Sample(scored(server, workload.name, value), [timed])
            self._samples[workload][server.peer.label].append(sample)

    async def _ask(self, server: Server, messages: Sequence[Message], tokens: int) -> Timed:
        client, peer = server.client, server.peer
        everything = self._bench.sizes.conversation_tokens + _SPARE_TOKENS + tokens
        sampling = {**SAMPLING, "repeat_penalty": _REPEAT_PENALTY, "repeat_last_n": everything}
        await asyncio.sleep(SETTLE_SECONDS)
        async with blaming(server):
            timed, _ = await timed_chat(client, peer.api, peer.model, messages, tokens, sampling)
        return timed.since(timed.sent)
