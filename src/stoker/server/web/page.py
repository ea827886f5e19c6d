"""The browser page: its static files, and the routes behind its views.

The files hold nothing of this server, so they need no key.
"""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import msgspec
from aiohttp import web

from stoker.describe import Details, cached_facts, listed
from stoker.errors import InputError, StokerError, UnavailableError
from stoker.files import decode_text
from stoker.inference.errors import ApiError
from stoker.inference.limits import LOG_BYTES
from stoker.models.model import Model
from stoker.models.names import plain_name
from stoker.models.store import DamagedModelError, Store
from stoker.recommend import recommend_models
from stoker.scheduler.runtime import Runtime
from stoker.server import state
from stoker.server.bodies import read_payload
from stoker.server.keys import KeyOwner
from stoker.server.services import HOLDER, SERVICES, Services, find_model, json_response
from stoker.telemetry.reports import ModelStatus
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
_MARKDOWN_BYTES, _MARKDOWN_SECONDS = MIB, 5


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


class _Renderer:
    """Runs `markdown` in a process that ends with the server. It is for one thread.

    A lexer's pattern can backtrack for minutes while it holds the GIL, so a thread would not
    protect the server.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, text: str) -> msgspec.Raw:
        if self._process is None or self._process.poll() is not None:
            command = [
                sys.executable,
                "-P",
                "-m",
                "stoker.server.web.markdown",
                str(_MARKDOWN_SECONDS),
            ]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            process.stdin.write(msgspec.json.encode(text) + b"\n")
            process.stdin.flush()
            if (answer := process.stdout.readline()).endswith(b"\n"):
                return msgspec.Raw(answer)
        process.communicate()
        raise InputError(
            f"Rendering the text takes over {_MARKDOWN_SECONDS} s. Show it as plain text."
        )


_DOCTOR = web.AppKey("doctor", _Queue)
_RENDERINGS = web.AppKey("renderings", _Queue)
_RENDERER = web.AppKey("renderer", _Renderer)


def add_workers(app: web.Application) -> None:
    app[_DOCTOR] = _Queue("doctor", places=4)
    app[_RENDERINGS], app[_RENDERER] = _Queue("renderer", places=32), _Renderer()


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

    return await request.app[_DOCTOR].run(work)


async def check_machine(request: web.Request) -> web.Response:
    def work() -> object:
        from stoker.doctor.machine import diagnose_machine

        return diagnose_machine(request.app[SERVICES].settings, is_serving=True)

    return await request.app[_DOCTOR].run(work)


async def list_recommended(request: web.Request) -> web.Response:
    """Waits for the doctor's thread, since two measurements at once would spoil each other."""
    settings = request.app[SERVICES].settings
    return await request.app[_DOCTOR].run(lambda: recommend_models(settings))


@dataclass(frozen=True)
class Entry:
    name: str
    origin: str
    """Whose files they are, which decides what deleting does."""
    id: str = ""
    size: int = 0
    details: Details | None = None
    capabilities: tuple[str, ...] = ()
    damage: str = ""
    """Why it cannot be used."""
    status: ModelStatus | None = None
    """Of the engine that serves it."""
    is_shared: bool = False
    """Whether that engine runs under another model's name."""


@dataclass(frozen=True)
class Overview:
    is_starting: bool
    keeps_store: bool
    caller: KeyOwner
    models: list[Entry]
    loaded: list[ModelStatus]


async def show_overview(request: web.Request) -> web.Response:
    """A cause of damage names the server's files, so only a manager sees damaged models."""
    services, caller = request.app[SERVICES], request[HOLDER]
    models = await asyncio.to_thread(services.catalog.models)
    entries = await asyncio.to_thread(lambda: [_entry(services, model) for model in models])
    runtime, keeps_store = services.runtime, not services.catalog.pinned
    damaged = await asyncio.to_thread(list, _damaged(services, models)) if keeps_store else []
    loaded = state.loaded_models(services, caller.manages)
    entries = [_with_status(*pair, runtime, loaded) for pair in zip(entries, models, strict=True)]
    shown = [entry for entry in (*entries, *damaged) if caller.manages or not entry.damage]
    is_starting = not services.started.is_set()
    return json_response(Overview(is_starting, keeps_store, caller, shown, loaded))


def _entry(services: Services, model: Model) -> Entry:
    entry = Entry(model.name, model.origin, model.id, model.size)
    try:
        cached_facts(model.identity, model.weights)
    except (StokerError, OSError) as error:
        return replace(entry, damage=str(error))
    described = listed(model, services.settings.go_template, services.runtime.config)
    return replace(entry, details=described.details, capabilities=described.capabilities)


def _damaged(services: Services, usable: list[Model]) -> Iterator[Entry]:
    store, known = Store(services.settings.paths), {plain_name(model.name) for model in usable}
    names = {str(entry.name): "ollama" for entry in store.ollama.entries()}
    names |= {str(name): "store" for name in store.own.manifests.names()}
    for name in sorted(name for name in names if plain_name(name) not in known):
        try:
            services.catalog.find_listed(name)
        except DamagedModelError as error:
            yield Entry(name, names[name], damage=str(error))
        except StokerError:  # It was removed meanwhile.
            continue


def _with_status(entry: Entry, model: Model, runtime: Runtime, loaded: list[ModelStatus]) -> Entry:
    for row in loaded:
        if row.id == model.id and plain_name(row.name) == plain_name(model.name):
            return replace(entry, status=row)
    for row in loaded:
        for other in runtime.loaded_as(row.name):
            if (
                other.identity == model.identity
                and runtime.state(model) == row.state
                and runtime.running(model) is runtime.running(other)
            ):
                return replace(entry, status=row, is_shared=True)
    return entry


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
