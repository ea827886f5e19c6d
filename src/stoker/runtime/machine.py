"""The memory and GPUs that a launch may use, as they would be without stoker's own models."""

import os
from collections.abc import Mapping, Sequence

from stoker.engine.output import parse_devices
from stoker.engine.probe import TIMEOUT_SECONDS
from stoker.engine.tools import capture
from stoker.facts.engine import Device, Engine
from stoker.facts.hardware import Gpu, Hardware
from stoker.facts.machine import Card
from stoker.facts.units import MIB

# macOS counts what it can compress or swap as taken, and makes this much room when asked.
_MACOS_FREE_SHARE = 2 / 3
_VENDOR_WORDS = {"intel": ("intel",), "amd": ("amd", "radeon"), "nvidia": ("nvidia",)}


def fresh_devices(engine: Engine, variables: Mapping[str, str]) -> tuple[Device, ...]:
    """The probe's figures are old, and it did not see a preset's CUDA_VISIBLE_DEVICES."""
    if not engine.devices:
        return ()
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    (listing,) = capture(
        [[*engine.command, "--list-devices"]], TIMEOUT_SECONDS, {**env, **variables}
    )
    return tuple(device for device in parse_devices(listing.output) if device.total_mib)


def cards_of(
    devices: Sequence[Device], gpus: Sequence[Gpu], held: Mapping[str, int]
) -> tuple[Card, ...]:
    cards = []
    for device in devices:
        total, free = device.total_mib * MIB, device.free_mib * MIB
        if (driven := _as_the_driver_sees(device, devices, gpus)) and driven.total_bytes:
            free = min(free, driven.free_bytes)
        shares_ram = _shares_ram(device, gpus)
        free = total if shares_ram else min(free + held.get(device.id, 0), total)
        cards.append(Card(device.id, total, free, shares_ram))
    return tuple(cards)


def _as_the_driver_sees(
    device: Device, devices: Sequence[Device], gpus: Sequence[Gpu]
) -> Gpu | None:
    """CUDA sorts unlike cards by speed, and leaves like ones in the driver's order."""
    listed = [other for other in devices if other.name == device.name]
    driven = [gpu for gpu in gpus if gpu.vendor == "nvidia" and gpu.name == device.name]
    return driven[listed.index(device)] if len(listed) == len(driven) else None


def _shares_ram(device: Device, gpus: Sequence[Gpu]) -> bool:
    if device.id.startswith(("MTL", "Metal")):
        return any(gpu.vendor == "apple" for gpu in gpus)
    name = device.name.lower()
    kin = [g for g in gpus if any(word in name for word in _VENDOR_WORDS.get(g.vendor, ()))]
    # NVML reports no memory for a chip that has only the system's.
    return bool(kin) and all(
        gpu.integrated or (gpu.compute_capability and not gpu.total_bytes) for gpu in kin
    )


def free_ram(hardware: Hardware, held: int) -> int:
    free = hardware.ram_free_bytes + held
    if hardware.system == "macos":
        free = max(free, int(hardware.ram_total_bytes * _MACOS_FREE_SHARE))
    return min(free, hardware.ram_total_bytes)
