"""Puts the schemas of a request in the terms of the engine's route that it takes."""

import asyncio
from collections.abc import Iterator

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.chat_body import ResponseFormat, schema_format
from stoker.server.errors import ApiError, refuse
from stoker.server.fields import typed
from stoker.server.grammar_limits import check_grammars
from stoker.server.schemas.rewriting import Rewriter, Use

ORIGINAL = "original_schema"
"""The field that keeps a schema from before `for_chat_route`. The engine ignores it."""
_LENIENT = {"lenient": True, "coerce_one_of": True}
# llguidance has no bound on white space, so a model that dislikes the next value would never end.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BY_NAME = ("properties", "$defs", "definitions")
_COMBINED = ("anyOf", "oneOf", "allOf")
_NESTED = (*_COMBINED, "items", "prefixItems", "additionalProperties")


def asked_schema(body: Json) -> Json | None:
    """Of a chat's body or a native request."""
    wanted = typed(body.get("response_format"), ResponseFormat | None, "response_format")
    schema: Json | None = typed(body.get("json_schema"), Json | None, "json_schema")
    if wanted and wanted.type != "text":
        own = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        schema = own or schema or {"type": "object"}
    return schema and body.get(ORIGINAL, schema)


async def require_valid_schema(body: Json) -> None:
    """Only the reply's: what is odd in a tool's is passed over."""
    if ORIGINAL in body:
        raise refuse(ORIGINAL, "is stoker's own. Leave it out.")
    if schema := asked_schema(body):
        await asyncio.to_thread(_require_valid, schema)


async def for_chat_route(body: Json) -> Json:
    """The fields that take the place of the body's."""
    has_schemas = body.get("tools") or asked_schema(body)
    return await asyncio.to_thread(_for_chat_route, body) if has_schemas else {}


async def for_native_route(request: Json) -> Json:
    if request.get("grammar") or not (schema := asked_schema(request)):
        return request
    return request | {"json_schema": await asyncio.to_thread(_for_native_route, schema)}


def _require_valid(schema: Json) -> None:
    rewriter = Rewriter(Use.CHAT)
    rewriter.rewritten(schema)
    if rewriter.faults:
        raise ApiError(400, f"The JSON schema is invalid: {rewriter.faults[0]}. Correct it.")


def _for_chat_route(body: Json) -> Json:
    fields: Json = {}
    if tools := body.get("tools"):
        rewriter = Rewriter(Use.TOOL)
        fields["tools"] = [_rewritten_tool(tool, rewriter) for tool in tools]
        check_grammars(fields)
    if schema := asked_schema(body):
        held = _rewritten(schema, Use.CHAT)
        fields |= {"response_format": schema_format(held), ORIGINAL: schema}
        if "json_schema" in body:
            fields["json_schema"] = held
    return fields


def _rewritten_tool(tool: Json, rewriter: Rewriter) -> Json:
    if "parameters" not in (function := tool["function"]):
        return tool
    given = function["parameters"]
    parameters = rewriter.rewritten(given) if isinstance(given, dict) else {}
    return tool | {"function": function | {"parameters": parameters}}


def _rewritten(schema: Json, use: Use) -> Json:
    held = Rewriter(use).rewritten(schema)
    check_grammars({"json_schema": held})  # Its alternatives now repeat what stood beside them.
    return held or {"type": "object"}


def _for_native_route(schema: Json) -> Json:
    """An engine with llguidance, as the embedded one is, drops in silence the whole of a schema
    that it cannot compile, and lets the model add keys. Other engines, and Ollama, do neither.
    """
    schema = msgspec.json.decode(msgspec.json.encode(_rewritten(schema, Use.NATIVE)), type=Json)
    nodes = list(_nodes(schema))
    for node in nodes:
        if "properties" in node:
            node.setdefault("type", "object")
        if not isinstance(node.get("required", []), list):
            del node["required"]
    if not any(map(_merges_objects, nodes)):
        for node in nodes:
            named, required = node.get("properties"), node.get("required", [])
            is_listed = isinstance(named, dict) and isinstance(required, list)
            if is_listed and all(str(name) in node["properties"] for name in required):
                node.setdefault("additionalProperties", False)
    return schema | {"x-guidance": _LENIENT | _ONE_LINE}


def _nodes(schema: Json) -> Iterator[Json]:
    pending: list[object] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += (node.get(key) for key in _NESTED)
            pending += (list(node[k].values()) for k in _BY_NAME if isinstance(node.get(k), dict))


def _merges_objects(node: Json) -> bool:
    """Two objects that each forbid the other's keys would leave nothing to write."""
    if "properties" in node and node.keys() & {*_COMBINED, "$ref"}:
        return True
    return isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
