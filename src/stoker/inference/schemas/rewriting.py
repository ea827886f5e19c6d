"""Rewrites a JSON schema so that the engines hold a reply to as much of it as they can.

llama.cpp fails on some valid schemas, and reads only one of the keywords that combine or refer.
The result has no keyword that an engine fails on, and the same meaning as far as possible.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any
from urllib.parse import unquote

import msgspec

from stoker.engine.protocol import Json
from stoker.inference.schemas.patterns import MOST_REPEATS, PatternError, for_grammar

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_COMBINED = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_NESTED = (*_COMBINED, "items", "prefixItems", "additionalProperties")
_COUNTS = (("minLength", "maxLength"), ("minItems", "maxItems"))
_BOUNDS = (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
_STRUCTURE = {"type", "properties", "required", "items", "additionalProperties"}
_DEFINED = re.compile(r"#/(\$defs|definitions)/([A-Za-z0-9_]+)")
_LONGEST_PATTERN_IN_A_PROMPT = 500
_MOST_MERGED = 64
_MOST_SECONDS = 2
"""The CPU time for the patterns of a request. Those that come later stay out of the grammar."""

_HOST = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-f]{1,4}"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMATS = {
    "email": rf"^[\w%+-]+(\.[\w%+-]+)*@({_HOST}\.)+[A-Za-z]{{2,}}$",
    "hostname": rf"^{_HOST}(\.{_HOST})*$",
    "ipv4": rf"^({_BYTE}\.){{3}}{_BYTE}$",
    "ipv6": rf"^(({_HEX}:){{7}}{_HEX}|({_HEX}(:{_HEX}){{0,6}})?::({_HEX}(:{_HEX}){{0,6}})?)$",
    "uri": r"^[a-z][a-z0-9+.-]*:[\w.~:/?#@!$&'()*+,;=%\[\]-]+$",
    "duration": r"^P(\d+W|(\d+[YMD]){1,3}(T(\d+(\.\d+)?[HMS]){1,3})?|T(\d+(\.\d+)?[HMS]){1,3})$",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
"""The formats that llama.cpp lacks. It has `date`, `time`, `date-time` and `uuid`."""
_WITHOUT_LOOK_AHEAD = {r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(\.\d+)?$"}
"""Without its look-ahead, Pydantic's pattern for a Decimal would allow a lone sign or nothing."""


class Purpose(Enum):
    """What a schema is rewritten for."""

    CHAT = auto()
    """A reply on the chat route, where every engine uses llama.cpp's own grammars."""
    NATIVE = auto()
    """A reply on the native route, where an engine may use llguidance."""
    TOOL = auto()
    """A tool's parameters, which are also in the prompt, and so change no more than they must."""


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_list(value: object, of: Callable[[object], bool] = lambda _: True) -> bool:
    return isinstance(value, list) and bool(value) and all(map(of, value))


_SHAPES: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in _TYPES or _is_list(value, _TYPES.__contains__),
    "enum": _is_list,
    "properties": lambda value: isinstance(value, dict),
    "additionalProperties": _is_schema,
    "items": lambda value: _is_schema(value) or value == [] or _is_list(value, _is_schema),
    "prefixItems": lambda value: value == [] or _is_list(value, _is_schema),
    **dict.fromkeys(("$ref", "pattern", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(_COMBINED, lambda value: _is_list(value, _is_schema)),
    **dict.fromkeys((name for pair in _COUNTS for name in pair), _is_count),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **{name: lambda value: isinstance(value, int | float) for _, name in _BOUNDS},
}


def resolved(root: Json, reference: str) -> Json | bool | None:
    """Returns what a `$ref` points at, if that is a schema in this document."""
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list) and re.fullmatch("[0-9]{1,9}", step):
            found = found[int(step)] if int(step) < len(found) else None
        else:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
    return found if isinstance(found, dict | bool) else None


