"""Predicts a planned launch's decode speed from the bytes that a token reads, and the bandwidth."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from stoker import hardware
from stoker.bench.bandwidth import active_weights, cache_bytes, read_speed
from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.hardware.cpu import cpus_left_by_others
from stoker.hardware.nvidia import memory_bandwidths
from stoker.launch.plan import LaunchPlan
from stoker.launch.sketch import fits
from stoker.settings import Paths
from stoker.units import MIB

_FORMAT = 1
_PASSES = 6
# A smaller model stays in the processor's caches, so the bandwidth says nothing of it.
_CACHED_BYTES = 32 * MIB
_SHORT_CHAT_TOKENS = 256
# The time that one core takes to unpack weights, in times of reading them. On two cores these give
# the shares of the bandwidth in docs/performance.md: 0.6 with stoker's kernels, and 0.41 without.
_UNPACKING, _STOCK_UNPACKING = 1.35, 2.9
_BEST_MEASURED_SHARE = 0.7
_APPLE = ("MTL", "Metal")


@dataclass(frozen=True)
class DecodeSpeed:
    """The speed of one short chat, without drafted tokens."""

    tokens_per_second: float
    is_upper_bound: bool
    """A graphics card is taken to read as fast as its memory allows."""
    bytes_per_token: int

    def __str__(self) -> str:
        rate = f"{self.tokens_per_second:.{int(self.tokens_per_second < 10)}f}"
        return f"{'up to' if self.is_upper_bound else 'about'} {rate} tokens/s"


@dataclass(frozen=True)
class _Measurement:
    machine: str
    bytes_per_second: float


class SpeedPredictor:
    """Measures the RAM's bandwidth when it is first needed, and keeps it for later commands."""

    def __init__(self, paths: Paths) -> None:
        self._path = paths.cache / "bandwidth.json"

    def predict(self, plan: LaunchPlan) -> DecodeSpeed | None:
        """Returns None for a model that does not decode or fit, or a GPU of unknown bandwidth."""
        facts = plan.facts
        dense, experts, used_share = active_weights(facts)
        weights = dense + experts * used_share
        size = weights + cache_bytes(facts, _SHORT_CHAT_TOKENS)
        if facts.kind != "generation" or weights < _CACHED_BYTES or not fits(plan):
            return None
        gpus = {device.name: device.use.weights for device in plan.devices[1:]}
        speeds = {gpu: self._gpu_speed(plan, gpu) for gpu, held in gpus.items() if held}
        if not all(speeds.values()):
            return None
        # The planner gives the GPUs the weights that every token reads, and then experts.
        held = sum(gpus.values())
        on_gpus = min((min(held, dense) + max(held - dense, 0) * used_share) / weights, 1)
        per_byte = sum(on_gpus * gpus[gpu] / held / speed for gpu, speed in speeds.items())
        if on_gpus < 1:
            per_byte += (1 - on_gpus) / self._cpu_speed(plan)
        has_card = any(not gpu.startswith(_APPLE) for gpu in speeds)
        return DecodeSpeed(1 / (size * per_byte), has_card, int(size))

    def _cpu_speed(self, plan: LaunchPlan) -> float:
        cores = hardware.usable_cores()
        threads = plan.config.threads if 0 < plan.config.threads < cores else cores
        unpacking = _STOCK_UNPACKING if plan.engine.kernels.are_stock else _UNPACKING
        return self._ram_bandwidth * min(threads / (cores + unpacking), _BEST_MEASURED_SHARE)

    def _gpu_speed(self, plan: LaunchPlan, gpu: str) -> float:
        if gpu.startswith(_APPLE):
            return self._ram_bandwidth * _BEST_MEASURED_SHARE
        names = {device.id: device.name for device in plan.engine.devices}
        return self._card_bandwidths.get(names.get(gpu, ""), 0)

    @cached_property
    def _card_bandwidths(self) -> dict[str, float]:
        return memory_bandwidths()

    @cached_property
    def _ram_bandwidth(self) -> float:
        found = hardware.detect()
        machine = f"{found.cpu.cores} cores of {found.cpu.name}, {found.ram_total_bytes} bytes"
        with suppress(StokerError, OSError):
            kept = load_record(self._path, _Measurement, _FORMAT)
            if kept and kept.machine == machine and kept.bytes_per_second > 0:
                return kept.bytes_per_second
        speed = read_speed(found, _PASSES)
        if not cpus_left_by_others().is_crowded:  # A busy moment must not be kept for good.
            with suppress(OSError):
                save_record(self._path, _Measurement(machine, speed), _FORMAT)
        return speed
