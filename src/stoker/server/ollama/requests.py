"""Reads a request of Ollama's: its body, under Ollama's names, and then its model and options.

A body is read as Go reads it, which Ollama's clients have come to rely on: field names match in any
case, null means absent, and whatever follows the value is ignored.
"""

import asyncio
import functools
import json
import logging
import math
import time
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import inspect

from stoker.describe import cached_facts
from stoker.engine.protocol import Json
from stoker.errors import InputError, NotFoundError
from stoker.gguf.header import ModelFacts
from stoker.inference.call import Call
from stoker.inference.errors import ApiError
from stoker.inference.limits import require_sizes
from stoker.models.model import OPTIONS, RETIRED, read_options, suggest_option
from stoker.models.names import parse_name
from stoker.scheduler.launch import LoadOptions
from stoker.server.bodies import decode_json, read_payload
from stoker.server.services import SERVICES, find_model, header_options, open_call
from stoker.settings import parse_duration

log = logging.getLogger("stoker")

Body = TypeVar("Body", bound=msgspec.Struct)

_Layout = dict[str, "_Layout"]
"""A struct's field names, each with the layout of the structs that it holds."""

_MOST_LOGPROBS = 20
_THINK_LEVELS = ("high", "medium", "low", "max")
MODEL_REQUIRED = (400, "model is required")
UNNAMED_NOT_FOUND = (404, "model '' not found")
MOST_EXPLAINED = 32
# What people write who come from OpenAI's or llama-server's API.
_FOREIGN_NAMES = {
    "max_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
    "max_new_tokens": "num_predict",
    "n_predict": "num_predict",
    "n_ctx": "num_ctx",
    "context_length": "num_ctx",
    "repetition_penalty": "repeat_penalty",
}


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


class Stopwatch:
    """Times a request from its arrival, for the durations that Ollama's replies have."""

    def __init__(self) -> None:
        self._started = self._loaded = time.perf_counter_ns()

    def loaded(self) -> None:
        self._loaded = time.perf_counter_ns()

    def durations(self) -> Json:
        return {
            "total_duration": time.perf_counter_ns() - self._started,
            "load_duration": self._loaded - self._started,
        }


def check_name(text: str, refusal: str = "invalid model name") -> None:
    try:
        parse_name(text)
    except InputError:
        raise InputError(refusal) from None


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


def open_ollama_call(
    request: web.Request, body: Request, unnamed: tuple[int, str], *, suggests_pull: bool = False
) -> Call:
    """Ollama's routes differ in how they refuse a request with no model, or a missing one."""
    require_sizes(msgspec.structs.asdict(body))
    options = LoadOptions(keep_alive=body.seconds_to_stay())
    if not (body.model.strip() or request.app[SERVICES].catalog.pinned):
        raise ApiError(*unnamed)
    try:
        model = find_model(request, body.model)
    except NotFoundError:
        check_name(body.model)  # Only now, since a section or a file may have any name.
        if suggests_pull:
            text = f"model {quoted(body.model)} not found, try pulling it first"
            raise ApiError(404, text) from None
        raise ApiError(404, f"model '{body.model}' not found") from None
    return replace(open_call(request, model), options=options)


def with_options(
    request: web.Request, call: Call, body: Request, unknown_fields: list[str]
) -> Call:
    """Takes up the request's options, and reports all that it has no use for."""
    options, unknown_options = read_options(body.options)
    for name in unknown_options[:MOST_EXPLAINED]:
        is_field = name in body.__struct_fields__
        advice = "It belongs beside `options`, not in it." if is_field else _advise(name, "")
        _ignore(call, name, "option", advice)
    for name in unknown_fields[:MOST_EXPLAINED]:
        _ignore(call, name, "field", _advise(name, "options."))
    options = {**header_options(request), **options}
    shifts = isinstance(body, Generation) and body.shift
    return replace(call, options=replace(call.options, options=options, shifts=shifts))


async def header_of(call: Call) -> ModelFacts:
    if instance := call.runtime.running(call.model):
        return instance.launch.plan.facts
    return await asyncio.to_thread(cached_facts, call.model.identity, call.model.weights)


def _advise(name: str, place: str) -> str:
    if name in RETIRED:
        return "Ollama has retired it too; leave it out."
    if name in OPTIONS:
        return "It belongs in `options`."
    meant = _FOREIGN_NAMES.get(name) or suggest_option(name)
    return f"Did you mean `{place}{meant}`?" if meant else "Ollama's API has none of that name."


def _ignore(call: Call, name: str, what: str, advice: str) -> None:
    call.ignore(name)
    _warn_once(f"Ignored the {what} {name[:64]!r} in a request to {call.route}. {advice}")


@functools.lru_cache(maxsize=1024)
def _warn_once(text: str) -> None:
    log.warning("%s", text)
