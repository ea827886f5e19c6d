"""Ollama's messages and tools as a template sees them.

The order of the fields matters, since a struct prints and encodes in it. A schema keeps only the
keywords that Ollama's types have; one of the wrong type counts as absent.
"""

import base64
import binascii
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from stoker.templates.go.functions import json_object, sprint, to_json
from stoker.templates.go.values import (
    Bytes,
    Composite,
    Map,
    Pairs,
    Slice,
    Struct,
    from_json,
    valid_utf8,
)

Json = Mapping[str, Any]

_TYPESCRIPT = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "array": "any[]",
    "object": "Record<string, any>",
    "null": "null",
}


def message_values(messages: Iterable[Json]) -> tuple[Slice, str]:
    """Returns the messages, and the text of all the system messages.

    Neighbours with the same role are merged into the first of them, unless they are tool results.
    """
    groups: list[tuple[Struct, list[str]]] = []
    system = []
    for message in messages:
        role, content = _text(message, "role").lower(), _text(message, "content")
        if role == "system":
            system.append(content)
        if role == "tool" or not groups or groups[-1][0].fields["Role"] != role:
            groups.append((_message(message, role), []))
        groups[-1][1].append(content)
    for value, contents in groups:
        value.fields["Content"] = "\n\n".join(contents)
    return _Messages([value for value, _ in groups] or None), "\n\n".join(system)


def tool_values(tools: Iterable[Json]) -> Slice:
    return _Tools([_tool(tool) for tool in tools] or None)


def typescript_type(value: Any) -> str:
    if not isinstance(value, _Property):
        return "any"
    choices = [typescript_type(choice) for choice in value.fields["AnyOf"]]
    names = choices or [_TYPESCRIPT.get(name, "any") for name in value.fields["Type"]]
    return " | ".join(names) or "any"


def _text(source: Json, key: str) -> str:
    value = source.get(key)
    return valid_utf8(value) if isinstance(value, str) else ""


def _object(value: Any) -> Json:
    return value if isinstance(value, Mapping) else {}


def _list(source: Json, key: str) -> Sequence[Any] | None:
    value = source.get(key)
    return value if isinstance(value, list | tuple) else None


class _Strings(Slice):
    type_name = "[]string"

    @classmethod
    def of(cls, items: Sequence[Any] | None) -> "_Strings":
        return cls(items and [valid_utf8(item) if isinstance(item, str) else "" for item in items])


class _Types(_Strings):
    type_name = "api.PropertyType"
    methods: ClassVar = {
        "String": lambda types: sprint(Slice(list(types))) if len(types) > 1 else "".join(types),
        "MarshalJSON": lambda types: to_json(
            types[0] if len(types) == 1 else Slice(None if types.nil else list(types))
        ),
    }


class _Property(Struct):
    type_name = "api.ToolProperty"
    methods: ClassVar = {"ToTypeScriptType": typescript_type}
    json_names: ClassVar = {
        "AnyOf": "anyOf?",
        "Type": "type?",
        "Items": "items??",
        "Description": "description?",
        "Enum": "enum?",
        "Properties": "properties?",
        "Required": "required?",
    }

    def __init__(self, schema: Json) -> None:
        choices, types, enum = _list(schema, "anyOf"), schema.get("type", ()), _list(schema, "enum")
        super().__init__(
            AnyOf=Slice(choices and [_Property(_object(choice)) for choice in choices]),
            Type=_Types.of((types or None) if isinstance(types, list | tuple) else [types]),
            Items=from_json(schema.get("items")),
            Description=_text(schema, "description"),
            Enum=Slice(None) if enum is None else from_json(enum),
            Properties=_NestedProperties(_properties(schema)),
            Required=_Strings.of(_list(schema, "required")),
        )


def _properties(schema: Json) -> dict[str, _Property] | None:
    found = schema.get("properties")
    if not isinstance(found, Mapping):
        return None
    return {valid_utf8(name): _Property(_object(value)) for name, value in found.items()}


