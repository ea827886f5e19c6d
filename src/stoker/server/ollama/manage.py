"""Ollama's routes that list, make, copy, move and remove models."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.pull import pull_model, push_model
from stoker.kvcache.snapshots import remove_model
from stoker.models.store import Store
from stoker.scheduler.catalog import StoredModels
from stoker.server.bodies import takes_any_size
from stoker.server.errors import ApiError
from stoker.server.ollama import listing, manage_create
from stoker.server.ollama.lenient import read_body
from stoker.server.ollama.manage_progress import disk_failure, report_work
from stoker.server.ollama.manage_requests import CopyRequest, Named, TransferRequest, check_name
from stoker.server.ollama.requests import quoted
from stoker.server.route_table import Permission, Route
from stoker.server.services import SERVICES

log = logging.getLogger("stoker")

_UNLOAD_SECONDS = 5


async def _copy(request: web.Request, store: Store) -> web.Response:
    asked, _ = await read_body(request, CopyRequest)
    check_name(asked.source, f"source {quoted(asked.source)} is invalid")
    check_name(asked.destination, f"destination {quoted(asked.destination)} is invalid")
    try:
        await asyncio.to_thread(store.copy, asked.source, asked.destination)
    except NotFoundError:
        raise ApiError(404, f"model {quoted(asked.source)} not found") from None
    return web.Response()


async def _delete(request: web.Request, store: Store) -> web.Response:
    asked, _ = await read_body(request, Named)
    if not asked.target:
        raise InputError("model is required")
    check_name(asked.target, f"name {quoted(asked.target)} is invalid")
    services = request.app[SERVICES]
    loaded = (model.identity for model in services.runtime.loaded_as(asked.target))
    with contextlib.suppress(TimeoutError):  # A busy model goes once its requests have ended.
        await asyncio.wait_for(services.runtime.unload(*loaded), _UNLOAD_SECONDS)
    try:
        notes = await asyncio.to_thread(remove_model, services.settings.paths, asked.target)
    except NotFoundError:
        raise ApiError(404, f"model '{asked.target}' not found") from None
    for note in notes:
        log.info("%s", note.text)
    return web.Response()


async def _pull(request: web.Request, store: Store) -> web.StreamResponse:
    asked, _ = await read_body(request, TransferRequest)
    check_name(asked.target)
    return await _transfer(request, asked, pull_model)


async def _push(request: web.Request, store: Store) -> web.StreamResponse:
    asked, _ = await read_body(request, TransferRequest)
    if not asked.target:
        raise InputError("model is required")
    return await _transfer(request, asked, push_model)


async def _transfer(
    request: web.Request, asked: TransferRequest, move: Callable[..., object]
) -> web.StreamResponse:
    settings = request.app[SERVICES].settings
    try:
        return await report_work(
            request,
            lambda on_progress: move(asked.target, settings, on_progress, insecure=asked.insecure),
            stream=asked.stream,
        )
    except StokerError as error:  # Ollama has one status for every failed transfer.
        raise ApiError(500, str(error)) from error


def _on_store(change: Callable[[web.Request, Store], Awaitable[web.StreamResponse]]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        catalog = request.app[SERVICES].catalog
        if not isinstance(catalog, StoredModels):
            raise ApiError(
                403,
                "This server was started with -m for one model, and does not manage others. "
                "Start it without -m, or use the `stoker` command on its machine.",
            )
        try:
            return await change(request, catalog.store)
        except ConnectionError:
            raise
        except OSError as error:
            raise disk_failure(error) from error

    return handle


ROUTES = (
    Route("GET", ("/api/tags",), listing.tags, Permission.INFER),
    Route("GET", ("/api/ps",), listing.ps, Permission.INFER),
    Route("POST", ("/api/show",), listing.show, Permission.INFER),
    Route("POST", ("/api/create",), _on_store(manage_create.create)),
    Route("HEAD", ("/api/blobs/{digest}",), _on_store(manage_create.has_blob)),
    Route("POST", ("/api/blobs/{digest}",), takes_any_size(_on_store(manage_create.receive_blob))),
    Route("POST", ("/api/copy",), _on_store(_copy)),
    Route("DELETE", ("/api/delete",), _on_store(_delete)),
    Route("POST", ("/api/pull",), _on_store(_pull)),
    Route("POST", ("/api/push",), _on_store(_push)),
)
