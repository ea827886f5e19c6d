"""Workloads of single requests with fresh prompts, which no cache holds.

All but `cold_start` run on the servers that stay up for the whole session. `pp512` and `tg128` are
llama-bench's tests through a server: random tokens go in, with no chat template.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from stoker.bench import prompts
from stoker.bench.benchmark import WARM_UP_TOKENS, BenchSession, Samples, Workload, settle
from stoker.bench.prompts import BenchPrompt
from stoker.bench.results import Sample
from stoker.bench.servers import LiveServer, Peer, naming_errors, require_timed, serving
from stoker.bench.timing import SAMPLING, TimedRequest, timed_request
from stoker.client.wire import Report, raise_reported
from stoker.kvcache.slots import SHORT

_CLIENTS = 4
_FIRST_TOKENS_PER_ROUND = 12
# stoker saves a long conversation after two idle seconds, which would be in the middle of the
# next server's sample unless samples are brief.
_BRIEF_SECONDS = 1
_SAVE_SECONDS = 2.5
_PP_TOKENS, _TG_TOKENS = 512, 128
# Text that never repeats itself gives n-gram speculation nothing to draft.
_UNPREDICTABLE = {**SAMPLING, "temperature": 10, "top_k": 40}


@dataclass(frozen=True)
class _Load:
    """The requests of one sample, and how their timings become its value."""

    make_prompt: Callable[[], BenchPrompt]
    reply_tokens: int
    score: Callable[[Sequence[TimedRequest]], float]
    """It gets times that count from the start of the sample."""
    clients: int = 1
    samples_per_round: int = 1


async def prose(session: BenchSession, workload: Workload) -> Samples:
    essay = partial(prompts.essay, session.random)
    load = _Load(essay, session.bench.sizes.reply_tokens, _decode_rate)
    return await _interleave(session, workload, load)


async def edit(session: BenchSession, workload: Workload) -> Samples:
    tokens = session.bench.sizes.reply_tokens * 3 // 2
    load = _Load(partial(prompts.edit, session.random, tokens), tokens, _decode_rate)
    return await _interleave(session, workload, load)


async def rename(session: BenchSession, workload: Workload) -> Samples:
    tokens = session.bench.sizes.reply_tokens * 3 // 2
    load = _Load(partial(prompts.rename, session.random, tokens), tokens, _decode_rate)
    return await _interleave(session, workload, load)


async def prefill(session: BenchSession, workload: Workload) -> Samples:
    words = partial(prompts.long_list, session.random, session.bench.sizes.prompt_words)
    return await _interleave(session, workload, _Load(words, 1, lambda sent: sent[0].prefill_rate))


async def four_clients(session: BenchSession, workload: Workload) -> Samples:
    essay = partial(prompts.essay, session.random)
    load = _Load(essay, session.bench.sizes.reply_tokens // 2, total_rate, clients=_CLIENTS)
    return await _interleave(session, workload, load)


async def first_token(session: BenchSession, workload: Workload) -> Samples:
    greeting = partial(prompts.greeting, session.random)
    load = _Load(greeting, 1, first_token_ms, samples_per_round=_FIRST_TOKENS_PER_ROUND)
    return await _interleave(session, workload, load)


async def cold_start(session: BenchSession, workload: Workload) -> Samples:
    load = _Load(partial(prompts.greeting, session.random), 1, first_token_ms)
    return await _interleave(session, workload, load)


async def pp512(session: BenchSession, workload: Workload) -> Samples:
    async def measure(server: LiveServer, prompt: Sequence[int]) -> Sample:
        timed = await _complete(server, prompt, 1)
        return Sample(timed.prefill_rate, [timed])

    return await _llama_bench(session, workload, measure, _PP_TOKENS)


async def tg128(session: BenchSession, workload: Workload) -> Samples:
    return await _llama_bench(session, workload, partial(decode_sample, tokens=_TG_TOKENS), 1)


async def decode_sample(server: LiveServer, prompt: Sequence[int], tokens: int) -> Sample:
    """Measures forward passes a second, so a drafted token adds nothing to the rate."""
    timed = await _complete(server, prompt, tokens + 1)
    return Sample(timed.decode_rate, [timed])


def total_rate(requests: Sequence[TimedRequest]) -> float:
    return sum(each.reply_tokens for each in requests) / max(each.finished for each in requests)


def first_token_ms(requests: Sequence[TimedRequest]) -> float:
    return requests[0].first_token * 1000


def _decode_rate(requests: Sequence[TimedRequest]) -> float:
    return requests[0].decode_rate


async def _interleave(session: BenchSession, workload: Workload, load: _Load) -> Samples:
    """Sends each round's prompts to every server, after a short round that is not counted."""
    bench = session.bench

    async def measure(peer: Peer, task: tuple[list[BenchPrompt], int]) -> Sample:
        await settle()
        if workload.shares_servers:
            requests = await _send(session.servers[peer.label], *task, time.perf_counter())
        else:
            async with serving(peer, bench.load_timeout) as server:
                requests = await _send(server, *task, server.started)
        value = require_timed(peer.label, workload.name, load.score(requests))
        if peer.is_stoker and len(bench.peers) > 1 and any(map(_will_be_saved, requests)):
            await asyncio.sleep(_SAVE_SECONDS)
        return Sample(value, requests)

    def tasks() -> Iterator[tuple[list[BenchPrompt], int]]:
        for number in count():
            tokens = load.reply_tokens if number else min(load.reply_tokens, WARM_UP_TOKENS)
            yield [load.make_prompt() for _ in range(load.clients)], tokens

    peers: Sequence[Peer] = bench.peers if workload.shares_servers else bench.managed
    rounds = bench.rounds_of(workload) * load.samples_per_round + 1
    samples = await session.interleave(workload.name, peers, measure, tasks(), rounds)
    return {label: taken[1:] for label, taken in samples.items()}


