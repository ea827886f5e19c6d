"""A stored model's sampling settings go with each request, so changing them reloads nothing."""

from types import MappingProxyType
from typing import Any

from stoker.facts.instructions import Options
from stoker.facts.options import OPTIONS
from stoker.launch.config import SETTINGS, ModelConfig, Source

OLLAMA_DEFAULTS: Options = {
    name: option.default for name, option in OPTIONS.items() if option.default is not None
}
_NONE: Options = MappingProxyType({})
_FIELDS = {"num_predict": "max_tokens", "num_keep": "n_keep"}
_SAMPLING = [setting for setting in SETTINGS if setting.per_request and setting.name in OPTIONS]
_SEEDS = 2**32


def sampling_defaults(
    config: ModelConfig, options: Options = _NONE, *, defaults: Options = _NONE
) -> dict[str, Any]:
    """Returns the engine's fields for a request's `options`, its config and its dialect's defaults.

    A value from the server's preset or flags is not sent, since the engine was launched with it.
    """
    values = dict(defaults)
    for choice in filter(None, map(config.choice, _SAMPLING)):
        if choice.source is Source.MODEL:
            values[choice.setting.name] = choice.value
        elif choice.source > Source.MODEL:
            values.pop(choice.setting.name, None)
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
