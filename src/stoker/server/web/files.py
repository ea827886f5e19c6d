"""The page's files. They hold nothing of this server, so they need no key."""

from functools import cache
from pathlib import Path

from aiohttp import web

from stoker.server import state
from stoker.server.route_table import PREFIX, Permission, Route, add_routes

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
