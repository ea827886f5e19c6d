"""Anthropic's content blocks as chat messages."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.chat_body import image_part, message, text_part, tool_call
from stoker.server.errors import refuse
from stoker.server.fields import typed
from stoker.server.history import unseen

# The ends of the types of the blocks that Anthropic's hosted tools leave in a conversation.
_HOSTED = ("_tool_use", "_tool_result", "container_upload")
_TEXT_SOURCES = ("text", "content")


class Text(msgspec.Struct, tag="text"):
    text: str


class _Source(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[Text | _Image]" = ""


class _Image(msgspec.Struct, tag="image"):
    source: _Source


class _Document(msgspec.Struct, tag="document"):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(msgspec.Struct, tag="search_result"):
    content: list[Text]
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
    content: str | list[Text | _Image | _Document | _SearchResult | _ToolReference] | None = None
    is_error: bool | None = None


_Said = Text | _Image | _Document | _SearchResult
_Block = _Said | _Thinking | _RedactedThinking | _ToolUse | _ToolResult | _Hosted


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


def read_turns(given: object, ignore: Callable[[str], None]) -> list[Message]:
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
    return typed(turns, list[Message], "messages")


def to_messages(system: str | list[Text], turns: list[Message]) -> list[Json]:
    text = system if isinstance(system, str) else "\n".join(block.text for block in system)
    opening = [message("system", [text_part(text)])] if text else []
    return opening + [converted for turn in turns for converted in _convert(turn)]


def _convert(turn: Message) -> Iterator[Json]:
    blocks = [Text(turn.content)] if isinstance(turn.content, str) else turn.content
    # Templates expect the results right after the call, before whatever else the user says.
    results = [_tool_message(block) for block in blocks if isinstance(block, _ToolResult)]
    yield from results
    converted = message(turn.role, _parts(blocks))
    if thoughts := [block.thinking for block in blocks if isinstance(block, _Thinking)]:
        converted["reasoning_content"] = "".join(thoughts)
    if uses := [block for block in blocks if isinstance(block, _ToolUse)]:
        converted["tool_calls"] = [
            tool_call(use.id, use.name, msgspec.json.encode(use.input or {}).decode())
            for use in uses
        ]
    if converted["content"] or not results:
        yield converted


def _tool_message(result: _ToolResult) -> Json:
    failure = [text_part("Error:")] if result.is_error else []
    parts = failure + _parts(result.content or "", is_result=True)
    return {**message("tool", parts), "tool_call_id": result.tool_use_id}


def _parts(content: str | Sequence[object], is_result: bool = False) -> list[Json]:
    parts = []
    for block in [Text(content)] if isinstance(content, str) else content:
        match block:
            case Text(text):
                parts.append(text_part(text))
            case _ToolReference(name):
                parts.append(text_part(name))
            case _Image(_Source("base64") as source):
                parts.append(image_part(f"data:{source.media_type};base64,{source.data}"))
            case _Image(_Source("url") as source):
                parts.append(image_part(source.url))
            case _Image():
                raise refuse("messages", "has an image by reference. Send its data as base64.")
            case _SearchResult(found, title, origin):
                parts += [text_part(text) for text in (title, origin) if text] + _parts(found)
            case _Document(source) if is_result and source.type not in _TEXT_SOURCES:
                parts.append(unseen("a document"))
            case _Document():
                parts += _document_parts(block)
    return parts


def _document_parts(document: _Document) -> list[Json]:
    source = document.source
    if source.type not in _TEXT_SOURCES:
        raise refuse("messages", "has a document that is not text. Send the text that it holds.")
    heading = [text_part(text) for text in (document.title, document.context) if text]
    return heading + _parts(source.data or source.content)
