"""Takes the samples: one server at a time, in an order that rotates.

Roughly how long the warm workloads will take, from one short prompt.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

from stoker.bench import prompts
from stoker.bench.benchmark import Benchmark, rotations
from stoker.bench.prompts import long_list
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import (
    SETTLE_SECONDS,
    Launch,
    Peer,
    Running,
    Server,
    blaming,
    scored,
    serving,
)
from stoker.bench.timing import timed_request
from stoker.bench.workloads import (
    COLD_START,
    DEPTH,
    LLAMA_BENCH,
    MEMORY,
    PROSE,
    RESTART,
    SHARED_PROMPT,
    STEADY,
    SWAP,
    TG128,
    TURNS,
    UNLOAD,
    WARM,
    Requests,
    Task,
    Workload,
)
from stoker.bench.workloads import steady as llama_bench
from stoker.bench.workloads.depth import DepthWorkloads
from stoker.bench.workloads.memory import Footprint, measure_footprint, measure_memory
from stoker.bench.workloads.warm import CONVERSATIONS, WarmWorkloads, rivals_in
from stoker.errors import StokerError
from stoker.gguf.header import ModelFacts
from stoker.kvcache.slots import SHORT
from stoker.notes import Note, OnProgress, Progress

_PROBE_WORDS = 96
# A long prompt is read more slowly than the probe.
_SLOWDOWN = 1.25
# A short turn with its reply takes about as long as reading this many tokens.
_TURN_TOKENS = 120
_LOADS_PER_SAMPLE = {RESTART: 1, UNLOAD: 2, SWAP: 3, TURNS: CONVERSATIONS + 1, SHARED_PROMPT: 1}


async def estimate_seconds(bench: Benchmark) -> float:
    peer = bench.launches[0]
    async with serving(peer, bench.load_timeout) as server, blaming(server):
        prompt = long_list(Random(), _PROBE_WORDS)
        probe = await timed_request(server.client, peer.api, peer.model, prompt, 1)
    tokens, loads = _work(bench)
    token_seconds = (probe.first_token - probe.sent) / probe.prompt_tokens
    return tokens * token_seconds * _SLOWDOWN + loads * (probe.sent - server.started)


def _work(bench: Benchmark) -> tuple[int, int]:
    """Tokens to read, and loads of a model."""
    sizes = bench.sizes
    lengths = {TURNS: CONVERSATIONS * sizes.turn_tokens, SHARED_PROMPT: sizes.system_tokens}
    tokens = loads = 0
    opened = set()
    for workload in (each for each in bench.workloads if each in WARM):
        length = lengths.get(workload, sizes.conversation_tokens)
        rounds, turns = bench.rounds_of(workload), _LOADS_PER_SAMPLE[workload]
        for peer in rivals_in(workload, bench):
            loads += rounds * turns
            tokens += rounds * (turns * _TURN_TOKENS if peer.is_stoker else length)
            if peer.is_stoker:
                opened.add((peer.label, workload if workload in lengths else RESTART, length))
    return tokens + sum(length for *_, length in opened), loads


def in_words(seconds: float) -> str:
    return "about a minute or less" if seconds <= 60 else f"about {math.ceil(seconds / 60)} minutes"


Sampler = Callable[[Task], Awaitable[Sample]]

# stoker saves a long conversation after two idle seconds, which would be in the middle of the
# next server's sample unless samples are brief.
_BRIEF_SECONDS = 1
_SAVE_SECONDS = 2.5
_WARM_UP_TOKENS = 8
_CONTACT_SECONDS = 10


@dataclass(frozen=True)
class Measured:
    results: list[Result]
    footprint: Footprint | None
    decode_rate: float | None
    """stoker's, without drafted tokens."""
    notes: list[Note]


