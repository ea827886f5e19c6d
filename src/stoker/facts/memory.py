from dataclasses import dataclass

RAM = "RAM"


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
