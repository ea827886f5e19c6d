"""The browser page: its static files, and the routes that only it needs.

The files hold nothing of this server, so they need no key.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from aiohttp import web

from stoker.errors import UnavailableError
from stoker.files import decode_text
from stoker.inference.errors import ApiError
from stoker.inference.limits import LOG_BYTES
from stoker.server import state
from stoker.server.bodies import read_payload
from stoker.server.services import HOLDER, SERVICES, find_model, json_response
from stoker.server.web.markdown import Renderer
from stoker.server.web.overview import overview
from stoker.units import MIB, format_bytes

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
_MARKDOWN_BYTES = MIB


class _Queue:
    """Runs one job at a time, in a thread that no request for a model waits for."""

    def __init__(self, worker: str, places: int) -> None:
        self._worker = worker
        self._thread = ThreadPoolExecutor(1)
        self._places = asyncio.Semaphore(places)

    async def run(self, work: Callable[[], object]) -> web.Response:
        if self._places.locked():
            raise UnavailableError(f"The {self._worker} is busy with other requests. Try again.")
        async with self._places:
            return json_response(await asyncio.wrap_future(self._thread.submit(work)))


DOCTOR = web.AppKey("doctor", _Queue)
_RENDERINGS = web.AppKey("renderings", _Queue)
_RENDERER = web.AppKey("renderer", Renderer)


def add_workers(app: web.Application) -> None:
    app[DOCTOR] = _Queue("doctor", places=4)
    app[_RENDERINGS], app[_RENDERER] = _Queue("renderer", places=32), Renderer()


async def home(request: web.Request) -> web.StreamResponse:
    """Gives a browser the page, and all others Ollama's greeting."""
    if "text/html" in request.headers.get("Accept", ""):
        return _response(_FOLDER / "index.html")
    state.require_started(request)
    return await state.greet(request)


async def static_file(request: web.Request) -> web.StreamResponse:
    if (path := _files().get(request.match_info["name"])) is None:
        raise web.HTTPNotFound
    return _response(path)


async def add_slash(request: web.Request) -> web.Response:
    """Redirects a bare --api-prefix, since the page's addresses are relative to the slash."""
    return web.Response(status=307, headers={"Location": f"{request.url.name}/"})


async def show_overview(request: web.Request) -> web.Response:
    return json_response(await overview(request.app[SERVICES], request[HOLDER]))


async def render_markdown(request: web.Request) -> web.Response:
    data = await _read(request, "text", _MARKDOWN_BYTES, "Show it as plain text.")
    renderer, text = request.app[_RENDERER], data.decode(errors="replace")
    return await request.app[_RENDERINGS].run(lambda: renderer.render(text))


async def plan(request: web.Request) -> web.Response:
    services, model = request.app[SERVICES], await asyncio.to_thread(find_model, request)
    planned = await services.runtime.plan(model)
    return json_response(planned.report(model, services.notes))


async def diagnose_log(request: web.Request) -> web.Response:
    advice = "Send a part of it, or run `stoker doctor FILE`, which reads any size."
    data = await _read(request, "log", LOG_BYTES, advice)

    def work() -> object:
        from stoker.doctor.diagnosis import diagnose_text

        return diagnose_text(decode_text(data, "The log", errors="replace"), "log")

    return await request.app[DOCTOR].run(work)


async def check_machine(request: web.Request) -> web.Response:
    def work() -> object:
        from stoker.doctor.machine import diagnose_machine

        return diagnose_machine(request.app[SERVICES].settings, is_serving=True)

    return await request.app[DOCTOR].run(work)


async def _read(request: web.Request, what: str, limit: int, advice: str) -> bytes:
    try:
        return await read_payload(request, limit)
    except web.HTTPRequestEntityTooLarge:
        text = f"The {what} is over the limit of {format_bytes(limit)}. {advice}"
        raise ApiError(413, text) from None


def _response(path: Path) -> web.FileResponse:
    content_type = f"{_TYPES[path.suffix]}; charset=utf-8"
    return web.FileResponse(path, headers={**_HEADERS, "Content-Type": content_type})


@cache
def _files() -> dict[str, Path]:
    """Returns the files by name, so that what a caller sends is never used as a path."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in paths}
