"""A parameter as it is typed: under Ollama's name or llama-server's, with its value in words."""

from collections.abc import Sequence

from stoker.errors import InputError
from stoker.models.model import OPTIONS, RETIRED, Options, OptionValue, range_fault, suggest_option
from stoker.notes import Note

_ALIASES = {"max_tokens": "num_predict", "ctx_size": "num_ctx", "temp": "temperature"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}


def parse_parameter(name: str, words: Sequence[str]) -> tuple[Options, Note | None]:
    """The option that it sets, if any, and a warning. A sampler works outside its range."""
    key = name.lower().replace("-", "_")
    key = _ALIASES.get(key, key)
    if key in RETIRED:
        text = f"{name} is ignored: Ollama has retired it too."
        return {}, Note("retired-parameter", text, "warning")
    if key not in OPTIONS:
        meant = suggest_option(key)
        hint = f"Did you mean {meant}?" if meant else f"Use one of {', '.join(OPTIONS)}."
        raise InputError(f"There is no parameter {name!r}. {hint}")
    kind, text = OPTIONS[key].kind, " ".join(words)
    value = tuple(filter(None, words)) if kind is tuple else _scalar(kind, text)
    if value is None:
        raise InputError(f"{name} cannot be {text!r}. Give {_EXPECTED[kind]}.")
    fault = range_fault(key, value)
    if fault and kind is int:
        raise InputError(f"{fault} Give a value within it.")
    return {key: value}, Note("parameter-out-of-range", fault, "warning") if fault else None


def _scalar(kind: type, text: str) -> OptionValue | None:
    if kind is bool:
        return _TRUTH.get(text.lower())
    try:
        number = int(text) if kind is int else float(text)
    except ValueError:
        return None
    return number if -(2**63) < number < 2**63 else None
