"""The bodies of Ollama's inference routes, under Ollama's names, and how any body is read.

A body is read as Go reads it, which Ollama's clients have come to rely on: field names match in any
case, null means absent, and whatever follows the value is ignored.
"""

import functools
import json
import math
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import inspect

from stoker.engine.protocol import Json
from stoker.errors import InputError
from stoker.server.bodies import decode_json, read_payload
from stoker.settings import parse_duration

Body = TypeVar("Body", bound=msgspec.Struct)

_Layout = dict[str, "_Layout"]
"""A struct's field names, each with the layout of the structs that it holds."""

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
    reports_progress: bool = msgspec.field(default=False, name="_report_progress")
    """Asks a stream for lines with the engine's `prompt_progress` during the prefill."""

    def __post_init__(self) -> None:
        if isinstance(self.think, str) and self.think not in _THINK_LEVELS:
            raise InputError(
                f"invalid think value: {quoted(self.think[:40])} "
                f"(must be {', '.join(map(quoted, _THINK_LEVELS))}, true, or false)"
            )
        if not 0 <= self.top_logprobs <= _MOST_LOGPROBS:
            raise InputError(f"top_logprobs must be between 0 and {_MOST_LOGPROBS}")


class ChatBody(Generation):
    messages: list[Message] = []
    tools: list[Tool] = []


class GenerateBody(Generation):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)], ...] = ()
    raw: bool = False
    images: list[str] = []


class EmbedBody(Request):
    input: object = ""
    dimensions: int = 0

    def texts(self) -> list[str]:
        if isinstance(self.input, str):
            return [self.input] if self.input else []
        if isinstance(self.input, list) and all(isinstance(item, str) for item in self.input):
            return self.input
        raise InputError("invalid input type")


class EmbeddingsBody(Request):
    prompt: str = ""


def quoted(text: str) -> str:
    """Quotes a text as Ollama's errors do."""
    return json.dumps(text, ensure_ascii=False)


async def read_body(request: web.Request, kind: type[Body]) -> tuple[Body, list[str]]:
    """Returns the body, and the names at its top level that `kind` lacks."""
    return decode(await read_payload(request), kind)


def decode(data: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    if not data.strip():
        raise InputError("missing request body")
    given, layout = decode_json(data, is_lenient=True), _layout_of(kind)
    fields = _fold({} if given is None else given, layout)
    try:
        return msgspec.convert(fields, kind), [name for name in fields if name not in layout]
    except msgspec.ValidationError as error:
        raise InputError(f"The request is invalid: {str(error).replace('`$.', '`')}.") from None


@functools.cache
def _layout_of(kind: type) -> _Layout:
    return _layout(inspect.type_info(kind))


def _layout(kind: inspect.Type) -> _Layout:
    if isinstance(kind, inspect.StructType):
        return {field.encode_name: _layout(field.type) for field in kind.fields}
    return _layout(kind.item_type) if isinstance(kind, inspect.CollectionType) else {}


def _fold(value: Any, layout: _Layout) -> Any:
    if layout and isinstance(value, list):
        return [_fold(item, layout) for item in value]
    if not layout or not isinstance(value, dict):
        return value
    folded = {}
    for name, item in value.items():
        if item is not None:
            known = name.lower() if name.lower() in layout else name
            folded[known] = _fold(item, layout.get(known, {}))
    return folded
