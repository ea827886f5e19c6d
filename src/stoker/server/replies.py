"""Carries a generation to the client, whole or streamed, through its dialect's `Writer`."""

import abc
import asyncio
import contextlib
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, TypeVar

import msgspec
from aiohttp import web

from stoker.engine import quirks
from stoker.engine.protocol import Chunk, Json, Timings
from stoker.errors import StokerError
from stoker.inference.events import (
    Batches,
    End,
    Event,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    Usage,
)
from stoker.server.errors import describe, failure_in_stream
from stoker.server.services import json_response
from stoker.units import GIB, MIB, format_bytes

Item = TypeVar("Item")

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_MOST_UNREAD_BYTES = 64 * MIB
_NEVER_REACHED_BYTES = GIB
PING_SECONDS = 30
DONE = b"data: [DONE]\n\n"
"""Ends a stream of OpenAI's chat or completions."""


class Writer(abc.ABC, Generic[Item]):
    """Writes one reply in a dialect, from a chat's events or from the engine's own chunks."""

    content_type = "text/event-stream"
    """Of a stream."""
    ping = b":\n\n"
    """What keeps a silent stream open. Empty where the framing has no place for it."""
    terminator = b""

    @abc.abstractmethod
    def whole(self, items: list[Item]) -> object:
        """Returns the body of a reply that is not streamed."""

    @abc.abstractmethod
    def write(self, item: Item) -> Iterable[Json]:
        """Returns what a stream sends for one item."""

    def finish(self) -> Iterable[Json]:
        return []

    def fail(self, error: StokerError) -> Iterable[Json]:
        return [{"error": describe(error)}]

    def frame(self, message: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(message)

    def admitted(self) -> None:
        """Is called once the model has loaded, and the scheduler has admitted the request."""


async def respond(
    request: web.Request, batches: Batches[Item], writer: Writer[Item], streams: bool
) -> web.StreamResponse:
    """Sends a generation, whose first batch is empty and says that it was admitted."""
    async with aclosing(batches):
        await anext(batches)
        writer.admitted()
        if streams:
            return await _stream(request, batches, writer)
        items = [item async for batch in batches for item in batch]
    return json_response(writer.whole(items))


class _Stream(web.StreamResponse):
    """Sends its headers in one write with its first event, as aiohttp 3.14's `Response` does."""

    _send_headers_immediately = False


async def _stream(
    request: web.Request, batches: Batches[Item], writer: Writer[Item]
) -> web.StreamResponse:
    """The status is sent with the first event, so an early failure is a plain HTTP error."""
    response = _Stream(headers={"Content-Type": writer.content_type, **STREAM_HEADERS})
    transport = request.transport
    if transport:  # So that no write waits, and a slow client does not hold the model.
        transport.set_write_buffer_limits(high=_NEVER_REACHED_BYTES)

    async def send(data: bytes) -> None:
        await response.prepare(request)
        await response.write(data)

    def framed(messages: Iterable[Json]) -> bytes:
        return b"".join(map(writer.frame, messages))

    async def ping() -> None:
        """Some clients give up on a silent stream, as one is during a long prefill."""
        with contextlib.suppress(ConnectionError):
            while writer.ping:
                await asyncio.sleep(PING_SECONDS)
                await send(writer.ping)

    pinger = asyncio.create_task(ping())
    try:
        async for items in batches:
            if transport and transport.get_write_buffer_size() > _MOST_UNREAD_BYTES:
                size = format_bytes(_MOST_UNREAD_BYTES)
                raise StokerError(
                    f"The reply was stopped with {size} of it unread. Read it sooner."
                )
            if items:
                await send(framed(message for item in items for message in writer.write(item)))
        await send(framed(writer.finish()) + writer.terminator)
    except Exception as error:
        await send(framed(writer.fail(failure_in_stream(request, response, error))))
    finally:
        pinger.cancel()
    return response


def named_frame(message: Json) -> bytes:
    """Frames a server-sent event that has its `type` as its name."""
    return b"event: %b\ndata: %b\n\n" % (message["type"].encode(), msgspec.json.encode(message))


class ChunkWriter(Writer[Chunk]):
    """Relays the engine's chunks under the name that the client gave the model."""

    def __init__(self, model: str) -> None:
        self.model = model

    def whole(self, items: list[Chunk]) -> object:
        replies = [self.edit(chunk.raw) for chunk in items]
        return replies[0] if len(replies) == 1 else replies

    def write(self, item: Chunk) -> Iterable[Json]:
        return [self.edit(item.raw)]

    def edit(self, reply: Json) -> Json:
        if "model" in reply:
            reply["model"] = self.model
        quirks.hide_stale_cache(reply)
        return reply


BlockKind = Literal["thinking", "text", "call"]


@dataclass(eq=False)
class Block:
    """A run of thinking, of text, or one tool call, whose `text` is its arguments."""

    kind: BlockKind
    index: int
    text: str = ""
    call_id: str = ""
    name: str = ""
    logprobs: list[Json] = field(default_factory=list)


@dataclass(frozen=True)
class Piece:
    step: Literal["open", "delta", "close"]
    block: Block
    text: str = ""
    logprobs: tuple[Json, ...] = ()


class Transcript:
    """Groups a reply's events into blocks, for the dialects that open and close each."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason = ""
        self.stop_word = ""
        self.timings: Json = {}
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self._open: Block | None = None
        self._call_number: int | None = None
        self._unplaced_logprobs: list[Json] = []

    def read(self, event: Event) -> list[Piece]:
        if event.timings:
            self.timings, counts = event.timings, Timings.of(event.timings)
            self.prompt_tokens, self.cached_tokens = (
                counts.cache_n + counts.prompt_n,
                counts.cache_n,
            )
        if event.choice:  # These dialects have no place for a second one.
            return []
        self._unplaced_logprobs += event.logprobs
        match event:
            case ThinkingDelta(text) if text:
                return self._append("thinking", text)
            case TextDelta(text) if text:
                return self._append("text", text)
            case ToolCallDelta(number, text, call_id, name):
                opening = self._begin("call", call_id, name) if number != self._call_number else []
                self._call_number = number
                return opening + (self._append("call", text) if text else [])
            case End(reason, stop_word):
                self.finish_reason, self.stop_word = reason, stop_word
            case Usage(prompt, cached, output):
                self.prompt_tokens, self.cached_tokens, self.output_tokens = prompt, cached, output
        return []

    def read_all(self, events: Iterable[Event]) -> list[Piece]:
        return [piece for event in events for piece in self.read(event)] + self.close()

    def close(self) -> list[Piece]:
        block, self._open = self._open, None
        return [Piece("close", block)] if block else []

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> list[Piece]:
        closing = self.close()
        self._open = Block(kind, len(self.blocks), call_id=call_id, name=name)
        self.blocks.append(self._open)
        # A copy, which is still empty when the piece is written.
        return [*closing, Piece("open", replace(self._open, logprobs=[]))]

    def _append(self, kind: BlockKind, text: str) -> list[Piece]:
        opening = [] if self._open and self._open.kind == kind else self._begin(kind)
        block, logprobs = self.blocks[-1], list[Json]()
        if kind == "text":
            logprobs, self._unplaced_logprobs = self._unplaced_logprobs, []
        block.text += text
        block.logprobs += logprobs
        return [*opening, Piece("delta", block, text, tuple(logprobs))]
