"""Anthropic's Messages API.

It is translated here rather than relayed: the engine's own translation drops fields (`tool_choice`
by name or none, `output_config.format`, documents, disabled thinking) and the reply's `timings`.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import msgspec
from aiohttp import web

from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.inference.call import Call
from stoker.inference.chat import count_tokens, generate_chat
from stoker.inference.errors import refuse, typed
from stoker.inference.events import Event
from stoker.inference.messages import unseen
from stoker.inference.request import (
    Attachment,
    ChatRequest,
    Count,
    Message,
    Part,
    TextPart,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
    ToolMode,
    content_of,
)
from stoker.inference.tools import refuse_hosted_choice
from stoker.server.errors import describe_for_anthropic
from stoker.server.fields import SAMPLING, Fields, chat_request, with_extra_params
from stoker.server.replies import Block, Piece, Transcript, Writer, named_frame, respond
from stoker.server.services import json_response, read_call

FIELDS = Fields(
    required=("messages",),
    types={**SAMPLING, "stop_sequences": list[str], "chat_template_kwargs": dict},
    hints=(
        "container",
        "mcp_servers",
        "metadata",
        "service_tier",
        "speed",
        "inference_geo",
        "cache_control",
        "context_management",
        "diagnostics",
        "user_profile_id",
        "workspace_id",
    ),
)
_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}

# The ends of the types of the blocks that Anthropic's hosted tools leave in a conversation.
_HOSTED = ("_tool_use", "_tool_result", "container_upload")
_EFFORT = "output_config.effort"
_TEXT_SOURCES = ("text", "content")
# By kind of block: the type of its deltas, and the key that holds their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


async def create(request: web.Request) -> web.StreamResponse:
    call, body = await read_call(request)
    chat = parse(call, body)
    writer = MessageWriter(call.model.name)
    return await respond(request, generate_chat(call, chat), writer, chat.streams)


async def count_input(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    return json_response({"input_tokens": await count_tokens(call, parse(call, body))})


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(msgspec.Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _ThinkingConfig(msgspec.Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[_Text | _Image]" = ""


class _Image(msgspec.Struct, tag="image"):
    source: _Source


class _Document(msgspec.Struct, tag="document"):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(msgspec.Struct, tag="search_result"):
    content: list[_Text]
    title: str = ""
    source: str = ""


class _Hosted(msgspec.Struct, tag="hosted"):
    """Stands for a hosted tool's call or result. The text after it says what came of it."""


class _ToolReference(msgspec.Struct, tag="tool_reference"):
    tool_name: str


class _Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(msgspec.Struct, tag="redacted_thinking"):
    """Encrypted for another model; no other can read it."""


class _ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json | None = None


class _ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _Document | _SearchResult | _ToolReference] | None = None
    is_error: bool | None = None


_Said = _Text | _Image | _Document | _SearchResult
_Block = _Said | _Thinking | _RedactedThinking | _ToolUse | _ToolResult | _Hosted


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


def parse(call: Call, body: Json) -> ChatRequest:
    body = FIELDS.accept(call, body)
    messages = parse_messages(body.pop("system", ""), body["messages"], call.ignore)
    tools, choice = _tools(call, body)
    output = typed(body.pop("output_config", {}), _OutputConfig, "output_config")
    _move_format(body, output)
    thinking = _thinking(call, body)
    if output.effort:
        unasked = Thinking(is_enabled=None)
        thinking = replace(thinking or unasked, effort=output.effort, effort_field=_EFFORT)
    if stops := body.pop("stop_sequences", None):
        body["stop"] = stops
    if body.get("stream"):
        body["timings_per_token"] = True  # The first event has the prompt's size.
    return replace(
        chat_request(with_extra_params(body), messages),
        tools=tools,
        tool_choice=choice,
        thinking=thinking,
        wants_usage=True,
        wants_stop_word=bool(stops),
    )


def parse_messages(system: object, turns: object, ignore: Callable[[str], None]) -> list[Message]:
    given = typed(system, str | list[_Text], "system")
    text = given if isinstance(given, str) else "\n".join(block.text for block in given)
    opening = [Message("system", text)] if text else []
    return opening + [message for turn in _read_turns(turns, ignore) for message in _messages(turn)]


