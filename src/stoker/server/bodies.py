"""A request's body as bytes.

Measures JSON before it is decoded, which takes seconds for millions of arrays.
"""

import io
import itertools
import json
import re

from aiohttp import web

from stoker.errors import InputError
from stoker.server import limits

_BODY = web.RequestKey("body", bytes)
_STEP_BYTES = 2**20


async def read_payload(request: web.Request, limit: int = limits.BODY_BYTES) -> bytes:
    """In place of `request.read()`, which inflates a compressed body in steps as large as the
    limit, and so holds several times that before it refuses. A retried handler gets the same bytes.
    """
    if _BODY not in request:
        request.content.set_read_chunk_size(_STEP_BYTES)
        body = io.BytesIO()
        async for chunk in request.content.iter_any():
            if body.tell() + len(chunk) > limit:
                raise web.HTTPRequestEntityTooLarge(limit)
            body.write(chunk)
        request[_BODY] = body.getvalue()
    return request[_BODY]


# An opening bracket becomes 1 and a closing one -1, as signed bytes.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))
_STRING = re.compile(rb'"[^"]*"?')
_COUNTED = ((b",", limits.JSON_VALUES, "values"), (b":", limits.JSON_KEYS, "keys"))


def check_shape(data: bytes) -> None:
    for mark, most, name in _COUNTED:
        if len(data) > most and data.count(mark) > most:
            raise _over(most, name)
    if data.count(b"[") + data.count(b"{") <= limits.JSON_DEPTH:
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, errors="replace").encode()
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
