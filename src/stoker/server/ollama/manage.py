"""Ollama's routes that create, copy, delete, pull and push models."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.create import Creation, create_model
from stoker.fetch.pull import pull_model, push_model
from stoker.inference.errors import ApiError
from stoker.kvcache.snapshots import remove_model
from stoker.models.model import (
    RETIRED,
    ModelfileInstructions,
    Options,
    read_options,
    suggest_option,
)
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.server.ollama.ndjson import disk_failure, report_work
from stoker.server.ollama.requests import MOST_EXPLAINED, check_name, quoted, read_body
from stoker.server.services import SERVICES
from stoker.templates.modelfile import cautions, retirement, with_plain_newlines
from stoker.templates.template import TemplateError
from stoker.units import MIB

log = logging.getLogger("stoker")

_UNLOAD_SECONDS = 5
_WRITE_BYTES = 4 * MIB


class Named(msgspec.Struct):
    model: str = ""
    name: str = ""
    """What older clients call `model`."""

    @property
    def target(self) -> str:
        return self.model or self.name


class CopyRequest(msgspec.Struct):
    source: str = ""
    destination: str = ""


class TransferRequest(Named):
    insecure: bool = False
    stream: bool = True


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[dict[str, Any]] = []
    tool_name: str = ""
    tool_call_id: str = ""


class CreateRequest(Named):
    stream: bool = True
    base: str = msgspec.field(default="", name="from")
    files: dict[str, str] = {}
    adapters: dict[str, str] = {}
    draft_files: dict[str, str] = {}
    quantize: str = ""
    quantization: str = ""
    """What older clients call `quantize`."""
    draft_quantize: str = ""
    remote_host: str = ""
    template: str = ""
    system: str = ""
    license: str | list[str] = []
    parameters: dict[str, Any] = {}
    messages: list[_Message] = []
    renderer: str = ""
    parser: str = ""
    requires: str = ""

    def instructions(self) -> tuple[ModelfileInstructions, list[str]]:
        """Returns the Modelfile's instructions, and the names in `parameters` that are no options.

        Ollama's own `create` sends the line endings of the Modelfile as they are.
        """
        parameters, unknown = read_options(self.parameters)
        licenses = [self.license] if isinstance(self.license, str) else self.license
        instructions = ModelfileInstructions(
            template=with_plain_newlines(self.template),
            system=with_plain_newlines(self.system),
            parameters=_plain_parameters(parameters),
            messages=tuple(map(_plain_message, self.messages)),
            licenses=tuple(map(with_plain_newlines, filter(None, licenses))),
            renderer=self.renderer,
            parser=self.parser,
            requires=self.requires,
        )
        return instructions, unknown


def _on_store(change: Callable[[web.Request, Store], Awaitable[web.StreamResponse]]) -> Handler:
    """Makes a handler of a change to the store, which a server of one model refuses."""

    async def handle(request: web.Request) -> web.StreamResponse:
        services = request.app[SERVICES]
        if services.catalog.pinned:
            raise ApiError(
                403,
                "This server was started with -m for one model, and does not manage others. "
                "Start it without -m, or use the `stoker` command on its machine.",
            )
        try:
            return await change(request, Store(services.settings.paths))
        except ConnectionError:
            raise
        except OSError as error:
            raise disk_failure(error) from error

    return handle


@_on_store
async def create(request: web.Request, store: Store) -> web.StreamResponse:
    """The caller names its files by the digests of blobs that it has sent, never by paths."""
    asked, unknown_fields = await read_body(request, CreateRequest)
    check_name(asked.target)
    if asked.remote_host:
        raise InputError("`remote_host` is not offered: stoker runs models on this machine only")
    if asked.base:
        check_name(asked.base)
    instructions, unknown_parameters = asked.instructions()
    creation = Creation(
        base=asked.base or None,
        files=asked.files,
        adapters=asked.adapters,
        draft_files=asked.draft_files,
        instructions=instructions,
        quantization=asked.quantize or asked.quantization or None,
        draft_quantization=asked.draft_quantize or None,
    )
    settings = request.app[SERVICES].settings

    def work(on_progress: OnProgress) -> None:
        try:
            doubts = [note.text for _, note in cautions(instructions)]
        except TemplateError as error:
            raise InputError(f"template error: {error}") from error
        create_model(asked.target, creation, settings, on_progress)
        # Warnings come last: a stream's first line fixes its status, which a refusal has to set.
        for text in (*_left_out(unknown_parameters, unknown_fields), *doubts):
            log.warning("%s: %s", asked.target, text)
            on_progress(Progress(f"warning: {text}"))

    return await report_work(request, work, stream=asked.stream)


@_on_store
async def has_blob(request: web.Request, store: Store) -> web.Response:
    digest = request.match_info["digest"]
    if not await asyncio.to_thread(store.has_blob, digest):
        raise ApiError(404, f'blob "{digest}" not found')
    return web.Response()


@_on_store
async def receive_blob(request: web.Request, store: Store) -> web.Response:
    digest = request.match_info["digest"]
    if await asyncio.to_thread(store.has_blob, digest):
        await request.release()  # A client that is still sending would not see the answer.
        return web.Response()
    with await asyncio.to_thread(store.upload, digest, request.content_length) as upload:
        pending = bytearray()
        async for chunk in request.content.iter_any():
            pending += chunk
            if len(pending) >= _WRITE_BYTES:
                await asyncio.to_thread(upload.write, bytes(pending))
                pending.clear()
        await asyncio.to_thread(upload.write, bytes(pending))
        await asyncio.to_thread(upload.finish)
    return web.Response(status=201)


@_on_store
async def copy(request: web.Request, store: Store) -> web.Response:
    asked, _ = await read_body(request, CopyRequest)
    check_name(asked.source, f"source {quoted(asked.source)} is invalid")
    check_name(asked.destination, f"destination {quoted(asked.destination)} is invalid")
    try:
        await asyncio.to_thread(store.copy, asked.source, asked.destination)
    except NotFoundError:
        raise ApiError(404, f"model {quoted(asked.source)} not found") from None
    return web.Response()


@_on_store
async def delete(request: web.Request, store: Store) -> web.Response:
    asked, _ = await read_body(request, Named)
    if not asked.target:
        raise InputError("model is required")
    check_name(asked.target, f"name {quoted(asked.target)} is invalid")
    services = request.app[SERVICES]
    loaded = services.runtime.loaded_as(asked.target)
    with contextlib.suppress(TimeoutError):  # A busy model goes once its requests have ended.
        await asyncio.wait_for(services.loads.unload(*loaded), _UNLOAD_SECONDS)
    try:
        notes = await asyncio.to_thread(remove_model, services.settings.paths, asked.target)
    except NotFoundError:
        raise ApiError(404, f"model '{asked.target}' not found") from None
    for note in notes:
        log.info("%s", note.text)
    return web.Response()


@_on_store
async def pull(request: web.Request, store: Store) -> web.StreamResponse:
    asked, _ = await read_body(request, TransferRequest)
    check_name(asked.target)
    return await _transfer(request, asked, pull_model)


@_on_store
async def push(request: web.Request, store: Store) -> web.StreamResponse:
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


def _left_out(parameters: Sequence[str], fields: Sequence[str]) -> Iterator[str]:
    for name in parameters[:MOST_EXPLAINED]:
        meant = suggest_option(name)
        advice = f"Did you mean {meant}?" if meant else "Engine flags are set by `stoker create`."
        unknown = f"{name[:80]!r} is not a parameter, and is left out. {advice}"
        yield retirement(name) if name in RETIRED else unknown
    for name in fields[:MOST_EXPLAINED]:
        yield f"the field {name[:80]!r} is ignored."


def _plain_parameters(parameters: Options) -> Options:
    return {
        name: tuple(map(with_plain_newlines, value)) if isinstance(value, tuple) else value
        for name, value in parameters.items()
    }


def _plain_message(message: _Message) -> Mapping[str, Any]:
    plain = {"role": message.role.lower(), "content": with_plain_newlines(message.content)}
    return {**msgspec.to_builtins(message), **plain}
