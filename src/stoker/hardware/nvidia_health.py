"""What NVIDIA's driver says of its own state and of each card's, in the words of `nvidia-smi`."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

from stoker.hardware.nvidia import driver_is_installed, run_nvidia_smi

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
