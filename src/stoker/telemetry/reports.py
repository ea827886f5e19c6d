"""What clients are sent of the models' state: `GET /stoker/activity` and `stoker ps`."""

from dataclasses import dataclass, field
from typing import Literal

from stoker.notes import Note


@dataclass(frozen=True)
class ModelActivity:
    """Each list has one value for each step, the oldest first. The last step is still going on."""

    name: str
    """As listings show it."""
    decode_rate: list[float | None]
    """Tokens a second for one request; None where nothing was written."""
    prefill_rate: list[float | None]
    generated_tokens: list[int]
    """By all requests together."""
    prompt_tokens: list[int]
    """Of the prompts whose replies began in the step, so not of texts to embed or rank."""
    cached_tokens: list[int]
    """The part of `prompt_tokens` that was not computed again."""
    running: list[int]
    """The most requests at once."""
    waiting: list[int]


@dataclass(frozen=True)
class Activity:
    step_seconds: int
    models: list[ModelActivity]
    """Those that had a request in this time."""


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
    is_fully_offloaded: bool = False
    """Whether GPUs hold all the weights but the input embeddings, which always stay in RAM."""