async def _send(
    server: LiveServer, batch: Sequence[BenchPrompt], tokens: int, began: float
) -> list[TimedRequest]:
    """Sends the prompts at the same time, and returns timings that count from `began`."""
    peer = server.peer
    async with naming_errors(server):
        requests = await asyncio.gather(
            *(timed_request(server.client, peer.api, peer.model, each, tokens) for each in batch)
        )
    return [request.since(began) for request in requests]


def _will_be_saved(request: TimedRequest) -> bool:
    is_long = request.prompt_tokens + request.reply_tokens >= SHORT
    return is_long and request.finished > _BRIEF_SECONDS


async def _llama_bench(
    session: BenchSession,
    workload: Workload,
    measure: Callable[[LiveServer, Sequence[int]], Awaitable[Sample]],
    prompt_tokens: int,
) -> Samples:
    servers = [session.servers[peer.label] for peer in session.bench.managed]
    random, vocabulary = session.random, range(session.facts.vocabulary)
    for server in servers:
        await decode_sample(server, [random.choice(vocabulary)], WARM_UP_TOKENS)
    inputs = (random.choices(vocabulary, k=prompt_tokens) for _ in count())
    rounds = session.bench.rounds_of(workload)
    return await session.interleave(workload.name, servers, measure, inputs, rounds)


class _Timings(msgspec.Struct):
    prompt_n: int
    predicted_n: int
    draft_n_accepted: int = 0


class _Event(Report):
    stop: bool = False
    timings: _Timings | None = None


async def _complete(server: LiveServer, prompt: Sequence[int], reply_tokens: int) -> TimedRequest:
    client = server.client
    body = {"model": server.peer.model, "prompt": prompt, "n_predict": reply_tokens}
    body |= {**_UNPREDICTABLE, "stream": True, "cache_prompt": False}
    sent, first_token = time.perf_counter(), None
    async with naming_errors(server), client.request("/completion", body) as response:
        async for data in client.events(response):
            elapsed = time.perf_counter() - sent
            first_token = first_token or elapsed
            event = client.decoded(_Event, data, "/completion")
            raise_reported(event)
            if event.stop and (counts := event.timings):
                return TimedRequest(
                    sent=0,
                    first_token=first_token,
                    finished=elapsed,
                    prompt_tokens=counts.prompt_n,
                    cached_tokens=None,
                    reply_tokens=counts.predicted_n,
                    read_whole_prompt=counts.prompt_n >= len(prompt),
                    drafted_tokens=counts.draft_n_accepted,
                )
        raise client.cut_short()
