"""Ollama's routes that describe the models, the server, and the cloud that stoker lacks."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import msgspec
from aiohttp import web

from stoker.describe import Loaded, listed, moment, shown, unknown_details
from stoker.engine.info import RAM
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.inference.errors import ApiError
from stoker.models.model import Model, read_options
from stoker.server.ollama.manage import Named
from stoker.server.ollama.requests import check_name, read_body
from stoker.server.services import SERVICES, Services, json_response
from stoker.telemetry.reports import ModelStatus

API_VERSION = "0.33.0"
"""The Ollama whose API this is. Clients gate features on it, and some read only plain X.Y.Z."""
_FOR_EVER_SECONDS = 2**63 / 1e9
"""Go's longest duration, which Ollama's clients show as "Forever"."""
_COPILOT = "GitHubCopilotChat/"


class ShowRequest(Named):
    verbose: bool = False
    system: str = ""
    options: dict[str, Any] = msgspec.field(default_factory=dict)


async def tags(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    go_template, config = services.settings.go_template, services.runtime.config
    models = await asyncio.to_thread(
        lambda: [listed(model, go_template, config) for model in services.catalog.models()]
    )
    return json_response({"models": models})


async def ps(request: web.Request) -> web.Response:
    services = request.app[SERVICES]
    statuses = [status for status in services.runtime.statuses() if status.state != "loading"]
    models = await asyncio.to_thread(lambda: [_loaded(services, status) for status in statuses])
    return json_response({"models": sorted(models, key=lambda m: m.expires_at, reverse=True)})


async def show(request: web.Request) -> web.Response:
    asked, _ = await read_body(request, ShowRequest)
    if not asked.target:
        raise ApiError(400, "model is required")
    is_copilot = request.headers.get("User-Agent", "").startswith(_COPILOT)
    return await asyncio.to_thread(_show, request.app[SERVICES], asked, is_copilot)


async def version(request: web.Request) -> web.Response:
    return json_response({"version": API_VERSION})


async def cloud_status(request: web.Request) -> web.Response:
    return json_response({"cloud": {"disabled": True, "source": "config"}})


async def refuse_cloud(request: web.Request) -> web.Response:
    """Answers as Ollama does with its cloud disabled. A 401 would start a sign-in."""
    raise ApiError(
        403,
        "ollama cloud is disabled: accounts, cloud models and web search are not offered by "
        "stoker, which runs models on this machine only",
    )


def _show(services: Services, asked: ShowRequest, is_copilot: bool) -> web.Response:
    try:
        model = services.catalog.find_listed(asked.target)
    except NotFoundError:
        check_name(asked.target)
        raise ApiError(404, f"model '{asked.target}' not found") from None
    try:
        reply = shown(
            _with_overrides(model, asked.system, asked.options),
            services.settings.go_template,
            services.runtime.config,
            verbose=asked.verbose,
        )
    except InputError as error:
        raise ApiError(500, str(error)) from error
    if is_copilot:  # It shows this key as the model's name.
        info = {**(reply.model_info or {}), "general.basename": asked.target}
        reply = msgspec.structs.replace(reply, model_info=info)
    return json_response(reply)


def _with_overrides(model: Model, system: str, options: dict[str, Any]) -> Model:
    given = model.instructions
    try:
        parameters = {**given.parameters, **read_options(options)[0]}
    except InputError as error:
        raise ApiError(400, str(error)) from error
    instructions = replace(given, system=system or given.system, parameters=parameters)
    return replace(model, instructions=instructions)


def _loaded(services: Services, status: ModelStatus) -> Loaded:
    try:
        model = services.catalog.find_listed(status.name)
        name, details = model.name, listed(model, services.settings.go_template).details
    except StokerError:  # It was removed after it had been loaded.
        name, details = status.name, unknown_details()
    size = sum(status.memory.values())
    return Loaded(
        name=name,
        model=name,
        size=size,
        digest=status.id,
        details=msgspec.structs.replace(
            details, parent_model="", context_length=0, embedding_length=0
        ),
        expires_at=moment(time.time() + min(_seconds_left(services, status), _FOR_EVER_SECONDS)),
        # Ollama's clients show "100% GPU" only if the sizes are equal, and some RAM is always used.
        size_vram=size if status.is_fully_offloaded else size - status.memory.get(RAM, 0),
        context_length=status.context,
    )


def _seconds_left(services: Services, status: ModelStatus) -> float:
    if status.state == "stopping":
        return 0
    if status.expires_in is not None:
        return status.expires_in
    is_busy = status.slots_in_use and not services.catalog.pinned
    return services.settings.keep_alive if is_busy else _FOR_EVER_SECONDS
