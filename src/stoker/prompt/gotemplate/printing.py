"""Go's print, println and printf, and what an action writes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stoker.prompt.gotemplate.errors import ActionError
from stoker.prompt.gotemplate.limits import PRINTF_VERBS, joined
from stoker.prompt.gotemplate.scalars import Verb, scalar
from stoker.prompt.gotemplate.strings import from_bytes, mended
from stoker.prompt.gotemplate.values import (
    Bytes,
    Composite,
    Map,
    Slice,
    Struct,
    is_integer,
    type_name,
)

_PLAIN = Verb()
_WIDEST = 1_000_000
_INDEX = r"(?:\[([^\]%]{0,20})\])?"
_DIRECTIVE = re.compile(
    rf"%([-+# 0]*){_INDEX}(\*|[0-9]{{0,7}})(?:(\.){_INDEX}(\*|[0-9]{{0,7}}))?{_INDEX}(.?)", re.S
)


def shown(value: Any) -> str:
    """What `{{ value }}` writes."""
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

    return mended(joined(parts()))


def sprintln(*values: Any) -> str:
    return joined((_formatted(value, _PLAIN) for value in values), " ") + "\n"


def sprintf(pattern: Any, *values: Any) -> str:
    if not isinstance(pattern, str):
        raise ActionError(f"the format must be a string, not {type_name(pattern)}")
    return mended(joined(_Printf(values).parts(pattern)))


class _Printf:
    """A mistake in the pattern is not an error: Go writes it into the text, as `%!d(MISSING)`."""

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
            yield f"%!(EXTRA {joined((_typed(value, _PLAIN) for value in extra), ', ')})"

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
        return f"[{joined((_formatted(item, verb) for item in value), ' ')}]"
    if isinstance(value, Map):
        pairs = (f"{_formatted(key, verb)}:{_formatted(item, verb)}" for key, item in value.pairs())
        return f"map[{joined(pairs, ' ')}]"
    if isinstance(value, Struct):
        named = verb.names_fields
        fields = (f"{name}:" * named + _formatted(v, verb) for name, v in value.fields.items())
        return "&" * value.by_pointer + "{" + joined(fields, " ") + "}"
    # Where Go writes an address, which differs from run to run.
    return f"<{value.type_name}>" if value else "<nil>"
