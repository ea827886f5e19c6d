"""The bodies of Ollama's inference routes."""

import json
import math
from typing import Annotated

import msgspec

from stoker.errors import InputError
from stoker.scheduler.instance import Json
from stoker.settings import parse_duration

_MOST_LOGPROBS = 20
_THINK_LEVELS = ("high", "medium", "low", "max")


class CalledFunction(msgspec.Struct):
    name: str = ""
    arguments: Json = {}


class ToolCall(msgspec.Struct):
    id: str = ""
    function: CalledFunction = msgspec.field(default_factory=CalledFunction)


class Message(msgspec.Struct):
    role: str = ""
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str = ""
    parameters: Json = {}


class Tool(msgspec.Struct):
    function: Function


class Request(msgspec.Struct):
    model: str = ""
    options: Json = {}
    keep_alive: float | str | None = None
    truncate: bool | None = None

    def seconds_to_stay(self) -> float | None:
        if not isinstance(self.keep_alive, str):
            return math.inf if (self.keep_alive or 0) < 0 else self.keep_alive
        try:
            if self.keep_alive[-1:].isalpha() or self.keep_alive.lstrip("+-") == "0":
                return parse_duration(self.keep_alive.removeprefix("+"))
        except ValueError:
            pass
        fault = "missing unit in" if self.keep_alive[-1:].isdigit() else "invalid"
        raise InputError(
            f"time: {fault} duration {quoted(self.keep_alive[:40])}. `keep_alive` is a number of "
            'seconds, such as 300 or -1, or a string with units, such as "5m".'
        )


class Generation(Request):
    stream: bool = True
    format: object = ""
    think: bool | str | None = None
    shift: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    renders_only: bool = msgspec.field(default=False, name="_debug_render_only")
    counts_cached: bool = msgspec.field(default=False, name="_count_cached")
    """Asks for `prompt_eval_cached_count`, without which no prefill speed can be computed."""

    def __post_init__(self) -> None:
        if isinstance(self.think, str) and self.think not in _THINK_LEVELS:
            raise InputError(
                f"invalid think value: {quoted(self.think[:40])} "
                f"(must be {', '.join(map(quoted, _THINK_LEVELS))}, true, or false)"
            )
        if not 0 <= self.top_logprobs <= _MOST_LOGPROBS:
            raise InputError(f"top_logprobs must be between 0 and {_MOST_LOGPROBS}")


class ChatRequest(Generation):
    messages: list[Message] = []
    tools: list[Tool] = []


class GenerateRequest(Generation):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)], ...] = ()
    raw: bool = False
    images: list[str] = []


class EmbedRequest(Request):
    input: object = ""
    dimensions: int = 0

    def texts(self) -> list[str]:
        if isinstance(self.input, str):
            return [self.input] if self.input else []
        if isinstance(self.input, list) and all(isinstance(item, str) for item in self.input):
            return self.input
        raise InputError("invalid input type")


class EmbeddingsRequest(Request):
    prompt: str = ""


def quoted(text: str) -> str:
    """As Ollama's errors quote."""
    return json.dumps(text, ensure_ascii=False)
