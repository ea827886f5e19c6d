"""Display adapters on Windows, where there is no sysfs."""

import ctypes
import itertools
import re
import sys
from ctypes import wintypes
from typing import Literal

from stoker.hardware.types import Gpu

assert sys.platform == "win32"

_VENDORS: dict[str, Literal["nvidia", "amd", "intel"]] = {
    "PCI\\VEN_10DE": "nvidia",
    "PCI\\VEN_1002": "amd",
    "PCI\\VEN_8086": "intel",
}
_DISCRETE = re.compile(r"NVIDIA|\bRX\b|Radeon.* Pro|Instinct|Arc.* [AB]\d+", re.IGNORECASE)


class _DisplayDevice(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("name", wintypes.WCHAR * 32),
        ("description", wintypes.WCHAR * 128),
        ("state", wintypes.DWORD),
        ("id", wintypes.WCHAR * 128),
        ("key", wintypes.WCHAR * 128),
    )


def display_adapters() -> list[Gpu]:
    gpus: dict[str, Gpu] = {}  # An adapter is listed once for each of its outputs.
    for index in itertools.count():
        device = _DisplayDevice(size=ctypes.sizeof(_DisplayDevice))
        if not ctypes.windll.user32.EnumDisplayDevicesW(None, index, ctypes.byref(device), 0):
            break
        if vendor := _VENDORS.get(device.id.upper().partition("&")[0]):
            integrated = not _DISCRETE.search(device.description)
            gpus[device.id] = Gpu(vendor, device.description, integrated=integrated)
    return list(gpus.values())
