"""Ollama's streams: one JSON object to a line."""

import contextlib
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from stoker.server.errors import failure_in_stream

CONTENT_TYPE = "application/x-ndjson"


def line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


class Lines:
    """A streamed response whose status is sent with its first line."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})

    async def send(self, value: object) -> None:
        await self.response.prepare(self._request)
        await self.response.write(line(value))


@contextlib.asynccontextmanager
async def stream_lines(request: web.Request) -> AsyncIterator[Lines]:
    """A failure before the first line is a plain HTTP error, and one after it is the last line."""
    lines = Lines(request)
    try:
        yield lines
    except Exception as error:
        failure = failure_in_stream(request, lines.response, error)
        # Where clients match Ollama's words, the explanation is a note on the error.
        advice = " ".join(getattr(failure, "__notes__", ()))
        await lines.send({"error": str(failure), **({"advice": advice} if advice else {})})
