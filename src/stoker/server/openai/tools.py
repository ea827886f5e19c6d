"""A chat's custom tools and its older `functions` as function tools, and calls the way back."""

from typing import Literal

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.chat_body import function_tool, tool_call
from stoker.server.custom_tools import Grammar, custom_arguments, custom_function, custom_input
from stoker.server.fields import report_ignored, typed
from stoker.server.history import link_calls
from stoker.server.services import Call


class _Format(msgspec.Struct):
    grammar: Grammar | None = None


class _Custom(msgspec.Struct):
    name: str
    description: str | None = None
    format: _Format | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _OlderCall(msgspec.Struct):
    name: str
    arguments: str | None = None


class _OlderMessage(msgspec.Struct):
    role: str
    name: str | None = None
    tool_call_id: str | None = None
    function_call: _OlderCall | None = None


def translate_tools(call: Call, body: Json) -> None:
    tools = [function for tool in body.get("tools", []) if (function := _offered(call, tool))]
    for older in typed(body.pop("functions", []), list[_Function], "functions"):
        tools.append(function_tool(older.name, older.description, older.parameters))
    body["tools"] = tools
    if "tool_choice" in body:
        body["tool_choice"] = _choice(body["tool_choice"])
    if "function_call" in body:
        choice = typed(
            body.pop("function_call"), Literal["none", "auto"] | _Function, "function_call"
        )
        named = choice if isinstance(choice, str) else function_tool(choice.name, None, None)
        body.setdefault("tool_choice", named)
    if _is_older(call.body):
        body["parallel_tool_calls"] = False  # That shape has room for one call.
    body["messages"] = _with_newer_calls(list(map(_with_function_calls, body["messages"])))


def _is_older(request: Json) -> bool:
    return bool(request.get("functions")) and not request.get("tools")


def _offered(call: Call, tool: Json) -> Json | None:
    kind = typed(tool.get("type", "function"), str, "tools")
    if kind == "function":
        return {"type": kind} | tool
    if kind != "custom":
        report_ignored(call, f"tools.{kind}")
        return None
    custom = typed(tool.get("custom"), _Custom, "tools")
    if grammar := custom.format.grammar if custom.format else None:
        report_ignored(call, "tools.format")
    return custom_function(custom.name, custom.description, grammar)


def _choice(given: object) -> object:
    match given:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools), **rest}}:
            allowed = rest | {"tools": list(map(_choice, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return given


def _with_function_calls(message: Json) -> Json:
    def as_function(call: object) -> object:
        match call:
            case {"id": str(call_id), "custom": {"name": str(name), "input": str(text)}}:
                return tool_call(call_id, name, custom_arguments(text))
        return call

    calls = message.get("tool_calls")
    return (
        message | {"tool_calls": list(map(as_function, calls))}
        if isinstance(calls, list)
        else message
    )


def _with_newer_calls(messages: list[Json]) -> list[Json]:
    converted, older = [], []
    for given in messages:
        if not (given.get("function_call") or given.get("role") == "function"):
            converted.append(given)
            continue
        read = typed(given, _OlderMessage, "messages")
        message = {key: given[key] for key in given if key not in ("function_call", "tool_calls")}
        if made := read.function_call:
            message["tool_calls"] = [tool_call("", made.name, made.arguments or "")]
        else:
            message |= {"role": "tool", "content": given.get("content") or ""}
        converted.append(message)
        older.append(message)
    link_calls(older)
    return converted


class CallShapes:
    """Gives the calls of a reply the shape in which the request gave their tools."""

    def __init__(self, request: Json) -> None:
        """The request has passed `translate_tools`."""
        tools = request.get("tools", [])
        self._is_older = _is_older(request)
        self._custom = {tool["custom"]["name"] for tool in tools if tool.get("type") == "custom"}
        self._unfinished: dict[int, Json] = {}
        """By choice, the custom call that is being written. It is sent once it is whole."""

    def restore(self, choice: Json) -> None:
        if not (self._is_older or self._custom):
            return
        said = choice["message"] if "message" in choice else choice["delta"]
        calls = said.pop("tool_calls", None) or []
        if not self._is_older:
            if ready := self._ready(
                calls, choice.get("index", 0), bool(choice.get("finish_reason"))
            ):
                said["tool_calls"] = ready
            return
        if first := [call["function"] for call in calls if not call.get("index")]:
            said["function_call"] = first[0]
        if choice.get("finish_reason") == "tool_calls":
            choice["finish_reason"] = "function_call"

    def _ready(self, calls: list[Json], choice: int, is_last: bool) -> list[Json]:
        ready = []
        for call in calls:
            function = call.get("function", {})
            if name := function.get("name"):
                ready += self._finish(choice)
            if name in self._custom:
                self._unfinished[choice] = call | {"function": {"arguments": ""} | function}
            elif choice in self._unfinished:
                self._unfinished[choice]["function"]["arguments"] += function.get("arguments", "")
            else:
                ready.append(call)
        return ready + self._finish(choice) if is_last else ready

    def _finish(self, choice: int) -> list[Json]:
        if not (call := self._unfinished.pop(choice, None)):
            return []
        function = call.pop("function")
        custom = {"name": function["name"], "input": custom_input(function["arguments"])}
        return [call | {"type": "custom", "custom": custom}]
