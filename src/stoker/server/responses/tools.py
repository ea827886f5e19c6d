"""Makes one flat list of functions of a Responses request's tools, and maps their calls back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from stoker.engine.protocol import Json
from stoker.inference.errors import typed
from stoker.inference.request import Tool, ToolChoice, ToolMode
from stoker.inference.tools import refuse_hosted_choice
from stoker.server.openai.tools import Grammar, custom_function, custom_input

SEARCH = "tool_search"
"""Where the client runs it, as Codex does, it is the only way to the tools that are held back."""
_DEFAULT_NAMESPACE = "functions"
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    SEARCH: "tool_search_call",
}


class _Tool(msgspec.Struct):
    type: str
    execution: str | None = None

    @property
    def is_hosted(self) -> bool:
        if self.type == SEARCH:
            return self.execution != "client"
        return self.type not in ("function", "custom", "namespace")


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    format: Grammar | None = None
    tools: list[Json] = []


class _Allowed(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


@dataclass(frozen=True)
class _Origin:
    name: str
    namespace: str | None = None
    type: str = "function"


class Toolbox:
    def __init__(self, ignore: Callable[[str], None]) -> None:
        self.ignore = ignore
        """Is told the name of what is passed over."""
        self.functions: list[Tool] = []
        self._origins: dict[str, _Origin] = {}
        self._flat_names: dict[tuple[str, str | None], str] = {}

    def add(self, given: list[Json], field: str, within: _Named | None = None) -> list[str]:
        """Returns the names that the model knows them by."""
        names: list[str] = []
        for fields, kind in zip(given, typed(given, list[_Tool], field), strict=True):
            if kind.is_hosted:
                self.ignore(f"tools.{kind.type}")
                continue
            tool = typed(
                {"name": SEARCH} | fields if kind.type == SEARCH else fields, _Named, field
            )
            if kind.type == "namespace":
                names += self.add(tool.tools, field, tool)
                continue
            if within and within.description and not names:  # Once is enough for the model.
                tool.description = f"{within.description}\n\n{tool.description or ''}".strip()
            origin = _Origin(tool.name, within.name if within else None, kind.type)
            names.append(self._offer(tool, origin))
        return names

    def flat_name(self, name: str, namespace: str | None = None) -> str:
        """Some clients drop a call's namespace, and an earlier call's tool may be gone."""
        known = self._flat_names.get((name, namespace))
        return known or self._flat_names.get((name, namespace or "")) or _joined(name, namespace)

    def choice(self, given: object) -> ToolChoice:
        choice = typed(given, ToolMode | Json, "tool_choice")
        if isinstance(choice, str):
            return ToolChoice(choice)
        if choice.get("type") != "allowed_tools":
            if not (names := self._chosen(choice)):
                raise refuse_hosted_choice(choice["type"])
            return ToolChoice("required", names)
        allowed = typed(choice, _Allowed, "tool_choice")
        return ToolChoice(allowed.mode, [n for tool in allowed.tools for n in self._chosen(tool)])

    def call_type(self, flat_name: str) -> str:
        return _CALL_TYPES[self._origin(flat_name).type]

    def call_item(self, flat_name: str, arguments: str) -> Json:
        origin = self._origin(flat_name)
        item: Json = {"type": _CALL_TYPES[origin.type]}
        if origin.type == SEARCH:
            return item | {"execution": "client", "arguments": _object(arguments)}
        item["name"] = origin.name
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.type == "custom":
            return item | {"input": custom_input(arguments)}
        return item | {"arguments": arguments}

    def _origin(self, flat_name: str) -> _Origin:
        return self._origins.get(flat_name) or _Origin(flat_name)

    def _offer(self, tool: _Named, origin: _Origin) -> str:
        if name := self._flat_names.get((origin.name, origin.namespace)):
            return name
        name = _joined(origin.name, origin.namespace)
        while name in self._origins:
            name += f"_{len(self._origins)}"
        self._origins[name] = origin
        self._flat_names[origin.name, origin.namespace] = name
        self._flat_names.setdefault((origin.name, ""), name)  # In whichever namespace.
        if origin.type != "custom":
            self.functions.append(Tool.complete(name, tool.description, tool.parameters))
            return name
        self.functions.append(custom_function(name, tool.description, tool.format))
        if tool.format and tool.format.definition:
            self.ignore("tools.format")
        return name

    def _chosen(self, given: Json) -> list[str]:
        kind = typed(given, _Tool, "tool_choice").type
        if kind in ("function", "custom"):
            tool = typed(given, _Named, "tool_choice")
            names = [self.flat_name(tool.name, tool.namespace)]
        elif kind == "namespace":
            namespace = typed(given, _Named, "tool_choice").name
            names = [name for name, o in self._origins.items() if o.namespace == namespace]
        else:
            names = [name for name, origin in self._origins.items() if origin.type == kind]
        return names


def _joined(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def _object(arguments: str) -> Json:
    try:
        return msgspec.json.decode(arguments, type=Json)
    except msgspec.DecodeError:  # Not begun yet, or cut short, which the item's status says.
        return {}
