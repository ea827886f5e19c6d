"""GPUs that could run a model, whether or not their driver works."""

import ctypes
import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stoker.hardware.cpu import ReadFile, read_system_file
from stoker.units import GIB, MIB

_PCI_DEVICES = "sys/bus/pci/devices"
# Servers' management adapters (ASPEED, Matrox) and virtual displays have other vendors.
_VENDORS: dict[str, Literal["nvidia", "amd", "intel"]] = {
    "0x10de": "nvidia",
    "0x1002": "amd",
    "0x8086": "intel",
}
_DISPLAY_AND_ACCELERATOR_CLASSES = ("0x03", "0x12")
# Leaves out ATI's ES1000 management adapter (radeon) and Intel's NPU (intel_vpu).
_COMPUTE_DRIVERS = {"amd": {"amdgpu"}, "intel": {"i915", "xe"}}
_PASSED_TO_A_VIRTUAL_MACHINE = {"vfio-pci", "pci-stub"}
_INTEL_INTEGRATED_ADDRESS = "0000:00:02."
_AMD_INTEGRATED_MAX_BYTES = 2 * GIB
_STRIX_HALO = "0x1586"
"""The device id of the Radeon 8040S to 8060S, which are integrated but as fast as a card."""
_WINDOWS_ID = re.compile(r"pci\\ven_(\w{4})&dev_(\w{4})")
_DISCRETE_NAME = re.compile(r"NVIDIA|\bRX\b|Radeon.* Pro|Instinct|Arc.* [AB]\d+", re.IGNORECASE)
HIDING_VARIABLES = {
    "nvidia": ("CUDA_VISIBLE_DEVICES",),
    "amd": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"),
    "intel": ("GGML_VK_VISIBLE_DEVICES",),
}
_NO_DEVICES = {"", "-1", "none", "nodevfiles"}


@dataclass(frozen=True)
class Gpu:
    vendor: Literal["nvidia", "amd", "intel", "apple"]
    name: str
    total_bytes: int = 0
    free_bytes: int = 0
    compute_capability: tuple[int, int] | None = None
    driver_cuda: tuple[int, int] | None = None
    """The newest CUDA version that the driver supports."""
    integrated: bool = False
    """A small GPU inside an Intel or AMD processor, which is often no faster than its cores."""
    shares_ram: bool = False
    """A fast GPU inside a processor, for which the firmware has set little memory aside."""


def installed() -> list[Gpu]:
    """Lists the GPUs that the system knows of, without asking their drivers."""
    if sys.platform == "win32":
        return [gpu for adapter in _display_adapters() if (gpu := windows_gpu(*adapter))]
    addresses = sorted(path.name for path in Path("/", _PCI_DEVICES).glob("*"))
    return on_pci_bus(read_system_file, addresses)


def on_pci_bus(read: ReadFile, addresses: Iterable[str]) -> list[Gpu]:
    return [gpu for address in addresses if (gpu := _pci_gpu(read, address))]


def windows_gpu(device_id: str, name: str, dedicated_bytes: int) -> Gpu | None:
    ids = _WINDOWS_ID.match(device_id.lower())
    if not ids or not (vendor := _VENDORS.get(f"0x{ids[1]}")):
        return None
    if (vendor, f"0x{ids[2]}") == ("amd", _STRIX_HALO):
        return _strix_halo(name, dedicated_bytes, dedicated_bytes)
    return Gpu(vendor, name, integrated=not _DISCRETE_NAME.search(name))


def not_hidden(gpus: Iterable[Gpu], environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    def is_hidden(gpu: Gpu) -> bool:
        names = HIDING_VARIABLES.get(gpu.vendor, ())
        return any(environ.get(name, "all").strip().lower() in _NO_DEVICES for name in names)

    return tuple(gpu for gpu in gpus if not is_hidden(gpu))


def nvidia_vram_mib(gpus: Iterable[Gpu], environ: Mapping[str, str]) -> int:
    """Returns the memory of the NVIDIA GPUs that CUDA may use, or 0 when that cannot be known."""
    sizes = [gpu.total_bytes // MIB for gpu in gpus if gpu.vendor == "nvidia"]
    if not all(sizes):
        return 0
    listed = environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    if not listed:
        return sum(sizes)
    by_number = {str(number): size for number, size in enumerate(sizes)}
    chosen = [by_number.get(item.strip(), 0) for item in listed.split(",")]
    if not all(chosen):
        return 0
    # CUDA numbers the fastest GPU first unless told otherwise, so any of them may be meant.
    is_bus_order = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return sum(chosen) if is_bus_order else min(sizes) * len(chosen)


def _pci_gpu(read: ReadFile, address: str) -> Gpu | None:
    def field(name: str) -> str:
        return (read(f"{_PCI_DEVICES}/{address}/{name}") or "").strip()

    if not field("class").startswith(_DISPLAY_AND_ACCELERATOR_CLASSES):
        return None
    vendor = _VENDORS.get(field("vendor"))
    driver = field("uevent").partition("DRIVER=")[2].partition("\n")[0]
    if vendor is None or driver in _PASSED_TO_A_VIRTUAL_MACHINE:
        return None
    if vendor == "nvidia":
        return Gpu(vendor, f"NVIDIA GPU at {address}")
    if driver not in _COMPUTE_DRIVERS[vendor]:
        return None
    if vendor == "intel":
        integrated = address.startswith(_INTEL_INTEGRATED_ADDRESS)
        return Gpu(vendor, f"Intel GPU at {address}", integrated=integrated)
    total, used = (int(field(f"mem_info_vram_{name}") or 0) for name in ("total", "used"))
    name = field("product_name") or f"AMD GPU at {address}"
    if field("device") == _STRIX_HALO:
        return _strix_halo(name, total, total - used)
    return Gpu(vendor, name, total, total - used, integrated=total <= _AMD_INTEGRATED_MAX_BYTES)


def _strix_halo(name: str, total: int, free: int) -> Gpu:
    return Gpu("amd", name, total, free, shares_ram=total <= _AMD_INTEGRATED_MAX_BYTES)


if sys.platform == "win32":
    import winreg
    from ctypes import wintypes

    class _DisplayDevice(ctypes.Structure):
        _fields_ = (
            ("size", wintypes.DWORD),
            ("name", wintypes.WCHAR * 32),
            ("description", wintypes.WCHAR * 128),
            ("state", wintypes.DWORD),
            ("id", wintypes.WCHAR * 128),
            ("key", wintypes.WCHAR * 128),
        )

    def _display_adapters() -> list[tuple[str, str, int]]:
        """Returns each adapter's device id, its name and the bytes of its dedicated memory."""
        adapters = {}  # An adapter is listed once for each of its outputs.
        for index in itertools.count():
            device = _DisplayDevice(size=ctypes.sizeof(_DisplayDevice))
            if not ctypes.windll.user32.EnumDisplayDevicesW(None, index, ctypes.byref(device), 0):
                break
            adapters[device.id] = (device.id, device.description, _dedicated_bytes(device.key))
        return list(adapters.values())

    def _dedicated_bytes(key: str) -> int:
        path = key.lower().removeprefix("\\registry\\machine\\")
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as opened:
                size, _ = winreg.QueryValueEx(opened, "HardwareInformation.qwMemorySize")
        except OSError:
            return 0
        return size if isinstance(size, int) else int.from_bytes(size, "little")
