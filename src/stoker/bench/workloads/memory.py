"""What stoker itself costs: memory and CPU beside its engine, and the time to show its help.

The most memory that a server's processes hold together, from its start to its end.
"""

import asyncio
import contextlib
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import psutil

from stoker.bench import prompts
from stoker.bench.benchmark import Benchmark, rotations
from stoker.bench.results import Result, Sample, compare
from stoker.bench.servers import STOKER_COMMAND, Launch, blaming, serving
from stoker.bench.timing import timed_request
from stoker.bench.workloads import MEMORY
from stoker.errors import EngineError
from stoker.gguf.header import ModelFacts
from stoker.notes import OnProgress

_SETTLE_SECONDS = 0.5
_IDLE_SECONDS = 3
_HELP_RUNS = 7


@dataclass(frozen=True)
class Footprint:
    resident_bytes: int
    idle_cpu_percent: float
    """Of one core."""
    help_ms: float


def measure_footprint(process_id: int) -> Footprint:
    time.sleep(_SETTLE_SECONDS)
    try:
        own = _without_engines(psutil.Process(process_id))
        before = _cpu_seconds(own)
        time.sleep(_IDLE_SECONDS)
        idle = 100 * (_cpu_seconds(own) - before) / _IDLE_SECONDS
        resident = sum(process.memory_info().rss for process in own)
    except psutil.NoSuchProcess as error:
        raise EngineError("stoker ended during the benchmark. Run it again.") from error
    return Footprint(resident, idle, statistics.median(_help_ms() for _ in range(_HELP_RUNS)))


def _without_engines(server: psutil.Process) -> list[psutil.Process]:
    """The server and the shells that guard its engines."""
    return [server, *filter(is_guard, server.children())]


def is_guard(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[:2] == ["/bin/sh", "-c"]
    return False


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _help_ms() -> float:
    began = time.perf_counter()
    subprocess.run([*STOKER_COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - began) * 1000


_LARGEST_CONTEXT = 8192
_SLOTS = 4
_REPLY_TOKENS = 16
_POLL_SECONDS = 0.05


async def measure_memory(bench: Benchmark, facts: ModelFacts, on_progress: OnProgress) -> Result:
    context = min(facts.context_length or _LARGEST_CONTEXT, _LARGEST_CONTEXT)
    rivals = [_with_equal_cache(peer, bench, context) for peer in bench.launches]
    samples: dict[str, list[Sample]] = {peer.label: [] for peer in rivals}
    random = Random()
    for order in rotations(MEMORY.name, rivals, bench.rounds_of(MEMORY), on_progress):
        # A full batch, text that invites drafts, and every slot busy.
        load = [prompts.long_list(random, bench.sizes.prompt_words)]
        load += [prompts.edit(random, _REPLY_TOKENS)]
        load += [prompts.essay(random) for _ in range(_SLOTS - len(load))]
        for peer in order:
            samples[peer.label].append(await _sample(peer, load, bench.load_timeout))
    return compare(MEMORY, samples)


def _with_equal_cache(peer: Launch, bench: Benchmark, context: int) -> Launch:
    """The user's flags stay last, so they win."""
    flags = ["--ctx-size", str(context), "--parallel", str(_SLOTS)]
    flags += ["--kv-unified"] if "--kv-unified" in peer.engine.help else []
    start = peer.command[: len(peer.command) - len(bench.flags)]
    return replace(peer, command=(*start, *flags, *bench.flags))


async def _sample(peer: Launch, load: Iterable[prompts.Prompt], load_timeout: float) -> Sample:
    ended = threading.Event()
    # A thread, because stopping a server blocks the loop, and stoker saves as it stops.
    peak = asyncio.get_running_loop().run_in_executor(None, _watch, ended)
    try:
        async with serving(peer, load_timeout) as server, blaming(server):
            client, model = server.client, peer.model
            requests = await asyncio.gather(
                *(timed_request(client, peer.api, model, each, _REPLY_TOKENS) for each in load)
            )
    finally:
        ended.set()
    return Sample(await peak, [request.since(server.started) for request in requests])


def _watch(ended: threading.Event) -> int:
    """Only one server runs meanwhile, so it is all that descends from this process."""
    benchmark, peak = psutil.Process(), 0
    while not ended.wait(_POLL_SECONDS):
        own_guards = list(filter(is_guard, benchmark.children()))
        processes = (p for p in benchmark.children(recursive=True) if p not in own_guards)
        peak = max(peak, resident_once(processes))
    return peak


def resident_once(processes: Iterable[psutil.Process]) -> int:
    """Resident bytes, with a file that several of them map counted once.

    Not the sum of PSS, which falls whenever any other process maps the same weights or library.
    """
    private = 0
    files: Counter[str] = Counter()
    for process in processes:
        with suppress(psutil.Error, OSError):
            if sys.platform == "linux":
                mapped: Counter[str] = Counter()
                for region in _regions(process):
                    private += region.anonymous
                    mapped[region.path] += region.rss - region.anonymous
                files |= mapped
            else:
                private += process.memory_info().rss
    return private + files.total()


def _regions(process: psutil.Process) -> list[Any]:
    """Linux lists a region anew each time that it grows during the reading. The last one stands."""
    by_end: dict[int, Any] = {}
    for region in process.memory_maps(grouped=False):
        start, end = (int(address, 16) for address in region.addr.split("-"))
        while by_end and next(reversed(by_end)) > start:
            by_end.popitem()
        by_end[end] = region
    return list(by_end.values())