class Rewriter:
    """Rewrites the schemas of one request, in one thread.

    Each node loses its invalid keywords, and gets references, bounds and a pattern that the engines
    take. What it refers to is rewritten afterwards, and put among the definitions.
    """

    def __init__(self, purpose: Purpose) -> None:
        self.faults: list[str] = []
        """What was left out for being invalid."""
        self._purpose = purpose
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._root: Json = {}
        self._places: dict[str, tuple[str, str]] = {}
        """By reference: the keyword and the name under which its target is now defined."""
        self._pending: list[str] = []

    def rewritten(self, schema: Json) -> Json:
        self._root, self._places = schema, {}
        whole, definitions = self._node(schema), dict[str, Json]()
        while self._pending:
            reference = self._pending.pop(0)
            keyword, name = self._places[reference]
            definitions.setdefault(keyword, {})[name] = self._node(resolved(schema, reference))
        if self._purpose is Purpose.TOOL:  # With those that nothing refers to, in their order.
            for keyword in _DEFINITIONS:
                if isinstance(schema.get(keyword), dict):
                    definitions[keyword] = schema[keyword] | definitions.get(keyword, {})
            return {k: None for k in schema if k in whole or k in definitions} | whole | definitions
        return whole | definitions

    def _node(self, given: object) -> Json:
        if not isinstance(given, dict):
            if not isinstance(given, bool):
                self.faults.append("`properties` holds something that is no schema")
            return {}
        node = {k: v for k, v in given.items() if k not in _DEFINITIONS and self._is_valid(k, v)}
        self._fix_reference(node)
        self._fix_bounds(node)
        self._fix_pattern(node)
        self._descend(node)
        return node if self._purpose is Purpose.TOOL else _combined(_with_required(node))

    def _is_valid(self, keyword: str, value: object) -> bool:
        if keyword in _SHAPES and not _SHAPES[keyword](value):
            if value is not None:
                self.faults.append(f"`{keyword}` cannot be {str(value)[:60]!r}")
            return False
        # Either would change how llguidance reads the rewritten schema.
        return self._purpose is Purpose.TOOL or keyword not in ("$schema", "$id")

    def _fix_reference(self, node: Json) -> None:
        if (reference := node.get("$ref")) is None:
            return
        if reference not in self._places:
            if resolved(self._root, reference) is None or self._loops(reference):
                self.faults.append(
                    f"`$ref` {reference[:200]!r} leads to no schema in this document"
                )
                del node["$ref"]
                return
            defined = _DEFINED.fullmatch(reference)
            moved = ("$defs", f"moved-{len(self._places)}-schema")
            self._places[reference] = (defined[1], defined[2]) if defined else moved
            self._pending.append(reference)
        node["$ref"] = "#/" + "/".join(self._places[reference])

    def _loops(self, reference: str) -> bool:
        """Says whether a reference leads back to itself before anything is written."""
        pending, seen = [reference], set[str]()
        while pending and reference not in seen and time.thread_time() < self._deadline:
            following = set(_leading_references(resolved(self._root, pending.pop()))) - seen
            pending += following
            seen |= following
        return reference in seen

    def _fix_bounds(self, node: Json) -> None:
        for inclusive, exclusive in _BOUNDS:
            is_draft_4 = isinstance(node.get(exclusive), bool)
            if is_draft_4 and node.pop(exclusive) and inclusive in node:
                node[exclusive] = node.pop(inclusive)
            for name in (inclusive, exclusive):
                if abs(node.get(name, 0)) >= 10**18:  # It would overflow.
                    del node[name]
        lowest = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
        if lowest > min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf)):
            self.faults.append("`minimum` is above `maximum`")
            for name in (*_BOUNDS[0], *_BOUNDS[1]):
                node.pop(name, None)
        for least, most in _COUNTS:
            if node.get(least, 0) > node.get(most, math.inf):
                self.faults.append(f"`{least}` is above `{most}`")
                del node[least]
            if node.get(least, 0) > MOST_REPEATS:
                node[least] = MOST_REPEATS
            # llama.cpp passes over a large one, unless it overflows or is just at the threshold.
            if node.get(most, 0) >= 2**31 or node.get(most) == MOST_REPEATS + 1:
                del node[most]

    def _fix_pattern(self, node: Json) -> None:
        if (
            self._purpose is not Purpose.TOOL
            and "pattern" not in node
            and node.get("format") in _FORMATS
        ):
            node["pattern"] = _FORMATS[node.pop("format")]
        if not (pattern := node.get("pattern")):
            return
        held, pattern = None, _WITHOUT_LOOK_AHEAD.get(pattern) or str(pattern)
        try:
            if time.thread_time() < self._deadline:
                lengths = node.get("minLength", 0), node.get("maxLength")
                held = for_grammar(pattern, lengths, escapes=self._purpose is not Purpose.NATIVE)
        except PatternError as error:
            self.faults.append(f"`pattern` {pattern[:200]!r} is unusable, since {error}")
        if self._purpose is Purpose.TOOL and (not held or len(held) > _LONGEST_PATTERN_IN_A_PROMPT):
            node["pattern"] = f"(?:{pattern})"  # The model reads it, and the engine passes it over.
        elif held:
            node["pattern"] = held
        elif self._purpose is Purpose.NATIVE and "(?" not in pattern.replace("(?:", ""):
            node["pattern"] = f"(?:{pattern})"  # Only llguidance reads this, escapes and all.
        else:
            del node["pattern"]

    def _descend(self, node: Json) -> None:
        if isinstance(node.get("items"), list) and self._purpose is not Purpose.TOOL:
            node["prefixItems"] = node.pop("items")
        if "prefixItems" in node and isinstance(node.get("items"), dict | bool):
            del node["items"]  # llama.cpp would take it for every item.
            node["maxItems"] = max(len(node["prefixItems"]), node.get("minItems", 0))
        if node.get("items") is False:
            node["maxItems"] = 0
        for keyword in ("items", "prefixItems", *_COMBINED):
            if isinstance(value := node.get(keyword), list):
                node[keyword] = [self._node(each) for each in value]
            elif keyword in node:
                node[keyword] = self._node(value)
        if isinstance(node.get("additionalProperties"), dict):
            node["additionalProperties"] = self._node(node["additionalProperties"])
        if "properties" in node:
            allowed = {k: v for k, v in node["properties"].items() if v is not False}
            node["properties"] = {name: self._node(each) for name, each in allowed.items()}


