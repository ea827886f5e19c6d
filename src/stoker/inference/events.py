"""The events of a chat's reply, from which every dialect writes its own."""

import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TypeVar

from stoker.engine.protocol import Chunk, Json

Item = TypeVar("Item")
Batches = AsyncGenerator[list[Item], None]
"""A reply, as many items at a time as have arrived. Closing it stops the generation."""

_READ_FROM_CHUNK = ("choices", "timings", "usage")
_READ_FROM_DELTA = ("role", "content", "reasoning_content", "tool_calls")


@dataclass(slots=True, kw_only=True)
class _Common:
    choice: int = 0
    logprobs: Sequence[Json] = ()
    timings: Json | None = None
    """The engine's running totals: on the last event, and on all with `timings_per_token`."""
    extra: Json = field(default_factory=dict)
    """The other fields of the engine's chunk, such as `prompt_progress`."""
    extra_delta: Json = field(default_factory=dict)


@dataclass(slots=True)
class Start(_Common):
    """A choice begins. With `return_progress` the engine says so again during the prefill."""


@dataclass(slots=True)
class TextDelta(_Common):
    text: str
    """It is empty for a token that only has `logprobs` to show."""


@dataclass(slots=True)
class ThinkingDelta(_Common):
    text: str


@dataclass(slots=True)
class ToolCallDelta(_Common):
    number: int
    """Of the call among those of its choice."""
    text: str
    """More of the JSON text of its arguments."""
    id: str = ""
    name: str = ""
    """Only a call's first event has the id and the name."""


@dataclass(slots=True)
class End(_Common):
    reason: str
    """`stop`, `length` or `tool_calls`."""
    stop_word: str = ""


@dataclass(slots=True)
class Usage(_Common):
    """Follows the end of a choice."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(slots=True)
class ContextTokens(_Common):
    """The conversation with this reply, as the next request's `context`."""

    tokens: list[int]


Event = Start | TextDelta | ThinkingDelta | ToolCallDelta | End | Usage | ContextTokens


class ChatChunks:
    """Makes events of the chunks that the engine's chat route sends for one request."""

    def __init__(self) -> None:
        self._stop_word = ""

    def read(self, chunk: Chunk) -> list[Event]:
        raw = chunk.raw
        # It comes with the first of the chunks that the last token makes.
        self._stop_word = raw.get("__verbose", {}).get("stopping_word") or self._stop_word
        events = [] if chunk.index is None else self._read_choice(chunk, raw["choices"][0])
        extra = {name: value for name, value in raw.items() if name not in _READ_FROM_CHUNK}
        for event in events:
            event.choice, event.timings, event.extra = chunk.index or 0, raw.get("timings"), extra
        if usage := raw.get("usage"):
            timed = chunk.timings.cache_n if chunk.timings else 0
            cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", timed)
            counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
            events.append(
                Usage(*counts, timings=raw.get("timings"), extra=extra | {"usage": usage})
            )
        return events

    def read_whole(self, reply: Json) -> list[Event]:
        rest = {name: value for name, value in reply.items() if name != "usage"}
        each = (rest | {"choices": [c | {"delta": c["message"]}]} for c in reply["choices"])
        return [e for raw in (*each, reply | {"choices": []}) for e in self.read(Chunk.of(raw))]

    def _read_choice(self, chunk: Chunk, choice: Json) -> list[Event]:
        delta = choice.get("delta") or {}
        events: list[Event] = [Start()] if "role" in delta else []
        if chunk.thinking:
            events.append(ThinkingDelta(chunk.thinking))
        if chunk.text or not (events or chunk.tool_calls or chunk.finish_reason):
            events.append(TextDelta(chunk.text))
        said = len(events)
        events += (_call_delta(position, call) for position, call in enumerate(chunk.tool_calls))
        if chunk.finish_reason:
            events.append(End(chunk.finish_reason, self._stop_word))
        main = events[max(said - 1, 0)]
        main.logprobs = (choice.get("logprobs") or {}).get("content") or ()
        main.extra_delta = {k: v for k, v in delta.items() if k not in _READ_FROM_DELTA}
        return events


async def mapped(batches: Batches[Item], step: Callable[[Item], Iterable[Event]]) -> Batches[Event]:
    """Replaces each item by the events that `step` makes of it."""
    async with aclosing(batches):
        async for items in batches:
            yield [event for item in items for event in step(item)]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _call_delta(position: int, call: Json) -> ToolCallDelta:
    function = call.get("function", {})
    name, arguments = function.get("name") or "", function.get("arguments") or ""
    return ToolCallDelta(call.get("index", position), arguments, call.get("id") or "", name)
