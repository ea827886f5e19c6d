from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stoker.facts.reports import Note

Source = Literal["user", "environment", "auto", "stoker"]
"""Who chose a value. `stoker` is what every launch needs, whatever the machine."""


@dataclass(frozen=True)
class Option:
    """One llama-server flag with its values."""

    flag: str
    values: tuple[str, ...] = ()
    source: Source = "user"
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    options: tuple[Option, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    """Only what is added to the inherited environment."""
    notes: tuple[Note, ...] = ()
