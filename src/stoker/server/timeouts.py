"""Keeps a client from holding a connection or memory without end.

A body that is too large or arrives too slowly is refused. A client that reads slowly is waited
for, and one that has stopped reading is disconnected.
"""

import asyncio
import contextlib
import io
import logging
import math
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from stoker.inference import limits
from stoker.inference.errors import ApiError
from stoker.server.services import SERVICES
from stoker.units import MIB, format_bytes

log = logging.getLogger("stoker")


@contextlib.asynccontextmanager
async def limit_body(request: web.Request, *, any_size: bool) -> AsyncIterator[None]:
    """Watches the request's body while the block runs, and turns its faults into API errors."""
    try:
        if not any_size and (request.content_length or 0) > limits.BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(limits.BODY_BYTES)
        async with contextlib.nullcontext() if request.content.is_eof() else _deadline(request):
            yield
    except web.HTTPRequestEntityTooLarge:
        text = f"The request is over the limit of {format_bytes(limits.BODY_BYTES)}. Send less."
        raise ApiError(413, text) from None
    except web.RequestPayloadError:
        text = "The request body is not encoded as its headers say. Check the client."
        raise ApiError(400, text) from None


@contextlib.asynccontextmanager
async def _deadline(request: web.Request) -> AsyncIterator[None]:
    """Cancels the block once too little of the body has arrived in one STOKER_CLIENT_TIMEOUT."""
    seconds = request.app[SERVICES].settings.client_timeout
    loop, content = asyncio.get_running_loop(), request.content
    timer: asyncio.TimerHandle

    def check(earlier: int) -> None:
        nonlocal timer
        if content.is_eof() or request.transport is None:
            return
        is_behind = content.total_raw_bytes - earlier < limits.SLOWEST_BODY_BYTES
        if is_behind and request.transport.is_reading():  # Else it is the server that is behind.
            deadline.reschedule(loop.time())
        else:
            timer = loop.call_later(seconds, check, content.total_raw_bytes)

    timer = loop.call_later(seconds, check, 0)
    try:
        async with asyncio.timeout(None) as deadline:
            yield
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


def send_in_pieces(request: web.Request, response: web.StreamResponse) -> None:
    """TLS takes one write of any size whole, so a slow reader would seem idle, and be dropped."""
    if request.secure and isinstance(response, web.Response):
        body = response.body
        if isinstance(body, bytes) and len(body) > MIB:
            response.body = io.BytesIO(body)  # aiohttp writes a file in pieces.


async def drop_stalled_reader(request: web.Request, response: web.StreamResponse) -> None:
    """Disconnects a client that reads nothing for one STOKER_CLIENT_TIMEOUT.

    The timer outlasts the handler, which ends as soon as the last of its reply is buffered.
    """
    seconds = request.app[SERVICES].settings.client_timeout
    transport, writer, handler = request.transport, request.writer, asyncio.current_task()
    if transport is None or handler is None or seconds == math.inf:
        return
    loop = handler.get_loop()
    timer: asyncio.TimerHandle

    def check(taken_before: int | None) -> None:
        nonlocal timer
        unread = transport.get_write_buffer_size()
        taken = writer.output_size - unread - _held_by_kernel(transport) if unread else None
        if unread and taken == taken_before:
            log.warning("A client read nothing for %g s, and is disconnected", seconds)
            transport.abort()
        elif unread or not handler.done():
            timer = loop.call_later(seconds, check, taken)

    def end_if_sent(_: object) -> None:
        if not transport.get_write_buffer_size():
            timer.cancel()

    timer = loop.call_later(seconds, check, None)
    handler.add_done_callback(end_if_sent)


def _held_by_kernel(transport: asyncio.Transport) -> int:
    """Returns the unread bytes. Linux holds megabytes, and takes more once a third is read."""
    if sys.platform == "linux" and (connection := transport.get_extra_info("socket")):
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            held = fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(held, sys.byteorder)
    return 0
