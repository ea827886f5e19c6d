"""Enforces a tool choice where the engine would answer in prose, or refuse."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from enum import Enum, auto

import msgspec

from stoker.engine.protocol import Json
from stoker.inference.errors import ApiError, refuse
from stoker.inference.events import (
    Batches,
    End,
    Event,
    TextDelta,
    ToolCallDelta,
    mapped,
    new_call_id,
)
from stoker.inference.rendering import ChatRenderer, TextRenderer
from stoker.inference.request import ChatRequest, Thinking, Tool, ToolChoice
from stoker.inference.truncation import PromptInputs

TOOLS_ADVICE = "Use a model that calls tools, or another TEMPLATE or --chat-template-file."

_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\S)')
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

# Models announce a call in a sentence or two. More characters than this are an answer.
_LONGEST_PREAMBLE = 600


class Strategy(Enum):
    """How a chat's reply is made."""

    PLAIN = auto()
    FORCED_CALL = auto()
    """See `as_forced_call`."""
    CALL_OR_FORMAT = auto()
    """See `call_or_format`."""


def resolve_tool_choice(chat: ChatRequest) -> tuple[ChatRequest, Strategy]:
    """Returns the chat with a choice that the engine obeys, which is `auto` or `none`."""
    if not chat.tools and chat.tool_choice == ToolChoice():
        return chat, Strategy.PLAIN
    mode, tools = chat.tool_choice.mode, _allowed_tools(chat)
    if mode == "required":
        return _forced(chat, tools), Strategy.FORCED_CALL
    if tools and mode == "auto" and (chat.schema is not None or chat.grammar):
        # Its passes are always streamed, so that one can be given up early.
        chat = replace(chat, streams=True, wants_usage=chat.wants_usage or not chat.streams)
        return replace(chat, tools=tools, tool_choice=ToolChoice("none")), Strategy.CALL_OR_FORMAT
    return replace(chat, tools=tools, tool_choice=ToolChoice(mode)), Strategy.PLAIN


def as_forced_call(batches: Batches[Event]) -> Batches[Event]:
    """Turns a reply that is held to `{"name": ..., "arguments": ...}` into a call, as it arrives.

    The engine's `required` only forbids ending without a call, so a model may write prose until
    its tokens run out. A schema for the whole reply leaves it no such way.
    """
    calls = defaultdict[int, _ForcedCall](_ForcedCall)
    return mapped(batches, lambda event: calls[event.choice].read(event))


async def call_or_format(renderer: ChatRenderer, inputs: PromptInputs) -> Batches[Event]:
    """Yields either tool calls or text in the chat's format, as the model chooses.

    The engine has one grammar: for calls, or for the format. So the model first answers with its
    tools and no format, and nothing is sent until it calls one. If it does not, it answers again,
    held to the format, from the prompt that is now cached. One grammar for both would have it
    choose in a syntax that it was not trained to call tools in.
    """
    for index in range(renderer.chat.choices):
        batches = _call_or_format(replace(renderer, chat=renderer.chat.for_choice(index)), inputs)
        async with aclosing(batches):
            async for events in batches:
                for event in events:
                    event.choice = index
                yield events


def refuse_hosted_choice(name: str) -> ApiError:
    return refuse(
        "tool_choice", f"requires {name!r}, a built-in tool. Only your own can be called."
    )


async def _call_or_format(renderer: ChatRenderer, inputs: PromptInputs) -> Batches[Event]:
    chat, auto = renderer.chat, ToolChoice("auto")
    free = replace(renderer, chat=replace(chat, tool_choice=auto, schema=None, grammar=""))
    held, prose, calls, ran_out = list[Event](), "", False, False
    async with aclosing(await free.start(inputs)) as batches:
        async for events in batches:
            for event in events:
                if isinstance(event, TextDelta) and event.text:  # It would not fit the format.
                    prose += event.text
                    continue
                calls |= isinstance(event, ToolCallDelta)
                ran_out |= isinstance(event, End) and event.reason == "length"
                held.append(event)
            if calls:
                yield held
                held = []
            elif len(prose) > _LONGEST_PREAMBLE:
                break
    if calls:
        return
    if ran_out and not prose.strip():
        yield held  # Its tokens ran out before it chose, as they would a second time.
        return
    if isinstance(renderer, TextRenderer) and renderer.template:
        # As in Ollama, a format may spell out a call.
        renderer = replace(renderer, chat=replace(chat, tool_choice=auto))
    async with aclosing(await renderer.start(inputs)) as batches:
        async for events in batches:
            yield events


