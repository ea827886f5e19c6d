"""Opens each request's record, and logs one line at its end, with none of the caller's text."""

import asyncio
import logging
import random
import re
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.server.route_table import only_reads
from stoker.server.services import HOLDER, RECORD, SERVICES
from stoker.telemetry.requests import RequestFailure, RequestRecord

log = logging.getLogger("stoker.requests")

_ID_HEADER = "X-Request-Id"
_SANE_ID = re.compile(r"[\w.:/+-]{1,128}", re.ASCII)
_QUIET_SECONDS = 600
_CLIENT_LEFT = RequestFailure(499, "client_left")
_SHUT_DOWN = RequestFailure(503, "unavailable_error")


@dataclass
class _Poll:
    quiet_until: float = 0
    skipped: int = 0


class RequestLog:
    """Polls of the server's state are logged once in a while, with the number that was skipped."""

    def __init__(self, logs_polls: bool) -> None:
        self._logs_polls = logs_polls
        self._polls: dict[tuple[str, int], _Poll] = {}

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        unnamed = request.app[SERVICES].runtime.recorder.unnamed
        record = request[RECORD] = RequestRecord(_id_of(request), unnamed)
        status = 500
        try:
            response = await handler(request)
        except web.HTTPException as redirect:
            status = redirect.status
            raise
        except asyncio.CancelledError:
            record.failure = _SHUT_DOWN if request.transport else _CLIENT_LEFT
            raise
        else:
            status = response.status
            if status == _CLIENT_LEFT.status:
                record.failure = _CLIENT_LEFT
            return response
        finally:
            self._end(request, record, record.failure.status if record.failure else status)

    def _end(self, request: web.Request, record: RequestRecord, status: int) -> None:
        # The route's pattern is logged, since a path or a query may hold anything.
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        seconds, skipped = record.end(route, status), 0
        if only_reads(request) and record.queue_seconds is None and not self._logs_polls:
            poll = self._polls.setdefault((route, status), _Poll())
            if record.began < poll.quiet_until:
                poll.skipped += 1
                return
            skipped, poll.skipped, poll.quiet_until = poll.skipped, 0, record.began + _QUIET_SECONDS
        if log.isEnabledFor(logging.INFO):
            asked = {"id": record.id, "method": request.method, "route": route, "status": status}
            fields = asked | _figures(record, seconds)
            key = request[HOLDER].name if HOLDER in request else None
            fields |= {"client": request.remote or None, "key": key, "skipped": skipped or None}
            log.info("request", extra={"fields": fields})


def add_id_header(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        response.headers[_ID_HEADER] = record.id


def _id_of(request: web.Request) -> str:
    given = request.headers.get(_ID_HEADER, "")
    return given if _SANE_ID.fullmatch(given) else random.randbytes(8).hex()


def _figures(record: RequestRecord, seconds: float) -> dict[str, object]:
    work = record.work
    return {
        "error": record.failure and record.failure.kind,
        "model": record.tally.name or None,
        "prompt_tokens": work.prompt_tokens or None,
        "cached_tokens": work.cached_tokens if work.prompt_tokens else None,
        "restored_tokens": record.restored_tokens or None,
        "truncated_tokens": record.truncated_tokens or None,
        "generated_tokens": work.generated_tokens or None,
        "prefill_rate": work.prefill_rate,
        "decode_rate": work.decode_rate,
        "queue_ms": _milliseconds(record.queue_seconds),
        "first_token_ms": _milliseconds(record.first_token_seconds),
        "total_ms": _milliseconds(seconds),
    }


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
