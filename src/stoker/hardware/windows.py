"""Display adapters on Windows, where there is no sysfs."""

import ctypes
import itertools
import sys
import winreg
from ctypes import wintypes

assert sys.platform == "win32"


class _DisplayDevice(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("name", wintypes.WCHAR * 32),
        ("description", wintypes.WCHAR * 128),
        ("state", wintypes.DWORD),
        ("id", wintypes.WCHAR * 128),
        ("key", wintypes.WCHAR * 128),
    )


def display_adapters() -> list[tuple[str, str, int]]:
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
