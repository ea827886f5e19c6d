"""The CPU: its name and SIMD, and the cores and memory that this process may really use.

Functions that take a `ReadFile` parse Linux's /proc and /sys, and are pure given that function.
"""

import contextlib
import ctypes
import math
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ReadFile = Callable[[str], str | None]
"""Returns the text of a path below the root, such as `proc/cpuinfo`, or None if it cannot."""

_MAX_RANGE = 65_536
_NO_LIMIT = 2**60
# Per cgroup version: controller, limit, usage, and the count of droppable cache in memory.stat.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

_WATCHED_SECONDS = 0.25
_ENOUGH_SHARE = 0.75


class _ExtensionNames(NamedTuple):
    cpuinfo: str
    sysctl: str | None = None
    windows_feature: int | None = None


_EXTENSIONS = {
    "AVX": _ExtensionNames("avx", "hw.optional.avx1_0", 39),
    "AVX2": _ExtensionNames("avx2", "hw.optional.avx2_0", 40),
    "F16C": _ExtensionNames("f16c", "hw.optional.f16c"),
    "FMA": _ExtensionNames("fma", "hw.optional.fma"),
    "AVX_VNNI": _ExtensionNames("avx_vnni"),
    "AVX512": _ExtensionNames("avx512f", "hw.optional.avx512f", 41),
    "AVX512_VBMI": _ExtensionNames("avx512vbmi", "hw.optional.avx512vbmi"),
    "AVX512_VNNI": _ExtensionNames("avx512_vnni"),
    "AVX512_BF16": _ExtensionNames("avx512_bf16"),
    "AMX_INT8": _ExtensionNames("amx_int8"),
    "NEON": _ExtensionNames("asimd", "hw.optional.neon", 19),
    "DOTPROD": _ExtensionNames("asimddp", "hw.optional.arm.FEAT_DotProd", 43),
    "MATMUL_INT8": _ExtensionNames("i8mm", "hw.optional.arm.FEAT_I8MM"),
    "SVE": _ExtensionNames("sve", None, 46),
    "SME": _ExtensionNames("sme", "hw.optional.arm.FEAT_SME"),
}


@dataclass(frozen=True)
class Cpu:
    name: str
    cores: int
    """Physical cores that this process may use, after affinity and the container's quota."""
    simd: frozenset[str]
    """In llama.cpp's spelling: AVX2, AVX512, AVX512_VNNI, NEON, DOTPROD."""


@dataclass(frozen=True)
class Cores:
    usable: int
    engine_default: int
    """The threads that llama.cpp starts by itself: it sees neither affinity nor quota."""


class ContainerMemory(NamedTuple):
    limit: int
    used: int
    available: int


@dataclass(frozen=True)
class SpareCpus:
    cpus: float
    """The CPUs that are idle, or at work for this process and its children."""
    wanted: int

    @property
    def is_crowded(self) -> bool:
        return self.cpus < _ENOUGH_SHARE * self.wanted