def for_llguidance(schema: Json) -> Json:
    """Returns a copy of a rewritten schema that llguidance reads as other engines do.

    llguidance, which the embedded engine has, drops in silence the whole of a schema that it
    cannot compile, and lets the model add keys.
    """
    schema = msgspec.json.decode(msgspec.json.encode(schema), type=Json)
    nodes = list(_nodes(schema))
    for node in nodes:
        if "properties" in node:
            node.setdefault("type", "object")
        elif node.keys() & {"items", "prefixItems"}:
            node.setdefault("type", "array")
        if not isinstance(node.get("required", []), list):
            del node["required"]
    if not any(map(_merges_objects, nodes)):
        for node in nodes:
            named, required = node.get("properties"), node.get("required", [])
            if isinstance(named, dict) and all(str(name) in named for name in required):
                node.setdefault("additionalProperties", False)
    return schema


def _leading_references(node: object) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("$ref"), str):
            yield node["$ref"]
        for keyword in _COMBINED:
            for each in node[keyword] if isinstance(node.get(keyword), list) else ():
                yield from _leading_references(each)


def _required(node: Json) -> list[str]:
    names = node.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _with_required(node: Json) -> Json:
    """Adds the required keys to `properties`, since llama.cpp writes no others."""
    named, others = node.get("properties", {}), node.get("additionalProperties", True)
    missing = [name for name in _required(node) if name not in named]
    is_object = "properties" in node or node.get("type") == "object"
    if not (missing and is_object and others is not False) or node.keys() & {*_COMBINED, "$ref"}:
        return node
    added: Json = dict.fromkeys(missing, {} if others is True else others)
    return (
        node | {"properties": named | added} | ({} if named else {"additionalProperties": others})
    )


def _combined(node: Json) -> Json:
    """Merges an `allOf` into its node, and the node's structure into each of its alternatives.

    llama.cpp reads nothing beside `anyOf` or `oneOf`, and merges little of an `allOf`.
    """
    members = node.get("allOf", ())
    is_plain = not any(member.keys() & {"$ref", "if", "not"} for member in members)
    if is_plain and 0 < len(members) <= _MOST_MERGED:
        node = {keyword: value for keyword, value in node.items() if keyword != "allOf"}
        for member in members:
            node = _merged(node, member)
        node = _with_required(node)
    elif "properties" in node and any("$ref" in member for member in members):
        own = {keyword: node[keyword] for keyword in node.keys() & _STRUCTURE}
        return {"allOf": [*members, own]}
    keyword = "oneOf" if "oneOf" in node else "anyOf"
    if not (0 < len(node.get(keyword, ())) <= _MOST_MERGED and node.keys() & _STRUCTURE):
        return node
    shared = {name: value for name, value in node.items() if name not in _COMBINED}
    return {
        "anyOf": [a if "$ref" in a else _with_required(_merged(a, shared)) for a in node[keyword]]
    }


def _merged(first: Json, second: Json) -> Json:
    """Where both have a keyword for a value, the first's holds and the other is for the check."""
    merged = second | first
    if "properties" in first and "properties" in second:
        own, other = first["properties"], second["properties"]
        both = {name: _merged(own[name], other[name]) for name in own.keys() & other.keys()}
        merged["properties"] = own | other | both
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*_required(first), *_required(second)]))
    return merged


def _nodes(schema: Json) -> Iterator[Json]:
    pending: list[object] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += (node.get(key) for key in _NESTED)
            by_name = map(node.get, ("properties", *_DEFINITIONS))
            pending += (list(each.values()) for each in by_name if isinstance(each, dict))


def _merges_objects(node: Json) -> bool:
    """Two objects that each forbid the other's keys would leave nothing to write."""
    if "properties" in node and node.keys() & {*_COMBINED, "$ref"}:
        return True
    return isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
