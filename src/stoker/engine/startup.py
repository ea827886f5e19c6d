"""What an engine says, as it loads, of where it put the model."""

import re
from collections import Counter
from dataclasses import dataclass

from stoker.facts.memory import RAM
from stoker.facts.units import MIB

LAYERS = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output) buffer size += +(\d+\.\d+) MiB")
_PROJECTOR = re.compile(r"CLIP using (\S+) backend.*?model size: +(\d+\.\d+) MiB", re.DOTALL)
_IN_RAM = re.compile(r"CPU|AMX|BLAS|.*_Host")


@dataclass(frozen=True)
class Placement:
    """Empty when the log's level is too low to show it."""

    buffers: dict[str, int]
    """Bytes by device."""
    weights: dict[str, int]
    gpu_layers: int
    layers: int


def read_placement(log: str) -> Placement:
    buffers, weights = Counter[str](), Counter[str]()
    # A compute buffer is logged each time that it is reserved.
    for (name, kind), sizes in _sizes(log).items():
        device = device_of(name)
        size = round((max(sizes) if kind == "compute" else sum(sizes)) * MIB)
        buffers[device] += size
        weights[device] += size if kind == "model" else 0
    for name, size_mib in _PROJECTOR.findall(log)[-1:]:
        buffers[device_of(name)] += round(float(size_mib) * MIB)
    counted = LAYERS.search(log)
    offloaded, layers = map(int, counted.groups()) if counted else (0, 0)
    # The engine says "offloaded" even when it has found no GPU.
    has_gpu = bool((+weights).keys() - {RAM})
    return Placement(dict(+buffers), dict(+weights), offloaded if has_gpu else 0, layers)


def device_of(buffer: str) -> str:
    return RAM if _IN_RAM.match(buffer) else buffer.partition("_")[0]


def _sizes(log: str) -> dict[tuple[str, str], list[float]]:
    sizes: dict[tuple[str, str], list[float]] = {}
    for name, kind, size in BUFFER.findall(log):
        sizes.setdefault((name, kind), []).append(float(size))
    return sizes
