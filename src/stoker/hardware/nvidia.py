"""NVIDIA GPUs as their driver reports them, through NVML or else through `nvidia-smi`."""

import contextlib
import ctypes
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.hardware.gpus import Gpu
from stoker.units import MIB

SLOWDOWN_REASONS = {
    0x01: "Idle",
    0x04: "SW Power Cap",
    0x08: "HW Slowdown",
    0x20: "SW Thermal Slowdown",
    0x40: "HW Thermal Slowdown",
    0x80: "HW Power Brake Slowdown",
}
"""The bits of the driver's mask of clock event reasons, with nvidia-smi's name for each."""
# The name is last, as it may hold a comma.
_FIELDS = ("index", "memory.total", "memory.free", "compute_cap", "name")
_TIMEOUT_SECONDS = 10

FaultKind = Literal["version-mismatch", "lost", "no-access"]


@dataclass
class GpuHealth:
    """The state of one GPU. What the GPU does not report is left out."""

    name: str
    is_unlicensed: bool = False
    """Only a virtual GPU needs a licence."""
    slowdowns: list[str] = field(default_factory=list)
    readings: dict[str, float] = field(default_factory=dict)
    """The readings by name, in degrees Celsius, watts, megahertz and per cent."""


@dataclass
class DriverHealth:
    """The state of the driver and its GPUs, as far as NVML answers."""

    version: str | None = None
    cuda: tuple[int, int] | None = None
    gpus: list[GpuHealth] = field(default_factory=list)
    faults: list[tuple[FaultKind, str]] = field(default_factory=list)
    """Each failure, with the error's text."""


def query() -> list[Gpu]:
    """Lists the GPUs through NVML. The list is empty when no driver answers."""
    if not driver_is_installed():
        return []
    import pynvml

    gpus = []
    with contextlib.suppress(pynvml.NVMLError), _session(pynvml):
        driver_cuda = _driver_cuda(pynvml)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One lost GPU must not hide the others.
                gpus.append(_describe(pynvml, index, driver_cuda))
    return gpus


def health() -> DriverHealth | None:
    """Asks NVML for licences, heat and power. Returns None when no driver is installed."""
    if not driver_is_installed():
        return None
    import pynvml

    driver = DriverHealth()
    try:
        with _session(pynvml):
            driver.cuda = _driver_cuda(pynvml)
            driver.version = pynvml.nvmlSystemGetDriverVersion()
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    driver.gpus.append(_gpu_health(pynvml, index))
                except pynvml.NVMLError as error:
                    driver.faults.append(("lost", f"GPU {index} does not answer: {error}"))
    except pynvml.NVMLError as error:
        if kind := _fault_kind(pynvml, error.value):
            driver.faults.append((kind, f"Failed to initialize NVML: {error}"))
    return driver


def memory_bandwidths() -> dict[str, float]:
    """Returns bytes a second by GPU name, from the memory's clock and the width of its bus."""
    if not driver_is_installed():
        return {}
    import pynvml

    found = {}
    with contextlib.suppress(pynvml.NVMLError), _session(pynvml):
        for gpu in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            transfers = 2e6 * pynvml.nvmlDeviceGetMaxClockInfo(gpu, pynvml.NVML_CLOCK_MEM)
            width = pynvml.nvmlDeviceGetMemoryBusWidth(gpu) / 8
            found[pynvml.nvmlDeviceGetName(gpu)] = transfers * width
    return found


def driver_is_installed() -> bool:
    """Loads the driver's library, which is far cheaper than importing pynvml to find out."""
    try:
        ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def nvidia_smi_report() -> str | None:
    """Returns what `nvidia-smi -q` prints, even as it fails, or None without that program."""
    program = shutil.which("nvidia-smi")
    return _run(program, "-q", check=False) if program else None


