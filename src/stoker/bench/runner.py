"""Takes the samples: one server at a time, in an order that rotates."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from random import Random

from stoker.bench import prompts
from stoker.bench.footprint import Footprint, measure_footprint
from stoker.bench.peers import Launch, Peer, Running
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import Server, serving
from stoker.bench.timing import timed_request
from stoker.bench.workloads import Sizes, Task, Workload
from stoker.client.wire import ContextFullError, ServerError
from stoker.errors import StokerError
from stoker.facts.reports import OnProgress, Progress

Sampler = Callable[[Task], Awaitable[Sample]]

# An engine's threads spin for a moment after a request, on the cores that the next server needs.
_SETTLE_SECONDS = 0.05
_WARM_UP_TOKENS = 8
_CONTACT_SECONDS = 10


@dataclass(frozen=True)
class Benchmark:
    peers: Sequence[Peer]
    """stoker comes first."""
    workloads: Sequence[Workload]
    rounds: int
    sizes: Sizes
    load_timeout: float


async def measure(bench: Benchmark, on_progress: OnProgress) -> tuple[list[Result], Footprint]:
    results = {}
    async with AsyncExitStack() as stack:

        async def ready(peer: Peer) -> Server:
            on_progress(Progress(f"Checking {peer.label}"))
            server = await stack.enter_async_context(serving(peer, bench.load_timeout))
            await _check(server, bench.load_timeout)
            return server

        launches = [peer for peer in bench.peers if isinstance(peer, Launch)]
        servers = {p.label: await ready(p) for p in bench.peers if isinstance(p, Running)}
        # Cold starts go first, while no other copy of the model holds memory.
        for workload in (each for each in bench.workloads if each.starts_server):
            cold = {p.label: partial(_cold_sample, bench, workload, p) for p in launches}
            results[workload] = await _interleave(bench, workload, dict(cold), on_progress)
        servers |= {peer.label: await ready(peer) for peer in launches}
        for workload in (each for each in bench.workloads if not each.starts_server):
            warm = {p.label: partial(_sample, workload, servers[p.label]) for p in bench.peers}
            results[workload] = await _interleave(bench, workload, dict(warm), on_progress)
        on_progress(Progress("Measuring stoker at rest"))
        process_id = servers[bench.peers[0].label].process_id
        assert process_id is not None
        footprint = measure_footprint(process_id)
    return [results[workload] for workload in bench.workloads], footprint


async def _interleave(
    bench: Benchmark, workload: Workload, samplers: dict[str, Sampler], on_progress: OnProgress
) -> Result:
    # Unseeded: a server that outlives this run must not meet its prompts again in the next.
    random = Random()
    labels = list(samplers)
    samples: dict[str, list[Sample]] = {label: [] for label in labels}
    count = bench.rounds * workload.samples_per_round
    steps = (count + 1) * len(labels)
    on_progress(Progress(workload.name, 0, steps, "steps"))
    for turn in range(count + 1):
        task = workload.task(random, bench.sizes)
        if turn == 0:
            task = replace(task, reply_tokens=min(task.reply_tokens, _WARM_UP_TOKENS))
        for place in range(len(labels)):
            label = labels[(turn + place) % len(labels)]
            await asyncio.sleep(_SETTLE_SECONDS)
            samples[label].append(await samplers[label](task))
            on_progress(Progress(workload.name, turn * len(labels) + place + 1, steps, "steps"))
    return compare(workload, {label: taken[1:] for label, taken in samples.items()})


async def _cold_sample(bench: Benchmark, workload: Workload, peer: Launch, task: Task) -> Sample:
    async with serving(peer, bench.load_timeout) as server:
        return await _sample(workload, server, task)


async def _sample(workload: Workload, server: Server, task: Task) -> Sample:
    began = server.started if workload.starts_server else time.perf_counter()
    peer = server.peer
    send = partial(
        timed_request, server.client, peer.api, peer.model, reply_tokens=task.reply_tokens
    )
    try:
        requests = await asyncio.gather(*map(send, task.prompts))
    except ServerError as error:
        raise await _explain(server, error) from error
    value = workload.score(began, requests)
    if value <= 0:
        raise StokerError(
            f"{server.peer.label} ended its reply in {workload.name} too soon to be timed. "
            "Check that it has a chat model, or leave that workload out with --workload."
        )
    return Sample(value, [request.since(began) for request in requests])


async def _check(server: Server, load_timeout: float) -> None:
    """One real request, which also loads the model where that happens on demand."""
    peer = server.peer
    if await server.client.health(_CONTACT_SECONDS) is None:
        raise StokerError(
            f"Nothing answers HTTP at {server.client.url}. Start that server, or correct the URL."
        )
    try:
        async with asyncio.timeout(load_timeout):
            await timed_request(server.client, peer.api, peer.model, prompts.greeting(Random()), 1)
    except ServerError as error:
        raise await _explain(server, error) from error
    except TimeoutError:
        raise StokerError(
            f"{peer.label} gave no token within STOKER_LOAD_TIMEOUT. See its log."
        ) from None


async def _explain(server: Server, error: ServerError) -> StokerError:
    hint = ""
    if isinstance(error, ContextFullError):
        hint = "Lower --prompt-words or --reply-tokens, or give it a larger context."
    elif error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        hint = "Put its key in a variable, and add ,key-env=VARIABLE to its URL."
    elif error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
        with contextlib.suppress(ServerError):
            names = [model.id for model in await server.client.models()]
            if server.peer.model not in names and isinstance(server.peer, Running):
                hint = f"Add ,model=NAME to its URL. It has: {', '.join(names) or 'no model'}."
    return StokerError(f"{server.peer.label} failed: {str(error).rstrip('.')}. {hint}".strip())
