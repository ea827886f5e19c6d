"""Routes as rows, each with the key that it needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from aiohttp import web
from aiohttp.typedefs import Handler


class Permission(StrEnum):
    PUBLIC = "public"
    INFER = "infer"
    MANAGE = "manage"


@dataclass(frozen=True)
class Route:
    method: str
    """A route for GET also answers HEAD."""
    paths: tuple[str, ...]
    """Below --api-prefix. The first is the usual spelling."""
    handler: Handler
    permission: Permission = Permission.MANAGE


PREFIX = web.AppKey("prefix", str)
"""What --api-prefix puts before every route."""
ROWS = web.AppKey("rows", dict[web.AbstractRoute, Route])
"""The row of each of the router's routes."""


def add_routes(app: web.Application, rows: Iterable[Route]) -> None:
    for row in rows:
        for path in row.paths:
            for method in ("GET", "HEAD") if row.method == "GET" else (row.method,):
                app[ROWS][app.router.add_route(method, app[PREFIX] + path, row.handler)] = row


def permission_for(request: web.Request) -> Permission:
    if request.match_info.http_exception:  # Any key may learn that there is no such route.
        return Permission.INFER
    row = request.app[ROWS].get(request.match_info.route)
    return row.permission if row else Permission.MANAGE
