"""What stoker itself costs: memory and CPU beside its engine, and the time to show its help."""

import contextlib
import statistics
import subprocess
import time
from dataclasses import dataclass

import psutil

from stoker.bench.peers import STOKER_COMMAND
from stoker.errors import EngineError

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
