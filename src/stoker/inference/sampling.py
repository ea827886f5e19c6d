"""A request's sampling fields: the defaults that go with it, and the bounds on its sizes.

A stored model's settings are sent with each request, so changing them reloads nothing.

The engine allocates whatever sizes and counts it is told. It bounds `n`, `top_k`, `n_keep` and
`mirostat` itself, and the context bounds the rest. docs/limits.md states these bounds.
"""

from types import MappingProxyType
from typing import Any

import msgspec

from stoker.engine.protocol import Json, choice_count, slots_needed, split_prompts, token_limit
from stoker.errors import InputError
from stoker.launch.config import SETTINGS, ModelConfig, Source
from stoker.launch.speculation import Probabilities
from stoker.models.model import OPTIONS, Options
from stoker.units import MIB, format_bytes

OLLAMA_DEFAULTS: Options = {
    name: option.default for name, option in OPTIONS.items() if option.default is not None
}
_NONE: Options = MappingProxyType({})
_FIELDS = {"num_predict": "max_tokens", "num_keep": "n_keep"}
_SAMPLING = [setting for setting in SETTINGS if setting.per_request and setting.name in OPTIONS]
_SEEDS = 2**32
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
"""The last so many tokens. More than the context, or Ollama's -1, means all of it."""
_SHORT = MIB // 16
# By field: the most items, and the most bytes of JSON.
_LISTS = {
    "stop": (1024, _SHORT),
    "logit_bias": (2**18, 8 * MIB),
    "samplers": (32, 1024),
    "dry_sequence_breakers": (64, _SHORT),
    "preserved_tokens": (1024, _SHORT),
    "grammar_triggers": (64, _SHORT),
    "reasoning_budget_end_tags": (64, _SHORT),
    "reasoning_budget_end_tag": (_SHORT, _SHORT),
    "reasoning_budget_start_tag": (_SHORT, _SHORT),
    "reasoning_budget_message": (_SHORT, _SHORT),
    "response_fields": (256, _SHORT),
    "lora": (256, _SHORT),
    "input_extra": (10_000, 8 * MIB),
}
_ALTERNATIVES = ("n_probs", "top_logprobs", "logprobs")
_USUAL_ALTERNATIVES = 100
_ALL_ALTERNATIVES = 300_000
"""Of a whole reply that has more than the usual for each token. It holds any vocabulary once."""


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


def bounded(body: Json, context: int) -> Json:
    """`body` has the model's defaults. What would mean the same if it were less is clamped."""
    check_lists(body)
    check_alternatives(body, context)
    body = dict(body)
    for name in _WINDOWS:
        if isinstance(size := body.get(name), int | float) and not 0 <= size <= context:
            body[name] = context
    if isinstance(stop := body.get("stop"), str | list):
        # Some engines find an empty word everywhere, and so write nothing.
        body["stop"] = [word for word in ([stop] if isinstance(stop, str) else stop) if word]
    return body


def check_lists(body: Json) -> None:
    for name, value in body.items():
        if name not in _LISTS or not isinstance(value, list | dict | str):
            continue
        items, size = _LISTS[name]
        # A string of samplers has a letter for each, while any other is one item.
        if len(value) > items and (name == "samplers" or not isinstance(value, str)):
            raise InputError(f"`{name}` is over the limit of {items:,} items. Send fewer.")
        if len(msgspec.json.encode(value)) > size:
            raise InputError(f"`{name}` is over the limit of {format_bytes(size)}. Send less.")


def check_choices(body: Json, added_bos: str) -> None:
    """The engine would wait for ever, holding the slots, to copy a prompt that has no tokens."""
    if added_bos or choice_count(body) == 1:
        return
    for prompt in (each.get("prompt") for each in split_prompts(body)):
        text = prompt.get("prompt_string") if isinstance(prompt, dict) else prompt
        if text == "" or (isinstance(text, list) and all(part == "" for part in text)):
            raise InputError("`n` must be 1 for an empty `prompt`. Send some text.")


def check_alternatives(body: Json, context: int) -> None:
    for name in _ALTERNATIVES:
        if not isinstance(count := body.get(name), int | float):
            continue
        if count < 0:  # It could wrap around to a large one.
            raise InputError(f"`{name}` is negative. Send 0 or more.")
        tokens = context if (limit := token_limit(body)) is None else max(limit, 1)
        if count > _USUAL_ALTERNATIVES and count * tokens * slots_needed(body) > _ALL_ALTERNATIVES:
            raise InputError(
                f"`{name}` is over the limit of {_USUAL_ALTERNATIVES} for each token, or "
                f"{_ALL_ALTERNATIVES:,} in the whole reply. Lower it, or the limit on tokens."
            )


def drafted_probabilities(body: Json, wants_logprobs: bool) -> Probabilities:
    """Says which probabilities a request wants of drafted tokens. A reply of two has none."""
    is_asked = wants_logprobs or body.get("logprobs") or body.get("n_probs")
    if not is_asked or token_limit(body) in (0, 1, 2):
        return "none"
    return "sampled" if body.get("post_sampling_probs") else "logits"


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