def _tools(call: Call, body: Json) -> tuple[list[Tool], ToolChoice]:
    tools, built_in = [], set()
    for tool in typed(body.get("tools", []), list[_Tool], "tools"):
        if tool.type not in (None, "custom"):
            built_in.add(tool.name)
            call.ignore(f"tools.{tool.type}")
        elif tool.name:
            function = Tool.complete(tool.name, tool.description, tool.input_schema)
            extra = {"defer_loading": True} if tool.defer_loading else {}
            tools.append(msgspec.structs.replace(function, extra=extra))
        else:
            raise refuse("tools", "has one without a `name`. Give it one.")
    choice = typed(body.get("tool_choice", {"type": "auto"}), _ToolChoice, "tool_choice")
    if choice.disable_parallel_tool_use:
        body["parallel_tool_calls"] = False
    if choice.type != "tool":
        return tools, ToolChoice(_MODES[choice.type])
    if choice.name in built_in:
        raise refuse_hosted_choice(choice.name)
    return tools, ToolChoice("required", [choice.name])


def _move_format(body: Json, config: _OutputConfig) -> None:
    earlier = typed(body.pop("output_format", None), _Format | None, "output_format")
    if output_format := config.format or earlier:
        body["response_format"] = {"type": "json_schema", "schema": output_format.schema}


def _thinking(call: Call, body: Json) -> Thinking | None:
    if "thinking" not in body:
        return None
    config = typed(body.pop("thinking"), _ThinkingConfig, "thinking")
    if config.budget_tokens is not None:
        body["thinking_budget_tokens"] = config.budget_tokens
    if config.display:
        call.ignore("thinking.display")
    return Thinking.of(config.type != "disabled", "thinking")


def _read_turns(given: object, ignore: Callable[[str], None]) -> list[_Turn]:
    def known(block: object) -> object:
        match block:
            case {"type": str(kind)} if kind.endswith(_HOSTED):
                ignore(f"messages.{kind}")
                return {"type": "hosted"}
            case {"citations": {"enabled": True}}:
                ignore("messages.citations")
        return block

    turns = [
        turn | {"content": list(map(known, blocks))}
        if isinstance(blocks := turn.get("content"), list)
        else turn
        for turn in typed(given, list[Json], "messages")
    ]
    return typed(turns, list[_Turn], "messages")


def _messages(turn: _Turn) -> Iterator[Message]:
    blocks = [_Text(turn.content)] if isinstance(turn.content, str) else turn.content
    # Templates expect the results right after the call, before whatever else the user says.
    results = [_tool_message(block) for block in blocks if isinstance(block, _ToolResult)]
    yield from results
    thought = "".join(block.thinking for block in blocks if isinstance(block, _Thinking))
    calls = [ToolCall(b.id, b.name, b.input or {}) for b in blocks if isinstance(b, _ToolUse)]
    if (content := content_of(_parts(blocks))) or not results:
        yield Message(turn.role, content, thought, calls)


def _tool_message(result: _ToolResult) -> Message:
    failure = [TextPart("Error:")] if result.is_error else []
    content = content_of([*failure, *_parts(result.content or "", is_result=True)])
    return Message("tool", content, tool_call_id=result.tool_use_id)


def _parts(content: str | Sequence[object], is_result: bool = False) -> list[Part]:
    parts: list[Part] = []
    for block in [_Text(content)] if isinstance(content, str) else content:
        match block:
            case _Text(text):
                parts.append(TextPart(text))
            case _ToolReference(name):
                parts.append(Attachment({"type": "tool_reference", "name": name}))
            case _Image(_Source("base64") as source):
                parts.append(Attachment.image(f"data:{source.media_type};base64,{source.data}"))
            case _Image(_Source("url") as source):
                parts.append(Attachment.image(source.url))
            case _Image():
                raise refuse("messages", "has an image by reference. Send its data as base64.")
            case _SearchResult(found, title, origin):
                parts += [*(TextPart(text) for text in (title, origin) if text), *_parts(found)]
            case _Document(source) if is_result and source.type not in _TEXT_SOURCES:
                parts.append(unseen("a document"))
            case _Document():
                parts += _document_parts(block)
    return parts


def _document_parts(document: _Document) -> list[Part]:
    source = document.source
    if source.type not in _TEXT_SOURCES:
        raise refuse("messages", "has a document that is not text. Send the text that it holds.")
    heading = [TextPart(text) for text in (document.title, document.context) if text]
    return [*heading, *_parts(source.data or source.content)]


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
