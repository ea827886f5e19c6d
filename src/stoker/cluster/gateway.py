"""The gateway: stoker's own server, which forwards a request where it would handle it.

So every check and limit of `stoker serve` holds here, before any node hears of a request.
"""

import asyncio
import contextlib
import importlib.util
import logging
import pickle
import re
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from stoker import __version__
from stoker.cluster.broadcast import LISTINGS, change_everywhere, deletions, list_everywhere
from stoker.cluster.fleet import Fleet
from stoker.cluster.relay import Forwarded, relay
from stoker.cluster.routing import read_routing_key
from stoker.cluster.wire import ClusterOptions, Deployment, Roster
from stoker.engine.protocol import Json
from stoker.errors import InputError, StokerError
from stoker.inference.errors import ApiError
from stoker.server.access import require_manager
from stoker.server.bodies import read_payload
from stoker.server.config import ServeConfig
from stoker.server.keys import KeyFile, Keyring
from stoker.server.openai.responses_store import STORE
from stoker.server.route_table import PREFIX, Permission, permission_for
from stoker.server.serve import DRAIN_SECONDS, running
from stoker.server.services import CALLER, HOLDER, SERVICES, read_object
from stoker.units import MIB

log = logging.getLogger("stoker")

_CONNECT_SECONDS = 5
_CHANGES = (
    "/api/pull",
    "/api/create",
    "/api/copy",
    "/api/delete",
    "/stoker/stop",
    "/models/load",
    "/models/unload",
    "/lora-adapters",
)
_GATEWAYS_OWN = ("/stoker/key", "/responses/{id}")
_FINAL_EVENT = re.compile(rb"^event: response\.(?:completed|incomplete)\ndata: (.*)", re.MULTILINE)
_NO_UPLOADS = (
    "A cluster takes no uploads. Push the model to a registry and pull it, or run `stoker import` "
    "on each node."
)


async def serve_cluster(config: ServeConfig, options: ClusterOptions) -> None:
    """Runs the gateway and its nodes until SIGINT or SIGTERM."""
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
        deployment = Deployment(name, options, as_node(config, key), __version__)
        log_path = config.settings.paths.logs / "ray.log"
        rosters = await stack.enter_async_context(_deployed(deployment, log_path))
        stack.push_async_callback(fleet.close, DRAIN_SECONDS)
        tasks = [asyncio.create_task(fleet.follow(rosters)), asyncio.create_task(stop.wait())]
        for task in tasks:
            stack.callback(task.cancel)
        await next(asyncio.as_completed(tasks))


def require_ray(options: ClusterOptions) -> None:
    """Fails early if Ray is missing or silent. Ray itself tries a wrong address for minutes."""
    if sys.platform == "win32":
        raise StokerError("A cluster needs Linux or macOS. Run it in WSL.")
    if not all(map(importlib.util.find_spec, ("ray", "starlette"))):
        raise StokerError(
            "A cluster needs Ray Serve. Install stoker with its extra: in its folder, run "
            '`pip install ".[cluster]"`.'
        )
    if options.ray_address in (None, "auto"):
        return
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", options.ray_address or "", re.ASCII)
    if not match or int(match[2]) >= 2**16:
        raise InputError(f"--ray is {options.ray_address!r}. Give the head's HOST:PORT, or auto.")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise StokerError(
            f"No Ray cluster answers at {options.ray_address}: {error}. Start one with "
            "`ray start --head`, or leave out --ray for one on this machine."
        ) from error


