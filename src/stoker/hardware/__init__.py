"""What this machine has: cores, SIMD, memory and GPUs."""

import os
import platform
import re
import sys
from typing import Literal

from stoker.hardware import cpu, gpus
from stoker.hardware.cpu import read_system_file, usable_cores, usable_cpus
from stoker.hardware.gpus import nvidia_vram_mib
from stoker.hardware.types import Cpu, Hardware

__all__ = ["detect", "nvidia_vram_mib", "usable_cores", "usable_cpus"]

_SYSTEMS: dict[str, Literal["macos", "windows"]] = {"darwin": "macos", "win32": "windows"}
_ARCHITECTURES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}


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
        gpus=gpus.not_hidden(gpus.find(name, total, free), os.environ),
        glibc=tuple(map(int, re.findall(r"\d+", version)[:2])) if library == "glibc" else (),
    )


def _memory() -> tuple[int, int]:
    import psutil

    memory = psutil.virtual_memory()
    container = cpu.container_memory(read_system_file)
    if container is None:
        return memory.total, memory.available
    return min(memory.total, container.limit), min(memory.available, container.available)
