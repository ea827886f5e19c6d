"""Finds the memory and GPUs that a launch may use, as they would be without stoker's own models."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from stoker import hardware
from stoker.engine.info import RAM, Device, Engine, vendor_of
from stoker.engine.probe import TIMEOUT_SECONDS, parse_devices, run_briefly
from stoker.engine.tools import CommandResult
from stoker.errors import EngineError
from stoker.hardware import Gpu, Hardware
from stoker.launch.config import ModelConfig
from stoker.launch.memory import REMOTE, is_remote
from stoker.launch.plan import GpuMemory, Machine
from stoker.launch.preset.gpus import visibility_variables
from stoker.settings import Settings
from stoker.units import MIB

NOTHING_HELD: Mapping[str, int] = MappingProxyType({})
# macOS counts what it can compress or swap as taken, and makes this much room when asked.
_MACOS_FREE_SHARE = 2 / 3
# --list-devices does not say which GPUs are part of a processor, and Vulkan gives those the size of
# the RAM that they may borrow, which is often more than a real card has.
_INTEGRATED_NAME = re.compile(
    r"Ryzen|Radeon(\(TM\))? (\d{3}M|80\d0S)|Radeon\(TM\) Graphics"
    r"|RADV (RAPHAEL|RENOIR|REMBRANDT|PHOENIX|STRIX|GFX1103|GFX115)"
    r"|Intel(?!.*(\b[AB]\d{2,3}|DG[12]|BMG|Data Center|\[0x))"
)
_SAME_SIZE_TOLERANCE = 0.05

_WORKER_SECONDS = 10
# A worker on a CPU calls all of its RAM free, of which its system needs some.
_USABLE_SHARE_OF_RAM = 7 / 8


def survey(
    engine: Engine,
    config: ModelConfig,
    settings: Settings,
    held: Mapping[str, int] = NOTHING_HELD,
    vram: Sequence[int] | None = None,
    ram: int | None = None,
) -> Machine:
    """Returns this machine, or one with `vram` and `ram` bytes. `held` counts as free."""
    found = hardware.detect()
    if vram is None:
        variables = visibility_variables(config)
        devices = _fresh_devices(engine, variables)
        driven_mib = hardware.nvidia_vram_mib(found.gpus, {**os.environ, **variables})
        cards = gpu_memory_of(devices, found.gpus, held)
    else:
        sizes = [size // MIB for size in vram if size >= MIB]
        devices = tuple(Device(f"CUDA{n}", "a GPU", size, size) for n, size in enumerate(sizes))
        cards, driven_mib = gpu_memory_of(devices, (), {}), 0
    machine = Machine(
        found.cpu.cores,
        found.ram_total_bytes,
        _free_ram(found, held.get(RAM, 0)),
        tuple(replace(card, free=max(card.free - settings.gpu_overhead, 0)) for card in cards),
        ram_limit=settings.max_memory,
        devices=devices,
        nvidia_mib=driven_mib if devices else 0,
        variables={k: v for k, v in os.environ.items() if k.startswith(("GGML_", "CUDA_"))},
    )
    return machine if ram is None else replace(machine, ram_total=ram, ram_free=ram, ram_limit=None)


def _free_ram(hardware: Hardware, held: int) -> int:
    free = hardware.ram_free_bytes + held
    if hardware.system == "macos":
        free = max(free, int(hardware.ram_total_bytes * _MACOS_FREE_SHARE))
    return min(free, hardware.ram_total_bytes)


def _fresh_devices(engine: Engine, variables: Mapping[str, str]) -> tuple[Device, ...]:
    """Asks the engine again: its probe is old, and did not see CUDA_VISIBLE_DEVICES."""
    if not engine.devices:
        return ()
    (listing,) = run_briefly(engine, [["--list-devices"]], TIMEOUT_SECONDS, variables)
    return tuple(device for device in parse_devices(listing.output) if device.total_mib)


def gpu_memory_of(
    devices: Sequence[Device], gpus: Sequence[Gpu], held: Mapping[str, int]
) -> tuple[GpuMemory, ...]:
    cards = []
    for device in devices:
        total, free = device.total_mib * MIB, device.free_mib * MIB
        if (driven := _as_the_driver_sees(device, devices, gpus)) and driven.total_bytes:
            free = min(free, driven.free_bytes)
        shares_ram = _shares_ram(device, gpus)
        free = total if shares_ram else min(free + held.get(device.id, 0), total)
        is_spare = _is_spare(device, devices, gpus)
        cards.append(GpuMemory(device.id, total, free, shares_ram, is_spare))
    return tuple(cards)


def _as_the_driver_sees(
    device: Device, devices: Sequence[Device], gpus: Sequence[Gpu]
) -> Gpu | None:
    """CUDA sorts unlike cards by speed, and leaves like ones in the driver's order."""
    listed = [other for other in devices if other.name == device.name]
    driven = [gpu for gpu in gpus if gpu.vendor == "nvidia" and gpu.name == device.name]
    return driven[listed.index(device)] if len(listed) == len(driven) else None


