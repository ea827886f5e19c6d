"""The page's files. They hold nothing of this server, so they need no key.

What `stoker plan` and `stoker doctor` print, as routes.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from aiohttp import web

from stoker.errors import UnavailableError
from stoker.files import decode_text
from stoker.server import state
from stoker.server.bodies import read_payload
from stoker.server.errors import ApiError
from stoker.server.limits import LOG_BYTES
from stoker.server.route_table import PREFIX, Permission, Route, add_routes
from stoker.server.services import SERVICES, Call, json_response
from stoker.units import format_bytes

_FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`: a Windows registry may call scripts text, and browsers then refuse them.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


def add_files(app: web.Application) -> None:
    add_routes(app, [Route("GET", ("/stoker/page/{name:.+}",), _file, Permission.PUBLIC)])
    if app[PREFIX]:
        add_routes(app, [Route("GET", ("",), _add_slash, Permission.PUBLIC)])


@state.answers_while_starting
async def home(request: web.Request) -> web.StreamResponse:
    """The page for a browser, and Ollama's greeting for all others."""
    if "text/html" in request.headers.get("Accept", ""):
        return _response(_FOLDER / "index.html")
    state.require_started(request)
    return await state.greet(request)


@state.answers_while_starting
async def _file(request: web.Request) -> web.StreamResponse:
    if (path := _files().get(request.match_info["name"])) is None:
        raise web.HTTPNotFound
    return _response(path)


@state.answers_while_starting
async def _add_slash(request: web.Request) -> web.Response:
    """The page's addresses are relative to it."""
    return web.Response(status=307, headers={"Location": f"{request.url.name}/"})


def _response(path: Path) -> web.FileResponse:
    content_type = f"{_TYPES[path.suffix]}; charset=utf-8"
    return web.FileResponse(path, headers={**_HEADERS, "Content-Type": content_type})


@cache
def _files() -> dict[str, Path]:
    """A caller's name is only ever a key of this, never a path."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in paths}


_MOST_PATIENTS = 4


class _Doctor:
    """Sees one patient at a time, in a thread that no request for a model waits for."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._places = asyncio.Semaphore(_MOST_PATIENTS)

    async def examine(self, work: Callable[[], object]) -> web.Response:
        if self._places.locked():
            raise UnavailableError("The doctor is busy with other requests. Try again.")
        async with self._places:
            return json_response(await asyncio.wrap_future(self._thread.submit(work)))


_DOCTOR = web.AppKey("doctor", _Doctor)


def add_reports(app: web.Application) -> None:
    app[_DOCTOR] = _Doctor()
    rows = (
        Route("GET", ("/stoker/plan",), _plan),
        Route("POST", ("/stoker/doctor/log",), _diagnose_log),
        Route("POST", ("/stoker/doctor/machine",), _check_machine),
    )
    add_routes(app, rows)


async def _plan(request: web.Request) -> web.Response:
    call = await asyncio.to_thread(Call.of, request, {})
    launch = await call.services.runtime.plan(call.model)
    return json_response(launch.report(call.model, call.services.notes))


@state.answers_while_starting
async def _diagnose_log(request: web.Request) -> web.Response:
    data = await _read_log(request)

    def work() -> object:
        from stoker.doctor.diagnosis import diagnose_text

        return diagnose_text(decode_text(data, "The log"), "log")

    return await request.app[_DOCTOR].examine(work)


@state.answers_while_starting
async def _check_machine(request: web.Request) -> web.Response:
    def work() -> object:
        from stoker.doctor.machine import diagnose_machine

        return diagnose_machine(request.app[SERVICES].settings, is_serving=True)

    return await request.app[_DOCTOR].examine(work)


async def _read_log(request: web.Request) -> bytes:
    try:
        return await read_payload(request, LOG_BYTES)
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(
            413,
            f"The log is over the limit of {format_bytes(LOG_BYTES)}. Send a part of it, or "
            "run `stoker doctor FILE`, which reads any size.",
        ) from None
