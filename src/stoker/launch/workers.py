"""Asks llama.cpp's RPC workers what memory they have."""

import os
from collections.abc import Callable, Sequence

from stoker.engine.environment import inherited
from stoker.engine.info import Device, Engine
from stoker.engine.probe import parse_devices
from stoker.engine.tools import CommandResult, capture
from stoker.errors import EngineError
from stoker.launch.machine import REMOTE, GpuMemory, is_remote
from stoker.units import MIB

_PATIENCE_SECONDS = 10
# A worker on a CPU calls all of its RAM free, of which its system needs some.
_USABLE_SHARE_OF_RAM = 7 / 8


class Workers:
    """A worker answers nobody else while an engine uses it, so its last answer is kept."""

    def __init__(self) -> None:
        self._answers: dict[str, list[Device]] = {}
        self._is_in_use: dict[str, Callable[[], bool]] = {}

    def lend(self, addresses: Sequence[str], is_in_use: Callable[[], bool]) -> None:
        self._is_in_use.update(dict.fromkeys(addresses, is_in_use))

    def gpus(self, engine: Engine, addresses: Sequence[str]) -> tuple[GpuMemory, ...]:
        """Returns their devices under the names that the engine gives them. It blocks."""
        idle = [address for address in addresses if not self._is_lent(address)]
        commands = [[*engine.command, "--rpc", address, "--list-devices"] for address in idle]
        outcomes = capture(commands, _PATIENCE_SECONDS, {**inherited(os.environ), **engine.env})
        for address, outcome in zip(idle, outcomes, strict=True):
            listed = parse_devices(outcome.output)
            if found := [device for device in listed if is_remote(device.id) and device.total_mib]:
                self._answers[address] = found
            elif not self._is_lent(address):
                raise EngineError(f"The RPC worker {address} {_explain(outcome)}")
        devices = (device for address in addresses for device in self._answers[address])
        return tuple(_card(f"{REMOTE}{n}", device) for n, device in enumerate(devices))

    def _is_lent(self, address: str) -> bool:
        return address in self._is_in_use and self._is_in_use[address]()


def _card(name: str, device: Device) -> GpuMemory:
    share = _USABLE_SHARE_OF_RAM if device.free_mib >= device.total_mib else 1
    return GpuMemory(name, device.total_mib * MIB, int(device.free_mib * MIB * share))


def _explain(outcome: CommandResult) -> str:
    if outcome.status is None:
        return (
            f"gave no answer in {_PATIENCE_SECONDS} s. A worker serves one engine at a time: "
            "unload the model that uses it, or check the network."
        )
    if "Failed to connect" in outcome.output:
        return "cannot be reached. Start it with `stoker engine worker`, or correct --rpc."
    return (
        "does not speak this engine's version of the protocol. Check the port, and build both "
        "from the same llama.cpp."
    )