def _is_spare(device: Device, devices: Sequence[Device], gpus: Sequence[Gpu]) -> bool:
    """A build with two back ends lists a card under both, and Vulkan's comes second."""
    is_integrated = _is_integrated(device, gpus)
    peers = [other for other in devices if _is_integrated(other, gpus) == is_integrated]
    if is_integrated and len(peers) < len(devices):
        return True
    native = {vendor_of(peer) for peer in peers if not peer.id.startswith("Vulkan")}
    return device.id.startswith("Vulkan") and vendor_of(device) in native - {None}


def _is_integrated(device: Device, gpus: Sequence[Gpu]) -> bool:
    kin = _of_its_vendor(device, gpus)
    sizes = [gpu.total_bytes / MIB for gpu in kin if not _has_no_memory(gpu)]
    if _INTEGRATED_NAME.search(device.name) or (kin and not sizes):
        return True
    # ROCm may call both kinds "AMD Radeon Graphics".
    is_a_cards = any(math.isclose(n, device.total_mib, rel_tol=_SAME_SIZE_TOLERANCE) for n in sizes)
    return len(sizes) < len(kin) and all(sizes) and not is_a_cards


def _shares_ram(device: Device, gpus: Sequence[Gpu]) -> bool:
    """An integrated GPU does, unless the firmware has set much of the memory aside for it."""
    return _is_integrated(device, gpus) and any(map(_has_no_memory, _of_its_vendor(device, gpus)))


def _of_its_vendor(device: Device, gpus: Sequence[Gpu]) -> list[Gpu]:
    vendor = "apple" if device.id.startswith(("MTL", "Metal")) else vendor_of(device)
    return [gpu for gpu in gpus if gpu.vendor == vendor]


def _has_no_memory(gpu: Gpu) -> bool:
    """NVML reports none for a chip that has only the system's."""
    is_nvidias = bool(gpu.compute_capability) and not gpu.total_bytes
    return gpu.integrated or gpu.shares_ram or gpu.vendor == "apple" or is_nvidias


class Workers:
    """Asks llama.cpp's RPC workers what memory they have.

    A worker answers nobody else while an engine uses it, so its last answer is kept.
    """

    def __init__(self) -> None:
        self._answers: dict[str, list[Device]] = {}
        self._is_in_use: dict[str, Callable[[], bool]] = {}

    def lend(self, addresses: Sequence[str], is_in_use: Callable[[], bool]) -> None:
        self._is_in_use.update(dict.fromkeys(addresses, is_in_use))

    def gpus(self, engine: Engine, addresses: Sequence[str]) -> tuple[GpuMemory, ...]:
        """Returns their devices under the names that the engine gives them. It blocks."""
        idle = [address for address in addresses if not self._is_lent(address)]
        listings = [["--rpc", address, "--list-devices"] for address in idle]
        outcomes = run_briefly(engine, listings, _WORKER_SECONDS)
        for address, outcome in zip(idle, outcomes, strict=True):
            listed = parse_devices(outcome.output)
            if found := [device for device in listed if is_remote(device.id) and device.total_mib]:
                self._answers[address] = found
            elif not self._is_lent(address):
                raise EngineError(f"The RPC worker {address} {_worker_fault(outcome)}")
        devices = (device for address in addresses for device in self._answers[address])
        return tuple(_worker_memory(f"{REMOTE}{n}", device) for n, device in enumerate(devices))

    def _is_lent(self, address: str) -> bool:
        return address in self._is_in_use and self._is_in_use[address]()


def _worker_memory(name: str, device: Device) -> GpuMemory:
    share = _USABLE_SHARE_OF_RAM if device.free_mib >= device.total_mib else 1
    return GpuMemory(name, device.total_mib * MIB, int(device.free_mib * MIB * share))


def _worker_fault(outcome: CommandResult) -> str:
    if outcome.status is None:
        return (
            f"gave no answer in {_WORKER_SECONDS} s. A worker serves one engine at a time: "
            "unload the model that uses it, or check the network."
        )
    if "Failed to connect" in outcome.output:
        return "cannot be reached. Start it with `stoker engine worker`, or correct --rpc."
    return (
        "does not speak this engine's version of the protocol. Check the port, and build both "
        "from the same llama.cpp."
    )
