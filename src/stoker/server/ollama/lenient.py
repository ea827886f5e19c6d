"""Reads a request's JSON as Go does, which Ollama's clients have come to rely on.

Field names match in any case, null means absent, and whatever follows the value is not read.
"""

import functools
import json
import math
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import inspect

from stoker.errors import InputError
from stoker.server.bodies import check_shape, read_payload

Body = TypeVar("Body", bound=msgspec.Struct)

_Layout = dict[str, "_Layout"]
"""A struct's field names, each with the layout of the structs that it holds."""


async def read_body(request: web.Request, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names at its top level that `kind` lacks."""
    return decode(await read_payload(request), kind)


def decode(data: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    if not data.strip():
        raise InputError("missing request body")
    check_shape(data)
    layout = _layout_of(kind)
    try:
        given = _parse(data)
        fields = _fold({} if given is None else given, layout)
        return msgspec.convert(fields, kind), [name for name in fields if name not in layout]
    except msgspec.ValidationError as error:
        raise InputError(f"The request is invalid: {str(error).replace('`$.', '`')}.") from None
    except ValueError as error:
        raise InputError(f"The request body is not valid JSON: {error}.") from None


def _parse(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        pass
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip()
    decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
    # JavaScript cuts strings between the halves of a surrogate pair; a half becomes U+FFFD.
    halves = json.dumps(decoder.raw_decode(text)[0], ensure_ascii=False)
    return json.loads(halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a number in range")
    return number


@functools.cache
def _layout_of(kind: type) -> _Layout:
    return _layout(inspect.type_info(kind))


def _layout(kind: inspect.Type) -> _Layout:
    if isinstance(kind, inspect.StructType):
        return {field.encode_name: _layout(field.type) for field in kind.fields}
    return _layout(kind.item_type) if isinstance(kind, inspect.CollectionType) else {}


def _fold(value: Any, layout: _Layout) -> Any:
    if layout and isinstance(value, list):
        return [_fold(item, layout) for item in value]
    if not layout or not isinstance(value, dict):
        return value
    folded = {}
    for name, item in value.items():
        if item is not None:
            known = name.lower() if name.lower() in layout else name
            folded[known] = _fold(item, layout.get(known, {}))
    return folded
