"""The sampling parameters that a chat may set, under llama-server's names and Ollama's."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.errors import InputError

Value = int | float | list[str]

CONTEXT_SIZE = "ctx_size"
_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Parameter:
    kind: type[int] | type[float] | type[str]
    lowest: float = -math.inf
    highest: float = math.inf


PARAMETERS = {
    "temperature": Parameter(float, 0, 100),
    "top_k": Parameter(int, 0, _INT32),
    "top_p": Parameter(float, 0, 1),
    "min_p": Parameter(float, 0, 1),
    "typical_p": Parameter(float, 0, 1),
    "repeat_penalty": Parameter(float, 0.01, 100),
    "repeat_last_n": Parameter(int, 0, _INT32),
    "presence_penalty": Parameter(float, -2, 2),
    "frequency_penalty": Parameter(float, -2, 2),
    "seed": Parameter(int, -1, 2**32 - 1),
    "max_tokens": Parameter(int, -1, _INT32),
    "stop": Parameter(str),
    CONTEXT_SIZE: Parameter(int, 0, _INT32),
}
_ALIASES = {"num_predict": "max_tokens", "num_ctx": CONTEXT_SIZE, "temp": "temperature"}


def parse_parameter(name: str, words: Sequence[str]) -> tuple[str, Value]:
    """The parameter's own name and its checked value."""
    key = name.lower().replace("-", "_")
    key = _ALIASES.get(key, key)
    if key not in PARAMETERS:
        close = difflib.get_close_matches(key, [*PARAMETERS, *_ALIASES], n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(PARAMETERS)}."
        raise InputError(f"There is no parameter {name!r}. {hint}")
    parameter = PARAMETERS[key]
    if parameter.kind is str:
        return key, [word for word in words if word]
    text = " ".join(words)
    try:
        number = int(text) if parameter.kind is int else float(text)
    except ValueError:
        number = math.nan
    if not parameter.lowest <= number <= parameter.highest:
        kind = "a whole number" if parameter.kind is int else "a number"
        raise InputError(
            f"{name} cannot be {text!r}. Give {kind} from {parameter.lowest} to "
            f"{parameter.highest}."
        )
    return key, number
