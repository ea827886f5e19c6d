"""Workloads of single requests with fresh prompts, which no cache holds.

All but `cold_start` and `peak_memory` run on the servers that stay up. `pp512` and `tg128` are
llama-bench's tests through a server: random tokens go in, with no chat template.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from random import Random

from stoker.bench import prompts
from stoker.bench.benchmark import (
    SETTLE_SECONDS,
    WARM_UP_TOKENS,
    Benchmark,
    Samples,
    Workload,
    require_timed,
)
from stoker.bench.memory import with_peak
from stoker.bench.prompts import Prompt
from stoker.bench.report import Sample, TimedRequest
from stoker.bench.servers import LiveServer, ManagedPeer, Peer
from stoker.kvcache.slots import SHORT

_CLIENTS = 4
_FIRST_TOKENS_PER_ROUND = 12
# stoker saves a long conversation after two idle seconds, which would be in the middle of the
# next server's sample unless samples are brief.
_BRIEF_SECONDS = 1
_SAVE_SECONDS = 2.5
_PP_TOKENS, _TG_TOKENS = 512, 128
_MEMORY_CONTEXT, _MEMORY_REPLY_TOKENS = 8192, 16

_Score = Callable[[Sequence[TimedRequest]], float]
"""It turns the requests of a sample into its value. Their times count from the sample's start."""


async def prose(bench: Benchmark, workload: Workload) -> Samples:
    return await _sample(bench, workload, prompts.essay, bench.sizes.reply_tokens, _decode_rate)


async def edit(bench: Benchmark, workload: Workload) -> Samples:
    return await _changing_a_file(bench, workload, prompts.edit)


async def rename(bench: Benchmark, workload: Workload) -> Samples:
    return await _changing_a_file(bench, workload, prompts.rename)


async def prefill(bench: Benchmark, workload: Workload) -> Samples:
    words = partial(prompts.long_list, words=bench.sizes.prompt_words)
    return await _sample(bench, workload, words, 1, _prefill_rate)


async def four_clients(bench: Benchmark, workload: Workload) -> Samples:
    tokens = bench.sizes.reply_tokens // 2
    return await _sample(bench, workload, prompts.essay, tokens, total_rate, clients=_CLIENTS)


async def first_token(bench: Benchmark, workload: Workload) -> Samples:
    workload = replace(workload, rounds=workload.rounds * _FIRST_TOKENS_PER_ROUND)
    return await _sample(bench, workload, prompts.greeting, 1, first_token_ms)


async def cold_start(bench: Benchmark, workload: Workload) -> Samples:
    return await _sample(bench, workload, prompts.greeting, 1, first_token_ms)


async def peak_memory(bench: Benchmark, workload: Workload) -> Samples:
    """Samples the most memory that a server's processes hold together, from start to exit."""
    context = min(bench.facts.context_length or _MEMORY_CONTEXT, _MEMORY_CONTEXT)

    def make_batch() -> list[Prompt]:
        """Returns prompts that fill a batch, invite drafts, and keep every slot busy."""
        batch = [prompts.long_list(bench.random, bench.sizes.prompt_words)]
        batch += [prompts.edit(bench.random, _MEMORY_REPLY_TOKENS)]
        return batch + [prompts.essay(bench.random) for _ in range(_CLIENTS - len(batch))]

    async def measure(peer: ManagedPeer, batch: list[Prompt]) -> Sample:
        equal_cache = ["--ctx-size", str(context), "--parallel", str(_CLIENTS)]
        equal_cache += ["--kv-unified"] if "--kv-unified" in peer.engine.help else []
        peer = replace(peer, program=(*peer.program, *equal_cache))
        requests, peak = await with_peak(_start_and_send(bench, peer, batch, _MEMORY_REPLY_TOKENS))
        return Sample(peak, requests)

    batches = (make_batch() for _ in count())
    return await bench.interleave(workload.name, bench.managed, measure, batches, workload.rounds)


