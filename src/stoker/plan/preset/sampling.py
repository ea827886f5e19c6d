"""The keys for requests, which become the engine's defaults: a request's own values still win."""

import json

from stoker.facts.launch import Option
from stoker.facts.preset import Preset

_FLAGS = {
    "TEMP": "--temp",
    "TOP_P": "--top-p",
    "TOP_K": "--top-k",
    "MIN_P": "--min-p",
    "PRESENCE_PENALTY": "--presence-penalty",
    "REPEAT_PENALTY": "--repeat-penalty",
}


def request_defaults(preset: Preset) -> list[Option]:
    """These keys give no flag in `plan`, since Loki sends them with each request."""
    options = [
        Option(flag, (value,), "preset", f"{name}={value}")
        for name, flag in _FLAGS.items()
        if (value := preset.get(name, "").strip())
    ]
    if (effort := preset.get("REASONING_EFFORT", "").strip()) not in ("", "default"):
        # Just what --reasoning-effort does, which only recent engines have.
        arguments = json.dumps({"reasoning_effort": effort})
        reason = f"REASONING_EFFORT={effort}"
        options.append(Option("--chat-template-kwargs", (arguments,), "preset", reason))
    return options
