"""One request's stay with the engine: what is sent, and who is told of the reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Visit:
    body: object
    see: Callable[[list[Any]], None] = lambda chunks: None