async def pp512(bench: Benchmark, workload: Workload) -> Samples:
    return await _llama_bench(bench, workload, _PP_TOKENS, 1, _prefill_rate)


async def tg128(bench: Benchmark, workload: Workload) -> Samples:
    # The first token comes out of the prefill.
    return await _llama_bench(bench, workload, 1, _TG_TOKENS + 1, _decode_rate)


def total_rate(requests: Sequence[TimedRequest]) -> float:
    return sum(each.reply_tokens for each in requests) / max(each.finished for each in requests)


def first_token_ms(requests: Sequence[TimedRequest]) -> float:
    return requests[0].first_token * 1000


def _decode_rate(requests: Sequence[TimedRequest]) -> float:
    return requests[0].decode_rate


def _prefill_rate(requests: Sequence[TimedRequest]) -> float:
    return requests[0].prefill_rate


async def _changing_a_file(
    bench: Benchmark, workload: Workload, ask: Callable[[Random, int], Prompt]
) -> Samples:
    tokens = bench.sizes.reply_tokens * 3 // 2
    return await _sample(bench, workload, lambda random: ask(random, tokens), tokens, _decode_rate)


async def _sample(
    bench: Benchmark,
    workload: Workload,
    make_prompt: Callable[[Random], Prompt],
    reply_tokens: int,
    score: _Score,
    clients: int = 1,
) -> Samples:
    """Sends each round's prompts to every server, after a short round that is not counted."""

    async def measure(peer: Peer, task: tuple[list[Prompt], int]) -> Sample:
        await asyncio.sleep(SETTLE_SECONDS)
        if workload.shares_servers:
            requests = await _send(bench.servers[peer.label], *task, time.perf_counter())
        else:
            requests = await _start_and_send(bench, peer, *task)
        value = require_timed(peer.label, workload.name, score(requests))
        if peer.is_stoker and len(bench.peers) > 1 and any(map(_will_be_saved, requests)):
            await asyncio.sleep(_SAVE_SECONDS)
        return Sample(value, requests)

    def tasks() -> Iterator[tuple[list[Prompt], int]]:
        for number in count():
            tokens = reply_tokens if number else min(reply_tokens, WARM_UP_TOKENS)
            yield [make_prompt(bench.random) for _ in range(clients)], tokens

    peers: Sequence[Peer] = bench.peers if workload.shares_servers else bench.managed
    samples = await bench.interleave(workload.name, peers, measure, tasks(), workload.rounds + 1)
    return {label: taken[1:] for label, taken in samples.items()}


async def _start_and_send(
    bench: Benchmark, peer: Peer, batch: Sequence[Prompt], tokens: int
) -> list[TimedRequest]:
    async with bench.serving(peer) as server:
        return await _send(server, batch, tokens, server.started)


async def _send(
    server: LiveServer, batch: Sequence[Prompt], tokens: int, began: float
) -> list[TimedRequest]:
    """Sends the prompts at the same time, and returns timings that count from `began`."""
    requests = await asyncio.gather(*(server.ask(prompt, tokens) for prompt in batch))
    return [request.since(began) for request in requests]


def _will_be_saved(request: TimedRequest) -> bool:
    is_long = request.prompt_tokens + request.reply_tokens >= SHORT
    return is_long and request.finished > _BRIEF_SECONDS


async def _llama_bench(
    bench: Benchmark, workload: Workload, prompt_tokens: int, reply_tokens: int, score: _Score
) -> Samples:
    async def measure(server: LiveServer, prompt: Sequence[int]) -> Sample:
        requests = [await server.complete(prompt, reply_tokens)]
        return Sample(score(requests), requests)

    servers = [bench.servers[peer.label] for peer in bench.managed]
    random, vocabulary = bench.random, range(bench.facts.vocabulary)
    for server in servers:
        await server.complete([random.choice(vocabulary)], WARM_UP_TOKENS + 1)
    inputs = (random.choices(vocabulary, k=prompt_tokens) for _ in count())
    return await bench.interleave(workload.name, servers, measure, inputs, workload.rounds)
