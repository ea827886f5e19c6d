"""Carries a request to one node and its reply back. If no reply has begun, it tries another."""

import contextlib
import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from stoker.cluster.fleet import Fleet, NodeClient, NodeLostError
from stoker.cluster.routing import RoutingKey
from stoker.cluster.wire import DOES_NOT_FIT_HEADER, MANAGES_HEADER, OWNER_HEADER
from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.server.errors import describe, describe_for_anthropic, record_failure
from stoker.server.ollama import ndjson
from stoker.server.services import HOLDER, RECORD

log = logging.getLogger("stoker")

_DATA = re.compile(rb"^data: (.*)", re.MULTILINE)
NODE_HEADER = "X-Stoker-Node"
# The request may be what kills the nodes, and a full cluster must not multiply its load.
_MOST_FAILURES = 3
_EVENT_ENDS = {"text/event-stream": b"\n\n", ndjson.CONTENT_TYPE: b"\n"}
_HOP_HEADERS = {
    *("connection", "keep-alive", "upgrade", "te", "trailer", "expect", "transfer-encoding"),
    *("content-length", "content-encoding", "accept-encoding", "date", "server", "x-request-id"),
    *("host", "origin", "cookie", "authorization", "proxy-authorization", "x-api-key"),
    *map(str.lower, (OWNER_HEADER, MANAGES_HEADER, DOES_NOT_FIT_HEADER)),
}


@dataclass(frozen=True)
class Forwarded:
    """A request that the gateway has admitted, with its body read."""

    request: web.Request
    route: str
    """The route's pattern, without the prefix."""
    body: bytes
    on_reply: Callable[[bytes], None] = lambda reply: None
    """Sees a successful reply before the client does: its body, or some whole events at a time."""

    def send(
        self, node: NodeClient
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = {
            name: value
            for name, value in self.request.headers.items()
            if name.lower() not in _HOP_HEADERS and value.isprintable()
        }
        holder = self.request[HOLDER]
        headers |= {OWNER_HEADER: holder.owner, MANAGES_HEADER: str(int(holder.manages))}
        headers["X-Request-Id"] = self.request[RECORD].id
        return node.call(self.request.method, self.request.rel_url.raw_path_qs, headers, self.body)

    async def write(self, response: web.StreamResponse, data: bytes) -> None:
        try:
            await response.prepare(self.request)
            await response.write(data)
        except aiohttp.ClientError as error:  # Or the client's leaving would pass for the node's.
            raise ConnectionResetError from error


async def relay(forwarded: Forwarded, routing: RoutingKey, fleet: Fleet) -> web.StreamResponse:
    tried: list[str] = []
    failures = 0
    outcome: web.StreamResponse | NodeLostError = NodeLostError()
    while failures < _MOST_FAILURES and (node := fleet.route(routing, tried)):
        tried.append(node.name)
        try:
            outcome, does_not_fit = await _attempt(forwarded, routing, node)
        except NodeLostError as error:
            log.warning("The request %s lost the node %s", forwarded.request[RECORD].id, node.name)
            outcome, failures = error, failures + 1
            continue
        if outcome.status == 503:
            failures += 1
        elif not does_not_fit:
            break
    if isinstance(outcome, NodeLostError):
        raise outcome
    return outcome


def headers_of(reply: aiohttp.ClientResponse, node: NodeClient) -> dict[str, str]:
    kept = {name: text for name, text in reply.headers.items() if name.lower() not in _HOP_HEADERS}
    return kept | {NODE_HEADER: node.name}


async def whole_events(reply: aiohttp.ClientResponse, end: bytes) -> AsyncIterator[bytes]:
    """Yields the stream, but holds back half an event, so that an error can follow at any time."""
    held = bytearray()
    async for data in reply.content.iter_any():
        held += data
        if (found := held.rfind(end, max(len(held) - len(data) - 1, 0))) >= 0:
            yield bytes(held[: found + len(end)])
            del held[: found + len(end)]


async def _attempt(
    forwarded: Forwarded, routing: RoutingKey, node: NodeClient
) -> tuple[web.StreamResponse, bool]:
    """Returns the reply, and whether the model is too large there. Raises only before events."""
    response: web.StreamResponse | None = None
    first = last = b""
    try:
        with node.running(routing.model):
            async with forwarded.send(node) as reply:
                headers, end = headers_of(reply, node), _EVENT_ENDS.get(reply.content_type)
                if end is None or not reply.ok:
                    body = await reply.read()
                    if reply.ok:
                        forwarded.on_reply(body)
                    response = web.Response(status=reply.status, headers=headers, body=body)
                else:
                    response = web.StreamResponse(status=reply.status, headers=headers)
                    async for events in whole_events(reply, end):
                        if not events.startswith(b":") or events.count(end) > 1:  # Not a ping.
                            first, last = first or events, events
                        forwarded.on_reply(events)
                        await forwarded.write(response, events)
        if reply.ok:
            node.has_answered(routing.model)
        return response, DOES_NOT_FIT_HEADER in reply.headers
    except NodeLostError as error:
        if response is None or not response.prepared:
            raise
        record_failure(forwarded.request, error)
        await forwarded.write(response, _error_events(forwarded.route, error, first, last))
        return response, False


def _error_events(route: str, error: StokerError, first: bytes, last: bytes) -> bytes:
    """Returns what ends a stream whose node is gone, in the dialect of the route.

    `first` and `last` are the first and the last whole events that were sent.
    """
    if route.startswith("/api/"):
        return ndjson.line({"error": str(error)})
    if route.endswith("/messages"):
        return _named(describe_for_anthropic(error))
    if not route.endswith("/responses"):
        return b"data: %b\n\n" % msgspec.json.encode({"error": describe(error)})
    details = {"code": "server_error", "message": str(error)}
    number = _event(last, -1).get("sequence_number", -1) + 1
    response = {**_event(first, 0).get("response", {}), "status": "failed", "error": details}
    return _named(
        {"type": "error", **details, "param": None, "error": details, "sequence_number": number}
    ) + _named({"type": "response.failed", "response": response, "sequence_number": number + 1})


def _named(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def _event(events: bytes, index: int) -> Json:
    with suppress(IndexError, msgspec.DecodeError):
        return msgspec.json.decode(_DATA.findall(events)[index], type=Json)
    return {}
