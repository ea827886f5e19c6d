"""Between OpenAI's messages, which the dialects produce, and Ollama's, which templates read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from stoker.inference.cutting import SYSTEM_ROLES
from stoker.models.model import ModelfileInstructions
from stoker.scheduler.instance import Json
from stoker.server.chat_body import image_part, message, text_part, tool_call
from stoker.server.errors import refuse
from stoker.server.fields import typed
from stoker.server.prompting.request import Chat

MEDIA_TAG = re.compile(r"\[img-(\d{1,9})\]")
_INLINE_THINKING = re.compile(r"\A\s*<think>.*?(</think>\s*|\Z)", re.DOTALL)


class _Source(msgspec.Struct):
    url: str = ""
    data: str = ""


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Image(msgspec.Struct, tag="image_url"):
    source: _Source = msgspec.field(name="image_url")


class _Audio(msgspec.Struct, tag="input_audio"):
    source: _Source = msgspec.field(name="input_audio")


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Text | _Image | _Audio] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


def instructed(chat: Chat, instructions: ModelfileInstructions) -> list[Json]:
    """The system prompt unless the request opens with one, the model's messages, the request's."""
    messages: list[Json] = chat.body["messages"]
    if chat.raw or chat.suffix:
        return messages[-1:]
    system = instructions.system
    has_own = messages[0].get("role") in SYSTEM_ROLES
    opening = [{"role": "system", "content": system}] if system and not has_own else []
    examples = [] if chat.context else [_from_ollama(given) for given in instructions.messages]
    return [*opening, *examples, *messages]


def _from_ollama(given: Mapping[str, Any]) -> Json:
    images = [image_part(f"data:image/png;base64,{data}") for data in given.get("images") or ()]
    converted = message(given["role"], [*images, text_part(given.get("content") or "")])
    calls = [
        tool_call(
            call.get("id") or f"call_{number}",
            call["function"]["name"],
            msgspec.json.encode(call["function"].get("arguments") or {}).decode(),
        )
        for number, call in enumerate(given.get("tool_calls") or ())
    ]
    optional = {
        "reasoning_content": given.get("thinking"),
        "tool_calls": calls,
        "tool_call_id": given.get("tool_call_id"),
        "name": given.get("tool_name"),
    }
    return converted | {key: value for key, value in optional.items() if value}


def to_ollama(messages: Sequence[Json], field: str) -> tuple[list[Json], list[str]]:
    """Also the media in base64. A content has `[img-N]` where the Nth of them goes."""
    converted, media, names = [], list[str](), dict[str | None, str]()
    for given in typed(messages, list[_Message], field):
        calls = given.tool_calls or []
        names |= {call.id: call.function.name for call in calls}
        tool_name = given.name or names.get(given.tool_call_id, "")
        converted.append(
            {
                "role": "system" if given.role in SYSTEM_ROLES else given.role,
                "content": _tagged(given, media),
                "thinking": given.reasoning_content or "",
                "tool_calls": [_call(call, number, field) for number, call in enumerate(calls)],
                "tool_name": tool_name if given.role == "tool" else "",
                "tool_call_id": given.tool_call_id or "",
            }
        )
    return converted, media


def with_tags(messages: Sequence[Json], field: str) -> tuple[list[Json], list[str]]:
    """As `to_ollama`, but only the contents change."""
    converted, media = to_ollama(messages, field)
    pairs = zip(messages, converted, strict=True)
    return [given | {"content": tagged["content"]} for given, tagged in pairs], media


def without_old_thinking(messages: list[Json]) -> list[Json]:
    """For clients that send a model's thinking back inside its content."""
    asked = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
    return [
        m | {"content": _INLINE_THINKING.sub("", m["content"])}
        if m["role"] == "assistant" and index < asked
        else m
        for index, m in enumerate(messages)
    ]


def _tagged(given: _Message, media: list[str]) -> str:
    """As in Ollama, media go where a text has `[img]`, and otherwise stay in their place."""
    if not isinstance(given.content, list):
        return given.content or ""
    places = sum(part.text.count("[img]") for part in given.content if isinstance(part, _Text))
    placed, opening, pieces = list[str](), list[str](), list[str]()
    for part in given.content:
        if isinstance(part, _Text):
            pieces.append(part.text)
        else:
            (placed if len(placed) < places else pieces or opening).append(f"[img-{len(media)}]")
            media.append((part.source.data or part.source.url).rpartition(",")[2])
    text = "".join(opening) + "\n\n".join(pieces)
    around = text.split("[img]", len(placed))
    return "".join(piece + tag for piece, tag in zip(around, [*placed, ""], strict=True))


def _call(call: _Call, number: int, field: str) -> Json:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=Json)
        except (msgspec.DecodeError, RecursionError):
            reason = f"has a call of {call.function.name!r} whose arguments are not a JSON object."
            raise refuse(field, reason) from None
    function = {"index": number, "name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "function": function}