async def measure(
    bench: Benchmark, facts: ModelFacts, scratch: Path, on_progress: OnProgress
) -> Measured:
    footprint = decode_rate = None
    notes: list[Note] = []
    async with AsyncExitStack() as stack:

        async def ready(peer: Peer) -> Server:
            on_progress(Progress(f"Checking {peer.label}"))
            server = await stack.enter_async_context(serving(peer, bench.load_timeout))
            await _check(server, bench.load_timeout)
            return server

        servers = {p.label: await ready(p) for p in bench.peers if isinstance(p, Running)}
        # These go first, while no other copy of the model holds memory.
        results = await _with_own_servers(bench, facts, scratch, on_progress)
        if set(bench.workloads) & set(DEPTH):
            depth = DepthWorkloads(bench, on_progress)
            results |= await depth.measure()
            notes = depth.notes()
        if set(bench.workloads) - {*WARM, *DEPTH, MEMORY}:
            started = [await ready(peer) for peer in bench.launches]
            servers |= {server.peer.label: server for server in started}
            for steady in (each for each in STEADY if each in bench.workloads):
                live = {p.label: partial(_sample, steady, servers[p.label]) for p in bench.peers}
                results[steady] = await _interleave(bench, steady, dict(live), on_progress)
            for test in (each for each in LLAMA_BENCH if each in bench.workloads):
                results[test] = await llama_bench.measure_test(
                    test, bench, started, facts.vocabulary, on_progress
                )
            if TG128 in results:
                decode_rate = results[TG128].series[0].median
            elif PROSE in results:
                tokens = bench.sizes.reply_tokens
                decode_rate = (await llama_bench.decode_sample(started[0], tokens, [0])).value
            on_progress(Progress("Measuring stoker at rest"))
            assert started[0].process_id is not None
            footprint = measure_footprint(started[0].process_id)
    return Measured([results[each] for each in bench.workloads], footprint, decode_rate, notes)


async def _with_own_servers(
    bench: Benchmark, facts: ModelFacts, scratch: Path, on_progress: OnProgress
) -> dict[Workload, Result]:
    """The workloads that start a server for each sample."""
    results: dict[Workload, Result] = {}
    if chosen := [workload for workload in WARM if workload in bench.workloads]:
        warm = WarmWorkloads(bench, scratch, on_progress)
        names = ", ".join(workload.name for workload in chosen)
        on_progress(Progress(f"{names} will take {in_words(await estimate_seconds(bench))}"))
        for workload in chosen:
            results[workload] = await warm.measure(workload)
    if COLD_START in bench.workloads:
        cold = {p.label: partial(_cold_sample, bench, p) for p in bench.launches}
        results[COLD_START] = await _interleave(bench, COLD_START, dict(cold), on_progress)
    if MEMORY in bench.workloads:
        results[MEMORY] = await measure_memory(bench, facts, on_progress)
    return results


async def _interleave(
    bench: Benchmark, workload: Requests, samplers: dict[str, Sampler], on_progress: OnProgress
) -> Result:
    # Unseeded: a server that outlives this run must not meet its prompts again in the next.
    random = Random()
    samples: dict[str, list[Sample]] = {label: [] for label in samplers}
    count = bench.rounds_of(workload) * workload.samples_per_round
    for turn, order in enumerate(rotations(workload.name, list(samplers), count + 1, on_progress)):
        task = workload.task(random, bench.sizes)
        if turn == 0:
            task = replace(task, reply_tokens=min(task.reply_tokens, _WARM_UP_TOKENS))
        for label in order:
            await asyncio.sleep(SETTLE_SECONDS)
            samples[label].append(await samplers[label](task))
            await _let_it_save(bench, label, samples[label][-1])
    return compare(workload, {label: taken[1:] for label, taken in samples.items()})


async def _cold_sample(bench: Benchmark, peer: Launch, task: Task) -> Sample:
    async with serving(peer, bench.load_timeout) as server:
        return await _sample(COLD_START, server, task)


async def _sample(workload: Requests, server: Server, task: Task) -> Sample:
    began = server.started if workload == COLD_START else time.perf_counter()
    peer = server.peer
    send = partial(
        timed_request, server.client, peer.api, peer.model, reply_tokens=task.reply_tokens
    )
    async with blaming(server):
        requests = await asyncio.gather(*map(send, task.prompts))
    value = scored(server, workload.name, workload.score(began, requests))
    return Sample(value, [request.since(began) for request in requests])


async def _let_it_save(bench: Benchmark, label: str, sample: Sample) -> None:
    is_stoker = any(peer.label == label and peer.is_stoker for peer in bench.launches)
    is_long = any(
        r.prompt_tokens + r.reply_tokens >= SHORT and r.finished > _BRIEF_SECONDS
        for r in sample.requests
    )
    if is_stoker and is_long and len(bench.peers) > 1:
        await asyncio.sleep(_SAVE_SECONDS)


async def _check(server: Server, load_timeout: float) -> None:
    """One real request, which also loads the model where that happens on demand."""
    peer = server.peer
    if await server.client.health(_CONTACT_SECONDS) is None:
        raise StokerError(
            f"Nothing answers HTTP at {server.client.url}. Start that server, or correct the URL."
        )
    try:
        async with blaming(server), asyncio.timeout(load_timeout):
            await timed_request(server.client, peer.api, peer.model, prompts.greeting(Random()), 1)
    except TimeoutError:
        raise StokerError(
            f"{peer.label} gave no token within STOKER_LOAD_TIMEOUT. See its log."
        ) from None
