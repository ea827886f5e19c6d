"""Tells how much two prompts share, without the engine's template or tokenizer.

The engine compares the tokens itself, so a wrong guess here costs time and never changes a reply.
"""

import bisect
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

BYTES_PER_TOKEN = 4
_BLOCK = 64
_MEDIA_BYTES = 256 * BYTES_PER_TOKEN
# Templates put these before the first message.
_PREAMBLE = ("chat_template_kwargs", "tools", "input_extra", "input_prefix", "input_suffix")


@dataclass(frozen=True)
class Trace:
    """The fingerprint of a prompt and the reply that followed it. Snapshots store it."""

    marks: tuple[int, ...] = ()
    """The checksum of the text up to the end of each whole block."""
    size: int = 0
    asked: int = 0
    """The bytes that were the prompt."""
    asked_mark: int = 0

    def truncated_to(self, share: float) -> "Trace":
        size = int(self.size * share)
        return replace(self, marks=self.marks[: size // _BLOCK], size=size)


class PromptDigest:
    """A request's prompt as bytes, with a running checksum at each block."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self._text = b"".join(_pieces(body))
        self._marks = tuple(_marks(self._text, 0))
        self._is_chat = "messages" in body

    @property
    def tokens(self) -> int:
        """An estimate, from the length of the text."""
        return len(self._text) // BYTES_PER_TOKEN

    def continues(self, trace: Trace) -> bool:
        """Whether it holds the whole of that prompt, as a later turn or a repeat does."""
        return 0 < trace.asked <= len(self._text) and self._mark(trace.asked) == trace.asked_mark

    def share_of(self, trace: Trace) -> float:
        """Returns the part of that text which this one begins with, from 0 to 1."""
        shared = max(self._equal_bytes(trace), trace.asked if self.continues(trace) else 0)
        return min(shared / trace.size, 1) if trace.size else 0

    def branch_from(self, trace: Trace) -> int | None:
        """Returns the checksum of the text that it shares with that one, unless it continues it."""
        return None if self.continues(trace) else self._mark(self._equal_bytes(trace))

    def answered(self, reply: str) -> Trace:
        """Returns its trace with the reply, spelled as the next turn's prompt will spell it."""
        written = _message({"role": "assistant", "content": reply}) if self._is_chat else _of(reply)
        added, size = b"".join(written) if reply else b"", len(self._text)
        whole = len(self._marks) * _BLOCK
        later = _marks(self._text[whole:] + added, self._mark(whole))
        return Trace((*self._marks, *later), size + len(added), size, self._mark(size))

    def _equal_bytes(self, trace: Trace) -> int:
        blocks = range(min(len(self._marks), len(trace.marks)))
        return _BLOCK * bisect.bisect(blocks, False, key=lambda n: self._marks[n] != trace.marks[n])

    def _mark(self, size: int) -> int:
        blocks = size // _BLOCK
        before = self._marks[blocks - 1] if blocks else 0
        return zlib.crc32(self._text[blocks * _BLOCK : size], before)


def _marks(text: bytes, mark: int) -> Iterator[int]:
    for end in range(_BLOCK, len(text) + 1, _BLOCK):
        yield (mark := zlib.crc32(text[end - _BLOCK : end], mark))


def _pieces(body: Mapping[str, Any]) -> Iterator[bytes]:
    yield from (msgspec.json.encode(body[name]) for name in _PREAMBLE if body.get(name))
    messages = body.get("messages")
    if isinstance(messages, list):
        for message in messages:
            yield from _message(message) if isinstance(message, dict) else ()
    else:
        yield from _of(body.get("prompt"))


def _message(message: Mapping[str, Any]) -> Iterator[bytes]:
    """Leaves out its reasoning, which most templates drop from earlier turns."""
    yield from _of(f"\0{message.get('role')}\n")
    yield b"".join(_of(message.get("content"))).strip()
    if calls := message.get("tool_calls"):
        yield msgspec.json.encode(calls)


def _of(content: object) -> Iterator[bytes]:
    match content:
        case str():
            yield content.encode(errors="replace")
        case int():
            yield (content % 256**BYTES_PER_TOKEN).to_bytes(BYTES_PER_TOKEN)
        case list():
            for part in content:
                yield from _of(part)
        case {"text": text}:
            yield from _of(text)
        case {"prompt_string": text, **others}:
            # The place of each is not known, so all count as coming first.
            yield _media(others.get("multimodal_data"))
            yield from _of(text)
        case dict():
            yield _media(content)


def _media(part: object) -> bytes:
    """Returns a stand-in that is about as long as its tokens would be as text."""
    return zlib.crc32(msgspec.json.encode(part)).to_bytes(4).ljust(_MEDIA_BYTES)
