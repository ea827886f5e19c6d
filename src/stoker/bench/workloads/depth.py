"""Workloads in a long conversation: its prefill, and then short questions in it.

A prefill takes minutes, so each one serves all three workloads. If `deep-prefill` is measured,
every round has a new conversation and one question. Otherwise one conversation has all the rounds.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import count

from stoker.bench import prompts
from stoker.bench.benchmark import (
    WARM_UP_TOKENS,
    Benchmark,
    BenchSession,
    Samples,
    Workload,
    settle,
)
from stoker.bench.compare import rotated
from stoker.bench.results import Sample
from stoker.bench.servers import LiveServer, naming_errors, require_timed, serving
from stoker.bench.timing import SAMPLING, Message, TimedRequest, timed_chat, timed_request
from stoker.bench.workloads.conversations import long_chat
from stoker.errors import InputError
from stoker.gguf.header import ModelFacts
from stoker.notes import Note

# The conversation's length is only near the one that was asked for.
_SPARE_TOKENS = 32
# A small model copies from the context or loops, and n-gram drafts would then supply its reply.
_REPEAT_PENALTY = 100
_SCORES: dict[str, Callable[[TimedRequest], float]] = {
    "deep-prefill": lambda timed: timed.prefill_rate,
    "follow-up": lambda timed: timed.first_token,
    "deep-decode": lambda timed: timed.decode_rate,
}


def check_room(bench: Benchmark, facts: ModelFacts) -> None:
    """Refuses a conversation that the model cannot hold, before minutes go into its prefill."""
    most = (facts.context_length or 0) - bench.sizes.reply_tokens - _SPARE_TOKENS
    is_asked = any(workload.group == "depth" for workload in bench.workloads)
    if is_asked and facts.context_length and bench.sizes.conversation_tokens > most:
        raise InputError(
            f"{bench.model.name} holds {facts.context_length} tokens, the reply included. "
            f"Lower --conversation-tokens to {most} or less."
        )


async def sample(session: BenchSession, workload: Workload) -> Samples:
    return (await session.once(_measure_all))[workload.name]


async def _measure_all(session: BenchSession) -> Mapping[str, Samples]:
    bench = session.bench
    chosen = [workload for workload in bench.workloads if workload.name in _SCORES]
    follow_ups = [workload.name for workload in chosen if workload.name != "deep-prefill"]
    rounds = bench.rounds_of(chosen[0])
    prefills, questions = (rounds, 1) if bench.includes("deep-prefill") else (1, rounds)
    reply_tokens = bench.sizes.reply_tokens if bench.includes("deep-decode") else 1
    samples: dict[str, dict[str, list[Sample]]] = {
        name: {peer.label: [] for peer in bench.peers} for name in _SCORES
    }

    async def ask(
        names: Sequence[str], tokens: int, server: LiveServer, chat: list[Message]
    ) -> None:
        timed = await _timed(bench, server, chat, tokens)
        for name in names:
            value = require_timed(server.label, name, _SCORES[name](timed))
            samples[name][server.label].append(Sample(value, [timed]))

    for number in range(prefills):
        async with _fresh_servers(session) as servers:
            tokens = bench.sizes.conversation_tokens - prompts.FOLLOW_UP_TOKENS
            chats = _with_questions(session, await long_chat(servers[0], session.random, tokens))
            order, of_all = rotated(servers, number), f" {number + 1}/{prefills}" * (prefills > 1)
            prefill = partial(ask, ["deep-prefill"], 1)
            await session.interleave(f"deep-prefill{of_all}", order, prefill, chats, 1)
            if follow_ups:
                follow_up = partial(ask, follow_ups, reply_tokens)
                await session.interleave(follow_ups[-1], order, follow_up, chats, questions)
    if not bench.includes("deep-prefill"):
        session.notes.append(_single_prefill(samples["deep-prefill"]))
    return samples


def _with_questions(session: BenchSession, chat: Sequence[Message]) -> Iterator[list[Message]]:
    """Yields the chat with a new last question each time, so that the depth stays the same."""
    for number in count():
        yield [*chat, {"role": "user", "content": prompts.follow_up(session.random, number)}]


def _single_prefill(samples: Samples) -> Note:
    """Reports a single prefill in a note: it has no interval, so it is no result."""
    rates = ", ".join(f"{label} {taken[0].value:.1f} tokens/s" for label, taken in samples.items())
    tokens = next(iter(samples.values()))[0].requests[0].prompt_tokens
    return Note("read-once", f"The conversation of {tokens:,} tokens was read once: {rates}.")


@asynccontextmanager
async def _fresh_servers(session: BenchSession) -> AsyncIterator[list[LiveServer]]:
    """Starts the servers anew, so that no earlier conversation shares the KV cache."""
    async with AsyncExitStack() as stack:
        servers, essay = [], prompts.essay(session.random)
        for peer in session.bench.peers:
            server = await stack.enter_async_context(serving(peer, session.bench.load_timeout))
            # Otherwise stoker would write a snapshot during another server's turn.
            server.client.forbid_saving()
            async with naming_errors(server):
                await timed_request(server.client, peer.api, peer.model, essay, WARM_UP_TOKENS)
            servers.append(server)
        yield servers


async def _timed(
    bench: Benchmark, server: LiveServer, messages: Sequence[Message], tokens: int
) -> TimedRequest:
    client, peer = server.client, server.peer
    everything = bench.sizes.conversation_tokens + _SPARE_TOKENS + tokens
    sampling = {**SAMPLING, "repeat_penalty": _REPEAT_PENALTY, "repeat_last_n": everything}
    await settle()
    async with naming_errors(server):
        timed, _ = await timed_chat(client, peer.api, peer.model, messages, tokens, sampling)
    return timed.since(timed.sent)
