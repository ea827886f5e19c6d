"""Go's built-in functions: printing, encodings, comparisons and indexing.

`and` and `or` short-circuit, so they are in `program`.
"""

import base64
import json
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stoker.templates.go import limits
from stoker.templates.go.limits import PRINTF_VERBS, ActionError, bounded_join
from stoker.templates.go.values import (
    Byte,
    Bytes,
    Composite,
    Map,
    Slice,
    Struct,
    Verb,
    from_bytes,
    is_integer,
    rejoin_bytes,
    scalar,
    shortest,
    to_bytes,
    type_name,
)

_PLAIN = Verb()
_WIDEST = 1_000_000
_INDEX = r"(?:\[([^\]%]{0,20})\])?"
_DIRECTIVE = re.compile(
    rf"%([-+# 0]*){_INDEX}(\*|[0-9]{{0,7}})(?:(\.){_INDEX}(\*|[0-9]{{0,7}}))?{_INDEX}(.?)", re.S
)

_JSON_STRING = json.JSONEncoder(ensure_ascii=False).encode
_JSON_UNSAFE = {ord(found): f"\\u{ord(found):04x}" for found in "<>&\u2028\u2029"}
_JSON_UNSAFE |= dict.fromkeys(range(0xDC80, 0xDD00), "\\ufffd")
_HTML = str.maketrans(
    {"\0": "\ufffd", '"': "&#34;", "'": "&#39;", "&": "&amp;", "<": "&lt;", ">": "&gt;"}
)

Functions = Mapping[str, Callable[..., Any]]


def action_text(value: Any) -> str:
    """Returns what `{{ value }}` writes."""
    if value is None:
        return "<no value>"
    text = _formatted(value, _PLAIN)
    return text.removeprefix("&") if isinstance(value, Struct) and value.by_pointer else text


def sprint(*values: Any) -> str:
    def parts() -> Iterator[str]:
        for index, value in enumerate(values):
            if index and not isinstance(value, str) and not isinstance(values[index - 1], str):
                yield " "
            yield _formatted(value, _PLAIN)

    return rejoin_bytes(bounded_join(parts()))


def to_json(value: Any) -> str:
    if isinstance(value, str):
        return _JSON_STRING(value).translate(_JSON_UNSAFE)
    if isinstance(value, float):
        return shortest(value, range(-6, 21)).replace("e-0", "e-")
    if isinstance(value, Composite):
        return _composite_json(value)
    return "" if isinstance(value, complex) else json.dumps(value)


def json_object(pairs: Iterable[tuple[str, Any]]) -> str:
    return "{" + ",".join(f"{to_json(key)}:{to_json(value)}" for key, value in pairs) + "}"


def _sprintln(*values: Any) -> str:
    return bounded_join((_formatted(value, _PLAIN) for value in values), " ") + "\n"


def _sprintf(pattern: Any, *values: Any) -> str:
    if not isinstance(pattern, str):
        raise ActionError(f"the format must be a string, not {type_name(pattern)}")
    return rejoin_bytes(bounded_join(_Printf(values).parts(pattern)))


