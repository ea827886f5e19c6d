"""Describes an engine in plain values: its build, its devices, and the GPUs that it can drive."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from stoker.hardware import Gpu, Hardware

RAM = "RAM"
"""The name of the system's memory among the devices."""
EngineKind = Literal["embedded", "installed", "built", "added"]

# Vendors and their back ends, each best first.
BACKENDS_FOR_VENDOR = {
    "nvidia": ("CUDA", "Vulkan"),
    "apple": ("Metal",),
    "amd": ("ROCm", "Vulkan"),
    "intel": ("SYCL", "Vulkan"),
}
GPU_BACKENDS = frozenset(name for names in BACKENDS_FOR_VENDOR.values() for name in names)
# Found in a device's id or name. Vulkan serves every vendor, so there only the name tells.
_VENDOR_WORDS = {
    "nvidia": ("cuda", "nvidia", "geforce", "quadro", "tesla"),
    "amd": ("rocm", "amd", "radeon"),
    "intel": ("sycl", "intel"),
    "apple": ("mtl", "metal", "apple"),
}


@dataclass(frozen=True)
class Device:
    """An accelerator as the engine lists it: `CUDA0`, `Vulkan1`, `MTL0`."""

    id: str
    name: str
    total_mib: int
    free_mib: int


@dataclass(frozen=True)
class Kernels:
    """The code that computes attention and matrix products on the CPU."""

    name: str = "stock"
    """`stock` for llama.cpp's own, or else the instruction set of stoker's."""
    reason: str = ""
    """Why stoker's kernels are not used, if they are not."""

    @property
    def are_stock(self) -> bool:
        return self.name == "stock"

    def __str__(self) -> str:
        return f"stock, because {self.reason}" if self.are_stock else f"stoker's, for {self.name}"


@dataclass(frozen=True)
class Engine:
    """A command that behaves as llama-server, and what it says of itself."""

    name: str
    kind: EngineKind
    command: tuple[str, ...]
    identity: str
    """A hash of its program and libraries."""
    build: int
    """llama.cpp's build number, or 0. Source builds report anything: test `help`, not this."""
    commit: str
    backends: tuple[str, ...]
    simd: tuple[str, ...]
    devices: tuple[Device, ...]
    help: str
    kernels: Kernels = Kernels()
    """The kernels that it runs when stoker starts it. They are no part of its identity."""
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The variables that `command` needs to find its libraries."""

    @property
    def is_wheel(self) -> bool:
        """Whether Python runs it from a wheel of xllamacpp: the embedded one, or one for a GPU."""
        return self.kind == "embedded" or "PYTHONPATH" in self.env


def best_gpu(machine: "Hardware") -> "Gpu | None":
    """Returns the GPU that is most worth getting an engine for."""
    discrete = (gpu for gpu in machine.gpus if not gpu.integrated)
    return min(discrete, key=lambda gpu: list(BACKENDS_FOR_VENDOR).index(gpu.vendor), default=None)


def has_no_driver(gpu: "Gpu") -> bool:
    return gpu.vendor == "nvidia" and gpu.driver_cuda is None


def can_use(engine: Engine, gpu: "Gpu") -> bool:
    return any(vendor_of(device) in (gpu.vendor, None) for device in engine.devices)


def vendor_of(device: Device) -> str | None:
    text = f"{device.id} {device.name}".lower()
    return next((v for v, words in _VENDOR_WORDS.items() if any(w in text for w in words)), None)
