"""Repairs a chat's messages, and adds those of the model's Modelfile."""

import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from stoker.engine.protocol import Json
from stoker.inference.request import (
    SYSTEM_ROLES,
    Attachment,
    ChatRequest,
    Message,
    Part,
    TextPart,
    ToolCall,
    content_of,
)
from stoker.models.model import ModelfileInstructions

# Claude Code opens its system prompt with this line, whose values differ in each conversation.
# It says nothing to a model, and would keep all that follows from matching the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")
# By type of part: the ability that it calls for, and its name to a model that lacks that.
_MEDIA_PARTS = {
    "image_url": ("vision", "an image"),
    "input_audio": ("audio", "a recording"),
    "file": ("file", "a file"),
    "input_video": ("video", "a video"),
    "video_url": ("video", "a video"),
}


def repaired(messages: list[Message]) -> list[Message]:
    """Lets Claude Code's conversations share the cache, and gives every tool call its arguments."""
    opening, rest = messages[:1], messages[1:]
    if opening and opening[0].role in SYSTEM_ROLES:
        opening = _without_billing_line(opening[0])
    is_claude_code = opening != messages[:1]
    if is_claude_code and [message.role for message in rest[:2]] == ["user", "system"]:
        # Version 2.1.358 lists its skills after the task: 2,000 tokens that rarely change. They
        # end with the date, so in the system prompt they would cost the tools that follow it.
        rest[:2] = structs.replace(rest[1], role="user"), rest[0]
    return [_with_arguments(message) for message in opening + rest]


def with_instructions(chat: ChatRequest, instructions: ModelfileInstructions) -> list[Message]:
    """Puts the model's system prompt, unless the chat has one, and its messages before the chat."""
    if chat.raw or chat.suffix:
        return chat.messages[-1:]
    has_own = chat.messages[0].role in SYSTEM_ROLES
    system = [Message("system", instructions.system)] if instructions.system and not has_own else []
    examples = [] if chat.context else list(map(_stored_message, instructions.messages))
    return [*system, *examples, *chat.messages]


def with_call_ids(messages: Iterable[Message]) -> list[Message]:
    """Gives ids to the calls and results that have none, since some Jinja templates need them.

    They come from the position: random ones would change the prompt's prefix on every turn.
    """
    linked, count, unanswered = [], 0, OrderedDict[str, str]()
    by_name = defaultdict[str, deque[str]](deque)
    for message in messages:
        if message.tool_calls:
            # Mistral's templates take only nine letters and digits.
            numbered = enumerate(message.tool_calls, count + 1)
            calls = [structs.replace(call, id=call.id or f"call{n:05}") for n, call in numbered]
            count += len(calls)
            unanswered = OrderedDict((call.id, call.name) for call in calls)
            by_name.clear()
            for call in calls:
                by_name[call.name].append(call.id)
            linked.append(structs.replace(message, tool_calls=calls))
        elif message.role == "tool" and unanswered:
            named = by_name[message.name]
            while named and named[0] not in unanswered:
                named.popleft()
            call_id = message.tool_call_id or (named[0] if named else next(iter(unanswered)))
            name = unanswered.pop(call_id, "")
            linked.append(structs.replace(message, tool_call_id=call_id, name=message.name or name))
        else:
            linked.append(message)
    return linked


def media_holders(messages: Iterable[Message]) -> list[Json]:
    """Returns every object of the messages in which the engine might look for a file."""
    holders = []
    for message in messages:
        parts = message.content if isinstance(message.content, list) else ()
        holders += [part.extra if isinstance(part, TextPart) else part.fields for part in parts]
        holders.append(message.extra)
    return list(filter(None, holders))


def media_of_tools(messages: list[Message]) -> set[str]:
    """Returns the abilities that the tools' results call for."""
    results = (part for message in messages if message.role == "tool" for part in message.parts)
    return {need[0] for part in results if (need := _need(part))}


def without_media_of_tools(messages: list[Message], missing: set[str]) -> list[Message]:
    """Tells the model of the results that it cannot see.

    An agent cannot take a result back, so a refusal would end its conversation for good.
    """

    def told(part: Part) -> Part:
        need = _need(part)
        return unseen(need[1]) if need and need[0] in missing else part

    return [
        structs.replace(message, content=list(map(told, message.content)))
        if message.role == "tool" and isinstance(message.content, list)
        else message
        for message in messages
    ]


def unseen(what: str) -> TextPart:
    """Returns the part that stands for what a tool gave and the model cannot take."""
    return TextPart(f"[The tool gave {what}, which you cannot see.]")


def _need(part: Part) -> tuple[str, str] | None:
    return _MEDIA_PARTS.get(part.type) if isinstance(part, Attachment) else None


def _without_billing_line(system: Message) -> list[Message]:
    content: str | list[Part]
    match system.content:
        case str(text) if _BILLING_LINE.match(text):
            content = _BILLING_LINE.sub("", text)
        case [TextPart(text), *rest] if _BILLING_LINE.match(text):
            text = _BILLING_LINE.sub("", text)
            content = [TextPart(text), *rest] if text else list(rest)
        case _:
            return [system]
    return [structs.replace(system, content=content)] if content else []


def _with_arguments(message: Message) -> Message:
    """Clients that gather a call from a stream leave its arguments empty if it has none."""
    if not message.tool_calls:
        return message
    calls = [
        structs.replace(call, arguments="{}")
        if isinstance(call.arguments, str) and call.arguments.strip() in ("", "null")
        else call
        for call in message.tool_calls
    ]
    return structs.replace(message, tool_calls=calls)


def _stored_message(given: Mapping[str, Any]) -> Message:
    """Reads one of a model's own messages, which are stored in Ollama's form."""
    images = [
        Attachment.image(f"data:image/png;base64,{each}") for each in given.get("images") or ()
    ]
    calls = [
        ToolCall(
            call.get("id") or f"call_{number}",
            call["function"]["name"],
            call["function"].get("arguments") or {},
        )
        for number, call in enumerate(given.get("tool_calls") or ())
    ]
    return Message(
        given["role"],
        content_of([*images, TextPart(given.get("content") or "")]),
        given.get("thinking") or "",
        calls,
        given.get("tool_call_id") or "",
        given.get("tool_name") or "",
    )