class _Printf:
    """One call of printf. Go writes a mistake in the format into the text, as `%!d(MISSING)`."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self._next = 0
        self._reordered = self._bad_index = False

    def parts(self, pattern: str) -> Iterator[str]:
        position = 0
        for count, match in enumerate(_DIRECTIVE.finditer(pattern)):
            if count == PRINTF_VERBS:
                raise ActionError(f"the format has more than {PRINTF_VERBS:,} verbs; use print")
            yield pattern[position : match.start()]
            yield from self._directive(match)
            position = match.end()
        yield pattern[position:]
        if not self._reordered and (extra := self._values[self._next :]):
            yield f"%!(EXTRA {bounded_join((_typed(value, _PLAIN) for value in extra), ', ')})"

    def _directive(self, match: re.Match[str]) -> Iterator[str]:
        flags, width_at, width_text, dot, precision_at, precision_text, at, letter = match.groups()
        self._bad_index = False
        width, precision = self._number(width_at, width_text), None
        if width is None:
            yield "%!(BADWIDTH)"
        elif width < 0:
            flags += "-"
        if dot:
            precision = self._number(precision_at, precision_text)
            if precision is None or precision < 0:
                precision = None
                yield "%!(BADPREC)"
        self._seek(at)
        if letter in ("", "%"):
            yield letter or "%!(NOVERB)"
        elif self._bad_index or self._next >= len(self._values):
            yield f"%!{letter}({'BADINDEX' if self._bad_index else 'MISSING'})"
        else:
            named = letter == "v" and "+" in flags
            flags = flags.replace("+", "") if named else flags
            yield _argument(self._take(), Verb(letter, flags, abs(width or 0), precision, named))

    def _seek(self, index: str | None) -> None:
        if index is None:
            return
        self._reordered = True
        if index.isascii() and index.isdigit() and 1 <= int(index) <= len(self._values):
            self._next = int(index) - 1
        else:
            self._bad_index = True

    def _take(self) -> Any:
        self._next += 1
        return self._values[self._next - 1] if self._next <= len(self._values) else None

    def _number(self, index: str | None, text: str) -> int | None:
        self._seek(index)
        number = self._take() if text == "*" else int(text or 0)
        return number if is_integer(number) and abs(number) <= _WIDEST else None


def _argument(value: Any, verb: Verb) -> str:
    if verb.letter == "T":
        return verb.pad(type_name(value))
    if value is None:
        return verb.pad("<nil>") if verb.letter == "v" else f"%!{verb.letter}(<nil>)"
    return _formatted(value, verb)


def _typed(value: Any, verb: Verb) -> str:
    return "<nil>" if value is None else f"{type_name(value)}={_formatted(value, verb)}"


def _formatted(value: Any, verb: Verb) -> str:
    if verb is _PLAIN and type(value) in (str, int):
        return str(value)
    if value is None:
        return "<nil>"
    if isinstance(value, Composite):
        return _composite(value, verb)
    text = scalar(value, verb)
    if text is None:
        return f"%!{verb.letter}({_typed(value, replace(verb, letter='v'))})"
    return text


def _composite(value: Composite, verb: Verb) -> str:
    if "String" in value.methods and verb.letter in "vsqxX":
        return _formatted(value.methods["String"](value), verb)
    if isinstance(value, Bytes) and verb.letter in "sqxX":
        return _formatted(from_bytes(bytes(value)), verb)
    if isinstance(value, Slice):
        return f"[{bounded_join((_formatted(item, verb) for item in value), ' ')}]"
    if isinstance(value, Map):
        pairs = (f"{_formatted(key, verb)}:{_formatted(item, verb)}" for key, item in value.pairs())
        return f"map[{bounded_join(pairs, ' ')}]"
    if isinstance(value, Struct):
        named = verb.names_fields
        fields = (f"{name}:" * named + _formatted(v, verb) for name, v in value.fields.items())
        return "&" * value.by_pointer + "{" + bounded_join(fields, " ") + "}"
    # Go writes an address here, which differs from run to run.
    return f"<{value.type_name}>" if value else "<nil>"


def _composite_json(value: Composite) -> str:
    if "MarshalJSON" in value.methods:
        return str(value.methods["MarshalJSON"](value))
    if isinstance(value, Struct):
        return json_object(_json_fields(value))
    if not isinstance(value, Slice | Map) or value.nil:
        return "null"
    if isinstance(value, Bytes):
        return f'"{base64.b64encode(bytes(value)).decode()}"'
    if isinstance(value, Map):
        return json_object(value.pairs())
    return f"[{','.join(map(to_json, value))}]"


def _json_fields(struct: Struct) -> Iterator[tuple[str, Any]]:
    for field, value in struct.fields.items():
        name = struct.json_names.get(field, field)
        empty = value is None if name.endswith("??") else name.endswith("?") and not value
        if not empty:
            yield name.rstrip("?"), value


def _text(values: Iterable[Any]) -> str:
    return sprint(*(action_text(value) if value is None else value for value in values))


def _html(*values: Any) -> str:
    return _text(values).translate(_HTML)


def _js(*values: Any) -> str:
    text = _text(values)
    return text.translate({ord(found): _js_escape(found) for found in set(text)})


def _js_escape(found: str) -> str:
    if found in "\\'\"":
        return "\\" + found
    plain = found.isprintable() or re.match("[\x7f\udc80-\udcff]", found)
    return found if plain and found not in "<>&=" else f"\\u{ord(found):04X}"


def _urlquery(*values: Any) -> str:
    data = to_bytes(_text(values))
    limits.budget.get().check_length(len(data))
    return urllib.parse.quote_plus(data)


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
    "print": sprint,
    "println": _sprintln,
    "printf": _sprintf,
    "html": _html,
    "js": _js,
    "urlquery": _urlquery,
}
