"""Fits a chat to a Jinja template, which is tried out on the engine to see what it takes.

`arrange` puts the roles in an order that the template renders. It only joins a message to its
neighbour or gives it another role. Nothing moves forward, so the prompt before it stays cached.

Some templates leave a tool with `defer_loading` out of the system prompt, and write its definition
where a tool's result has a `tool_reference`. Some engines pass on neither, so `template_arguments`
and `without_references` do. Any other template shows all tools, and a reference is only a name.
"""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from msgspec import structs

from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Json
from stoker.inference.request import (
    SYSTEM_ROLES,
    Message,
    Part,
    TextPart,
    Tool,
    ToolCall,
    content_of,
)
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
    """Returns the messages in an order of roles that the template takes.

    A system message in the midst of a chat stays if the template renders it there. Otherwise it
    becomes a user's, or joins its neighbour. Two user messages in a row are joined if they must be.
    Each trial is made once for an instance, and a chat of plain turns needs none.
    """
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


def template_arguments(instance: Instance, tools: Sequence[Tool]) -> Json:
    """Returns what takes the place of the engine's own list of the tools, if one is deferred."""
    if not (instance.abilities.defers_tools and any(tool.is_deferred for tool in tools)):
        return {}
    return {"tools": list(map(_definition, tools))}


async def without_references(
    instance: Instance, messages: Sequence[Message], tools: Sequence[Tool]
) -> list[Message]:
    """Replaces each run of references by the text that the template has for it.

    A tool is defined only once, so that many references cannot multiply the prompt.
    """
    unseen = {tool.name: tool for tool in tools} if instance.abilities.defers_tools else {}

    async def written(message: Message) -> Message:
        parts: list[Part] = []
        for is_run, run in itertools.groupby(message.parts, lambda p: bool(p.referenced_tool)):
            if not is_run:
                parts += run
                continue
            names = [part.referenced_tool for part in run]
            text = await _revealed(instance, [unseen.pop(n) for n in names if n in unseen])
            parts.append(TextPart(text or "\n".join(names)))
        return structs.replace(message, content=content_of(parts))

    return [await written(m) if any(p.referenced_tool for p in m.parts) else m for m in messages]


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
    """Renders a marked message for each role. The prompt is empty if the template raises."""
    prompts = _trials.setdefault(instance, {})
    if roles not in prompts:
        body = {"messages": list(itertools.starmap(_trial_message, enumerate(roles)))}
        try:
            prompts[roles] = await instance.apply_template(body)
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


async def _revealed(instance: Instance, tools: Sequence[Tool]) -> str:
    """Renders a result with references and one with a mark, and returns what replaced the mark."""

    async def render(result: str | list[Json]) -> str:
        call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {}}}
        messages: list[Json] = [
            {"role": "user", "content": "Find."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result, "tool_call_id": "1"},
        ]
        arguments = {"messages": messages, "tools": list(map(_definition, tools))}
        body = {"messages": messages[:1], "chat_template_kwargs": arguments}
        return await instance.apply_template(body)

    if not tools:
        return ""
    before, _, after = (await render(_mark(0))).rpartition(_mark(0))
    prompt = await render([{"type": "tool_reference", "name": tool.name} for tool in tools])
    is_in_place = prompt.startswith(before) and prompt.endswith(after)
    return prompt.removeprefix(before).removesuffix(after) if is_in_place else ""


def _definition(tool: Tool) -> Json:
    """Returns the tool as an engine that knows `defer_loading` gives it to the template."""
    function = Tool(tool.name, tool.description or "", tool.parameters or {}).to_json()
    if tool.is_deferred:
        function["function"]["defer_loading"] = True
    return function
