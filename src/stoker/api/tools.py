"""Tool requests that the engine would answer in prose are enforced or refused."""

from typing import Literal

import msgspec

from stoker.api.errors import refuse
from stoker.api.fields import typed
from stoker.runtime.instance import Abilities, Json


class _Name(msgspec.Struct):
    name: str


class _Function(msgspec.Struct, tag="function"):
    function: _Name


class _Allowed(msgspec.Struct):
    tools: list[_Function]
    mode: Literal["auto", "required"] = "auto"


class _AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


_Choice = Literal["none", "auto", "required"] | _Function | _AllowedTools


def resolve_tool_choice(body: Json) -> Json:
    """The engine knows only none, auto and required, so a choice by name narrows the list."""
    tools = body.get("tools", [])
    names = [tool.function.name for tool in typed(tools, list[_Function], "tools")]
    choice = typed(body.get("tool_choice", "auto"), _Choice, "tool_choice")
    resolved = dict(body)
    if isinstance(choice, _Function):
        allowed, mode = [choice.function.name], "required"
        resolved["parallel_tool_calls"] = False
    elif isinstance(choice, _AllowedTools):
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        mode = choice.allowed_tools.mode
    else:
        allowed, mode = names, choice
    if unknown := [name for name in allowed if name not in names]:
        raise refuse("tool_choice", f"names {unknown[0]!r}, which is not in `tools`. Add it there.")
    if not allowed:
        if mode == "required":
            raise refuse("tool_choice", "requires a call, but there are no `tools`. Add one.")
        return {name: value for name, value in body.items() if name not in ("tools", "tool_choice")}
    resolved["tools"] = [tool for tool in tools if tool["function"]["name"] in allowed]
    resolved["tool_choice"] = mode
    return resolved


def require_tools(body: Json, abilities: Abilities, messages_field: str) -> None:
    if abilities.describes_tools:
        return
    advice = "Use a model that calls tools, or another template with --chat-template-file."
    if body.get("tools") and body["tool_choice"] != "none":
        raise refuse("tools", f"has no place in this model's chat template. {advice}")
    if not abilities.renders_tool_calls and any(m.get("tool_calls") for m in body["messages"]):
        raise refuse(
            messages_field, f"has tool calls, which this model's chat template omits. {advice}"
        )
