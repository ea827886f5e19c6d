"""Ollama's routes that create, copy, delete, pull and push models, and their progress streams."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.errors import InputError, NotFoundError, StokerError, UnavailableError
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
from stoker.models.names import parse_name
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.server.ollama.ndjson import stream_lines
from stoker.server.ollama.requests import quoted, read_body
from stoker.server.services import SERVICES, json_response
from stoker.settings import Settings
from stoker.templates.modelfile import cautions, retirement, with_plain_newlines
from stoker.templates.template import TemplateError
from stoker.units import MIB

log = logging.getLogger("stoker")

_UNLOAD_SECONDS = 5
_MOST_EXPLAINED = 32
_WRITE_BYTES = 4 * MIB
_SECONDS_BETWEEN_LINES = 0.06
_SECONDS_BETWEEN_CHECKS = 0.2
_SUCCESS = {"status": "success"}

Work = Callable[[OnProgress], object]
_Event = Progress | Exception | None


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


def check_name(text: str, refusal: str = "invalid model name") -> None:
    try:
        parse_name(text)
    except InputError:
        raise InputError(refusal) from None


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
            raise _disk_failure(error) from error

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
    left_out = list(_left_out(unknown_parameters, unknown_fields))
    settings = request.app[SERVICES].settings
    return await report_work(
        request,
        lambda on_progress: _create(asked.target, creation, left_out, settings, on_progress),
        stream=asked.stream,
    )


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


def _create(
    name: str,
    creation: Creation,
    left_out: Sequence[str],
    settings: Settings,
    on_progress: OnProgress,
) -> None:
    try:
        doubts = [note.text for _, note in cautions(creation.instructions)]
    except TemplateError as error:
        raise InputError(f"template error: {error}") from error
    create_model(name, creation, settings, on_progress)
    # Warnings come last: a stream's first line fixes its status, which a refusal has to set.
    for text in (*left_out, *doubts):
        log.warning("%s: %s", name, text)
        on_progress(Progress(f"warning: {text}"))


def _left_out(parameters: Sequence[str], fields: Sequence[str]) -> Iterator[str]:
    for name in parameters[:_MOST_EXPLAINED]:
        meant = suggest_option(name)
        advice = f"Did you mean {meant}?" if meant else "Engine flags are set by `stoker create`."
        unknown = f"{name[:80]!r} is not a parameter, and is left out. {advice}"
        yield retirement(name) if name in RETIRED else unknown
    for name in fields[:_MOST_EXPLAINED]:
        yield f"the field {name[:80]!r} is ignored."


def _plain_parameters(parameters: Options) -> Options:
    return {
        name: tuple(map(with_plain_newlines, value)) if isinstance(value, tuple) else value
        for name, value in parameters.items()
    }


def _plain_message(message: _Message) -> Mapping[str, Any]:
    plain = {"role": message.role.lower(), "content": with_plain_newlines(message.content)}
    return {**msgspec.to_builtins(message), **plain}


async def report_work(request: web.Request, work: Work, *, stream: bool) -> web.StreamResponse:
    """Runs blocking work, such as a pull, and answers with Ollama's stream of progress."""
    async with contextlib.aclosing(_reports(request, work)) as reports:
        if not stream:
            async for _ in reports:
                pass
            return json_response(_SUCCESS)
        async with stream_lines(request) as lines:
            async for progress in reports:
                await lines.send(_line(progress))
            await lines.send(_SUCCESS)
        return lines.response


def _disk_failure(error: OSError) -> StokerError:
    """Logs the error, and returns one for the caller that does not show the path."""
    log.error("%s", error)
    return StokerError(
        f"The server cannot use its files: {error.strerror or error}. Its log says which."
    )


def _line(progress: Progress) -> dict[str, object]:
    amounts = {"digest": progress.digest, "total": progress.total, "completed": progress.completed}
    return {"status": progress.task, **{name: value for name, value in amounts.items() if value}}


async def _reports(request: web.Request, work: Work) -> AsyncGenerator[Progress]:
    worker = _Worker(work)
    # In the loop's executor, hours of downloads would hold up its short jobs, and the exit.
    threading.Thread(target=worker.run, daemon=True).start()
    try:
        # At a shutdown, aiohttp fails the request's body a while before it cuts the connection.
        while not request.content.exception():
            try:
                async with asyncio.timeout(_SECONDS_BETWEEN_CHECKS):
                    event = await worker.events.get()
            except TimeoutError:
                continue
            if isinstance(event, Exception):
                raise event
            if event is None:
                return
            yield event
        raise UnavailableError("The server is stopping. Try again once it is back.")
    finally:
        worker.is_abandoned = True


class _AbandonedError(Exception):
    """Stops the work at its next progress report, once nobody waits for it."""


class _Worker:
    """Runs blocking work. Its events are the progress, thinned, and then a failure or None."""

    def __init__(self, work: Work) -> None:
        self.events: asyncio.Queue[_Event] = asyncio.Queue()
        self.is_abandoned = False
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._due: dict[str, float] = {}

    def run(self) -> None:
        try:
            self._work(self._report)
        except OSError as error:
            self._send(_disk_failure(error))
        except Exception as error:
            self._send(error)
        else:
            self._send(None)

    def _report(self, progress: Progress) -> None:
        if self.is_abandoned:
            raise _AbandonedError
        now = time.monotonic()
        is_midway = progress.completed < (progress.total or 0)
        if not is_midway or now >= self._due.get(progress.task, now):
            self._due[progress.task] = now + _SECONDS_BETWEEN_LINES
            self._send(progress)

    def _send(self, event: _Event) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)
