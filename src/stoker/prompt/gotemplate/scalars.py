"""How Go's fmt writes a string, a number or a boolean under one verb."""

import math
import sys
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

from stoker.prompt.gotemplate.strings import character, quoted, to_bytes

_BASES = {"v": "d", "d": "d", "b": "b", "o": "o", "O": "o", "x": "x", "X": "X"}
_BASE_PREFIXES = {"b": "0b", "o": "0", "x": "0x", "X": "0X"}


@dataclass(frozen=True)
class Verb:
    letter: str = "v"
    flags: str = ""
    width: int = 0
    precision: int | None = None
    names_fields: bool = False
    """`%+v`, whose plus is not a flag."""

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
    """None if the verb does not suit the value."""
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
    """The fewest digits that read back as `value`."""
    number = Decimal(repr(value)).normalize()
    if number.adjusted() in plain_exponents:
        return f"{number:f}"
    return f"{number.scaleb(-number.adjusted()):f}e{number.adjusted():+03}"
