"""Reads a chat's tools as functions, and gives their calls back in the shape that they came in.

A custom tool takes free text, and a model knows it as a function of one string. The older
`functions` are function tools with room for one call.
"""

import contextlib
from typing import Literal

import msgspec

from stoker.engine.protocol import Json
from stoker.inference.call import Call
from stoker.inference.errors import typed
from stoker.inference.request import Tool, ToolCall, ToolChoice, ToolMode

_KEY = "input"
# A cut may fall inside an escape, of which a surrogate pair is the longest.
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


class Grammar(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class _Format(msgspec.Struct):
    grammar: Grammar | None = None


class _Custom(msgspec.Struct):
    name: str
    description: str | None = None
    format: _Format | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: object = None


class _Called(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(msgspec.Struct):
    function: _Called
    id: str | None = None


class _Name(msgspec.Struct):
    name: str


class _ChosenFunction(msgspec.Struct, tag="function"):
    tool: _Name = msgspec.field(name="function")


class _ChosenCustom(msgspec.Struct, tag="custom"):
    tool: _Name = msgspec.field(name="custom")


_Chosen = _ChosenFunction | _ChosenCustom


class AllowedTools(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def parse_tools(call: Call, body: Json) -> tuple[list[Tool], ToolChoice]:
    """Takes the fields of the older shape out of the body."""
    if body.keys().isdisjoint(("tools", "tool_choice", "functions", "function_call")):
        return [], ToolChoice("auto")
    if _is_older(body):
        body["parallel_tool_calls"] = False
    tools = [tool for given in body.get("tools", []) if (tool := _offered(call, given))]
    for older in typed(body.pop("functions", []), list[_Function], "functions"):
        parameters = typed(older.parameters, Json | None, "functions")
        tools.append(Tool.complete(older.name, older.description, parameters))
    chosen = typed(
        body.pop("function_call", "auto"), Literal["none", "auto"] | _Name, "function_call"
    )
    if "tool_choice" in body:
        return tools, _choice(body["tool_choice"])
    if isinstance(chosen, _Name):
        return tools, ToolChoice("required", [chosen.name])
    return tools, ToolChoice(chosen)


def parse_call(given: Json) -> ToolCall:
    """Reads a call of an earlier turn."""
    match given:
        case {"id": str(call_id), "custom": {"name": str(name), "input": str(text)}}:
            return ToolCall(call_id, name, custom_arguments(text))
    known = typed(given, _ToolCall, "messages")
    arguments = "" if known.function.arguments is None else known.function.arguments
    extra = _blanked(given, "name", "arguments")
    return ToolCall(known.id or "", known.function.name, arguments, extra)


def custom_function(name: str, description: str | None, grammar: Grammar | None) -> Tool:
    """The model is shown the grammar, but is not held to it."""
    about = "The tool's whole input, as plain text."
    if grammar and grammar.definition:
        about += f" It follows this {grammar.syntax} grammar:\n{grammar.definition}"
    properties = {_KEY: {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": [_KEY]}
    return Tool(name, description or "", parameters)


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({_KEY: text}).decode()


def custom_input(arguments: str) -> str:
    """Returns the text in a call's arguments, as far as it goes if the call was cut short."""
    closed = (arguments[: len(arguments) - cut] + '"}' for cut in range(_LONGEST_ESCAPE))
    for candidate in (arguments, arguments + "}", *closed):
        with contextlib.suppress(msgspec.DecodeError):
            given = msgspec.json.decode(candidate, type=Json)
            # Under a Go template nothing holds the model to the parameter's name.
            values = [given[_KEY]] if _KEY in given else list(given.values())
            return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
    return ""


class CallShapes:
    """Gives the calls of a reply the shape in which the request gave their tools."""

    def __init__(self, request: Json) -> None:
        """The request has passed `parse_tools`."""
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
            is_last = bool(choice.get("finish_reason"))
            if ready := self._ready(calls, choice.get("index", 0), is_last):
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


def _is_older(request: Json) -> bool:
    return bool(request.get("functions")) and not request.get("tools")


def _offered(call: Call, given: Json) -> Tool | None:
    kind = typed(given.get("type", "function"), str, "tools")
    if kind == "function":
        function = typed(given.get("function"), _Function, "tools")
        parameters = function.parameters if isinstance(function.parameters, dict) else {}
        has_parameters = "parameters" in given["function"]
        extra = _blanked({"type": kind} | given, "name", "description", "parameters")
        return Tool(
            function.name, function.description, parameters if has_parameters else None, extra
        )
    if kind != "custom":
        call.ignore(f"tools.{kind}")
        return None
    custom = typed(given.get("custom"), _Custom, "tools")
    if grammar := custom.format.grammar if custom.format else None:
        call.ignore("tools.format")
    return custom_function(custom.name, custom.description, grammar)


def _blanked(given: Json, *known: str) -> Json:
    """Returns the extras of a tool or a call, with None for its function's known fields.

    The keys keep their order, on which the fingerprint of a saved conversation depends.
    """
    function = {name: None if name in known else value for name, value in given["function"].items()}
    return given | {"function": function}


def _choice(given: object) -> ToolChoice:
    def name(tool: Json) -> str:
        return typed({"type": "function"} | tool, _Chosen, "tool_choice").tool.name

    choice = typed(given, ToolMode | Json, "tool_choice")
    if isinstance(choice, str):
        return ToolChoice(choice)
    if choice.get("type") != "allowed_tools":
        return ToolChoice("required", [name(choice)])
    allowed = typed(choice.get("allowed_tools"), AllowedTools, "tool_choice")
    return ToolChoice(allowed.mode, list(map(name, allowed.tools)))
