"""The engine's chat reply, whole or streamed, as one sequence of pieces for the translators."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from stoker.scheduler.instance import Json

Kind = Literal["thinking", "text", "call"]


@dataclass(eq=False)
class Block:
    """A run of thinking, of text, or one tool call, whose `text` is its arguments."""

    kind: Kind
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
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_word: str | None = None
        self.timings: Json = {}
        self._usage: Json = {}
        self._open: Block | None = None
        self._call_number: int | None = None
        self._unplaced_logprobs: list[Json] = []

    @property
    def cached_tokens(self) -> int:
        reported = self._usage.get("prompt_tokens_details", {}).get("cached_tokens")
        return int(self.timings.get("cache_n", 0) if reported is None else reported)

    @property
    def prompt_tokens(self) -> int:
        timed = self.cached_tokens + self.timings.get("prompt_n", 0)
        return int(self._usage.get("prompt_tokens", timed))

    @property
    def output_tokens(self) -> int:
        return int(self._usage.get("completion_tokens", 0))

    def read(self, chunk: Json) -> Iterator[Piece]:
        self._usage = chunk.get("usage") or self._usage
        self.timings = chunk.get("timings") or self.timings
        self.stop_word = chunk.get("__verbose", {}).get("stopping_word") or self.stop_word
        for choice in chunk.get("choices", [])[:1]:
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self._unplaced_logprobs += (choice.get("logprobs") or {}).get("content") or []
            yield from self._read_delta(choice.get("delta") or choice.get("message") or {})

    def read_all(self, reply: Json) -> None:
        deque(self.read(reply), maxlen=0)

    def close(self) -> Iterator[Piece]:
        if block := self._open:
            self._open = None
            yield Piece("close", block)

    def _read_delta(self, delta: Json) -> Iterator[Piece]:
        if thought := delta.get("reasoning_content"):
            yield from self._append("thinking", thought)
        if text := delta.get("content"):
            yield from self._append("text", text)
        for position, call in enumerate(delta.get("tool_calls") or []):
            function = call.get("function", {})
            if (number := call.get("index", position)) != self._call_number:
                self._call_number = number
                yield from self._begin("call", call.get("id", ""), function.get("name", ""))
            if arguments := function.get("arguments"):
                yield from self._append("call", arguments)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Piece]:
        yield from self.close()
        self._open = Block(kind, len(self.blocks), call_id=call_id, name=name)
        self.blocks.append(self._open)
        yield Piece("open", self._open)

    def _append(self, kind: Kind, text: str) -> Iterator[Piece]:
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind)
        block = self.blocks[-1]
        logprobs: list[Json] = []
        if kind == "text":
            logprobs, self._unplaced_logprobs = self._unplaced_logprobs, []
        block.text += text
        block.logprobs += logprobs
        yield Piece("delta", block, text, tuple(logprobs))
