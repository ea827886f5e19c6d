"""Measures memory: a server's peak, stoker's own footprint, and files in the page cache."""

import asyncio
import ctypes
import mmap
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy
import psutil
from numpy.typing import NDArray

from stoker.bench import prompts
from stoker.bench.benchmark import Benchmark, BenchSession, Samples, Workload
from stoker.bench.results import Sample
from stoker.bench.servers import STOKER_COMMAND, ManagedPeer, naming_errors, serving
from stoker.bench.timing import timed_request
from stoker.errors import EngineError

_SETTLE_SECONDS = 0.5
_IDLE_SECONDS = 3
_HELP_RUNS = 7

_LARGEST_CONTEXT = 8192
_SLOTS = 4
_REPLY_TOKENS = 16
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Footprint:
    """What stoker itself costs beside its engine."""

    resident_bytes: int
    idle_cpu_percent: float
    """100 is one whole core."""
    help_ms: float


async def peak_memory(session: BenchSession, workload: Workload) -> Samples:
    """Samples the most memory that a server's processes hold together, from start to exit."""
    bench, random = session.bench, session.random
    context = min(session.facts.context_length or _LARGEST_CONTEXT, _LARGEST_CONTEXT)
    peers = [_with_equal_cache(peer, bench, context) for peer in bench.managed]

    def load() -> list[prompts.BenchPrompt]:
        """Returns prompts that fill a batch, invite drafts, and keep every slot busy."""
        batch = [prompts.long_list(random, bench.sizes.prompt_words)]
        batch += [prompts.edit(random, _REPLY_TOKENS)]
        return batch + [prompts.essay(random) for _ in range(_SLOTS - len(batch))]

    measure, loads = partial(_sample, load_timeout=bench.load_timeout), (load() for _ in count())
    return await session.interleave(workload.name, peers, measure, loads, bench.rounds_of(workload))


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


def resident_once(processes: Iterable[psutil.Process]) -> int:
    """Returns the resident bytes, counting once a file that several of the processes map.

    The sum of PSS would not do: it falls whenever any other process maps the same weights.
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


def cached_share(files: Iterable[Path]) -> float | None:
    """Returns the share of the files' pages that are in the page cache, if that can be told."""
    try:
        pages = [_cached_pages(path) for path in files if path.is_file() and path.stat().st_size]
    except OSError:
        return None
    return float(numpy.concatenate(pages).mean()) if pages else None


def _without_engines(server: psutil.Process) -> list[psutil.Process]:
    """Returns the server and the shells that guard its engines."""
    return [server, *filter(_is_guard, server.children())]


def _is_guard(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.cmdline()[:2] == ["/bin/sh", "-c"]
    return False


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _help_ms() -> float:
    began = time.perf_counter()
    subprocess.run([*STOKER_COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - began) * 1000


def _with_equal_cache(peer: ManagedPeer, bench: Benchmark, context: int) -> ManagedPeer:
    """Gives every peer the same KV cache. The user's flags stay last, so they win."""
    flags = ["--ctx-size", str(context), "--parallel", str(_SLOTS)]
    flags += ["--kv-unified"] if "--kv-unified" in peer.engine.help else []
    start = peer.command[: len(peer.command) - len(bench.flags)]
    return replace(peer, command=(*start, *flags, *bench.flags))


async def _sample(
    peer: ManagedPeer, load: Iterable[prompts.BenchPrompt], load_timeout: float
) -> Sample:
    ended = threading.Event()
    # This needs a thread, because stopping a server blocks the loop, and stoker saves as it stops.
    peak = asyncio.get_running_loop().run_in_executor(None, _watch, ended)
    try:
        async with serving(peer, load_timeout) as server, naming_errors(server):
            client, model = server.client, peer.model
            requests = await asyncio.gather(
                *(timed_request(client, peer.api, model, each, _REPLY_TOKENS) for each in load)
            )
    finally:
        ended.set()
    return Sample(await peak, [request.since(server.started) for request in requests])


def _watch(ended: threading.Event) -> int:
    """Returns the peak of this process's descendants, which are the one server that runs."""
    benchmark, peak = psutil.Process(), 0
    while not ended.wait(_POLL_SECONDS):
        own_guards = list(filter(_is_guard, benchmark.children()))
        processes = (p for p in benchmark.children(recursive=True) if p not in own_guards)
        peak = max(peak, resident_once(processes))
    return peak


def _regions(process: psutil.Process) -> list[Any]:
    """Returns the mappings. Linux lists one anew if it grows meanwhile, and the last stands."""
    by_end: dict[int, Any] = {}
    for region in process.memory_maps(grouped=False):
        start, end = (int(address, 16) for address in region.addr.split("-"))
        while by_end and next(reversed(by_end)) > start:
            by_end.popitem()
        by_end[end] = region
    return list(by_end.values())


def _cached_pages(path: Path) -> NDArray[numpy.uint8]:
    # Of a file that the caller may not change, Linux claims that every page is in memory.
    if sys.platform == "win32" or not (
        os.access(path, os.W_OK) or path.stat().st_uid == os.geteuid()
    ):
        raise PermissionError(path)
    mapped = numpy.memmap(path, numpy.uint8, "r")
    flags = numpy.zeros(-(-mapped.size // mmap.PAGESIZE), numpy.uint8)
    mincore = ctypes.CDLL(None).mincore
    mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    if mincore(mapped.ctypes.data, mapped.size, flags.ctypes.data):
        raise OSError(path)
    flags &= 1
    return flags
