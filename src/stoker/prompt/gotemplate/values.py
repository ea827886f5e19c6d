"""Go's values. `str`, `int`, `float`, `complex`, `bool` and `None` stand for themselves.

Python's truth is Go's for all of them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from stoker.prompt.gotemplate.strings import valid


class Byte(int):
    """What indexing a string gives."""


class Composite:
    __slots__ = ()
    type_name: ClassVar[str]
    methods: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}
    """None takes arguments. `String` decides how a value prints, `MarshalJSON` its JSON."""


class Slice(Composite):
    """A view, so that `slice $.Messages $i` in a loop copies nothing. `None` makes a nil one."""

    __slots__ = ("items", "nil", "span")
    type_name = "[]interface {}"

    def __init__(self, items: Sequence[Any] | None, span: range | None = None) -> None:
        self.nil = items is None
        self.items = items or ()
        self.span = range(len(self.items)) if span is None else span

    def __len__(self) -> int:
        return len(self.span)

    def __iter__(self) -> Iterator[Any]:
        return map(self.items.__getitem__, self.span)

    def __getitem__(self, index: int) -> Any:
        return self.items[self.span[index]]

    def part(self, start: int, stop: int) -> Self:
        return self if self.nil else type(self)(self.items, self.span[start:stop])


class Bytes(Slice):
    __slots__ = ()
    type_name = "[]uint8"


class Map(Composite):
    """Its keys are strings. `None` makes a nil one."""

    __slots__ = ("entries", "nil")
    type_name = "map[string]interface {}"

    def __init__(self, entries: Mapping[str, Any] | None) -> None:
        self.nil = entries is None
        self.entries = entries or {}

    def __len__(self) -> int:
        return len(self.entries)

    def missing(self) -> Any:
        """The value of an absent key."""
        return None

    def pairs(self) -> list[tuple[str, Any]]:
        return sorted(self.entries.items())


class Struct(Composite):
    __slots__ = ("fields",)
    json_names: ClassVar[Mapping[str, str]] = {}
    """By field, where they differ. With `?` it is left out when empty, with `??` when nil."""
    by_pointer: ClassVar[bool] = False

    def __init__(self, **fields: Any) -> None:
        self.fields = fields


class Pairs(Composite):
    """An iterator function. `range` with one variable takes its keys."""

    __slots__ = ("entries",)
    type_name = "iter.Seq2"

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = entries


_TYPE_NAMES = {
    type(None): "<nil>",
    bool: "bool",
    Byte: "uint8",
    int: "int",
    float: "float64",
    complex: "complex128",
    str: "string",
}


def type_name(value: Any) -> str:
    if isinstance(value, Struct) and value.by_pointer:
        return "*" + value.type_name
    return value.type_name if isinstance(value, Composite) else _TYPE_NAMES[type(value)]


def is_integer(value: Any) -> bool:
    return type(value) is int or type(value) is Byte


def from_json(value: Any) -> Any:
    """As Go decodes JSON into `any`, where every number is a float."""
    if isinstance(value, str):
        return valid(value)
    if isinstance(value, Mapping):
        return Map({valid(key): from_json(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return Slice([from_json(item) for item in value])
    return float(str(value)) if type(value) is int else value
