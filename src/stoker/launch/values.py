"""The types of the values that settings take, each with its way from text and back to it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from stoker.engine.info import RAM
from stoker.settings import parse_duration, parse_list, parse_switch

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
INT32 = 2**31 - 1
Layers = int | Literal["auto", "all"]


@dataclass(frozen=True)
class ValueType(Generic[T_co]):
    expected: str
    """What an error message asks for."""
    parse: Callable[[str], T_co]
    """Raises ValueError for text that is not such a value."""
    format: Callable[[Any], str] = str


@dataclass(frozen=True)
class TensorOverride:
    """The tensors whose names match `pattern` go to the engine's `buffer`."""

    pattern: re.Pattern[str]
    buffer: str

    @property
    def device(self) -> str:
        return (
            RAM if self.buffer.startswith("CPU") or self.buffer.endswith("_Host") else self.buffer
        )

    def __str__(self) -> str:
        return f"{self.pattern.pattern}={self.buffer}"


def whole(low: int, high: int = INT32, expected: str = "") -> ValueType[int]:
    """Returns a strict type: the engine itself would read `8k` as 8."""

    def parse(text: str) -> int:
        if not (re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()) and low <= int(text) <= high):
            raise ValueError(text)
        return int(text)

    return ValueType(expected or f"a whole number from {low} to {high}", parse)


def one_of(meanings: Mapping[str, T], expected: str) -> ValueType[T]:
    def parse(text: str) -> T:
        if (word := text.strip().lower()) not in meanings:
            raise ValueError(text)
        return meanings[word]

    return ValueType(expected, parse)


def keywords(*words: str) -> ValueType[str]:
    return one_of({word: word for word in words}, f"{', '.join(words[:-1])} or {words[-1]}")


def _number(text: str) -> float:
    if not re.fullmatch(r"(?i)[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", text.strip()):
        raise ValueError(text)
    return float(text)


def _format_number(number: float) -> str:
    return repr(number).removesuffix(".0")


def _shares(text: str) -> tuple[float, ...]:
    numbers = tuple(float(item) for item in re.split("[,/]+", text) if item)
    if not all(0 <= number <= INT32 for number in numbers):
        raise ValueError(text)
    return numbers


def _layers(text: str) -> Layers:
    match text.strip().lower():
        case "auto":
            return "auto"
        case "all":
            return "all"
    return whole(-INT32).parse(text)


def _mode(text: str) -> str:
    if text.strip().lower() in ("auto", "-1"):
        return "auto"
    return "on" if parse_switch(text) else "off"


def _reasoning(text: str) -> str:
    word = text.strip().lower()
    return word if word in (*REASONING_FORMATS, *REASONING_EFFORTS) else _mode(word)


def _override(text: str) -> TensorOverride:
    pattern, buffer = text.split("=", 1)
    try:
        return TensorOverride(re.compile(pattern), buffer)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(text) from error


REASONING_FORMATS = ("deepseek", "deepseek-legacy")
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

SWITCH: ValueType[bool] = ValueType("on or off", parse_switch)
"""As a flag it takes no value, and has other names for off."""
MODE: ValueType[str] = ValueType("on or off or auto", _mode)
REASONING: ValueType[str] = ValueType("on or off or auto", _reasoning)
DURATION = ValueType("seconds, a duration such as 1h30m, or -1 for ever", parse_duration)
TEXT: ValueType[str] = ValueType("text", str)
TEXTS: ValueType[tuple[str, ...]] = ValueType("text", lambda text: (text,), ",".join)
KEYWORD: ValueType[str] = ValueType("a keyword", lambda text: text.strip().lower())
"""Each engine lists the ones that it takes, and compares them in lower case."""
INTEGER = whole(-INT32)
NUMBER: ValueType[float] = ValueType("a number", _number, _format_number)
LAYERS: ValueType[Layers] = ValueType("a number, auto or all", _layers)
LIST: ValueType[tuple[str, ...]] = ValueType("names, separated by commas", parse_list, ",".join)
PER_GPU: ValueType[tuple[float, ...]] = ValueType(
    "a number for each GPU, separated by commas",
    _shares,
    lambda numbers: ",".join(map(_format_number, numbers)),
)
OVERRIDES: ValueType[tuple[TensorOverride, ...]] = ValueType(
    "REGEX=DEVICE, as in exps=CPU",
    lambda text: tuple(map(_override, parse_list(text))),
    lambda overrides: ",".join(map(str, overrides)),
)
