"""The keys for requests, which become the engine's defaults: a request's own values still win."""

from stoker.facts.launch import Option
from stoker.facts.preset import Preset

_FLAGS = {
    "TEMP": "--temp",
    "TOP_P": "--top-p",
    "TOP_K": "--top-k",
    "MIN_P": "--min-p",
    "PRESENCE_PENALTY": "--presence-penalty",
    "REPEAT_PENALTY": "--repeat-penalty",
    "REASONING_EFFORT": "--reasoning-effort",
}


def request_defaults(preset: Preset) -> list[Option]:
    """These keys give no flag in `plan`, since Loki sends them with each request."""
    return [
        Option(flag, (value,), "preset", f"{name}={value}")
        for name, flag in _FLAGS.items()
        if (value := preset.get(name, "").strip())
    ]
