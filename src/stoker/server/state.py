"""The routes that report on the server and its models, and those that load, unload and forget."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.describe import listed
from stoker.engine.protocol import Json
from stoker.errors import InputError, UnavailableError
from stoker.kvcache.callers import LOCAL
from stoker.launch.template import template_in_use
from stoker.models.model import Model
from stoker.models.names import parse_name
from stoker.scheduler.instance import Instance
from stoker.server.access import count_against_quota, may_manage, require_manager
from stoker.server.catalog import Router, router_name
from stoker.server.config import NO_MODEL_LIMIT
from stoker.server.errors import notes_for, without_cause
from stoker.server.openai.responses_store import STORE
from stoker.server.replies import PING_SECONDS, STREAM_HEADERS
from stoker.server.route_table import PREFIX
from stoker.server.services import (
    HOLDER,
    SERVICES,
    Services,
    find_model,
    json_response,
    open_call,
    read_object,
)
from stoker.telemetry.reports import ModelStatus

_LOADING = "Loading model"
_SLOT_TEXTS = ("params", "prompt", "generated")
"""These fields hold text of a slot's last request, which may have been another key's."""


def require_started(request: web.Request) -> None:
    if not request.app[SERVICES].started.is_set():
        raise UnavailableError(_LOADING)


async def greet(request: web.Request) -> web.Response:
    """Answers in Ollama's words, since its clients look for them."""
    return web.Response(text="Ollama is running")


