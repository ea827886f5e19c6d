"""The cores and memory that Linux lets this process use. Pure, given a way to read files."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from stoker.hardware.system_files import ReadFile

_MAX_RANGE = 65_536
_NO_LIMIT = 2**60
# Per cgroup version: controller, limit, usage, and the count of droppable cache in memory.stat.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Cores:
    usable: int
    engine_default: int
    """The threads that llama.cpp starts by itself: it sees neither affinity nor quota."""


@dataclass(frozen=True)
class ContainerMemory:
    limit: int
    used: int
    reclaimable: int

    @property
    def available(self) -> int:
        return max(0, min(self.limit, self.limit - self.used + self.reclaimable))


def parse_cpu_list(text: str) -> list[int]:
    """The kernel's `0-3,8` notation. Raises ValueError on anything else."""
    cpus: set[int] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        first, dash, last = item.partition("-")
        low, high = int(first), int(last if dash else first)
        if not 0 <= high - low <= _MAX_RANGE:
            raise ValueError(item)
        cpus.update(range(low, high + 1))
    return sorted(cpus)


def cores(read: ReadFile) -> Cores | None:
    """None when the kernel does not show its topology."""
    affinity = re.search(r"^Cpus_allowed_list:(.*)", read("proc/self/status") or "", re.MULTILINE)
    try:
        online = set(parse_cpu_list(read("sys/devices/system/cpu/online") or ""))
        allowed = online.intersection(parse_cpu_list(affinity[1] if affinity else ""))
        efficient = set(parse_cpu_list(read("sys/devices/cpu_atom/cpus") or ""))
    except ValueError:
        return None
    core_of = {n: read(f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings") for n in online}
    if not allowed or None in core_of.values():
        return None

    def count(cpus: Iterable[int]) -> int:
        return len({core_of[n] for n in cpus})

    usable = count(allowed - efficient or allowed)
    engine_default = count(online) if allowed < online else usable
    return Cores(min(usable, cpu_quota(read) or usable), engine_default)


def cpu_quota(read: ReadFile) -> int | None:
    """The tightest quota over this process, in whole CPUs rounded up."""
    pairs = [(read(f"{folder}/cpu.max") or "").partition(" ")[::2] for folder in _cgroups(read, "")]
    pairs += [
        (read(f"{folder}/cpu.cfs_quota_us") or "", read(f"{folder}/cpu.cfs_period_us") or "")
        for controller in ("cpu", "cpu,cpuacct")
        for folder in _cgroups(read, controller)
    ]
    numbers = [(_amount(quota), _amount(period)) for quota, period in pairs]
    return min((math.ceil(q / period) for q, period in numbers if q and period), default=None)


def container_memory(read: ReadFile) -> ContainerMemory | None:
    """The tightest memory limit over this process, in bytes."""
    for controller, limit_file, usage_file, cache_key in _MEMORY_FILES:
        folders = _cgroups(read, controller)
        if limited := [(n, f) for f in folders if (n := _amount(read(f"{f}/{limit_file}")))]:
            limit, folder = min(limited)
            stat = read(f"{folder}/memory.stat") or ""
            cache = re.search(rf"^{cache_key} (\d+)", stat, re.MULTILINE)
            used = _amount(read(f"{folder}/{usage_file}"))
            return ContainerMemory(limit, used, int(cache[1]) if cache else 0)
    return None


def _cgroups(read: ReadFile, controller: str) -> Iterator[PurePosixPath]:
    """A container's limit is at the root of its mount; a systemd unit's is further down."""
    folder = PurePosixPath("sys/fs/cgroup", controller)
    yield folder
    own = re.search(rf"^\d+:{controller}:/(.*)", read("proc/self/cgroup") or "", re.MULTILINE)
    for part in PurePosixPath(own[1] if own else "").parts:
        folder /= part
        yield folder


def _amount(text: str | None) -> int:
    """0 for what is missing or unlimited: `max`, -1 or a huge number."""
    digits = (text or "").strip()
    return int(digits) if digits.isdecimal() and int(digits) < _NO_LIMIT else 0
