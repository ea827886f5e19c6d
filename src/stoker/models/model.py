"""Defines a model, what its Modelfile adds, and Ollama's options (a Modelfile's parameters)."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stoker.errors import InputError

OptionValue = bool | int | float | tuple[str, ...]
Options = Mapping[str, OptionValue]
"""Checked values under Ollama's names, such as `num_ctx` and `stop`."""

_INT32 = 2**31 - 1
_MOST_CONTEXT = 2**24  # The longest that a model is trained for is ten million.
_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    tuple: "a list of strings",
}
RETIRED = frozenset(
    {"mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "penalize_newline", "numa", "low_vram"}
    | {"f16_kv", "logits_all", "vocab_only", "use_mlock", "embedding_only"}
)


@dataclass(frozen=True)
class ModelfileInstructions:
    """What a Modelfile adds to the weights. An empty field was not given."""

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


@dataclass(frozen=True)
class Model:
    """A model's files, with its stored settings and its Modelfile's instructions."""

    name: str
    weights: tuple[Path, ...]
    """Every shard in order, named as the engine expects; it is given the first."""
    projector: Path | None
    origin: Literal["store", "ollama", "hf-cache", "file"]
    identity: str
    """Equal for equal files: a content digest where one is known, else of paths, sizes, times."""
    size: int
    modified_at: float
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """A stored model's own preset keys."""
    instructions: ModelfileInstructions = field(default_factory=ModelfileInstructions, hash=False)
    adapters: tuple[Path, ...] = ()
    draft: Path | None = None
    manifest_digest: str = ""
    """The SHA-256 of its manifest in a registry's form, where it has one."""
    parent: str = ""
    """The model that it was created from."""
    section: tuple[tuple[str, ...], ...] = ()
    """Each flag, with its values, that the server's --models-preset gives it."""
    stored_name: str = field(default="", compare=False)
    """The name in the store, where `name` is a caller's spelling of it."""

    @property
    def listed_name(self) -> str:
        return self.stored_name or self.name

    @property
    def id(self) -> str:
        """The ID that listings show. Unlike `identity`, it covers the instructions."""
        return self.manifest_digest or self.identity


@dataclass(frozen=True)
class OptionSpec:
    """The type, default and range of one of Ollama's options."""

    kind: type
    default: OptionValue | None = None
    """Ollama's default. None leaves the choice to the planner."""
    lowest: float = -math.inf
    highest: float = math.inf
    """The range in which the value means something."""
    shapes_launch: bool = False


OPTIONS = {
    "num_ctx": OptionSpec(int, None, 0, _MOST_CONTEXT, shapes_launch=True),
    "num_batch": OptionSpec(int, None, 0, _INT32, shapes_launch=True),
    "num_gpu": OptionSpec(int, None, -1, _INT32, shapes_launch=True),
    "main_gpu": OptionSpec(int, None, 0, 127, shapes_launch=True),
    "num_thread": OptionSpec(int, None, 0, 512, shapes_launch=True),
    "use_mmap": OptionSpec(bool, shapes_launch=True),
    "draft_num_predict": OptionSpec(int, None, 0, 64, shapes_launch=True),
    "num_predict": OptionSpec(int, -1, -2, _INT32),
    "num_keep": OptionSpec(int, 4, -1, _INT32),
    "seed": OptionSpec(int, -1),
    "temperature": OptionSpec(float, 0.8, 0, 5),
    "top_k": OptionSpec(int, 40, -1, _INT32),
    "top_p": OptionSpec(float, 0.9, 0, 1),
    "min_p": OptionSpec(float, 0.0, 0, 1),
    "typical_p": OptionSpec(float, 1.0, 0, 1),
    "repeat_last_n": OptionSpec(int, 64, -1, _INT32),
    "repeat_penalty": OptionSpec(float, 1.0, 0.5, 2),
    "presence_penalty": OptionSpec(float, 0.0, -2, 2),
    "frequency_penalty": OptionSpec(float, 0.0, -2, 2),
    "stop": OptionSpec(tuple, ()),
}


def read_options(given: Mapping[str, object]) -> tuple[Options, list[str]]:
    """Returns a JSON object's checked options, and its unknown names. Null means absent."""
    present = {name: value for name, value in given.items() if value is not None}
    known = {name: _checked(name, value) for name, value in present.items() if name in OPTIONS}
    return known, [name for name in present if name not in OPTIONS]


def suggest_option(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower()[:80], OPTIONS, 1, 0.7)), None)


def range_fault(name: str, value: OptionValue) -> str | None:
    option = OPTIONS[name]
    if isinstance(value, tuple) or option.lowest <= value <= option.highest:
        return None
    return f"{name} is {value}, outside its range of {option.lowest:.10g} to {option.highest:.10g}."


def _checked(name: str, value: object) -> OptionValue:
    kind = OPTIONS[name].kind
    if isinstance(value, bool):
        if kind is bool:
            return value
    elif isinstance(value, int | float) and kind in (int, float) and abs(value) < 2**63:
        return int(value) if kind is int else value  # Ollama too drops the fraction of 40.5.
    elif kind is tuple and isinstance(value, list | tuple) and set(map(type, value)) <= {str}:
        return tuple(value)
    raise InputError(f'option "{name}" must be {_KIND_NAMES[kind]}')
