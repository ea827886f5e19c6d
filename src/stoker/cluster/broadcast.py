"""Handles the requests that concern all nodes: listings are merged, and changes made on each."""

import asyncio
import contextlib
import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from aiohttp import web

from stoker.cluster.fleet import Fleet, NodeClient, NodeLostError
from stoker.cluster.relay import NODE_HEADER, Forwarded, headers_of, whole_events
from stoker.engine.protocol import Json
from stoker.inference.errors import ApiError
from stoker.server.errors import record_failure
from stoker.server.metrics import labelled
from stoker.server.ollama import ndjson

Merge = Callable[[Mapping[str, bytes]], bytes]
"""Makes one reply's body from those of the nodes, by their names."""
_OnProgress = Callable[[NodeClient, bytes], Awaitable[None]]


class _Answer(NamedTuple):
    node: NodeClient
    status: int
    headers: dict[str, str]
    body: bytes
    """For a stream, it is the last line."""

    def response(self, body: bytes | None = None) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=body or self.body)


async def list_everywhere(forwarded: Forwarded, fleet: Fleet, merge: Merge) -> web.Response:
    """Merges the listings of the nodes that answer."""
    answers = await asyncio.gather(*(_ask(forwarded, node) for node in fleet.ready()))
    good = [answer for answer in answers if answer.status == 200]
    if not good:
        return _refusal(answers[0])
    del good[0].headers[NODE_HEADER]
    if forwarded.request.method == "HEAD":
        return good[0].response()
    return good[0].response(merge({answer.node.name: answer.body for answer in good}))


async def change_everywhere(
    forwarded: Forwarded, fleet: Fleet, merge: Merge | None = None
) -> web.StreamResponse:
    """Succeeds once every node has, but for those that lack the model."""
    nodes = fleet.ready()
    unfinished = nodes.copy()
    stream = web.StreamResponse(headers={"Content-Type": ndjson.CONTENT_TYPE})

    async def show(node: NodeClient, line: bytes) -> None:
        if node is unfinished[0]:  # Clients draw one set of bars.
            with contextlib.suppress(ConnectionError):  # Their leaving cancels the request.
                await forwarded.write(stream, line)

    async def change(node: NodeClient) -> _Answer:
        answer = await _ask(forwarded, node, show)
        unfinished.remove(node)
        await node.poll(is_fresh=True)
        return answer

    answers = await asyncio.gather(*map(change, nodes))
    concerned = [answer for answer in answers if answer.status != 404] or answers
    failed = [answer for answer in concerned if answer.status >= 400]
    if merge and not failed:
        return concerned[0].response(merge({each.node.name: each.body for each in concerned}))
    if not stream.prepared and len(failed) in (0, len(concerned)):
        return _refusal(failed[0]) if failed else concerned[0].response()
    if not failed:
        await forwarded.write(stream, concerned[0].body)
        return stream
    error = _partial_failure(failed, len(concerned))
    if not stream.prepared:
        raise error
    record_failure(forwarded.request, error)
    await forwarded.write(stream, ndjson.line({"error": str(error)}))
    return stream


def deletions(bodies: Mapping[str, bytes]) -> bytes:
    counts = (msgspec.json.decode(body)["deleted"] for body in bodies.values())
    return msgspec.json.encode({"deleted": sum(counts)})


def _ollama_models(bodies: Mapping[str, bytes]) -> bytes:
    return _first_with(bodies, models=_unique(bodies, "models", "name"))


def _openai_models(bodies: Mapping[str, bytes]) -> bytes:
    listed = _unique(bodies, "models", "name")
    return _first_with(bodies, data=_unique(bodies, "data", "id"), models=listed)


def _loaded_models(bodies: Mapping[str, bytes]) -> bytes:
    return _first_with(bodies, models=_with_nodes(bodies, "models"))