async def health(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    if (pinned := services.catalog.pinned) and not services.runtime.running(pinned):
        raise UnavailableError(_LOADING)
    return json_response({"status": "ok"})


async def list_models(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    if request.query.get("reload"):
        await _reload(request)
    models = await asyncio.to_thread(services.catalog.models)
    data = [_describe(request, model) for model in models]
    listing = await asyncio.to_thread(lambda: [_describe_as_ollama(services, m) for m in models])
    if request.path == f"{request.app[PREFIX]}/models" and not services.catalog.pinned:
        taken = {model.name for model in models}  # Only llama-server's clients ask here.
        for row in data:
            if (name := router_name(row["id"])) not in taken:
                row["id"] = name
    return json_response({"object": "list", "data": data, "models": listing, "has_more": False})


async def show_model(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    return json_response(_describe(request, services.catalog.find(request.match_info["name"])))


async def notes(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    instance = services.runtime.running(find_model(request))
    if instance:
        await instance.watch.catch_up()
    found = services.notes + (instance.watch.notes if instance else ())
    return json_response({"notes": notes_for(may_manage(request), found)})


async def list_loaded(request: web.Request) -> web.Response:
    return json_response({"models": loaded_models(request.app[SERVICES], may_manage(request))})


def loaded_models(services: Services, manages: bool) -> list[ModelStatus]:
    rows = services.runtime.statuses()
    return [replace(row, notes=notes_for(manages, services.notes + row.notes)) for row in rows]


async def usable_context(request: web.Request) -> web.Response:
    """Loads the model, and counts what an automatic context can grow to, unlike `/props`."""
    with count_against_quota(request):
        async with open_call(request, find_model(request)).lease(slots=0) as lease:
            return json_response({"context": lease.window.largest})


async def activity(request: web.Request) -> web.Response:
    return json_response(request.app[SERVICES].runtime.recorder.activity())


async def describe_key(request: web.Request) -> web.Response:
    return json_response(request[HOLDER])


async def forget_conversation(request: web.Request) -> web.Response:
    runtime, owner = request.app[SERVICES].runtime, request[HOLDER].owner
    if store := request.app.get(STORE):
        store.forget(request.match_info["id"], owner)
    return json_response({"deleted": await runtime.forget(request.match_info["id"], owner)})


async def load(request: web.Request) -> web.Response:
    """Answers at once, as llama-server does. GET /models and its events tell the outcome."""
    body = await read_object(request)
    call = open_call(request, find_model(request, body.pop("model", None)))
    for name in body:
        call.ignore(name)
    request.app[SERVICES].loads.start(call.model, may_stay=call.may_set_keep_alive)
    return json_response({"success": True})


async def model_events(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **STREAM_HEADERS})
    with request.app[SERVICES].loads.listening() as events, contextlib.suppress(ConnectionError):
        await response.prepare(request)
        while request.method == "GET":
            try:
                event = await asyncio.wait_for(events.get(), PING_SECONDS)
                if "data" in event:
                    event = event | {"data": _status_for(request, event["data"])}
                await response.write(b"data: %b\n\n" % msgspec.json.encode(event))
            except TimeoutError:
                await response.write(b":\n\n")
    return response


async def unload(request: web.Request) -> web.Response:
    given = (await read_object(request)).get("model") or request.query.get("model")
    name = await unload_named(request, given, lambda: find_model(request, given))
    return json_response({"model": name, "state": "unloaded", "success": True})


async def unload_named(request: web.Request, name: object, find: Callable[[], Model]) -> str:
    """Unloads what `ps` shows under the name, or else the model from `find`, and returns its name.

    The name of a loaded model may have other weights by now, or none.
    """
    services = request.app[SERVICES]
    runtime, pinned = services.runtime, services.catalog.pinned
    if pinned or not (isinstance(name, str) and (models := runtime.loaded_as(name))):
        model = find()
        name, models = model.name, runtime.loaded_as(model.name) or [model]
    require_manager(request)
    if pinned:
        raise InputError(
            f"This server was started for {name} alone, and keeps it loaded. "
            "Stop the server instead."
        )
    await services.loads.unload(*models)
    return name


async def props(request: web.Request) -> web.StreamResponse:
    services = request.app[SERVICES]
    if "model" in request.query or services.catalog.pinned:
        return await engine_state("/props")(request)
    engine = services.runtime.engine
    settings = {"params": None, "n_ctx": 0}
    about = {
        "role": "router",
        "max_instances": services.settings.max_loaded_models % NO_MODEL_LIMIT,
        "models_autoload": services.loads.autoloads,
        "build_info": f"b{engine.build}-{engine.commit}",
    }
    return json_response({**about, "default_generation_settings": settings})


def engine_state(path: str) -> Handler:
    """Returns a handler that relays the engine's answer to a GET of `path`."""

    async def fetch(request: web.Request, model: Model, instance: Instance) -> web.Response:
        query = "?fail_on_no_slot=1" if request.query.get("fail_on_no_slot") else ""
        async with instance.open(path + query) as reply:
            body = await reply.read()
        if path == "/slots" and request[HOLDER].owner != LOCAL:
            rows = msgspec.json.decode(body)
            return json_response([{k: row[k] for k in row if k not in _SLOT_TEXTS} for row in rows])
        if path == "/props":
            body = _with_go_template(request.app[SERVICES], model, instance, body)
        return web.Response(body=body, content_type=reply.content_type)

    async def handle(request: web.Request) -> web.Response:
        runtime, model = request.app[SERVICES].runtime, find_model(request)
        # It takes no lease, so that polling does not keep the model loaded.
        if instance := runtime.running(model):
            return await fetch(request, model, instance)
        with count_against_quota(request):
            async with open_call(request, model).lease(slots=0) as lease:
                return await fetch(request, model, lease.instance)

    return handle


def _with_go_template(services: Services, model: Model, instance: Instance, body: bytes) -> bytes:
    """The engine's /props describe a Jinja template, even where a Go one renders the chats."""
    facts, config = instance.launch.plan.facts, services.runtime.config_of(model)
    choice = template_in_use(model, facts, services.settings.go_template, config)
    if not choice.is_go:
        return body
    given = msgspec.json.decode(body, type=Json)
    tools = ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls")
    caps = given.get("chat_template_caps", {}) | dict.fromkeys(
        tools, "tools" in choice.capabilities
    )
    return msgspec.json.encode(given | {"chat_template": choice.source, "chat_template_caps": caps})


async def _reload(request: web.Request) -> None:
    """Reads --models-preset and --models-dir again, and unloads what has changed or gone."""
    services = request.app[SERVICES]
    if isinstance(router := services.catalog, Router) and router.has_sources:
        require_manager(request)
        outdated = await asyncio.to_thread(router.reload)
        services.loads.publish({"model": "*", "event": "models_reload"})
        await services.loads.unload(*outdated)


def _describe(request: web.Request, model: Model) -> Json:
    """Returns one object that OpenAI's, Anthropic's and llama-server's clients all read."""
    services = request.app[SERVICES]
    instance = services.runtime.running(model)
    inputs = ["text", "image"] if model.projector else ["text"]
    return {
        "architecture": {"input_modalities": inputs, "output_modalities": ["text"]},
        **(instance.description if instance else {}),
        "id": model.name,
        **services.catalog.details(model),
        "object": "model",
        "type": "model",
        "display_name": model.name,
        "created": int(model.modified_at),
        "created_at": _timestamp(model),
        "owned_by": "llamacpp" if services.catalog.pinned else _owner(model),
        "kind": instance.launch.plan.facts.kind if instance else None,
        "status": _status_for(request, services.loads.status(model)),
    }


def _status_for(request: web.Request, status: Json) -> Json:
    if "error" in status and not may_manage(request):
        return status | {"error": without_cause(status["error"])}
    return status


def _owner(model: Model) -> str:
    """Ollama gives a name's namespace. What only llama-server would list has its word."""
    if model.origin in ("store", "ollama"):
        with contextlib.suppress(InputError):
            return parse_name(model.listed_name).namespace
    return "llamacpp"


def _describe_as_ollama(services: Services, model: Model) -> Json:
    found = listed(model, services.settings.go_template, services.runtime.config).capabilities
    of_template = [name for name in found if name in ("tools", "thinking")]
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": _timestamp(model),
        "size": model.size,
        "details": {"format": "gguf"},
        "capabilities": ["completion", *(["multimodal"] if model.projector else []), *of_template],
    }


def _timestamp(model: Model) -> datetime:
    return datetime.fromtimestamp(int(model.modified_at), UTC)
