"""The memory that a machine offers to launches, and what a launch takes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from stoker.engine.info import Device

REMOTE = "RPC"
# Of the RAM, for the input layer, the engine itself and the margin, which Metal does not count.
_SHARE_BESIDE_METAL = 0.1


def is_remote(device: str) -> bool:
    return device.startswith(REMOTE)


@dataclass(frozen=True)
class GpuMemory:
    """A GPU that the engine can use, or a device of an RPC worker. Sizes are bytes."""

    id: str
    total: int
    free: int
    shares_ram: bool = False
    is_spare: bool = False
    """It is used only when named: a GPU under a second back end, or a small one beside a card."""

    @property
    def is_remote(self) -> bool:
        return is_remote(self.id)


@dataclass(frozen=True)
class Machine:
    """What a launch may use, as it would be with none of stoker's models loaded."""

    cores: int
    ram_total: int
    ram_free: int
    gpus: tuple[GpuMemory, ...] = ()
    ram_limit: int | None = None
    """The user's cap on all models together."""
    devices: tuple[Device, ...] = ()
    """This machine's own GPUs, as the engine lists them."""
    nvidia_mib: int = 0
    """The memory of its NVIDIA cards by the driver, which under Vulkan alone can tell them."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The GGML_* and CUDA_* variables that an engine inherits."""

    def compressed(self) -> "Machine":
        """Returns a Mac as it is once other programs are compressed, up to Metal's limit."""
        limits = [gpu.total for gpu in self.gpus if gpu.id.startswith(("MTL", "Metal"))]
        most = max(limits) + int(self.ram_total * _SHARE_BESIDE_METAL) if limits else 0
        return replace(self, ram_free=max(self.ram_free, most))


@dataclass(frozen=True)
class Use:
    """Bytes that a loaded model holds, by purpose."""

    weights: int = 0
    kv: int = 0
    recurrent: int = 0
    compute: int = 0
    projector: int = 0
    draft: int = 0
    overhead: int = 0
    """The engine's own code, tokenizer and GPU runtime."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __add__(self, other: "Use") -> "Use":
        return Use(**{name: size + getattr(other, name) for name, size in vars(self).items()})


@dataclass(frozen=True)
class DeviceUse:
    name: str
    """`RAM`, or a GPU as the engine lists it: `CUDA0`."""
    capacity: int
    """The bytes that all of stoker's models together may hold there."""
    use: Use