def as_gateway(config: ServeConfig, fleet: Fleet) -> ServeConfig:
    @web.middleware
    async def forward(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        if resource is None:
            return await handler(request)
        route = resource.canonical.removeprefix(request.app[PREFIX])
        if route.endswith("/health"):
            fleet.ready()
        if permission_for(request) is Permission.PUBLIC or route.endswith(_GATEWAYS_OWN):
            return await handler(request)
        if route.startswith("/api/blobs/"):
            raise ApiError(404 if request.method == "HEAD" else 501, _NO_UPLOADS)
        if route == "/models/sse":
            raise ApiError(501, "A cluster sends no events of its models. Poll GET /models.")
        forwarded = Forwarded(request, route, await read_payload(request))
        return await _forward(forwarded, fleet, is_pinned=config.model is not None)

    return replace(
        config,
        settings=replace(config.settings, requires_gpu=False),
        model=None,
        models_folder=None,
        models_preset=None,
        extend=lambda app: app.middlewares.append(forward),
    )


def as_node(config: ServeConfig, key: str) -> ServeConfig:
    """Returns a node's config, which has the gateway's key and none of the callers'."""
    callers = Keyring(config.api_keys, KeyFile(config.settings.paths))
    return replace(
        config,
        settings=replace(config.settings, api_key=None),
        api_keys=(key,),
        tls=None,
        more_hosts=(),
        restricts_origins=False,
        is_private=True,
        serves_others=callers.has_several_owners(),
    )


async def _forward(forwarded: Forwarded, fleet: Fleet, is_pinned: bool) -> web.StreamResponse:
    request = forwarded.request
    if merge := LISTINGS.get(forwarded.route):
        return await list_everywhere(forwarded, fleet, merge)
    if forwarded.route == "/stoker/conversations/{id}":
        request.app[STORE].forget(request.match_info["id"], request[HOLDER].owner)
        return await change_everywhere(forwarded, fleet, deletions)
    if "/responses" in forwarded.route:
        forwarded = await _with_conversation(forwarded)
    named = request.match_info.get("name") or request.query.get("model")
    routing = read_routing_key(
        forwarded.route, forwarded.body, named, request[HOLDER].owner, is_pinned=is_pinned
    )
    if routing.unloads:
        require_manager(request)
    if routing.unloads or (forwarded.route in _CHANGES and request.method not in ("GET", "HEAD")):
        return await change_everywhere(forwarded, fleet)
    return await relay(forwarded, routing, fleet)


async def _with_conversation(forwarded: Forwarded) -> Forwarded:
    """Returns the request with its earlier turns, and has its response kept as it passes.

    The gateway keeps the state of the Responses API, so any node can take the next turn, and the
    conversation outlives the node that began it.
    """
    request = forwarded.request
    store = request.app[STORE]
    turn = await store.expand(request[CALLER], await read_object(request))

    def file(response: Json) -> None:
        model = None
        with contextlib.suppress(StokerError):  # The gateway's machine need not have it.
            model = request.app[SERVICES].catalog.find(response["model"])
        store.keep(turn, response, model)

    def keep(reply: bytes) -> None:
        if reply.startswith(b"{"):
            file(msgspec.json.decode(reply, type=Json))
        elif event := _FINAL_EVENT.search(reply):
            file(msgspec.json.decode(event[1])["response"])

    expanded = replace(forwarded, body=msgspec.json.encode(turn.body))
    return replace(expanded, on_reply=keep) if forwarded.route.endswith("/responses") else expanded


@contextlib.asynccontextmanager
async def _deployed(deployment: Deployment, log_path: Path) -> AsyncIterator[AsyncIterator[Roster]]:
    """Starts Ray's driver, and yields its rosters, which end only with an error."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log.info("Deploying %s on Ray Serve (Ray's log: %s)", deployment.application, log_path)
    with log_path.open("wb") as output:
        driver = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "stoker.cluster.driver"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=output,
            start_new_session=True,  # Ctrl-C must reach the gateway first.
            limit=16 * MIB,
        )
    assert driver.stdin and driver.stdout
    try:
        driver.stdin.write(pickle.dumps(deployment))
        yield _rosters(driver.stdout, log_path)
    finally:
        driver.stdin.close()
        await driver.wait()


async def _rosters(lines: asyncio.StreamReader, log_path: Path) -> AsyncIterator[Roster]:
    async for line in lines:
        roster = msgspec.json.decode(line, type=Roster)
        if roster.failure:
            raise StokerError(f"{roster.failure} See {log_path}")
        yield roster
    raise StokerError(f"The connection to Ray has ended. See {log_path}")
