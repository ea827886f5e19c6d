"""Writes a chat's events as a message of Anthropic's API."""

import secrets
from collections.abc import Iterable, Iterator

import msgspec

from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.inference.events import Event
from stoker.server.errors import describe_for_anthropic
from stoker.server.replies import Block, Piece, Transcript, Writer, named_frame

# By kind of block: the type of its deltas, and the key that holds their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessageWriter(Writer[Event]):
    def __init__(self, model: str) -> None:
        self.model = model
        self._id = f"msg_{secrets.token_hex(12)}"
        self._transcript = Transcript()
        self._has_started = False

    def whole(self, items: list[Event]) -> Json:
        self._transcript.read_all(items)
        content = [_content(block, block.text) for block in self._transcript.blocks]
        timings = self._transcript.timings
        return {**self._message(), "content": content, **self._ending(), "timings": timings}

    def write(self, item: Event) -> Iterator[Json]:
        pieces = self._transcript.read(item)
        # The first event carries the prompt's size, which the engine's first chunk lacks.
        if pieces or self._transcript.timings:
            yield from self._start()
        yield from _translate(pieces)

    def finish(self) -> Iterator[Json]:
        yield from self._start()
        yield from _translate(self._transcript.close())
        usage, timings = self._usage(), self._transcript.timings
        yield {"type": "message_delta", "delta": self._ending(), "usage": usage, "timings": timings}
        yield {"type": "message_stop"}

    def fail(self, error: StokerError) -> Iterable[Json]:
        return [describe_for_anthropic(error)]

    def frame(self, message: Json) -> bytes:
        return named_frame(message)

    def _start(self) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield {"type": "message_start", "message": self._message()}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        transcript = self._transcript
        return {
            "input_tokens": transcript.prompt_tokens - transcript.cached_tokens,
            "cache_read_input_tokens": transcript.cached_tokens,
            "output_tokens": transcript.output_tokens,
        }

    def _ending(self) -> Json:
        transcript = self._transcript
        otherwise = "stop_sequence" if transcript.stop_word else "end_turn"
        reason = _STOP_REASONS.get(transcript.finish_reason, otherwise)
        return {"stop_reason": reason, "stop_sequence": transcript.stop_word or None}


def _translate(pieces: Iterable[Piece]) -> Iterator[Json]:
    for piece in pieces:
        block = piece.block
        if piece.step == "open":
            start = _content(block, "")
            yield {"type": "content_block_start", "index": block.index, "content_block": start}
        elif piece.step == "delta":
            kind, key = _DELTAS[block.kind]
            delta = {"type": kind, key: piece.text}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        else:
            yield {"type": "content_block_stop", "index": block.index}


def _content(block: Block, text: str) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    try:
        arguments = msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:  # Not begun yet, or cut short, which `stop_reason` then says.
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