def read_system_file(path: str) -> str | None:
    try:
        return Path("/", path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


def usable_cores() -> int:
    """Counts physical performance cores, within the affinity and the container's quota."""
    if found := cores(read_system_file):
        return found.usable
    return min(filter(None, (_physical_cores(), cpu_quota(read_system_file))))


def usable_cpus() -> int:
    """Counts logical processors, within the affinity and the container's quota."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, cpu_quota(read_system_file) or allowed)


def describe() -> tuple[str, frozenset[str]]:
    """Returns the CPU's name, and those of its SIMD extensions that llama.cpp has kernels for."""
    if sys.platform == "darwin":
        name = _sysctl("machdep.cpu.brand_string").decode(errors="replace").rstrip("\0")
        present = (x for x, n in _EXTENSIONS.items() if n.sysctl and any(_sysctl(n.sysctl)))
        return name, frozenset(present)
    if sys.platform == "win32":
        has = ctypes.windll.kernel32.IsProcessorFeaturePresent
        present = (
            x for x, n in _EXTENSIONS.items() if n.windows_feature and has(n.windows_feature)
        )
        return platform.processor(), frozenset(present)
    return parse_cpuinfo(read_system_file("proc/cpuinfo") or "")


def parse_cpuinfo(text: str) -> tuple[str, frozenset[str]]:
    name = re.search(r"^model name\s*: *(.+)", text, re.MULTILINE)
    line = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    flags = line[1].split() if line else []
    present = frozenset(x for x, names in _EXTENSIONS.items() if names.cpuinfo in flags)
    return name[1].strip() if name else "unknown", present


def _physical_cores() -> int:
    if sys.platform == "darwin" and (fast := _sysctl("hw.perflevel0.physicalcpu")):
        return int.from_bytes(fast, sys.byteorder)
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    process = psutil.Process()
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


def parse_cpu_list(text: str) -> list[int]:
    """Parses the kernel's `0-3,8` notation. Raises ValueError on anything else."""
    cpus: set[int] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        first, dash, last = item.partition("-")
        low, high = int(first), int(last if dash else first)
        if not 0 <= high - low <= _MAX_RANGE:
            raise ValueError(item)
        cpus.update(range(low, high + 1))
    return sorted(cpus)


def cores(read: ReadFile) -> Cores | None:
    """Counts the physical cores. Returns None when the kernel does not show its topology."""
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
    """Returns the tightest quota over this process, in whole CPUs rounded up."""
    pairs = [(read(f"{folder}/cpu.max") or "").partition(" ")[::2] for folder in _cgroups(read, "")]
    pairs += [
        (read(f"{folder}/cpu.cfs_quota_us") or "", read(f"{folder}/cpu.cfs_period_us") or "")
        for controller in ("cpu", "cpu,cpuacct")
        for folder in _cgroups(read, controller)
    ]
    numbers = [(_amount(quota), _amount(period)) for quota, period in pairs]
    return min((math.ceil(q / period) for q, period in numbers if q and period), default=None)


def container_memory(read: ReadFile) -> ContainerMemory | None:
    """Returns the tightest memory limit over this process, in bytes."""
    for controller, limit_file, usage_file, cache_key in _MEMORY_FILES:
        folders = _cgroups(read, controller)
        if limited := [(n, f) for f in folders if (n := _amount(read(f"{f}/{limit_file}")))]:
            limit, folder = min(limited)
            stat = read(f"{folder}/memory.stat") or ""
            cache = re.search(rf"^{cache_key} (\d+)", stat, re.MULTILINE)
            used = _amount(read(f"{folder}/{usage_file}"))
            available = limit - used + (int(cache[1]) if cache else 0)
            return ContainerMemory(limit, used, max(0, min(limit, available)))
    return None


def cpus_left_by_others() -> SpareCpus:
    """Measures, for a quarter of a second, how much CPU other programs leave."""
    import psutil

    own = psutil.Process()
    family = [own, *own.children(recursive=True)]
    allowed = own.cpu_affinity() if hasattr(own, "cpu_affinity") else None

    def left() -> float:
        cpus = enumerate(psutil.cpu_times(percpu=True))
        idle = (t.idle + getattr(t, "iowait", 0) for n, t in cpus if not allowed or n in allowed)
        seconds: float = sum(idle)
        for process in family:
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    before, began = left(), time.monotonic()
    time.sleep(_WATCHED_SECONDS)
    return SpareCpus(max(left() - before, 0) / (time.monotonic() - began), usable_cores())


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _cgroups(read: ReadFile, controller: str) -> Iterator[PurePosixPath]:
    """Yields the cgroup folders from the root, where a container's limit is, to this process's."""
    folder = PurePosixPath("sys/fs/cgroup", controller)
    yield folder
    own = re.search(rf"^\d+:{controller}:/(.*)", read("proc/self/cgroup") or "", re.MULTILINE)
    for part in PurePosixPath(own[1] if own else "").parts:
        folder /= part
        yield folder


def _amount(text: str | None) -> int:
    """Parses a limit. One that is missing or unlimited (`max`, -1 or a huge number) is 0."""
    digits = (text or "").strip()
    return int(digits) if digits.isdecimal() and int(digits) < _NO_LIMIT else 0
