"""The reply of `GET /stoker/activity`: what each model did in the last minutes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelActivity:
    """Each list has one value for each step, the oldest first. The last step is still going on."""

    name: str
    """As listings show it."""
    decode_rate: list[float | None]
    """Tokens a second for one request; None where nothing was written."""
    prefill_rate: list[float | None]
    generated_tokens: list[int]
    """By all requests together."""
    prompt_tokens: list[int]
    """Of the prompts whose replies began in the step."""
    cached_tokens: list[int]
    """The part of `prompt_tokens` that was not computed again."""
    running: list[int]
    """The most requests at once."""
    waiting: list[int]


@dataclass(frozen=True)
class Activity:
    step_seconds: int
    models: list[ModelActivity]
    """Those that had a request in this time."""
