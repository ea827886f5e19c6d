"""What one request asks of the launch that serves it."""

from dataclasses import dataclass, field

from stoker.facts.instructions import Options
from stoker.facts.launch import Probabilities


@dataclass(frozen=True)
class Terms:
    keep_alive: float | None = None
    """Seconds; None leaves a loaded model's as it is."""
    options: Options = field(default_factory=dict)
    """The request's own. They win over the model's parameters."""
    shifts: bool = False
    """Whether the engine may drop old tokens to go on with a reply that fills the context."""
    least_context: int = 0
    """Grows an automatic context to hold so many tokens; see `Runtime.window`."""
    probabilities: Probabilities = "none"


@dataclass(frozen=True)
class Window:
    tokens: int
    """What the request may fill: its `num_ctx`, or else a slot's context."""
    largest: int
    """What `Terms.least_context` can make of it; no more than `tokens` if anyone chose those."""
    planned: int
    """What the request would be given if it loaded the model itself."""