def _allowed_tools(chat: ChatRequest) -> Sequence[Tool]:
    if (names := chat.tool_choice.names) is None:
        return chat.tools
    known, chosen = {tool.name for tool in chat.tools}, set(names)
    if unknown := [name for name in names if name not in known]:
        raise refuse("tool_choice", f"names {unknown[0]!r}, which is not in `tools`. Add it there.")
    return [tool for tool in chat.tools if tool.name in chosen]


def _forced(chat: ChatRequest, tools: Sequence[Tool]) -> ChatRequest:
    """The model still sees all its tools, so that the prompt stays as it was cached."""
    if not tools:
        raise refuse("tool_choice", "requires a call, but there are no `tools`. Add one.")
    if chat.messages[-1].role == "assistant":
        raise refuse("tool_choice", "cannot force a call in a reply that is begun. Leave it out.")
    if len(tools) == 1 and chat.tool_choice.names and chat.thinking is None:
        # A call by name leaves no choice to think about, unless the caller asks for thinking.
        chat = replace(chat, thinking=Thinking(False))
    sampling = chat.sampling.copy()
    sampling["stop"] = []  # Stop words are for text, and would end the arguments early.
    schema, none = _call_schema(tools), ToolChoice("none")
    return replace(chat, tool_choice=none, schema=schema, grammar="", sampling=sampling)


def _call_schema(tools: Sequence[Tool]) -> Json:
    definitions, calls = {}, []
    for number, tool in enumerate(tools):
        key = f"tool{number}"
        # Arguments are an object, whatever the tool says.
        parameters = tool.parameters | {"type": "object"} if tool.parameters else _NO_PARAMETERS
        definitions[key] = _rebase(parameters, key)
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/{key}"}}
        closed = {"required": ["name", "arguments"], "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    return {"anyOf": calls, "$defs": definitions}


def _rebase(schema: object, key: str) -> object:
    """Corrects the references within a tool's parameters, once those have moved under `$defs`."""
    if isinstance(schema, list):
        return [_rebase(item, key) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {name: _rebase(value, key) for name, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        rebased["$ref"] = f"#/$defs/{key}{target[1:]}"
    return rebased


class _ForcedCall:
    """Reads the call of one choice."""

    def __init__(self) -> None:
        self._is_open = False
        self._pending = ""

    def read(self, event: Event) -> list[Event]:
        if isinstance(event, TextDelta):
            if delta := self._take(event, event.text, is_whole=True):
                delta.logprobs, delta.timings = event.logprobs, event.timings
                return [delta]
            return [replace(event, text="")] if event.logprobs or event.timings else []
        if not isinstance(event, End):
            return [event]
        delta = self._take(event, "", is_whole=event.reason != "length")
        if self._is_open and event.reason == "stop":
            event.reason = "tool_calls"
        return [delta, event] if delta else [event]

    def _take(self, event: Event, text: str, is_whole: bool) -> ToolCallDelta | None:
        """Returns what this much more text adds to the call."""
        self._pending += text
        delta = ToolCallDelta(0, "", choice=event.choice, extra=event.extra)
        if not self._is_open:
            if not (opening := _OPENING.match(self._pending)):
                return None
            self._is_open, self._pending = True, self._pending[opening.end() :]
            delta.id, delta.name = new_call_id(), msgspec.json.decode(opening[1])
        # A brace at the end may be the one that closes the wrapper, so it waits for more text.
        pending = self._pending
        delta.text = pending.rstrip().removesuffix("}").rstrip() if is_whole else pending
        self._pending = pending[len(delta.text) :]
        return delta if delta.text or delta.id else None
