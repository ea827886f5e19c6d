"""What every rule reads, and what it may give back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stoker.facts.launch import Option
from stoker.facts.preset import PlannerFacts, Preset, Shape
from stoker.facts.reports import Note
from stoker.plan.preset.words import Words

DEFAULTS = {
    "CTX": "32768",
    "BATCH": "2048",
    "UBATCH": "512",
    "HOST": "0.0.0.0",
    "PORT": "8080",
    "PARALLEL": "1",
    "REASONING_BUDGET": "-1",
}
SWITCHED_ON = ("on", "1", "true", "yes", "oui")
SWITCHED_OFF = ("off", "no", "non", "0")
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Variable(NamedTuple):
    name: str
    value: str


Decisions = Iterator[Option | Variable | Note]


class Obstacle(NamedTuple):
    """Why a key is refused. `code` ends the note's code."""

    code: str
    text: str


def first_obstacle(*rows: tuple[object, str, str]) -> Obstacle | None:
    """Each row is a condition, then the obstacle that it stands for."""
    return next((Obstacle(code, text) for applies, code, text in rows if applies), None)


def integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[+-]?[0-9]{1,18}", text) else None


def positive(text: str) -> int:
    """0 for anything but a whole number above zero."""
    return max(integer(text) or 0, 0)


def warning(code: str, text: str) -> Note:
    return Note(code, text, "warning")


@dataclass(frozen=True)
class Inputs:
    preset: Preset
    facts: PlannerFacts
    extra: Words
    """EXTRA_ARGS, with its load flags already in this engine's spelling."""
    is_tensor_mode: bool = False
    has_side_slot: bool = False

    def key(self, name: str) -> str:
        return self.preset.get(name, "").strip()

    def keyword(self, name: str) -> str:
        return self.key(name).lower()

    def key_or_default(self, name: str) -> str:
        return self.key(name) or DEFAULTS[name]

    def inherited(self, name: str) -> str:
        return self.facts.variables.get(name, "").strip()

    def variable(self, name: str) -> str:
        return self.inherited(f"LLAMA_ARG_{name}")

    def given(self, flag: str, variable: str) -> str:
        """What the engine is told behind the preset's back: by EXTRA_ARGS, else by a variable."""
        return self.extra.value(flag) or self.variable(variable)

    def is_given(self, flag: str, variable: str) -> bool:
        return self.extra.has(flag) or bool(self.variable(variable))

    def engine_has(self, text: str) -> bool:
        return text in self.facts.help

    def option(self, flag: str, name: str, value: object = None) -> Option:
        """`flag` as the key `name` sets it; `value` is the key's, where a rule has tidied it."""
        text = self.key_or_default(name) if value is None else str(value)
        if self.key(name):
            return Option(flag, (text,), "preset", f"{name}={self.key(name)}")
        return Option(flag, (text,), "default", f"{name} is not set")

    def bad_value(self, name: str, expected: str) -> Note:
        return warning(
            f"{_slug(name)}-invalid", f"{name}={self.key(name)} is ignored. Give {expected}."
        )

    def unsupported(self, name: str, flag: str) -> Note:
        return warning(
            f"{_slug(name)}-unsupported",
            f"{name} is ignored: this engine has no {flag}. Use a newer engine.",
        )

    @property
    def shape(self) -> Shape:
        return self.facts.shape or Shape()

    @property
    def knows_model(self) -> bool:
        return self.facts.shape is not None and self.facts.model_bytes > 0

    @property
    def context(self) -> str:
        """Of one slot: the side slot does not double it here."""
        return self.extra.value("-c") or self.key_or_default("CTX")

    @property
    def fixed_context(self) -> int:
        """0 when the engine is left to choose."""
        return positive(self.context)

    @property
    def is_external(self) -> bool:
        return self.key("EXTERNAL") == "1"

    @property
    def is_private(self) -> bool:
        host = self.extra.value("--host") or self.key_or_default("HOST")
        return host.strip("[]").lower() in _LOOPBACK or bool(self.facts.api_key)

    @property
    def has_projector(self) -> bool:
        return bool(self.facts.projector) or self.extra.has("-mm")


def _slug(name: str) -> str:
    return name.lower().replace("_", "-")
