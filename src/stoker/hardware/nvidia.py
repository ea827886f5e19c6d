"""NVIDIA cards as their driver describes them.

NVIDIA cards as `nvidia-smi` lists them, for where its library cannot be loaded.
"""

import contextlib
import ctypes
import re
import shutil
import subprocess
import sys
from typing import Any

from stoker.hardware.types import Gpu
from stoker.units import MIB


def query() -> list[Gpu]:
    """Empty when no driver is installed, or when it does not answer."""
    if not driver_is_installed():
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    gpus = []
    with contextlib.suppress(pynvml.NVMLError):
        version = pynvml.nvmlSystemGetCudaDriverVersion()
        driver_cuda = (version // 1000, version % 1000 // 10)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One lost card must not hide the others.
                gpus.append(_describe(pynvml, index, driver_cuda))
        pynvml.nvmlShutdown()
    return gpus


def driver_is_installed() -> bool:
    """Far cheaper than importing pynvml to find out."""
    try:
        ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _describe(nvml: Any, index: int, driver_cuda: tuple[int, int]) -> Gpu:
    card = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
    total = free = 0
    with contextlib.suppress(nvml.NVMLError):  # Cards that share the system's RAM report none.
        memory = nvml.nvmlDeviceGetMemoryInfo(card)
        total, free = memory.total, memory.free
    return Gpu("nvidia", nvml.nvmlDeviceGetName(card), total, free, (major, minor), driver_cuda)


# The name is last, as it may hold a comma.
_FIELDS = ("index", "memory.total", "memory.free", "compute_cap", "name")
_TIMEOUT_SECONDS = 10


def query_nvidia_smi() -> list[Gpu]:
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    fields = f"--query-gpu={','.join(_FIELDS)}"
    table = run_nvidia_smi(program, fields, "--format=csv,noheader,nounits")
    return parse_cards(table, run_nvidia_smi(program)) if table else []


def run_nvidia_smi(*command: str, check: bool = True) -> str:
    """It prints the reason of a failure to standard output, which `check` discards."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=check,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def parse_cards(table: str, summary: str = "") -> list[Gpu]:
    """In the table's order, which is the PCI bus's. A figure such as `[N/A]` reads as 0."""
    driver_cuda = _version(summary.partition("CUDA Version:")[2])
    cards = []
    for line in table.splitlines():
        if "," in line:
            cells = [cell.strip() for cell in line.split(",", len(_FIELDS) - 1)]
            _, total, free, capability, name = cells + [""] * (len(_FIELDS) - len(cells))
            cards.append(
                Gpu("nvidia", name, _bytes(total), _bytes(free), _version(capability), driver_cuda)
            )
    return cards


def _bytes(mib: str) -> int:
    return int(mib) * MIB if mib.isdecimal() else 0


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"\s*(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None
