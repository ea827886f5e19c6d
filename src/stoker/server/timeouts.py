"""Refuses a body that is too large or arrives too slowly.

Waits for a client that reads slowly, and disconnects one that has stopped.
"""

import asyncio
import contextlib
import io
import logging
import math
import sys

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.server import limits
from stoker.server.errors import ApiError
from stoker.server.services import SERVICES
from stoker.units import MIB, format_bytes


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


log = logging.getLogger("stoker")


@web.middleware
async def pace_reply(request: web.Request, handler: Handler) -> web.StreamResponse:
    """TLS takes one write of any size whole, so the connection would seem idle, and be closed."""
    response = await handler(request)
    if request.secure and isinstance(response, web.Response):
        body = response.body
        if isinstance(body, bytes) and len(body) > MIB:
            response.body = io.BytesIO(body)  # aiohttp writes a file in pieces.
    return response


async def watch_reader(request: web.Request, response: web.StreamResponse) -> None:
    """It outlasts the handler, which ends as soon as the last of its reply is buffered."""
    seconds = request.app[SERVICES].settings.client_timeout
    transport, writer, handler = request.transport, request.writer, asyncio.current_task()
    if transport is None or handler is None or seconds == math.inf:
        return
    loop = handler.get_loop()
    timer: asyncio.TimerHandle

    def look(taken_before: int | None) -> None:
        nonlocal timer
        unread = transport.get_write_buffer_size()
        taken = writer.output_size - unread - _held_by_kernel(transport) if unread else None
        if unread and taken == taken_before:
            log.warning("A client read nothing for %g s, and is disconnected", seconds)
            transport.abort()
        elif unread or not handler.done():
            timer = loop.call_later(seconds, look, taken)

    def end_if_sent(_: object) -> None:
        if not transport.get_write_buffer_size():
            timer.cancel()

    timer = loop.call_later(seconds, look, None)
    handler.add_done_callback(end_if_sent)


def _held_by_kernel(transport: asyncio.Transport) -> int:
    """Linux holds megabytes, and takes no more until a third of them has been read."""
    if sys.platform == "linux" and (connection := transport.get_extra_info("socket")):
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            held = fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(held, sys.byteorder)
    return 0
