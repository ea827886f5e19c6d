"""Opens each request's record, and closes it."""

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.api.services import SERVICES
from stoker.runtime.recording.requests import RequestRecord, begin_request


@web.middleware
async def record_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    begin_request(RequestRecord("", request.app[SERVICES].runtime.recorder.unnamed))
    return await handler(request)
