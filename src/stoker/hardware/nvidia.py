"""NVIDIA cards as their driver describes them.

NVIDIA cards as `nvidia-smi` lists them, for where its library cannot be loaded.

What NVIDIA's driver says of its own state and of each card's, in the words of `nvidia-smi`.
"""

import contextlib
import ctypes
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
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


_SLOWDOWNS = {
    0x04: "SW Power Cap",
    0x08: "HW Slowdown",
    0x20: "SW Thermal Slowdown",
    0x40: "HW Thermal Slowdown",
    0x80: "HW Power Brake Slowdown",
}
_FAILED = "Failed to initialize NVML:"


def driver_report() -> tuple[str, str] | None:
    """What was asked, and its answer. None without a driver."""
    if program := shutil.which("nvidia-smi"):
        return "nvidia-smi -q", run_nvidia_smi(program, "-q", check=False)
    return ("NVML", "\n".join(_from_library())) if driver_is_installed() else None


def memory_bandwidths() -> dict[str, float]:
    """Bytes a second by the card's name, from its memory's clock and the width of its bus."""
    if not driver_is_installed():
        return {}
    import pynvml

    found = {}
    with contextlib.suppress(pynvml.NVMLError), _session(pynvml):
        for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            transfers = 2e6 * pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
            width = pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8
            found[pynvml.nvmlDeviceGetName(card)] = transfers * width
    return found


@contextlib.contextmanager
def _session(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()


def _from_library() -> Iterator[str]:
    import pynvml

    try:
        with _session(pynvml):
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            yield "==============NVSMI LOG=============="
            yield f"Driver Version : {pynvml.nvmlSystemGetDriverVersion()}"
            yield f"CUDA Version : {cuda // 1000}.{cuda % 1000 // 10}"
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    yield from _card(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index))
                except pynvml.NVMLError as error:
                    yield f"Unable to determine the device handle for GPU{index}: {error}"
    except pynvml.NVMLError as error:
        # The library's text for a mismatch is another than the program's.
        is_mismatch = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        yield f"{_FAILED} {'Driver/library version mismatch' if is_mismatch else error}"


def _card(nvml: Any, card: Any) -> Iterator[str]:
    yield f"GPU {nvml.nvmlDeviceGetPciInfo(card).busId}"
    yield f"    Product Name : {nvml.nvmlDeviceGetName(card)}"
    for section in (_licence, _slowdowns, _use, _temperature, _power, _clocks):
        with contextlib.suppress(nvml.NVMLError):  # No card answers every question.
            yield from list(section(nvml, card))


def _licence(nvml: Any, card: Any) -> Iterator[str]:
    grid = nvml.nvmlDeviceGetGridLicensableFeatures(card)
    features = grid.gridLicensableFeatures[: grid.licensableFeaturesCount]
    if grid.isGridLicenseSupported and (enabled := [f for f in features if f.featureEnabled]):
        is_licensed = any(feature.featureState for feature in enabled)
        yield "    vGPU Software Licensed Product"
        yield f"        License Status : {'Licensed' if is_licensed else 'Unlicensed'}"


def _slowdowns(nvml: Any, card: Any) -> Iterator[str]:
    active = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
    yield f"    Performance State : P{nvml.nvmlDeviceGetPerformanceState(card)}"
    yield "    Clocks Event Reasons"
    for bit, name in _SLOWDOWNS.items():
        yield f"        {name} : {'Active' if active & bit else 'Not Active'}"


def _use(nvml: Any, card: Any) -> Iterator[str]:
    yield "    Utilization"
    yield f"        Gpu : {nvml.nvmlDeviceGetUtilizationRates(card).gpu} %"


def _temperature(nvml: Any, card: Any) -> Iterator[str]:
    degrees = nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU)
    yield "    Temperature"
    yield f"        GPU Current Temp : {degrees} C"


def _power(nvml: Any, card: Any) -> Iterator[str]:
    yield "    GPU Power Readings"
    for name, milliwatts in (
        ("Power Draw", nvml.nvmlDeviceGetPowerUsage(card)),
        ("Current Power Limit", nvml.nvmlDeviceGetEnforcedPowerLimit(card)),
        ("Default Power Limit", nvml.nvmlDeviceGetPowerManagementDefaultLimit(card)),
    ):
        yield f"        {name} : {milliwatts / 1000:.2f} W"


def _clocks(nvml: Any, card: Any) -> Iterator[str]:
    for title, read in (
        ("Clocks", nvml.nvmlDeviceGetClockInfo),
        ("Max Clocks", nvml.nvmlDeviceGetMaxClockInfo),
    ):
        yield f"    {title}"
        yield f"        Graphics : {read(card, nvml.NVML_CLOCK_GRAPHICS)} MHz"
