"""The description of a machine, as `hardware.detect` returns it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Cpu:
    name: str
    cores: int
    """Physical cores that this process may use, after affinity and the container's quota."""
    simd: frozenset[str]
    """In llama.cpp's spelling: AVX2, AVX512, AVX512_VNNI, NEON, DOTPROD."""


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


@dataclass(frozen=True)
class Hardware:
    system: Literal["linux", "macos", "windows"]
    architecture: str
    """`x64`, `arm64`, or the platform's own word."""
    cpu: Cpu
    ram_total_bytes: int
    ram_free_bytes: int
    gpus: tuple[Gpu, ...]
    glibc: tuple[int, ...] = ()
    """The version of the C library, where that is glibc."""


def format_version(version: tuple[int, ...]) -> str:
    """Writes a version or a compute capability, as in `12.8`."""
    return f"{version[0]}.{version[1]}"
