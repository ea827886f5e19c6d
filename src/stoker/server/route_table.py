"""A route as a row of a table: its handler, the key that it needs, and its description."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum

from aiohttp import web
from aiohttp.typedefs import Handler


class Permission(StrEnum):
    PUBLIC = "public"
    INFER = "infer"
    MANAGE = "manage"


@dataclass(frozen=True, eq=False)
class Route:
    """A test sends each `example`, and holds the reply to what /openapi.json says of it.

    `takes` and `gives` are each a `Fields` table, a dict of the keys that an object always has,
    a type, a media type, or None for no body.
    """

    permission: Permission
    handler: Handler
    summary: str
    takes: object = None
    example: object = None
    gives: object = None
    streams: str = ""
    """The media type of a streamed reply."""
    _: KW_ONLY
    status: int = 200
    asks_model: bool = False
    """Whether the query names the model."""
    answers_while_starting: bool = False
    """Other routes answer 503 until the model of `serve -m` has first loaded."""
    takes_any_size: bool = False
    """The handler reads the body as a stream, so the limit on its size does not apply."""
    only_reads: bool = False
    """It counts as a GET does, although it takes a body."""


PREFIX = web.AppKey("prefix", str)
"""What --api-prefix puts before every route."""
ROWS = web.AppKey("rows", dict[web.AbstractRoute, Route])
PATHS = web.AppKey("paths", list[tuple[str, str, str, Route]])
"""The dialect, the method and the path of each route, without the prefix."""


def add_routes(app: web.Application, dialect: str, rows: Mapping[str, Route]) -> None:
    for key, row in rows.items():
        method, *paths = key.split(" ")
        for path in paths:
            app.setdefault(PATHS, []).append((dialect, method, path, row))
            for each in ("GET", "HEAD") if method == "GET" else (method,):
                app[ROWS][app.router.add_route(each, app[PREFIX] + path, row.handler)] = row


def route_of(request: web.Request) -> Route | None:
    return request.app[ROWS].get(request.match_info.route)


def only_reads(request: web.Request) -> bool:
    """Pages and scrapers poll, so such a request is free of quotas and seldom logged."""
    route = route_of(request)
    return request.method in ("GET", "HEAD", "OPTIONS") or bool(route and route.only_reads)


def permission_for(request: web.Request) -> Permission:
    """Returns what the request's key must allow. A route without a row needs the most."""
    if request.match_info.http_exception:  # Any key may learn that there is no such route.
        return Permission.INFER
    route = route_of(request)
    return route.permission if route else Permission.MANAGE
