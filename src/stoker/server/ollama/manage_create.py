"""/api/create, and the blobs that are sent ahead of it. A caller names digests, never paths."""

import asyncio
import logging
from collections.abc import Iterator, Sequence

from aiohttp import web

from stoker.errors import InputError
from stoker.fetch.create import Creation, create_model
from stoker.models.model import RETIRED, suggest_option
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.server.errors import ApiError
from stoker.server.ollama.lenient import read_body
from stoker.server.ollama.manage_progress import report_work
from stoker.server.ollama.manage_requests import CreateRequest, check_name
from stoker.server.services import SERVICES
from stoker.settings import Settings
from stoker.templates.modelfile import cautions, retirement
from stoker.templates.template import TemplateError
from stoker.units import MIB

log = logging.getLogger("stoker")

_MOST_EXPLAINED = 32
_WRITE_BYTES = 4 * MIB


async def create(request: web.Request, store: Store) -> web.StreamResponse:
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


async def has_blob(request: web.Request, store: Store) -> web.Response:
    digest = request.match_info["digest"]
    if not await asyncio.to_thread(store.has_blob, digest):
        raise ApiError(404, f'blob "{digest}" not found')
    return web.Response()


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
    # Only now, since the first line of a stream fixes its status, which a refusal has to set.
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
