"""Repairs to a chat's messages that every dialect needs."""

import re
from collections import OrderedDict, defaultdict, deque

from stoker.scheduler.instance import Json
from stoker.server.chat_body import text_part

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


def repaired(messages: list[Json]) -> list[Json]:
    opening = messages[:1]
    if opening and opening[0].get("role") in ("system", "developer"):
        opening = _without_billing_line(opening[0])
    return [_with_arguments(each) for each in opening + messages[1:]]


def _without_billing_line(system: Json) -> list[Json]:
    match system.get("content"):
        case str(text) if _BILLING_LINE.match(text):
            content: str | list[object] = _BILLING_LINE.sub("", text)
        case [{"text": str(text)}, *rest] if _BILLING_LINE.match(text):
            text = _BILLING_LINE.sub("", text)
            content = [text_part(text), *rest] if text else rest
        case _:
            return [system]
    return [system | {"content": content}] if content else []


def _with_arguments(given: Json) -> Json:
    """Clients that gather a call from a stream leave its arguments empty if it has none."""
    if not isinstance(calls := given.get("tool_calls"), list):
        return given
    return given | {"tool_calls": list(map(_call_with_arguments, calls))}


def _call_with_arguments(call: object) -> object:
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        arguments = function.get("arguments")
        if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
            return call | {"function": function | {"arguments": "{}"}}
    return call


def unseen(what: str) -> Json:
    """The part that stands for what a tool gave and the model cannot take."""
    return text_part(f"[The tool gave {what}, which you cannot see.]")


def media_of_tools(messages: list[Json]) -> set[str]:
    """The abilities that the tools' results call for."""
    return {need[0] for each in messages for part in _result(each) if (need := _need(part))}


def without_media_of_tools(messages: list[Json], missing: set[str]) -> list[Json]:
    """An agent cannot take a result back, so a refusal would end its conversation for good."""

    def told(part: Json) -> Json:
        need = _need(part)
        return unseen(need[1]) if need and need[0] in missing else part

    return [
        each | {"content": list(map(told, parts))} if (parts := _result(each)) else each
        for each in messages
    ]


def _result(given: Json) -> list[Json]:
    content = given.get("content")
    return content if given.get("role") == "tool" and isinstance(content, list) else []


def _need(part: object) -> tuple[str, str] | None:
    return _MEDIA_PARTS.get(str(part.get("type"))) if isinstance(part, dict) else None


def link_calls(messages: list[Json]) -> None:
    """Gives ids to the calls and results that have none, since some Jinja templates need them.

    They come from the position: random ones would change the prompt's prefix on every turn.
    """
    count, unanswered = 0, OrderedDict[str, str]()
    by_name = defaultdict[object, deque[str]](deque)
    for item in messages:
        if calls := item.get("tool_calls"):
            unanswered.clear()
            by_name.clear()
            for call in calls:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral's take 9 alphanumerics.
                unanswered[call["id"]] = call["function"]["name"]
                by_name[call["function"]["name"]].append(call["id"])
        elif item["role"] == "tool" and unanswered:
            named = by_name[item.get("name")]
            while named and named[0] not in unanswered:
                named.popleft()
            item.setdefault("tool_call_id", named[0] if named else next(iter(unanswered)))
            if name := unanswered.pop(item["tool_call_id"], None):
                item.setdefault("name", name)
