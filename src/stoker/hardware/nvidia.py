"""NVIDIA cards as their driver describes them."""

import contextlib
import ctypes
import sys
from typing import Any

from stoker.facts.hardware import Gpu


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
