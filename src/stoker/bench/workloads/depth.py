"""Workloads in a long conversation: its prefill, and then short questions in it.

A prefill takes minutes, so each one serves all three workloads. If `deep-prefill` is measured,
every round has a new conversation and one question. Otherwise one conversation has all the rounds.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import count

from stoker.bench import prompts
from stoker.bench.benchmark import (
    SETTLE_SECONDS,
    SPARE_TOKENS,
    WARM_UP_TOKENS,
    Benchmark,
    Samples,
    Workload,
    require_timed,
)
from stoker.bench.compare import rotated
from stoker.bench.prompts import Prompt
from stoker.bench.report import Sample, TimedRequest
from stoker.bench.servers import SAMPLING, LiveServer
from stoker.notes import Note

# A small model copies from the context or loops, and n-gram drafts would then supply its reply.
_REPEAT_PENALTY = 100
_SCORES: dict[str, Callable[[TimedRequest], float]] = {
    "deep-prefill": lambda timed: timed.prefill_rate,
    "follow-up": lambda timed: timed.first_token,
    "deep-decode": lambda timed: timed.decode_rate,
}


async def sample(bench: Benchmark, workload: Workload) -> Samples:
    return (await bench.once(_measure_all))[workload.name]


async def _measure_all(bench: Benchmark) -> Mapping[str, Samples]:
    chosen = bench.group("depth")
    follow_ups = [workload.name for workload in chosen if workload.name != "deep-prefill"]
    rounds = chosen[0].rounds
    prefills, questions = (rounds, 1) if bench.includes("deep-prefill") else (1, rounds)
    reply_tokens = bench.sizes.reply_tokens if bench.includes("deep-decode") else 1
    samples: dict[str, dict[str, list[Sample]]] = {
        name: {peer.label: [] for peer in bench.peers} for name in _SCORES
    }

    async def ask(names: Sequence[str], tokens: int, server: LiveServer, chat: Prompt) -> None:
        everything = bench.sizes.conversation_tokens + SPARE_TOKENS + tokens
        sampling = {**SAMPLING, "repeat_penalty": _REPEAT_PENALTY, "repeat_last_n": everything}
        await asyncio.sleep(SETTLE_SECONDS)
        timed, _ = await server.chat(chat, tokens, sampling)
        timed = timed.since(timed.sent)
        for name in names:
            value = require_timed(server.label, name, _SCORES[name](timed))
            samples[name][server.label].append(Sample(value, [timed]))

    for number in range(prefills):
        async with AsyncExitStack() as stack:
            servers = await _fresh_servers(bench, stack)
            chats, order = await _long_chats(bench, servers[0]), rotated(servers, number)
            task = f"deep-prefill {number + 1}/{prefills}" if prefills > 1 else "deep-prefill"
            await bench.interleave(task, order, partial(ask, ["deep-prefill"], 1), chats, 1)
            if follow_ups:
                follow_up = partial(ask, follow_ups, reply_tokens)
                await bench.interleave(follow_ups[-1], order, follow_up, chats, questions)
    if not bench.includes("deep-prefill"):
        bench.notes.append(_single_prefill(samples["deep-prefill"]))
    return samples


async def _fresh_servers(bench: Benchmark, stack: AsyncExitStack) -> list[LiveServer]:
    """Starts the servers anew, so that no earlier conversation shares the KV cache."""
    servers, essay = [], prompts.essay(bench.random)
    for peer in bench.peers:
        server = await stack.enter_async_context(bench.serving(peer))
        # Otherwise stoker would write a snapshot during another server's turn.
        server.client.forbid_saving()
        await server.ask(essay, WARM_UP_TOKENS)
        servers.append(server)
    return servers


async def _long_chats(bench: Benchmark, server: LiveServer) -> Iterator[Prompt]:
    """Returns one chat with a new last question each time, so that the depth stays the same."""
    random = bench.random
    tokens = bench.sizes.conversation_tokens - prompts.FOLLOW_UP_TOKENS - prompts.TURN_TOKENS
    notes = prompts.user(await prompts.shop_notes(random, tokens, server.count_tokens))
    reply = prompts.assistant("I have read the notes. What can I do for you next?")
    system = prompts.shop_system(random)
    return ([system, notes, reply, prompts.follow_up(random, number)] for number in count())


def _single_prefill(samples: Samples) -> Note:
    """Reports a single prefill in a note: it has no interval, so it is no result."""
    rates = ", ".join(f"{label} {taken[0].value:.1f} tokens/s" for label, taken in samples.items())
    tokens = next(iter(samples.values()))[0].requests[0].prompt_tokens
    return Note("read-once", f"The conversation of {tokens:,} tokens was read once: {rates}.")
