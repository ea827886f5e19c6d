"""Refuses the schemas and grammars that would keep the engine busy before its first token.

llama.cpp builds a referenced schema once, but again for each `allOf` that merges it, and it follows
alternatives through references. It writes every counted repetition out.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from stoker.engine.protocol import Json
from stoker.inference import limits
from stoker.inference.errors import over_limit
from stoker.units import format_bytes

_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_VALUES = ("items", "prefixItems", "additionalProperties")
_COUNTED = (("minItems", "maxItems"), ("minLength", "maxLength"))
_BRACES = re.compile(r"\{ *(\d{0,18}) *(?:, *(\d{0,18}) *)?\}")
_MOST_WRITTEN_OUT = 2000
"""llama.cpp takes a larger maximum for none."""


class _Visit(NamedTuple):
    node: object
    depth: int = 1
    is_built: bool = True
    """False where only its alternatives are followed."""
    within: str = ""
    """The keyword that combines it with others, `allOf` before all."""
    through: tuple[str, ...] = ()
    """The references that were followed to it."""


def check_cost(schemas: Iterable[object], grammar: str | None = None) -> None:
    """The limits are for all the schemas of a request together."""
    cost = _Cost()
    if grammar:
        if len(grammar) > limits.GRAMMAR_BYTES:
            raise over_limit("`grammar`", format_bytes(limits.GRAMMAR_BYTES), "Shorten it.")
        cost.add_pattern(grammar)
    for schema in schemas:
        cost.add_schema(schema)


class _Cost:
    def __init__(self) -> None:
        self._parts = self._repetitions = 0

    def add_schema(self, root: object) -> None:
        pending, built = [_Visit(root)], set[str]()
        while pending:
            visit = pending.pop()
            if not isinstance(node := visit.node, dict):
                continue
            if visit.depth > limits.SCHEMA_DEPTH:
                raise over_limit("A JSON schema", f"{limits.SCHEMA_DEPTH} levels", "Flatten it.")
            if isinstance(reference := node.get("$ref"), str):
                self._add_parts(1 + reference.count("/") // 4)
                pending += _followed(visit, reference, root, built)
            for key in _ALTERNATIVES:
                within = "allOf" if visit.within == "allOf" else key
                pending += self._below(visit, _listed(node.get(key)), within)
            if visit.is_built:
                pending += self._below(visit, self._build(node), "")

    def add_pattern(self, text: str) -> None:
        for braces in _BRACES.finditer(text):
            self._add_repetitions(int(braces[1] or 0), int(braces[2] or 0))

    def _build(self, node: Json) -> list[object]:
        """Returns the schemas of its values."""
        for least, most in _COUNTED:
            if least in node or most in node:
                self._add_repetitions(node.get(least), node.get(most))
        if isinstance(pattern := node.get("pattern"), str):
            self._add_parts(len(pattern) // 20)
            self.add_pattern(pattern)
        self._add_parts(len(_listed(node.get("enum"))))
        values = [each for key in _VALUES if key in node for each in _listed(node[key])]
        if isinstance(properties := node.get("properties"), dict):
            self._add_optional(properties, _listed(node.get("required")))
            values += properties.values()
        return values

    def _below(self, visit: _Visit, nodes: list[object], within: str) -> list[_Visit]:
        if not nodes:
            return []
        copies = _copies(_at(visit.node, "type"))
        self._add_parts(len(nodes) * copies)
        depth, is_built, through = visit.depth + 1, visit.is_built, visit.through
        return [_Visit(node, depth, is_built, within, through) for node in nodes] * copies

    def _add_optional(self, properties: Json, required: list[object]) -> None:
        self._add_parts(len(required) // 10)
        count = len(properties.keys() - {name for name in required if isinstance(name, str)})
        if count > limits.OPTIONAL_PROPERTIES:
            limit = f"{limits.OPTIONAL_PROPERTIES} optional properties in one object"
            raise over_limit("A JSON schema", limit, "Require them, or group them.")
        self._add_parts(count**2 // 10)  # Any of them may come first.

    def _add_parts(self, count: int) -> None:
        self._parts += count
        if self._parts > limits.SCHEMA_PARTS:
            limit = f"{limits.SCHEMA_PARTS:,} parts, once references and alternatives are expanded"
            raise over_limit("The request's JSON schema", limit, "Simplify it.")

    def _add_repetitions(self, least: object, most: object) -> None:
        counts = [most] if isinstance(most, int) and most <= _MOST_WRITTEN_OUT else []
        self._repetitions += max([1, *counts, least if isinstance(least, int) else 0])
        if self._repetitions > limits.REPETITIONS:
            limit = f"{limits.REPETITIONS:,} repetitions in all"
            raise over_limit("The request's schema or grammar", limit, "Lower its counts.")


def _followed(visit: _Visit, reference: str, root: object, built: set[str]) -> list[_Visit]:
    if reference in visit.through:
        return []
    target, through = _at(root, *reference.split("/")[1:]), (*visit.through, reference)
    if visit.within == "allOf":
        return [visit._replace(node=target, depth=visit.depth + 1, through=through)]
    if reference not in built:
        built.add(reference)
        return [_Visit(target, through=(reference,))]
    return [_Visit(target, visit.depth + 1, False, visit.within, through)] if visit.within else []


def _copies(types: object) -> int:
    """The engine builds a schema once for each of its types."""
    if not isinstance(types, list):
        return 1
    if not all(isinstance(name, str) for name in types):
        return 1  # No engine gets to see it.
    return len(types) - len(set(types)) + 1


def _at(value: object, *path: str) -> object:
    for step in path:
        if isinstance(value, list) and (index := re.match(r"\s*\+?([0-9]{1,18})", step)):
            value = value[int(index[1])] if int(index[1]) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
