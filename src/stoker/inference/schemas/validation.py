"""Finds where a value departs from a JSON schema, in bounded time."""

import datetime
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import UnknownType, best_match

from stoker.engine.protocol import Json
from stoker.inference.schemas.patterns import compiled
from stoker.inference.schemas.rewriting import resolved

_MOST_SECONDS = 5
_Keyword = Callable[[Any, Any, Any, Json], Iterable[ValidationError] | None]

_FORMATS = FormatChecker(("date", "email", "ipv4", "ipv6", "uuid"))


@_FORMATS.checks("date-time", ValueError)
def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or bool(datetime.datetime.fromisoformat(value.upper()))


def departure(value: object, schema: Json) -> str | None:
    """Names the keyword that fails and its place. Returns None if the value fits."""
    try:
        error = best_match(_Validation(schema).errors(value))
    except (TimeoutError, RecursionError):
        return "the schema is too involved to check"
    if error is None:
        return None
    keyword = error.validator or "false"
    return f"`{keyword}` does not hold at {error.json_path[:200]}: {error.message[:200]}"


class _Validation:
    """Runs jsonschema with its own checks for keywords that could take forever or fetch a file."""

    def __init__(self, schema: Json) -> None:
        self._root = _without_dialects(schema)
        self._deadline = time.thread_time() + _MOST_SECONDS

    def errors(self, value: object) -> Iterator[ValidationError]:
        keywords: dict[str, _Keyword] = {
            **Draft202012Validator.VALIDATORS,
            "$ref": self._reference,
            "$dynamicRef": self._reference,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "items": _items,
            "multipleOf": _multiple_of,
            "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
            "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
            "uniqueItems": _unique_items,
            # The library follows references and patterns by itself for these. The grammar writes
            # no key or item that the schema does not list.
            "unevaluatedProperties": lambda *_: None,
            "unevaluatedItems": lambda *_: None,
        }
        guarded = {name: self._guarded(check) for name, check in keywords.items()}
        kind = validators.extend(Draft202012Validator, guarded)  # type: ignore[no-untyped-call]
        yield from kind(self._root, format_checker=_FORMATS).iter_errors(value)

    def _guarded(self, check: _Keyword) -> _Keyword:
        def guarded(*arguments: Any) -> Iterator[ValidationError]:
            self._seconds_left()
            try:
                yield from check(*arguments) or ()
            except (TypeError, AttributeError, ValueError, ArithmeticError, UnknownType):
                return  # A keyword of the wrong shape, such as `required: true`, asks for nothing.

        return guarded

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(compiled(pattern).search(text, concurrent=True, timeout=self._seconds_left()))

    def _reference(self, validator: Any, reference: str, value: Any, _: Json) -> Iterator[Any]:
        if (target := resolved(self._root, reference)) is not None:
            yield from validator.descend(value, target)

    def _pattern(self, _validator: Any, pattern: str, value: Any, _: Json) -> Iterator[Any]:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, by: Json, value: Any, _: Json) -> Iterator[Any]:
        for name in value if isinstance(value, dict) else ():
            for pattern, schema in by.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value[name], schema, path=name)

    def _additional_properties(
        self, validator: Any, others: Json | bool, value: Any, schema: Json
    ) -> Iterator[Any]:
        named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for name in value if isinstance(value, dict) else ():
            if name in named or any(self._matches(pattern, name) for pattern in patterns):
                continue
            if others is False:
                yield ValidationError(f"{name!r} is not allowed")
            else:
                yield from validator.descend(value[name], others, path=name)


def _without_dialects(value: Any) -> Any:
    """Drops `$schema` and `$id`, at which the library would go on with a validator of its own."""
    if isinstance(value, list):
        return list(map(_without_dialects, value))
    if not isinstance(value, dict):
        return value
    kept = (k for k, v in value.items() if k not in ("$schema", "$id") or not isinstance(v, str))
    return {key: _without_dialects(value[key]) for key in kept}


def _items(validator: Any, items: Any, value: Any, schema: Json) -> Any:
    """Before 2020 a tuple was a list in `items`."""
    keyword = "prefixItems" if isinstance(items, list) else "items"
    return Draft202012Validator.VALIDATORS[keyword](validator, items, value, schema)


def _exclusive(keyword: str, inclusive: str) -> _Keyword:
    def check(validator: Any, bound: Any, value: Any, schema: Json) -> Any:
        """In draft 4 it was a switch on the other keyword."""
        if bound is False:
            return None
        bound = schema.get(inclusive) if bound is True else bound
        return Draft202012Validator.VALIDATORS[keyword](validator, bound, value, schema)

    return check


def _multiple_of(validator: Any, step: float, value: Any, _: Json) -> Iterator[ValidationError]:
    """Divides in decimals, since in floats 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(_validator: Any, is_unique: bool, value: Any, _: Json) -> Iterator[Any]:
    """Hashes the items, since the library's check is quadratic for objects."""
    if is_unique and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError("an item is there twice")


def _frozen(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return isinstance(value, bool), value  # In Python, true is equal to 1.
