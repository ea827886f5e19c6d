"""A stored model's sampling settings go with each request, so changing them reloads nothing."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from stoker.facts.instructions import Options
from stoker.facts.launch import Option
from stoker.facts.model import Model
from stoker.facts.options import OPTIONS

OLLAMA_DEFAULTS: Options = {
    name: option.default for name, option in OPTIONS.items() if option.default is not None
}
_NONE: Options = MappingProxyType({})
# By preset key: Ollama's name for it, and its type.
_KEYS: dict[str, tuple[str, Callable[[str], float]]] = {
    "TEMP": ("temperature", float),
    "TOP_P": ("top_p", float),
    "TOP_K": ("top_k", int),
    "MIN_P": ("min_p", float),
    "PRESENCE_PENALTY": ("presence_penalty", float),
    "REPEAT_PENALTY": ("repeat_penalty", float),
}
_FIELDS = {"num_predict": "max_tokens", "num_keep": "n_keep"}
# The engine's flag for an option is its name with dashes, or one of these.
_OTHER_FLAGS = {
    "temperature": ("--temp",),
    "num_predict": ("-n", "--predict", "--n-predict"),
    "num_keep": ("--keep",),
    "typical_p": ("--typical",),
    "seed": ("-s",),
    "stop": ("-r", "--reverse-prompt"),
}
_FLAGS = {name: (f"--{name.replace('_', '-')}", *_OTHER_FLAGS.get(name, ())) for name in OPTIONS}
_SEEDS = 2**32


def launch_settings(settings: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in settings.items() if key not in (*_KEYS, "TRUNCATE")}


def sampling_defaults(
    model: Model, launched: Sequence[Option], options: Options = _NONE, *, defaults: Options = _NONE
) -> dict[str, Any]:
    """The engine's fields. From weakest: `defaults`, parameters, preset keys, flags, `options`."""
    values = {**defaults, **model.instructions.parameters}
    for key, (name, parse) in _KEYS.items():
        if text := model.settings.get(key):
            values[name] = parse(text)
    flags = {option.flag for option in launched if option.source != "environment"}
    values = {name: v for name, v in values.items() if flags.isdisjoint(_FLAGS.get(name, ()))}
    return {
        _FIELDS.get(name, name): _for_engine(name, value)
        for name, value in {**values, **options}.items()
        if name in OPTIONS and not OPTIONS[name].shapes_launch
    }


def _for_engine(name: str, value: Any) -> Any:
    """Ollama takes values that the engine refuses."""
    match name:
        case "stop":
            return [word for word in value if word]
        case "num_predict" if not 0 < value <= OPTIONS[name].highest:
            return -1
        case "repeat_penalty" if value <= 0:
            return 1.0
        case "seed" if value != -1:
            return value % _SEEDS
        case "top_k" | "num_keep":
            return min(max(value, -1 if name == "num_keep" else 0), OPTIONS[name].highest)
    return value
