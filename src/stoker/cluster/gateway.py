"""The one address: stoker's own server, which forwards a request where it would handle it.

So whatever guards and limits `stoker serve` has hold here, and before any node hears of a request.
"""

import asyncio
import contextlib
import secrets
import signal
import socket
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker import __version__
from stoker.cluster import everywhere
from stoker.cluster.deployment import deployed
from stoker.cluster.everywhere import change_everywhere, list_everywhere
from stoker.cluster.fleet import Fleet
from stoker.cluster.relay import Errand, relay
from stoker.cluster.routing import read_asked
from stoker.cluster.wire import Order, Shape
from stoker.server.access import require_manager
from stoker.server.config import ServeConfig
from stoker.server.errors import ApiError
from stoker.server.keys import KeyFile, Keyring
from stoker.server.payload import read_payload
from stoker.server.route_table import PREFIX, Permission, permission_for
from stoker.server.serve import DRAIN_SECONDS, running
from stoker.server.services import HOLDER

_LISTINGS: dict[str, everywhere.Merge] = {
    "/v1/models": everywhere.openai_models,
    "/models": everywhere.openai_models,
    "/api/tags": everywhere.ollama_models,
    "/api/ps": everywhere.ollama_models,
    "/stoker/ps": everywhere.loaded_models,
    "/stoker/activity": everywhere.activity,
    "/metrics": everywhere.metrics,
}
_CHANGES = (
    "/api/pull",
    "/api/create",
    "/api/copy",
    "/api/delete",
    "/stoker/stop",
    "/lora-adapters",
)
_NO_UPLOADS = (
    "A cluster takes no uploads. Push the model to a registry and pull it, or run `stoker import` "
    "on each node."
)


async def serve_cluster(config: ServeConfig, shape: Shape) -> None:
    """Until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    key = secrets.token_urlsafe()
    fleet = Fleet(key)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(fleet.close, 0)
        server = await stack.enter_async_context(running(as_gateway(config, fleet), None, ()))
        # Nothing else can listen there, so no other gateway has this name.
        name = f"stoker-{socket.gethostname()}-{server.address.host}-{server.address.port}"
        name = name.replace("/", "-")
        order = Order(name, shape, as_node(config, key), __version__)
        log_path = config.settings.paths.logs / "ray.log"
        rosters = await stack.enter_async_context(deployed(order, log_path))
        stack.push_async_callback(fleet.close, DRAIN_SECONDS)
        tasks = [asyncio.create_task(fleet.follow(rosters)), asyncio.create_task(stop.wait())]
        for task in tasks:
            stack.callback(task.cancel)
        await next(asyncio.as_completed(tasks))


def as_gateway(config: ServeConfig, fleet: Fleet) -> ServeConfig:
    is_pinned = config.model is not None

    @web.middleware
    async def forward(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        if resource is None:
            return await handler(request)
        route = resource.canonical.removeprefix(request.app[PREFIX])
        if route.endswith("/health"):
            fleet.ready()
        if permission_for(request) is Permission.PUBLIC or route == "/stoker/key":
            return await handler(request)
        if route.startswith("/api/blobs/"):
            raise ApiError(404 if request.method == "HEAD" else 501, _NO_UPLOADS)
        return await _forward(Errand(request, route, await read_payload(request)), fleet, is_pinned)

    settings = replace(config.settings, requires_gpu=False)
    return replace(
        config, settings=settings, model=None, extend=lambda app: app.middlewares.append(forward)
    )


def as_node(config: ServeConfig, key: str) -> ServeConfig:
    """With none of the callers' keys."""
    callers = Keyring(config.api_keys, KeyFile(config.settings.paths))
    return replace(
        config,
        settings=replace(config.settings, api_key=None),
        api_keys=(key,),
        tls=None,
        is_private=True,
        serves_others=callers.has_several_owners(),
    )


async def _forward(errand: Errand, fleet: Fleet, is_pinned: bool) -> web.StreamResponse:
    request = errand.request
    if merge := _LISTINGS.get(errand.route):
        return await list_everywhere(errand, fleet, merge)
    if errand.route == "/stoker/conversations/{id}":
        return await change_everywhere(errand, fleet, everywhere.deletions)
    named = request.match_info.get("name") or request.query.get("model")
    asked = read_asked(errand.route, errand.body, named, request[HOLDER].owner, is_pinned=is_pinned)
    if asked.unloads:
        require_manager(request)
    if asked.unloads or (errand.route in _CHANGES and request.method not in ("GET", "HEAD")):
        return await change_everywhere(errand, fleet)
    return await relay(errand, asked, fleet)
