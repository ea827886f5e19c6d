"""Ollama's `options`, `keep_alive` and `truncate`, for the dialects that have no such fields."""

import math
from dataclasses import replace

from aiohttp import web

from stoker.errors import InputError
from stoker.models.model import OPTIONS, Options, range_fault, read_options
from stoker.scheduler.instance import Json
from stoker.scheduler.launch import LoadOptions
from stoker.server.errors import ApiError, refuse
from stoker.server.fields import Count, report_ignored, typed
from stoker.server.prompting.sizes import require_sizes
from stoker.server.services import Call
from stoker.settings import parse_duration

_CONTEXT_HEADER = "X-Stoker-Num-Ctx"


async def read_call(request: web.Request) -> Call:
    """The call, with its terms moved out of its body."""
    call = await Call.read(request)
    require_sizes(call.body)
    body = dict(call.body)
    options = {**header_options(request), **_options(call, body.pop("options", {}))}
    if "num_ctx" in body:
        options["num_ctx"] = typed(body.pop("num_ctx"), Count, "num_ctx")
    terms = LoadOptions(_keep_alive(body.pop("keep_alive", None)), options)
    truncate = _truncate(call, body.pop("truncate", None))
    return replace(call, body=body, terms=terms, truncate=truncate)


def header_options(request: web.Request) -> Options:
    if not (text := request.headers.get(_CONTEXT_HEADER, "").strip()):
        return {}
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ApiError(400, f"The header {_CONTEXT_HEADER} must be a number of tokens, as 8192 is.")
    return {"num_ctx": int(text)}


def _options(call: Call, given: object) -> Options:
    try:
        options, unknown = read_options(typed(given, Json, "options"))
    except InputError as error:
        raise refuse("options", f"is invalid: {error}.") from None
    for name in unknown:
        report_ignored(call, f"options.{name}")
    for name, value in options.items():
        if OPTIONS[name].shapes_launch and (fault := range_fault(name, value)):
            raise refuse("options", f"is invalid: {fault}")
    return options


def _truncate(call: Call, given: object) -> bool | None:
    if given is None or isinstance(given, bool):
        return given
    if given in ("END", "NONE"):  # As Cohere's and NVIDIA's clients spell it.
        return given == "END"
    report_ignored(call, "truncate")
    return None


def _keep_alive(given: object) -> float | None:
    value = typed(given, float | str | None, "keep_alive")
    if not isinstance(value, str):
        return math.inf if value is not None and value < 0 else value
    try:
        return parse_duration(value)
    except ValueError:
        raise refuse("keep_alive", 'must be seconds, or a duration such as "1h30m".') from None
