"""Refuses a body that is too large or arrives too slowly."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.server import limits
from stoker.server.errors import ApiError
from stoker.server.services import SERVICES
from stoker.units import format_bytes


def takes_any_size(handler: Handler) -> Handler:
    """For a handler that reads the body as a stream."""
    vars(handler)["takes_any_size"] = True
    return handler


def too_large() -> ApiError:
    return ApiError(
        413, f"The request is over the limit of {format_bytes(limits.BODY_BYTES)}. Send less."
    )


@web.middleware
async def limit_body(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_limited = not hasattr(request.match_info.handler, "takes_any_size")
    if is_limited and (request.content_length or 0) > limits.BODY_BYTES:
        raise too_large()
    try:
        return await (handler(request) if request.content.is_eof() else _timed(request, handler))
    except web.HTTPRequestEntityTooLarge:
        raise too_large() from None
    except web.RequestPayloadError:
        text = "The request body is not encoded as its headers say. Check the client."
        raise ApiError(400, text) from None


async def _timed(request: web.Request, handler: Handler) -> web.StreamResponse:
    seconds = request.app[SERVICES].settings.client_timeout
    loop, content = asyncio.get_running_loop(), request.content
    timer: asyncio.TimerHandle

    def look(earlier: int) -> None:
        nonlocal timer
        if content.is_eof() or request.transport is None:
            return
        is_behind = content.total_raw_bytes - earlier < limits.SLOWEST_BODY_BYTES
        if is_behind and request.transport.is_reading():  # Else it is the server that is behind.
            deadline.reschedule(loop.time())
        else:
            timer = loop.call_later(seconds, look, content.total_raw_bytes)

    timer = loop.call_later(seconds, look, 0)
    try:
        async with asyncio.timeout(None) as deadline:
            return await handler(request)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ApiError(
            408,
            f"The request body came slower than the limit of "
            f"{format_bytes(limits.SLOWEST_BODY_BYTES)} in {seconds:g} s. Send it again.",
        ) from None
    finally:
        timer.cancel()
