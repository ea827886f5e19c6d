"""What this machine has: cores, SIMD, memory and GPUs."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from typing import Literal

from stoker.hardware import cpu, gpus, nvidia
from stoker.hardware.cpu import Cpu, read_system_file, usable_cores, usable_cpus
from stoker.hardware.gpus import Gpu, nvidia_vram_mib

__all__ = [
    "Cpu",
    "Gpu",
    "Hardware",
    "detect",
    "format_version",
    "nvidia_vram_mib",
    "usable_cores",
    "usable_cpus",
]

_SYSTEMS: dict[str, Literal["macos", "windows"]] = {"darwin": "macos", "win32": "windows"}
_ARCHITECTURES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Hardware:
    system: Literal["linux", "macos", "windows"]
    architecture: str
    """`x64`, `arm64`, or the platform's own word."""
    cpu: Cpu
    ram_total_bytes: int
    ram_free_bytes: int
    gpus: tuple[Gpu, ...]
    glibc: tuple[int, ...] = ()
    """The version of the C library, where that is glibc."""


def detect() -> Hardware:
    """Describes this machine, without GPUs that the user hid, as with CUDA_VISIBLE_DEVICES=-1."""
    machine = platform.machine().lower()
    name, simd = cpu.describe()
    total, free = _memory()
    library, version = platform.libc_ver() if sys.platform == "linux" else ("", "")
    return Hardware(
        system=_SYSTEMS.get(sys.platform, "linux"),
        architecture=_ARCHITECTURES.get(machine, machine),
        cpu=Cpu(name, usable_cores(), simd),
        ram_total_bytes=total,
        ram_free_bytes=free,
        gpus=gpus.not_hidden(_gpus(name, total, free), os.environ),
        glibc=tuple(map(int, re.findall(r"\d+", version)[:2])) if library == "glibc" else (),
    )


def _gpus(cpu_name: str, ram_total: int, ram_free: int) -> list[Gpu]:
    if sys.platform == "darwin":
        is_apple_silicon = platform.machine() == "arm64"
        return [Gpu("apple", cpu_name, ram_total, ram_free)] if is_apple_silicon else []
    driven = nvidia.query() or nvidia.query_nvidia_smi()
    return driven + [gpu for gpu in gpus.installed() if not (driven and gpu.vendor == "nvidia")]


def _memory() -> tuple[int, int]:
    import psutil

    memory = psutil.virtual_memory()
    container = cpu.container_memory(read_system_file)
    if container is None:
        return memory.total, memory.available
    return min(memory.total, container.limit), min(memory.available, container.available)


def format_version(version: tuple[int, ...]) -> str:
    """Writes a version or a compute capability, as in `12.8`."""
    return f"{version[0]}.{version[1]}"
