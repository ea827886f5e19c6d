"""What Ollama's inference routes do first: find the model, read the options, check capabilities."""

import asyncio
import functools
import logging
from dataclasses import replace

import msgspec
from aiohttp import web

from stoker.describe import cached_facts
from stoker.errors import NotFoundError
from stoker.gguf.header import ModelFacts
from stoker.inference.call import Call
from stoker.inference.errors import ApiError
from stoker.inference.limits import require_sizes
from stoker.models.model import OPTIONS, RETIRED, read_options, suggest_option
from stoker.scheduler.launch import LoadOptions
from stoker.server.ollama.manage import check_name
from stoker.server.ollama.requests import Generation, Request, quoted
from stoker.server.services import SERVICES, find_model, header_options, open_call

log = logging.getLogger("stoker")

MODEL_REQUIRED = (400, "model is required")
UNNAMED_NOT_FOUND = (404, "model '' not found")
_MOST_EXPLAINED = 32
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
    for name in unknown_options[:_MOST_EXPLAINED]:
        is_field = name in body.__struct_fields__
        advice = "It belongs beside `options`, not in it." if is_field else _advise(name, "")
        _ignore(call, name, "option", advice)
    for name in unknown_fields[:_MOST_EXPLAINED]:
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
