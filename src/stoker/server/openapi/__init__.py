"""The OpenAPI description of the routes that a server has."""

from aiohttp import web

from stoker.server.openapi.document import describe_routes
from stoker.server.route_table import PREFIX, ROWS
from stoker.server.services import json_response


async def describe(request: web.Request) -> web.Response:
    return json_response(describe_routes(request.app[ROWS].values(), request.app[PREFIX]))
