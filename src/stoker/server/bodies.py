"""Reads a request's body within the limits, and decodes it as JSON for every dialect."""

import io
import itertools
import json
import math
import re

import msgspec
from aiohttp import web

from stoker.errors import InputError
from stoker.inference import limits
from stoker.units import MIB

_BODY = web.RequestKey("body", bytes)
# An opening bracket becomes 1 and a closing one -1, as signed bytes.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))
_STRING = re.compile(rb'"[^"]*"?')
_COUNTED = ((b",", limits.JSON_VALUES, "values"), (b":", limits.JSON_KEYS, "keys"))


async def read_payload(request: web.Request, limit: int = limits.BODY_BYTES) -> bytes:
    """Returns the body's bytes, and the same ones again to a handler that is retried.

    aiohttp's `request.read()` inflates a compressed body in steps as large as the limit, and so
    holds several times that before it refuses.
    """
    if _BODY not in request:
        request.content.set_read_chunk_size(MIB)
        body = io.BytesIO()
        async for chunk in request.content.iter_any():
            if body.tell() + len(chunk) > limit:
                raise web.HTTPRequestEntityTooLarge(limit)
            body.write(chunk)
        request[_BODY] = body.getvalue()
    return request[_BODY]


async def read_json(request: web.Request) -> object:
    """Decodes the body whatever its content type, since `curl -d` sends that of a form."""
    data = await read_payload(request)
    if not data.strip():
        raise InputError("The request has no body. Send a JSON object.")
    return decode_json(data)


def decode_json(data: bytes, *, is_lenient: bool = False) -> object:
    """Decodes JSON in any Unicode encoding, since `curl -d @file` sends what an editor saved.

    Lenient decoding follows Go's, which Ollama's clients rely on: it ignores whatever follows the
    value, and turns invalid text into U+FFFD.
    """
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding, "replace" if is_lenient else "strict").encode()
        check_shape(data)
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            if not is_lenient:
                raise
        return _decode_like_go(data.decode(errors="replace"))
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"The request body is not valid JSON: {error}.") from None


def _decode_like_go(text: str) -> object:
    decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
    # JavaScript slices strings between the halves of a surrogate pair; a half becomes U+FFFD.
    halves = json.dumps(decoder.raw_decode(text.lstrip())[0], ensure_ascii=False)
    return json.loads(halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a number in range")
    return number


def check_shape(data: bytes) -> None:
    """Measures UTF-8 JSON without decoding it, which takes seconds for millions of arrays."""
    for mark, most, name in _COUNTED:
        if len(data) > most and data.count(mark) > most:
            raise _over(most, name)
    if data.count(b"[") + data.count(b"{") <= limits.JSON_DEPTH:
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_STEPS, _OTHERS)
    if len(marks) > limits.JSON_MARKS:
        raise _over(limits.JSON_MARKS, "brackets and quotes")
    # Two quotes in a row hold no bracket, and leave the others inside or outside of strings.
    steps = _STRING.sub(b"", marks.replace(b'""', b""), count=limits.JSON_CONTAINERS)
    if len(steps) > 2 * limits.JSON_CONTAINERS or b'"' in steps:
        raise _over(limits.JSON_CONTAINERS, "objects and arrays")
    if max(itertools.accumulate(memoryview(steps).cast("b")), default=0) > limits.JSON_DEPTH:
        raise InputError(
            f"The request body is nested too deeply: the limit is {limits.JSON_DEPTH} levels. "
            "Flatten it."
        )


def _over(most: int, name: str) -> InputError:
    return InputError(f"The request body is over the limit of {most:,} {name}. Send less.")
