"""The route that tells a client how many tokens its requests may use."""

from aiohttp import web

from stoker.server.access import count_against_quota
from stoker.server.services import CALLER, RECORD, SERVICES, find_model, json_response


async def usable_context(request: web.Request) -> web.Response:
    """Loads the model, and counts what an automatic context can grow to, unlike `/props`."""
    runtime, model = request.app[SERVICES].runtime, find_model(request)
    with count_against_quota(request):
        caller, record = request[CALLER], request[RECORD]
        async with runtime.acquire(model, slots=0, caller=caller, record=record) as lease:
            return json_response({"context": lease.window.largest})
