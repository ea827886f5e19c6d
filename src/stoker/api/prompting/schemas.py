"""A JSON schema that means the same to every engine on the native route.

There an engine built with llguidance, as the embedded one is, drops in silence the whole of a
schema that it cannot compile, and lets the model add keys. Other engines, and Ollama, do neither.
"""

import re
from collections.abc import Iterator

import msgspec

from stoker.api.chat_body import schema_format
from stoker.runtime.instance import Instance, Json

_ANY_CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
_LENIENT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
# Look-arounds, back-references and word boundaries, which no grammar can express.
_BEYOND_GRAMMARS = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")
_BY_NAME = ("properties", "$defs", "definitions")
_COMBINED = ("anyOf", "oneOf", "allOf")
_NESTED = (*_COMBINED, "items", "prefixItems", "additionalProperties")


async def held_to_schema(instance: Instance, request: Json) -> Json:
    """A native request whose `json_schema`, if it has one, holds. An invalid one is refused."""
    if not (schema := request.get("json_schema")):
        return request
    await instance.call("/apply-template", _ANY_CHAT | {"response_format": schema_format(schema)})
    return request | {"json_schema": _portable(schema)}


def _portable(schema: Json) -> Json:
    schema = msgspec.json.decode(msgspec.json.encode(schema), type=Json)
    nodes = list(_nodes(schema))
    for node in nodes:
        if _BEYOND_GRAMMARS.search(str(node.get("pattern", ""))):
            del node["pattern"]
    if not any(map(_merges_objects, nodes)):
        for node in nodes:
            named, required = node.get("properties"), node.get("required", [])
            is_listed = isinstance(named, dict) and isinstance(required, list)
            if is_listed and all(str(name) in node["properties"] for name in required):
                node.setdefault("additionalProperties", False)
    return schema | _LENIENT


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