class _Arguments(Map):
    type_name = "template.templateArgs"
    methods: ClassVar = {"String": lambda entries: json_object(entries.pairs())}


class _PropertyMap(Map):
    type_name = "map[string]api.ToolProperty"

    def missing(self) -> _Property:
        return _Property({})


class _Properties(_PropertyMap):
    type_name = "template.templateProperties"
    methods = _Arguments.methods


class _NestedProperties(Composite):
    """Unlike the outermost properties, these keep their order, and are not a map."""

    type_name = "*api.ToolPropertiesMap"
    methods: ClassVar = {
        "Len": lambda nested: len(nested.entries),
        "All": lambda nested: Pairs(nested.entries),
        "ToMap": lambda nested: _PropertyMap(None if nested.nil else nested.entries),
        "MarshalJSON": lambda nested: json_object(nested.entries.items()) if nested else "null",
    }

    def __init__(self, entries: Mapping[str, _Property] | None) -> None:
        self.nil = entries is None
        self.entries = entries or {}

    def __bool__(self) -> bool:
        return not self.nil


class _Parameters(Struct):
    type_name = "template.templateToolFunctionParameters"
    json_names: ClassVar = {
        "Type": "type",
        "Defs": "$defs??",
        "Items": "items??",
        "Required": "required?",
        "Properties": "properties",
    }


class _Function(Struct):
    type_name = "template.templateToolFunction"
    json_names: ClassVar = {
        "Name": "name",
        "Description": "description",
        "Parameters": "parameters",
    }


class _Tool(Struct):
    type_name = "template.templateTool"
    methods: ClassVar = {"String": to_json}
    json_names: ClassVar = {"Type": "type", "Items": "items??", "Function": "function"}


class _Tools(Slice):
    type_name = "template.templateTools"
    methods: ClassVar = {"String": to_json}


class _CalledFunction(Struct):
    type_name = "template.templateToolCallFunction"


class _Call(Struct):
    type_name = "template.templateToolCall"


class _Calls(Slice):
    type_name = "[]template.templateToolCall"


class _Message(Struct):
    type_name = "template.templateMessage"
    by_pointer = True


class _Messages(Slice):
    type_name = "[]*template.templateMessage"


def _tool(tool: Json) -> Struct:
    function = _object(tool.get("function"))
    schema = _object(function.get("parameters"))
    parameters = _Parameters(
        Type=_text(schema, "type"),
        Defs=from_json(schema.get("$defs")),
        Items=from_json(schema.get("items")),
        Required=_Strings.of(_list(schema, "required")),
        Properties=_Properties(_properties(schema)),
    )
    return _Tool(
        Type=_text(tool, "type"),
        Items=from_json(tool.get("items")),
        Function=_Function(
            Name=_text(function, "name"),
            Description=_text(function, "description"),
            Parameters=parameters,
        ),
    )


def _message(message: Json, role: str) -> Struct:
    images, calls = _list(message, "images"), _list(message, "tool_calls")
    return _Message(
        Role=role,
        Content="",
        Thinking=_text(message, "thinking"),
        Images=Slice(images and [_image(image) for image in images]),
        ToolCalls=_Calls([_call(_object(call)) for call in calls] if calls else None),
        ToolName=_text(message, "tool_name"),
        ToolCallID=_text(message, "tool_call_id"),
    )


def _image(encoded: Any) -> Bytes:
    try:
        return Bytes(base64.b64decode(encoded))
    except (binascii.Error, TypeError, ValueError):
        return Bytes(None)


def _call(call: Json) -> Struct:
    function = _object(call.get("function"))
    index, arguments = function.get("index"), function.get("arguments")
    entries = from_json(arguments).entries if isinstance(arguments, Mapping) else None
    return _Call(
        ID=_text(call, "id"),
        Function=_CalledFunction(
            Index=index if type(index) is int else 0,
            Name=_text(function, "name"),
            Arguments=_Arguments(entries),
        ),
    )
