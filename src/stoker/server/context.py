"""The route that tells a client how many tokens its requests may use."""

from aiohttp import web

from stoker.server.access import count_against_quota
from stoker.server.services import find_model, json_response, open_call


async def usable_context(request: web.Request) -> web.Response:
    """Loads the model, and counts what an automatic context can grow to, unlike `/props`."""
    with count_against_quota(request):
        async with open_call(request, find_model(request)).lease(slots=0) as lease:
            return json_response({"context": lease.window.largest})
