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
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy
import psutil
from numpy.typing import NDArray

from stoker.bench.report import Footprint
from stoker.bench.servers import STOKER_COMMAND
from stoker.errors import EngineError

Output = TypeVar("Output")

_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.5
_IDLE_SECONDS = 3
_HELP_RUNS = 7


async def with_peak(work: Awaitable[Output]) -> tuple[Output, int]:
    """Awaits `work`, and also returns the most memory that its processes held together."""
    ended = threading.Event()
    # This needs a thread, because stopping a server blocks the loop, and stoker saves as it stops.
    peak = asyncio.get_running_loop().run_in_executor(None, _watch, ended)
    try:
        output = await work
    finally:
        ended.set()
    return output, await peak


def _watch(ended: threading.Event) -> int:
    """Returns the peak of this process's descendants, which are the one server that runs."""
    benchmark, peak = psutil.Process(), 0
    while not ended.wait(_POLL_SECONDS):
        own_guards = list(filter(_is_guard, benchmark.children()))
        processes = (p for p in benchmark.children(recursive=True) if p not in own_guards)
        peak = max(peak, resident_once(processes))
    return peak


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


def _regions(process: psutil.Process) -> list[Any]:
    """Returns the mappings. Linux lists one anew if it grows meanwhile, and the last stands."""
    by_end: dict[int, Any] = {}
    for region in process.memory_maps(grouped=False):
        start, end = (int(address, 16) for address in region.addr.split("-"))
        while by_end and next(reversed(by_end)) > start:
            by_end.popitem()
        by_end[end] = region
    return list(by_end.values())


def measure_footprint(process_id: int) -> Footprint:
    """Measures an idle stoker with the shells that guard its engines, but not the engines."""
    time.sleep(_SETTLE_SECONDS)
    try:
        server = psutil.Process(process_id)
        own = [server, *filter(_is_guard, server.children())]
        before = _cpu_seconds(own)
        time.sleep(_IDLE_SECONDS)
        idle = 100 * (_cpu_seconds(own) - before) / _IDLE_SECONDS
        resident = sum(process.memory_info().rss for process in own)
    except psutil.NoSuchProcess as error:
        raise EngineError("stoker ended during the benchmark. Run it again.") from error
    return Footprint(resident, idle, statistics.median(_help_ms() for _ in range(_HELP_RUNS)))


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


def cached_share(files: Iterable[Path]) -> float | None:
    """Returns the share of the files' pages that are in the page cache, if that can be told."""
    try:
        pages = [_cached_pages(path) for path in files if path.is_file() and path.stat().st_size]
    except OSError:
        return None
    return float(numpy.concatenate(pages).mean()) if pages else None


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
