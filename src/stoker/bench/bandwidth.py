"""Relates decode speed to memory bandwidth, which bounds it: a token reads all its weights once."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from stoker import hardware
from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.gguf.header import ModelFacts
from stoker.hardware import Hardware
from stoker.hardware.cpu import cpus_left_by_others
from stoker.hardware.nvidia import memory_bandwidths
from stoker.launch.architectures import Hparams, describe_layers
from stoker.launch.memory import group_weights
from stoker.launch.plan import LaunchPlan
from stoker.launch.sketch import fits
from stoker.settings import Paths
from stoker.units import MIB

# Far more than any processor's caches hold.
_LEAST_BYTES = 1024 * MIB
_BYTES_PER_CORE = 64 * MIB
_PASSES, _PASSES_TO_PREDICT = 16, 6
_F16_BYTES = 2
# Vision and audio towers, which some files hold beside the language model.
_TOWERS = ("v.", "a.", "mm.")

_FORMAT = 1
# A smaller model stays in the processor's caches, so the bandwidth says nothing of it.
_CACHED_BYTES = 32 * MIB
_SHORT_CHAT_TOKENS = 256
# The time that one core takes to unpack weights, in times of reading them. On two cores these give
# the shares of the bandwidth in docs/performance.md: 0.6 with stoker's kernels, and 0.41 without.
_UNPACKING, _STOCK_UNPACKING = 1.35, 2.9
_BEST_MEASURED_SHARE = 0.7
_APPLE = ("MTL", "Metal")


def cache_bytes(facts: ModelFacts, depth: int) -> int:
    """Returns the size of the f16 KV cache that one token reads after `depth` others."""
    layers = describe_layers(Hparams(facts.architecture, facts.hparams))
    caches = (cache for layer in layers if not layer.is_mtp for cache in layer.caches)
    return _F16_BYTES * sum(
        min(cache.window or depth, depth) // cache.tokens_per_cell * (cache.keys + cache.values)
        for cache in caches
    )


def bytes_per_token(facts: ModelFacts) -> int:
    """Returns the weights that one token reads: its own experts, and embeddings only if tied."""
    dense, experts, used_share = _active_weights(facts)
    return dense + int(experts * used_share)


def _active_weights(facts: ModelFacts) -> tuple[int, int, float]:
    """Returns the bytes that every token reads, the experts' bytes, and a token's share of them."""
    tensors = {name: size for name, size in facts.tensors.items() if not name.startswith(_TOWERS)}
    shape = Hparams(facts.architecture, facts.hparams)
    weights = group_weights(replace(facts, tensors=tensors), shape.blocks, shape.trunk)
    experts = shape.number("expert_count") or 1
    used = min(shape.largest("expert_used_count") or experts, experts)
    return sum(weights.common) + sum(weights.feed_forward), sum(weights.experts), used / experts


def read_speed(machine: Hardware, passes: int = _PASSES) -> float:
    """Returns bytes a second in the best pass, with each usable core reading its own buffer."""
    import numpy  # A server imports this module, and should not carry numpy.

    cores = machine.cpu.cores
    total = min(max(_LEAST_BYTES, cores * _BYTES_PER_CORE), machine.ram_free_bytes // 2)
    size = max(total // cores, MIB)
    starts: list[float] = []
    together = threading.Barrier(cores, lambda: starts.append(time.perf_counter()))

    def read(number: int) -> None:
        _keep_apart(number, cores)
        try:
            # Filled by the thread that reads it, which puts it on that thread's NUMA node.
            buffer = numpy.ones(size, numpy.uint8)
            for _ in range(passes):
                together.wait()
                buffer.max()  # In SIMD, and without the GIL.
            together.wait()
        except MemoryError:
            together.abort()
            raise

    with ThreadPoolExecutor(cores) as pool:
        for reader in [pool.submit(read, number) for number in range(cores)]:
            reader.result()
    return size * cores / float(numpy.diff(starts).min())


def _keep_apart(number: int, count: int) -> None:
    """Gives this thread processors of its own, since Linux may wake all the readers on one."""
    if sys.platform == "linux" and (own := sorted(os.sched_getaffinity(0))[number::count]):
        with suppress(OSError):
            os.sched_setaffinity(0, own)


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
        dense, experts, used_share = _active_weights(facts)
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
        speed = read_speed(found, _PASSES_TO_PREDICT)
        if not cpus_left_by_others().is_crowded:  # A busy moment must not be kept for good.
            with suppress(OSError):
                save_record(self._path, _Measurement(machine, speed), _FORMAT)
        return speed
