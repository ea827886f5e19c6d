"""Go's values, and how its fmt package writes a string, a number or a boolean.

`str`, `int`, `float`, `complex`, `bool` and `None` stand for themselves, and Python's truth is Go's
for every value. A Go string is bytes: here it has a surrogate for each byte that is not UTF-8.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar, Self

_SURROGATE = re.compile("[\ud800-\udfff]")
ESCAPES = dict(zip("abfnrtv\\", "\a\b\f\n\r\t\v\\", strict=True))
_ESCAPED = {character: "\\" + letter for letter, character in ESCAPES.items()}

_BASES = {"v": "d", "d": "d", "b": "b", "o": "o", "O": "o", "x": "x", "X": "X"}
_BASE_PREFIXES = {"b": "0b", "o": "0", "x": "0x", "X": "0X"}


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def rejoin_bytes(text: str) -> str:
    """Turns bytes that were sliced apart, and now stand together, back into characters."""
    return text if text.isascii() else from_bytes(to_bytes(text))


def valid_utf8(text: str) -> str:
    """Replaces whatever is not Unicode by U+FFFD, as Go's JSON does."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def character(code: int) -> str:
    return valid_utf8(chr(code)) if 0 <= code <= 0x10FFFF else "\ufffd"


def quoted(text: str, quote: str = '"', *, ascii_only: bool = False) -> str:
    """Returns the text as a literal in Go's source."""

    def escape(found: str) -> str:
        code = ord(found)
        if found == quote:
            return "\\" + quote
        if found in _ESCAPED:
            return _ESCAPED[found]
        if found.isprintable() and (found.isascii() or not ascii_only):
            return found
        if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code & 0xFF:02x}"
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return quote + text.translate({ord(found): escape(found) for found in set(text)}) + quote


class Byte(int):
    """The result of indexing a string."""


class Composite:
    """The base of every value that is not a scalar."""

    __slots__ = ()
    type_name: ClassVar[str]
    methods: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}
    """No method takes arguments. `String` decides how a value prints, `MarshalJSON` its JSON."""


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
    """A map with string keys. `None` makes a nil one."""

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
    """The fields' JSON keys. One that ends in `?` is omitted when empty, and in `??` when nil."""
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
    """Converts JSON as Go decodes it into `any`, where every number is a float."""
    if isinstance(value, str):
        return valid_utf8(value)
    if isinstance(value, Mapping):
        return Map({valid_utf8(key): from_json(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return Slice([from_json(item) for item in value])
    return float(str(value)) if type(value) is int else value


@dataclass(frozen=True)
class Verb:
    """One directive of a format, such as `%-8.2f`."""

    letter: str = "v"
    flags: str = ""
    width: int = 0
    precision: int | None = None
    names_fields: bool = False
    """Whether it is `%+v`, whose plus is not a flag."""

    @property
    def zeros(self) -> bool:
        return "0" in self.flags and "-" not in self.flags

    def pad(self, text: str) -> str:
        if "-" in self.flags:
            return text.ljust(self.width)
        return text.rjust(self.width, "0" if self.zeros else " ")

    def sign(self, negative: bool) -> str:
        return "-" if negative else "+" if "+" in self.flags else " " * (" " in self.flags)


def scalar(value: str | bool | int | float | complex, verb: Verb) -> str | None:
    """Formats the value, or returns None if the verb does not suit its type."""
    if isinstance(value, str):
        return _string(value, verb)
    if isinstance(value, bool):
        return verb.pad(str(value).lower()) if verb.letter in "tv" else None
    if isinstance(value, int):
        return _integer(value, verb) if verb.letter in _BASES else _rune(value, verb)
    if verb.letter not in "veEfFgGxX":
        return None
    if isinstance(value, float):
        return _float(value, verb)
    signed = replace(verb, letter=verb.letter.replace("v", "g"), flags=verb.flags + "+")
    return f"({_float(value.real, verb)}{_float(value.imag, signed)}i)"


def _string(text: str, verb: Verb) -> str | None:
    letter, sharp = verb.letter, "#" in verb.flags
    text = text[: verb.precision]
    if letter in "xX":
        data = to_bytes(text)[: verb.precision]
        prefix = "0x" if sharp and data else ""
        digits = data.hex(" ").replace(" ", " " + prefix) if " " in verb.flags else data.hex()
        return verb.pad(prefix + digits if letter == "x" else (prefix + digits).upper())
    if letter == "q" and sharp and "`" not in text and text.replace("\t", "").isprintable():
        return verb.pad(f"`{text}`")
    if letter == "q" or (letter == "v" and sharp):
        return verb.pad(quoted(text, ascii_only=letter == "q" and "+" in verb.flags))
    return verb.pad(text) if letter in "sv" else None


def _integer(value: int, verb: Verb) -> str:
    sign, digits = verb.sign(value < 0), format(abs(value), _BASES[verb.letter])
    if verb.precision == 0 and value == 0:
        return " " * verb.width
    if verb.precision is not None:
        digits = digits.zfill(verb.precision)
    elif verb.zeros:
        digits = digits.zfill(verb.width - len(sign))
    prefix = _BASE_PREFIXES.get(verb.letter, "") if "#" in verb.flags else ""
    if verb.letter == "O":
        prefix = "0o"
    elif prefix == "0" == digits[0]:
        prefix = ""
    return replace(verb, flags=verb.flags.replace("0", "")).pad(sign + prefix + digits)


def _rune(code: int, verb: Verb) -> str | None:
    text = character(code)
    if verb.letter == "c":
        return verb.pad(text)
    if verb.letter == "q":
        return verb.pad(quoted(text, "'", ascii_only="+" in verb.flags))
    if verb.letter == "U":
        shown = f" '{text}'" if "#" in verb.flags and text.isprintable() else ""
        return verb.pad(f"U+{code % 2**64:0{max(verb.precision or 0, 4)}X}{shown}")
    return None


def _float(value: float, verb: Verb) -> str:
    sign, size = verb.sign(math.copysign(1, value) < 0), abs(value)
    if math.isinf(size):
        return verb.pad((sign or "+") + "Inf")
    if verb.letter in "xX":
        digits = _hexadecimal(size, verb.precision)
    elif verb.letter in "vgG" and verb.precision is None:
        digits = shortest(size, range(-4, 6))
    else:
        precision = 6 if verb.precision is None else verb.precision
        sharp = "#" if "#" in verb.flags and verb.letter != "v" else ""
        digits = format(size, f"{sharp}.{precision}{verb.letter.lower().replace('v', 'g')}")
    if verb.zeros:
        digits = digits.zfill(verb.width - len(sign))
    return verb.pad(sign + (digits.upper() if verb.letter in "EGX" else digits))


def _hexadecimal(size: float, precision: int | None) -> str:
    if size and precision is not None and precision < 13:
        unit = Fraction(2) ** (math.frexp(size)[1] - 1 - 4 * precision)
        size = float(min(round(Fraction(size) / unit) * unit, Fraction(sys.float_info.max)))
    mantissa, exponent = size.hex().split("p")
    digits = mantissa.rstrip("0").ljust(len("0x1.") + (precision or 0), "0").rstrip(".")
    return f"{digits}p{int(exponent):+03}"


def shortest(value: float, plain_exponents: range) -> str:
    """Returns the fewest digits that read back as `value`."""
    number = Decimal(repr(value)).normalize()
    if number.adjusted() in plain_exponents:
        return f"{number:f}"
    return f"{number.scaleb(-number.adjusted()):f}e{number.adjusted():+03}"
