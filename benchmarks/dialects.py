"""Each route that generates: how to ask it, and how to tell a whole reply from one that is cut."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

WHOLE, CUT = "whole", "cut"


@dataclass(frozen=True)
class Dialect:
    path: str
    fields: Callable[[str, int], Json]
    """For a prompt and a number of tokens to write."""
    is_final: Callable[[Json], object]
    """Of the last event of a stream, and of an unstreamed reply."""

    def body(self, model: str, prompt: str, tokens: int, *, stream: bool) -> Json:
        return {"model": model, "stream": stream, **self.fields(prompt, tokens)}

    def ending(self, text: str) -> str:
        """Returns WHOLE, CUT, or the message of the error with which the reply ends."""
        lines = (line.removeprefix("data: ") for line in reversed(text.splitlines()))
        try:
            last = json.loads(next(line for line in lines if line.startswith("{")))
        except (StopIteration, ValueError):
            return CUT
        about = last["response"] if last.get("type", "").startswith("response.") else last
        if error := about.get("error"):
            return str(error["message"] if isinstance(error, dict) else error)
        return WHOLE if self.is_final(about) else CUT


def _chat(prompt: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt}]}


def _has_finished(event: Json) -> bool:
    return all(choice["finish_reason"] for choice in event["choices"])


DIALECTS = {
    "openai chat": Dialect(
        "/v1/chat/completions", lambda text, n: _chat(text) | {"max_tokens": n}, _has_finished
    ),
    "openai completions": Dialect(
        "/v1/completions", lambda text, n: {"prompt": text, "max_tokens": n}, _has_finished
    ),
    "openai responses": Dialect(
        "/v1/responses",
        lambda text, n: {"input": text, "max_output_tokens": n},
        lambda event: event.get("status") in ("completed", "incomplete") and event.get("usage"),
    ),
    "anthropic": Dialect(
        "/v1/messages",
        lambda text, n: _chat(text) | {"max_tokens": n},
        lambda event: event["type"] == "message_stop" or event.get("stop_reason"),
    ),
    "ollama chat": Dialect(
        "/api/chat",
        lambda text, n: _chat(text) | {"options": {"num_predict": n}},
        lambda event: event["done"],
    ),
    "ollama generate": Dialect(
        "/api/generate",
        lambda text, n: {"prompt": text, "options": {"num_predict": n}},
        lambda event: event["done"],
    ),
    "llama-server": Dialect(
        "/completion", lambda text, n: {"prompt": text, "n_predict": n}, lambda event: event["stop"]
    ),
}