def _overview(bodies: Mapping[str, bytes]) -> bytes:
    """Each model is shown as on the node where it is nearest to answering."""

    def readiness(row: Json) -> tuple[bool, ...]:
        state = row["status"] and row["status"]["state"]
        return bool(state), state != "loading", not row["damage"]

    models = [max(rows, key=readiness) for rows in _grouped(bodies, "models", "name")]
    return _first_with(bodies, models=models, loaded=_with_nodes(bodies, "loaded"))


def _activity(bodies: Mapping[str, bytes]) -> bytes:
    """Counts are added up. Rates are of one request, and so are averaged."""

    def merged(field: str, rows: list[Json]) -> list[float | None]:
        steps = zip(*(row[field] for row in rows), strict=False)
        known = ([value for value in step if value is not None] for step in steps)
        combine = statistics.fmean if field.endswith("_rate") else sum
        return [combine(values) if values else None for values in known]

    models = [
        rows[0] | {field: merged(field, rows) for field in rows[0] if field != "name"}
        for rows in _grouped(bodies, "models", "name")
    ]
    return _first_with(bodies, models=models)


def _metrics(bodies: Mapping[str, bytes]) -> bytes:
    return labelled({node: body.decode() for node, body in bodies.items()}, "node").encode()


LISTINGS: dict[str, Merge] = {
    "/v1/models": _openai_models,
    "/models": _openai_models,
    "/api/tags": _ollama_models,
    "/api/ps": _ollama_models,
    "/stoker/ps": _loaded_models,
    "/stoker/activity": _activity,
    "/stoker/overview": _overview,
    "/metrics": _metrics,
}


def _with_nodes(bodies: Mapping[str, bytes], field: str) -> list[Json]:
    listed = {node: msgspec.json.decode(body)[field] for node, body in bodies.items()}
    return [row | {"node": node} for node, rows in listed.items() for row in rows]


def _grouped(bodies: Mapping[str, bytes], field: str, key: str) -> Iterable[list[Json]]:
    """Returns for each model its rows from all the nodes."""
    groups: dict[str, list[Json]] = {}
    for body in bodies.values():
        for row in msgspec.json.decode(body)[field]:
            groups.setdefault(row[key], []).append(row)
    return groups.values()


def _unique(bodies: Mapping[str, bytes], field: str, key: str) -> list[Json]:
    """Returns one row for each model, from a node that has it loaded if there is one."""
    groups = _grouped(bodies, field, key)
    return [max(rows, key=lambda row: row.get("status") == {"value": "loaded"}) for rows in groups]


def _first_with(bodies: Mapping[str, bytes], **fields: list[Json]) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(next(iter(bodies.values()))) | fields)


async def _ask(
    forwarded: Forwarded, node: NodeClient, on_progress: _OnProgress | None = None
) -> _Answer:
    try:
        async with forwarded.send(node) as reply:
            headers = headers_of(reply, node)
            if not (on_progress and reply.content_type == ndjson.CONTENT_TYPE):
                return _Answer(node, reply.status, headers, await reply.read())
            line = b""
            async for lines in whole_events(reply, b"\n"):
                for line in lines.splitlines(keepends=True):
                    said = msgspec.json.decode(line)
                    if "error" in said:
                        return _Answer(node, 500, {}, line)
                    if said.get("status", "success") != "success":
                        await on_progress(node, line)
            return _Answer(node, reply.status, headers, line)
    except NodeLostError as error:
        return _Answer(node, 503, {}, ndjson.line({"error": str(error)}))


def _refusal(answer: _Answer) -> web.Response:
    """An answer without headers was no HTTP error of the node's, and is in no dialect yet."""
    if not answer.headers:
        raise ApiError(answer.status, _cause(answer))
    return answer.response()


def _partial_failure(failed: Sequence[_Answer], count: int) -> ApiError:
    first = failed[0]
    return ApiError(
        first.status,
        f"Failed on {len(failed)} of {count} nodes. On {first.node.name}: {_cause(first)}",
    )


def _cause(answer: _Answer) -> str:
    error = msgspec.json.decode(answer.body)["error"]
    return str(error["message"] if isinstance(error, dict) else error)
