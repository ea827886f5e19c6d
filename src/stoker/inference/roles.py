"""Fits the order of a chat's roles to a Jinja template, which is tried out to see what it takes.

A message is only ever joined to its neighbour or given another role. Nothing moves forward in the
chat, so the prompt before it stays as it was cached.
"""

import itertools
from weakref import WeakKeyDictionary

from msgspec import structs

from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Json
from stoker.inference.request import SYSTEM_ROLES, Message, TextPart, ToolCall, content_of
from stoker.scheduler.instance import Instance

_CALL_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters and digits.
_CALLER = "caller"
_BEFORE = {
    "user": ("system", "user"),
    "assistant": ("system", "user", "assistant"),
    "tool": ("system", "user", _CALLER, "tool"),
}
_NEXT_TURN = {"user": "assistant", "assistant": "user", "tool": "assistant"}
_INPUT_ROLES = ("user", "tool")

_trials: WeakKeyDictionary[Instance, dict[tuple[str, ...], str]] = WeakKeyDictionary()


async def arrange(instance: Instance, messages: list[Message]) -> list[Message]:
    """Each trial is made once for an instance, and a chat of plain turns needs none."""
    arranged: list[Message] = []
    pending = _with_systems_joined(messages)[::-1]
    while pending:
        message = pending.pop()
        before = arranged[-1].role if arranged else ""
        before = "user" if before in SYSTEM_ROLES and len(arranged) > 1 else before
        if message.role in SYSTEM_ROLES and before in _BEFORE:
            if before == "assistant" and pending and pending[-1].role == "tool":
                pending.append(_joined(message, pending.pop(), keeps_first=False))
            elif await _takes(instance, before, "system"):
                arranged.append(message)
            elif before in _INPUT_ROLES and not await _takes(instance, before, "user"):
                arranged.append(_joined(arranged.pop(), message))
            else:
                arranged.append(structs.replace(message, role="user"))
        elif message.role == "user" == before and not await _takes(instance, "user", "user"):
            arranged.append(structs.replace(_joined(arranged.pop(), message), role="user"))
        else:
            arranged.append(message)
    return await _with_system_kept(instance, await _with_opening_user(instance, arranged))


async def _with_system_kept(instance: Instance, messages: list[Message]) -> list[Message]:
    """Mistral Nemo's template drops the system prompt unless a user message comes last."""
    roles = [message.role for message in messages]
    if roles[1:2] == ["user"] and roles[0] in SYSTEM_ROLES and roles[-1] == "tool":
        prompt = await _render(instance, _BEFORE["tool"])
        if prompt and _mark(0) not in prompt:
            return [_joined(messages[0], messages[1], keeps_first=False), *messages[2:]]
    return messages


async def _with_opening_user(instance: Instance, messages: list[Message]) -> list[Message]:
    """Adds an empty user message where the template insists on one."""
    roles = [message.role for message in messages]
    start = 1 if roles and roles[0] in SYSTEM_ROLES else 0
    if roles[start : start + 1] == ["user"]:
        return messages
    trial = ("system", "assistant", "user") if "user" in roles else ("system",)
    if _mark(0) in await _render(instance, trial):
        return messages
    return [*messages[:start], Message("user", ""), *messages[start:]]


async def _takes(instance: Instance, before: str, role: str) -> bool:
    """Says whether a message of `role` is rendered in its place, and all before it is kept.

    Qwen's templates, for one, forget the thinking of a tool loop when a user message follows it.
    """
    opening = _BEFORE[before]
    earlier = await _render(instance, opening)
    kept = [_mark(number) for number in range(len(opening)) if _mark(number) in earlier]
    following = _NEXT_TURN["user" if role == "user" else before]
    continued = (following, "user") if following == "assistant" else (following,)
    for ending in ((), continued):
        prompt = await _render(instance, (*opening, role, *ending))
        place = prompt.find(_mark(len(opening)))
        if place < 0 or not all(mark in prompt[:place] for mark in kept if not ending):
            return False
    return True


async def _render(instance: Instance, roles: tuple[str, ...]) -> str:
    """The prompt is empty if the template raises an exception."""
    prompts = _trials.setdefault(instance, {})
    if roles not in prompts:
        body = {"messages": list(itertools.starmap(_trial_message, enumerate(roles)))}
        try:
            prompts[roles] = (await instance.call("/apply-template", body))["prompt"]
        except EngineRefusalError:
            prompts[roles] = ""
    return prompts[roles]


def _mark(number: int) -> str:
    return f"mark{number}x"


def _trial_message(number: int, role: str) -> Json:
    if role == _CALLER:
        return Message("assistant", "", _mark(number), [ToolCall(_CALL_ID, "look", {})]).to_json()
    if role == "tool":
        return Message(role, _mark(number), tool_call_id=_CALL_ID, name="look").to_json()
    return Message(role, _mark(number)).to_json()


def _with_systems_joined(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role in SYSTEM_ROLES and message.role in SYSTEM_ROLES:
            joined.append(_joined(joined.pop(), message))
        else:
            joined.append(message)
    return joined


def _joined(first: Message, second: Message, keeps_first: bool = True) -> Message:
    """Returns one message with both contents, and the other fields of the first or the second."""
    ours, theirs = first.parts, second.parts
    if ours and theirs and isinstance(ours[-1], TextPart) and isinstance(theirs[0], TextPart):
        ours, theirs = [*ours[:-1], TextPart(f"{ours[-1].text}\n\n{theirs[0].text}")], theirs[1:]
    parts = ours + theirs
    content = parts if parts[1:] else content_of(parts)
    return structs.replace(first if keeps_first else second, content=content)
