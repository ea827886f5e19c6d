"""Fits the order of a chat's roles to a Jinja template, which is tried out to see what it takes.

A message is only ever joined to its neighbour or given another role. Nothing moves forward in the
chat, so the prompt before it stays as it was cached.
"""

import itertools
from weakref import WeakKeyDictionary

from stoker.inference.cutting import SYSTEM_ROLES
from stoker.scheduler.instance import EngineRefusalError, Instance, Json
from stoker.server.chat_body import text_part, tool_call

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


async def arrange(instance: Instance, messages: list[Json]) -> list[Json]:
    """Each trial is made once for an instance, and a chat of plain turns needs none."""
    arranged: list[Json] = []
    pending = _with_systems_joined(messages)[::-1]
    while pending:
        message = pending.pop()
        role = message.get("role")
        before = str(arranged[-1].get("role")) if arranged else ""
        before = "user" if before in SYSTEM_ROLES and len(arranged) > 1 else before
        if role in SYSTEM_ROLES and before in _BEFORE:
            following = pending[-1].get("role") if pending else None
            if before == "assistant" and following == "tool":
                pending.append(_joined(message, pending.pop(), keeps_first=False))
            elif await _takes(instance, before, "system"):
                arranged.append(message)
            elif before in _INPUT_ROLES and not await _takes(instance, before, "user"):
                arranged.append(_joined(arranged.pop(), message))
            else:
                arranged.append(message | {"role": "user"})
        elif role == "user" == before and not await _takes(instance, "user", "user"):
            arranged.append(_joined(arranged.pop(), message) | {"role": "user"})
        else:
            arranged.append(message)
    return await _with_system_kept(instance, await _with_opening_user(instance, arranged))


async def _with_system_kept(instance: Instance, messages: list[Json]) -> list[Json]:
    """Mistral Nemo's template drops the system prompt unless a user message comes last."""
    roles = [message.get("role") for message in messages]
    if roles[1:2] == ["user"] and roles[0] in SYSTEM_ROLES and roles[-1] == "tool":
        prompt = await _render(instance, _BEFORE["tool"])
        if prompt and _mark(0) not in prompt:
            return [_joined(messages[0], messages[1], keeps_first=False), *messages[2:]]
    return messages


async def _with_opening_user(instance: Instance, messages: list[Json]) -> list[Json]:
    """Adds an empty user message where the template insists on one."""
    roles = [message.get("role") for message in messages]
    start = 1 if roles and roles[0] in SYSTEM_ROLES else 0
    if roles[start : start + 1] == ["user"]:
        return messages
    trial = ("system", "assistant", "user") if "user" in roles else ("system",)
    if _mark(0) in await _render(instance, trial):
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


async def _takes(instance: Instance, before: str, role: str) -> bool:
    """Whether a message of `role` is rendered in its place, and all before it is kept.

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
        calls = [tool_call(_CALL_ID, "look", "{}")]
        thought = {"reasoning_content": _mark(number), "tool_calls": calls}
        return {"role": "assistant", "content": "", **thought}
    answered = {"tool_call_id": _CALL_ID, "name": "look"} if role == "tool" else {}
    return {"role": role, "content": _mark(number), **answered}


def _with_systems_joined(messages: list[Json]) -> list[Json]:
    joined: list[Json] = []
    for message in messages:
        if joined and all(each.get("role") in SYSTEM_ROLES for each in (joined[-1], message)):
            joined.append(_joined(joined.pop(), message))
        else:
            joined.append(message)
    return joined


def _joined(first: Json, second: Json, keeps_first: bool = True) -> Json:
    """One message with both contents, and the other fields of the first or of the second."""
    ours, theirs = _parts(first), _parts(second)
    if ours and theirs and _is_text(ours[-1]) and _is_text(theirs[0]):
        ours, theirs = (
            [*ours[:-1], text_part(f"{ours[-1]['text']}\n\n{theirs[0]['text']}")],
            theirs[1:],
        )
    parts = ours + theirs
    content = parts[0]["text"] if len(parts) == 1 and _is_text(parts[0]) else parts or ""
    return (first if keeps_first else second) | {"content": content}


def _parts(message: Json) -> list[Json]:
    if isinstance(content := message.get("content"), list):
        return content
    return [text_part(content)] if content else []


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
