from dataclasses import dataclass, field
from typing import Literal

from stoker.facts.reports import Note


@dataclass(frozen=True)
class ModelStatus:
    """A row of `stoker ps`. What the engine has not reported yet is 0, empty or None."""

    name: str
    id: str
    state: Literal["loading", "loaded", "stopping"]
    memory: dict[str, int] = field(default_factory=dict)
    """Bytes of the engine's buffers by device; for an engine with no GPU, its resident memory."""
    weights: dict[str, int] = field(default_factory=dict)
    gpu_layers: int = 0
    layers: int = 0
    context: int = 0
    slots: int = 0
    slots_in_use: int = 0
    waiting: int = 0
    decode_rate: float | None = None
    """Tokens a second for one request, over the recent ones."""
    prefill_rate: float | None = None
    expires_in: float | None = None
    """Seconds; None while it is in use or kept for ever."""
    notes: tuple[Note, ...] = ()
