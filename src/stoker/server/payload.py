"""A request's body as bytes."""

import io

from aiohttp import web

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
