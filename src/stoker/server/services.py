"""What handlers work with, and how an HTTP request becomes a `Call`."""

import asyncio
import math
from dataclasses import dataclass, field, replace

import msgspec
from aiohttp import web

from stoker.engine.protocol import Json
from stoker.errors import InputError
from stoker.inference import limits
from stoker.inference.call import Call
from stoker.inference.errors import ApiError, refuse, typed
from stoker.inference.limits import require_sizes
from stoker.inference.media import MediaSources
from stoker.inference.request import Count
from stoker.kvcache.callers import LOCAL, Caller
from stoker.models.model import OPTIONS, Model, Options, range_fault, read_options
from stoker.notes import Note
from stoker.scheduler.launch import LoadOptions
from stoker.scheduler.runtime import Runtime
from stoker.server.bodies import read_json
from stoker.server.catalog import Catalog
from stoker.server.keys import KeyOwner
from stoker.server.loads import Loads
from stoker.settings import Settings, parse_duration
from stoker.telemetry.requests import RequestRecord

_CONTEXT_HEADER = "X-Stoker-Num-Ctx"
_RESUMING_HEADER = "X-Conversation-Id"
"""With it, llama-server goes on with a stream whose client has left."""


@dataclass(frozen=True)
class Services:
    catalog: Catalog
    runtime: Runtime
    loads: Loads
    settings: Settings
    started: asyncio.Event
    """Set once the model named on the command line, if any, has first loaded."""
    notes: tuple[Note, ...] = ()
    """About the engine, whatever the model."""
    media: MediaSources = field(default_factory=MediaSources)


SERVICES = web.AppKey("services", Services)
HOLDER = web.RequestKey("holder", KeyOwner)
"""Of the request's key. A request to a public route has none."""
CALLER = web.RequestKey("caller", Caller)
"""Set where the key is checked. A request to a public route has none."""
RECORD = web.RequestKey("record", RequestRecord)
_IGNORED = web.RequestKey("ignored", list[str])


async def read_call(request: web.Request) -> tuple[Call, Json]:
    """Returns the call and the body for every dialect but Ollama's, which has `ollama.requests`.

    They take Ollama's `options` and `keep_alive` too, which are moved from the body to the call.
    """
    body = await read_object(request)
    call = open_call(request, find_model(request, body.get("model")))
    require_sizes(body)
    if _RESUMING_HEADER in request.headers:
        call.ignore(_RESUMING_HEADER)
    options = dict(header_options(request))
    if "options" in body:
        options |= _options(call, body.pop("options"))
    if "num_ctx" in body:
        options["num_ctx"] = typed(body.pop("num_ctx"), Count, "num_ctx")
    keep_alive = _keep_alive(body.pop("keep_alive")) if "keep_alive" in body else None
    if (truncate := _truncate(call, body.pop("truncate", None))) is not None:
        body["truncate"] = truncate
    return replace(call, options=LoadOptions(keep_alive, options)), body


async def read_object(request: web.Request) -> Json:
    body = await read_json(request)
    if not isinstance(body, dict):
        raise InputError("The request body must be a JSON object.")
    if len(body) > limits.FIELDS:
        raise InputError(f"The request is over the limit of {limits.FIELDS} fields. Send less.")
    # To clients null means absent; the engine fails on some nulls.
    return {name: value for name, value in body.items() if value is not None}


def find_model(request: web.Request, name: object = None) -> Model:
    """Finds the model of that name or of the query's `model`, and counts the request for it."""
    name = name or request.query.get("model")
    if not isinstance(name, str | None):
        raise InputError("`model` must be a string.")
    services = request.app[SERVICES]
    model = services.catalog.find(name)
    request[RECORD].tally = services.runtime.recorder.of(model)
    return model


def open_call(request: web.Request, model: Model) -> Call:
    services, holder = request.app[SERVICES], request[HOLDER]
    return Call(
        services.runtime,
        services.settings,
        services.media,
        request.path,
        request[CALLER],
        request[RECORD],
        may_set_keep_alive=holder.manages or holder.owner == LOCAL,
        may_wait=services.loads.may_serve(model, request.query.get("autoload")),
        ignored=request.setdefault(_IGNORED, []),
        model=model,
    )


def header_options(request: web.Request) -> Options:
    if not (text := request.headers.get(_CONTEXT_HEADER, "").strip()):
        return {}
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise ApiError(400, f"The header {_CONTEXT_HEADER} must be a number of tokens, as 8192 is.")
    return {"num_ctx": int(text)}


async def add_report_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Tells the client what its request lost: ignored fields, and truncated tokens."""
    if names := request.get(_IGNORED):
        response.headers["X-Stoker-Ignored"] = ", ".join(names)
    if (record := request.get(RECORD)) and record.truncated_tokens:
        response.headers["X-Stoker-Truncated"] = str(record.truncated_tokens)


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json", charset="utf-8")


def _options(call: Call, given: object) -> Options:
    try:
        options, unknown = read_options(typed(given, Json, "options"))
    except InputError as error:
        raise refuse("options", f"is invalid: {error}.") from None
    for name in unknown:
        call.ignore(f"options.{name}")
    for name, value in options.items():
        if OPTIONS[name].shapes_launch and (fault := range_fault(name, value)):
            raise refuse("options", f"is invalid: {fault}")
    return options


def _truncate(call: Call, given: object) -> bool | None:
    if given is None or isinstance(given, bool):
        return given
    if given in ("END", "NONE"):  # As Cohere's and NVIDIA's clients spell it.
        return given == "END"
    call.ignore("truncate")
    return None


def _keep_alive(given: object) -> float:
    value = typed(given, float | str, "keep_alive")
    if not isinstance(value, str):
        return math.inf if value < 0 else value
    try:
        return parse_duration(value)
    except ValueError:
        raise refuse("keep_alive", 'must be seconds, or a duration such as "1h30m".') from None
