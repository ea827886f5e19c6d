"""Carries a generation from the engine to the client, whole or streamed."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

import msgspec
from aiohttp import web

from stoker.errors import StokerError
from stoker.scheduler.instance import Json
from stoker.server.errors import describe, record_failure
from stoker.server.services import Call, json_response
from stoker.server.sources import Source
from stoker.telemetry.requests import current_request
from stoker.units import GIB, MIB, format_bytes

log = logging.getLogger("stoker")

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_MOST_UNREAD_BYTES = 64 * MIB
_NEVER_REACHED_BYTES = GIB
_PING_SECONDS = 30


class Writer:
    """Renders the engine's reply in a dialect. This one leaves it in the engine's own."""

    content_type = "text/event-stream"
    """Of a stream."""
    ping = b":\n\n"
    """What keeps a silent stream open. Empty where the framing has no place for it."""
    terminator = b""

    def __init__(self, model: str) -> None:
        self.model = model

    def leased(self) -> None:
        """Loading and queueing are over."""

    def whole(self, reply: Json) -> Json:
        if "model" in reply:
            reply["model"] = self.model
        # To an empty prompt the engine reports what the slot still holds, which may be another's.
        native = reply.get("__verbose", reply)
        if "tokens_cached" in native and not native.get("tokens_evaluated"):
            native["tokens_cached"] = 0
        return reply

    def events(self, chunk: Json) -> Iterable[Json]:
        return [self.whole(chunk)]

    def last_events(self) -> Iterable[Json]:
        return []

    def failure(self, error: StokerError) -> Iterable[Json]:
        return [{"error": describe(error)}]

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)


class NamedEventWriter(Writer):
    def frame(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))


async def respond(call: Call, source: Source, writer: Writer, streams: bool) -> web.StreamResponse:
    if streams:
        return await _stream(call.request, source, writer)
    reply = await source.whole()
    if isinstance(reply, list):
        return json_response([writer.whole(item) for item in reply])
    return json_response(writer.whole(reply))


def failure_in_stream(response: web.StreamResponse, error: Exception) -> StokerError:
    """What the last event says, whatever went wrong. Raises `error` where none is to be sent."""
    if not response.prepared or isinstance(error, ConnectionError):
        raise error
    if not isinstance(error, StokerError):
        log.error("The request %s failed", current_request().id, exc_info=error)
        error = StokerError("stoker failed; its log has the details.")
    record_failure(error)
    return error


async def _stream(request: web.Request, source: Source, writer: Writer) -> web.StreamResponse:
    """The status is sent with the first event, so an early failure is a plain HTTP error."""
    response = web.StreamResponse(headers={"Content-Type": writer.content_type, **_STREAM_HEADERS})
    if request.transport:  # So that no write waits, and a slow client does not hold the model.
        request.transport.set_write_buffer_limits(high=_NEVER_REACHED_BYTES)

    async def write(data: bytes) -> None:
        await response.prepare(request)
        await response.write(data)

    def framed(events: Iterable[Json]) -> bytes:
        return b"".join(map(writer.frame, events))

    async def send(chunks: list[Json]) -> None:
        if request.transport and request.transport.get_write_buffer_size() > _MOST_UNREAD_BYTES:
            behind = format_bytes(_MOST_UNREAD_BYTES)
            raise StokerError(f"The reply was stopped with {behind} of it unread. Read it sooner.")
        await write(framed(event for chunk in chunks for event in writer.events(chunk)))

    async def ping() -> None:
        """Some clients give up on a silent stream, as one is during a long prefill or a pause."""
        with contextlib.suppress(ConnectionError):
            while writer.ping:
                await asyncio.sleep(_PING_SECONDS)
                await write(writer.ping)

    pinger = asyncio.create_task(ping())
    try:
        await source.stream(send)
        await write(framed(writer.last_events()) + writer.terminator)
    except Exception as error:
        await write(framed(writer.failure(failure_in_stream(response, error))))
    finally:
        pinger.cancel()
    return response
