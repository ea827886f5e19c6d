from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

OptionValue = bool | int | float | tuple[str, ...]
Options = Mapping[str, OptionValue]
"""Checked values under Ollama's names, such as `num_ctx` and `stop`."""


@dataclass(frozen=True)
class Instructions:
    """What a Modelfile adds to the weights. Empty means that it does not say."""

    template: str = ""
    """In Go's template language."""
    system: str = ""
    parameters: Options = field(default_factory=dict)
    messages: tuple[Mapping[str, Any], ...] = ()
    """Ollama's message objects, which go before those of a request."""
    licenses: tuple[str, ...] = ()
    renderer: str = ""
    parser: str = ""
    """This and `renderer` name code inside Ollama."""
    requires: str = ""
