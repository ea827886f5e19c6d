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
    """They go before the plan's EXTRA_ARGS, so that a flag there wins."""
    # The engine would read a decimal comma's 0,7 as 0.
    return [
        Option(flag, (value.replace(",", "."),), "preset", f"{name}={value}")
        for name, flag in _FLAGS.items()
        if (value := preset.get(name, "").strip())
    ]
