from dataclasses import dataclass
from typing import Literal

EngineKind = Literal["embedded", "installed", "built", "added"]


@dataclass(frozen=True)
class Device:
    """An accelerator as the engine lists it: `CUDA0`, `Vulkan1`, `MTL0`."""

    id: str
    name: str
    total_mib: int
    free_mib: int


@dataclass(frozen=True)
class Engine:
    """A command that behaves as llama-server, and what it says of itself."""

    name: str
    kind: EngineKind
    command: tuple[str, ...]
    identity: str
    """A hash of its program and libraries."""
    build: int
    """0 when unknown. Source builds report anything: test `help`, not this."""
    commit: str
    backends: tuple[str, ...]
    simd: tuple[str, ...]
    devices: tuple[Device, ...]
    help: str
