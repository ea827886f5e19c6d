"""Go's built-in functions. `and` and `or` short-circuit, so the compiler has them."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker.prompt.gotemplate import escaping, printing
from stoker.prompt.gotemplate.errors import ActionError
from stoker.prompt.gotemplate.strings import from_bytes, to_bytes
from stoker.prompt.gotemplate.values import (
    Byte,
    Composite,
    Map,
    Slice,
    Struct,
    is_integer,
    type_name,
)

Functions = Mapping[str, Callable[..., Any]]


def _equal(first: Any, second: Any, *others: Any) -> bool:
    if others:
        return any(_equal(first, other) for other in (second, *others))
    if not isinstance(first, Composite) and type(first) is type(second):
        return bool(first == second)
    if first is None or second is None:
        return _is_nil(first) and _is_nil(second)
    if not (isinstance(first, Composite) and isinstance(second, Composite)):
        _check_compatible(first, second)
        return bool(first == second)
    if _is_nil(first) or _is_nil(second):
        return _is_nil(first) and _is_nil(second)
    if isinstance(second, Struct) and second.by_pointer:
        return first is second
    raise ActionError(f"non-comparable type {type_name(second)}")


def _is_nil(value: Any) -> bool:
    return value is None or getattr(value, "nil", False)


def _check_compatible(first: Any, second: Any) -> None:
    if type(first) is not type(second) and not (is_integer(first) and is_integer(second)):
        names = f"{type_name(first)} and {type_name(second)}"
        raise ActionError(f"incompatible types for comparison: {names}")


def _less(first: Any, second: Any) -> bool:
    for value in (first, second):
        if type(value) not in (int, float, str, Byte):
            raise ActionError(f"invalid type for comparison: {type_name(value)}")
    _check_compatible(first, second)
    return bool(to_bytes(first) < to_bytes(second) if isinstance(first, str) else first < second)


def _length(value: Any) -> int:
    if isinstance(value, Slice | Map):
        return len(value)
    if isinstance(value, str):
        return len(value if value.isascii() else to_bytes(value))
    raise ActionError(f"{type_name(value)} has no length")


def _position(index: Any, highest: int) -> int:
    if not is_integer(index):
        raise ActionError(f"an index must be an integer, not {type_name(index)}")
    if not 0 <= index <= highest:
        raise ActionError(f"index out of range: {index}")
    return int(index)


def _index(value: Any, *indexes: Any) -> Any:
    for index in indexes:
        if isinstance(value, Slice):
            value = value[_position(index, len(value) - 1)]
        elif isinstance(value, str):
            data = to_bytes(value)
            value = Byte(data[_position(index, len(data) - 1)])
        elif not isinstance(value, Map):
            raise ActionError(f"{type_name(value)} cannot be indexed")
        elif isinstance(index, str):
            value = value.entries[index] if index in value.entries else value.missing()
        else:
            raise ActionError(f"a key must be a string, not {type_name(index)}")
    return value


def _slice(value: Any, *indexes: Any) -> Any:
    if not isinstance(value, Slice | str):
        raise ActionError(f"{type_name(value)} cannot be sliced")
    if len(indexes) > (2 if isinstance(value, str) else 3):
        raise ActionError("too many indexes")
    size = _length(value)
    bounds = [_position(index, size) for index in indexes]
    if bounds != sorted(bounds):
        raise ActionError(f"the indexes {bounds} are out of order")
    start, stop, *_ = bounds + [0, size][len(bounds) :]
    if isinstance(value, str):
        return from_bytes(to_bytes(value)[start:stop])
    return value.part(start, stop)


def _call(function: Any, *_arguments: Any) -> Any:
    raise ActionError(f"{type_name(function)} is not a function")


BUILT_IN: Functions = {
    "eq": _equal,
    "ne": lambda first, second: not _equal(first, second),
    "lt": _less,
    "le": lambda first, second: not _less(second, first),
    "gt": lambda first, second: _less(second, first),
    "ge": lambda first, second: not _less(first, second),
    "not": lambda value: not value,
    "len": _length,
    "index": _index,
    "slice": _slice,
    "call": _call,
    "print": printing.sprint,
    "println": printing.sprintln,
    "printf": printing.sprintf,
    "html": escaping.html,
    "js": escaping.js,
    "urlquery": escaping.urlquery,
}