def query_nvidia_smi() -> list[Gpu]:
    """Lists the GPUs through `nvidia-smi`, for where NVML's library cannot be loaded."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    fields = f"--query-gpu={','.join(_FIELDS)}"
    table = _run(program, fields, "--format=csv,noheader,nounits")
    return parse_gpu_table(table, _run(program)) if table else []


def parse_gpu_table(table: str, summary: str = "") -> list[Gpu]:
    """Parses the CSV table, whose order is the PCI bus's. A figure such as `[N/A]` reads as 0."""
    driver_cuda = _version(summary.partition("CUDA Version:")[2])
    gpus = []
    for line in table.splitlines():
        if "," in line:
            cells = [cell.strip() for cell in line.split(",", len(_FIELDS) - 1)]
            _, total, free, capability, name = cells + [""] * (len(_FIELDS) - len(cells))
            gpus.append(
                Gpu("nvidia", name, _bytes(total), _bytes(free), _version(capability), driver_cuda)
            )
    return gpus


def _run(*command: str, check: bool = True) -> str:
    """Returns a command's output. With `check`, a failed command's output is discarded."""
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


def _bytes(mib: str) -> int:
    return int(mib) * MIB if mib.isdecimal() else 0


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"\s*(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


@contextlib.contextmanager
def _session(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()


def _driver_cuda(nvml: Any) -> tuple[int, int]:
    version = nvml.nvmlSystemGetCudaDriverVersion()
    return version // 1000, version % 1000 // 10


def _describe(nvml: Any, index: int, driver_cuda: tuple[int, int]) -> Gpu:
    gpu = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(gpu)
    total = free = 0
    with contextlib.suppress(nvml.NVMLError):  # GPUs that share the system's RAM report none.
        memory = nvml.nvmlDeviceGetMemoryInfo(gpu)
        total, free = memory.total, memory.free
    return Gpu("nvidia", nvml.nvmlDeviceGetName(gpu), total, free, (major, minor), driver_cuda)


def _fault_kind(nvml: Any, error: int) -> FaultKind | None:
    kinds: dict[int, FaultKind] = {
        nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "version-mismatch",
        nvml.NVML_ERROR_GPU_IS_LOST: "lost",
        nvml.NVML_ERROR_RESET_REQUIRED: "lost",
        nvml.NVML_ERROR_UNKNOWN: "lost",  # A container that has lost its access gets this.
        nvml.NVML_ERROR_DRIVER_NOT_LOADED: "no-access",
        nvml.NVML_ERROR_NO_PERMISSION: "no-access",
        nvml.NVML_ERROR_OPERATING_SYSTEM: "no-access",
    }
    return kinds.get(error)


def _gpu_health(nvml: Any, index: int) -> GpuHealth:
    gpu = nvml.nvmlDeviceGetHandleByIndex(index)
    found = GpuHealth(nvml.nvmlDeviceGetName(gpu))
    if_supported = contextlib.suppress(nvml.NVMLError)  # No GPU answers every question.
    with if_supported:
        grid = nvml.nvmlDeviceGetGridLicensableFeatures(gpu)
        features = grid.gridLicensableFeatures[: grid.licensableFeaturesCount]
        states = [feature.featureState for feature in features if feature.featureEnabled]
        found.is_unlicensed = bool(grid.isGridLicenseSupported and states) and not any(states)
    with if_supported:
        mask = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        found.slowdowns = [reason for bit, reason in SLOWDOWN_REASONS.items() if mask & bit]
    sensors: dict[str, Callable[[], float]] = {
        "state": lambda: nvml.nvmlDeviceGetPerformanceState(gpu),
        "use": lambda: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "temperature": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "power_limit": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
        "default_power_limit": lambda: nvml.nvmlDeviceGetPowerManagementDefaultLimit(gpu) / 1000,
        "clock": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_GRAPHICS),
        "max_clock": lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_GRAPHICS),
    }
    for name, read in sensors.items():
        with if_supported:
            found.readings[name] = read()
    return found
