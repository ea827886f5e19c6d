"""Measures the machine's memory bandwidth, and the share of it that decoding reaches."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from stoker.gguf.header import ModelFacts
from stoker.hardware.types import Hardware
from stoker.launch.memory.buffers import group_weights
from stoker.launch.memory.layers import Hparams, describe_layers
from stoker.units import MIB

# Far more than any processor's caches hold.
_LEAST_BYTES = 1024 * MIB
_BYTES_PER_CORE = 64 * MIB
_PASSES = 16
_F16_BYTES = 2
# Vision and audio towers, which some files hold beside the language model.
_TOWERS = ("v.", "a.", "mm.")


@dataclass(frozen=True)
class Bandwidth:
    read_bytes_per_second: float
    cores: int
    bytes_per_token: int
    tokens_per_second: float
    """stoker's decode rate, without drafted tokens."""
    share: float
    depth: int = 0
    """The tokens in the context, whose cache is part of `bytes_per_token`."""


def share_of(limit: float, cores: int, facts: ModelFacts, rate: float, depth: int) -> Bandwidth:
    per_token = bytes_per_token(facts) + cache_bytes(facts, depth)
    return Bandwidth(limit, cores, per_token, rate, rate * per_token / limit, depth)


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
    dense, experts, used_share = active_weights(facts)
    return dense + int(experts * used_share)


def active_weights(facts: ModelFacts) -> tuple[int, int, float]:
    """Returns the bytes that every token reads, the experts' bytes, and a token's share of them."""
    tensors = {name: size for name, size in facts.tensors.items() if not name.startswith(_TOWERS)}
    shape = Hparams(facts.architecture, facts.hparams)
    weights = group_weights(replace(facts, tensors=tensors), shape.blocks, shape.trunk)
    experts = shape.number("expert_count") or 1
    used = min(shape.largest("expert_used_count") or experts, experts)
    return sum(weights.common) + sum(weights.feed_forward), sum(weights.experts), used / experts


def read_speed(hardware: Hardware, passes: int = _PASSES) -> float:
    """Returns bytes a second in the best pass, with each usable core reading its own buffer."""
    import numpy  # A server imports this module, and should not carry numpy.

    cores = hardware.cpu.cores
    total = min(max(_LEAST_BYTES, cores * _BYTES_PER_CORE), hardware.ram_free_bytes // 2)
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
