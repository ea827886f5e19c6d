"""What long or surprising work tells the person who waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Progress:
    """Reports with the same `task` update one bar; without a `total` it is a status line."""

    task: str
    completed: int = 0
    total: int | None = None
    unit: Literal["bytes", "steps"] = "bytes"
    digest: str = ""
    """`sha256:HEX` of the blob that is on its way, where that is known."""


OnProgress = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    pass


@dataclass(frozen=True)
class Note:
    """A cause and its fix. `code` is stable; `text` is for people."""

    code: str
    text: str
    severity: Literal["info", "warning"] = "info"
