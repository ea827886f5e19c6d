"""Requests that concern all nodes: listings are merged, and changes are made on each."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import msgspec
from aiohttp import web

from stoker.api.errors import ApiError, record_failure
from stoker.api.ollama import ndjson
from stoker.cluster.fleet import Fleet
from stoker.cluster.member import Member, NodeLostError
from stoker.cluster.merging import Merge
from stoker.cluster.relay import NODE_HEADER, Errand, headers_of, whole_events

_OnProgress = Callable[[Member, bytes], Awaitable[None]]


class _Answer(NamedTuple):
    member: Member
    status: int
    headers: dict[str, str]
    body: bytes
    """Of a stream, its last line."""

    def response(self, body: bytes | None = None) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=body or self.body)


async def list_everywhere(errand: Errand, fleet: Fleet, merge: Merge) -> web.Response:
    """Of the nodes that answer."""
    answers = await asyncio.gather(*(_ask(errand, member) for member in fleet.ready()))
    good = [answer for answer in answers if answer.status == 200]
    if not good:
        return _refusal(answers[0])
    del good[0].headers[NODE_HEADER]
    if errand.request.method == "HEAD":
        return good[0].response()
    return good[0].response(merge({answer.member.name: answer.body for answer in good}))


async def change_everywhere(
    errand: Errand, fleet: Fleet, merge: Merge | None = None
) -> web.StreamResponse:
    """Succeeds once every node has, but for those that lack the model."""
    members = fleet.ready()
    unfinished = members.copy()
    stream = web.StreamResponse(headers={"Content-Type": ndjson.CONTENT_TYPE})

    async def show(member: Member, line: bytes) -> None:
        if member is unfinished[0]:  # Clients draw one set of bars.
            with contextlib.suppress(ConnectionError):  # Their leaving cancels the request.
                await errand.write(stream, line)

    async def change(member: Member) -> _Answer:
        answer = await _ask(errand, member, show)
        unfinished.remove(member)
        await member.ask_for_report(is_fresh=True)
        return answer

    answers = await asyncio.gather(*map(change, members))
    concerned = [answer for answer in answers if answer.status != 404] or answers
    failed = [answer for answer in concerned if answer.status >= 400]
    if merge and not failed:
        return concerned[0].response(merge({each.member.name: each.body for each in concerned}))
    if not stream.prepared and len(failed) in (0, len(concerned)):
        return _refusal(failed[0]) if failed else concerned[0].response()
    if not failed:
        await errand.write(stream, concerned[0].body)
        return stream
    error = _partial_failure(failed, len(concerned))
    if not stream.prepared:
        raise error
    record_failure(error)
    await errand.write(stream, ndjson.line({"error": str(error)}))
    return stream


async def _ask(errand: Errand, member: Member, on_progress: _OnProgress | None = None) -> _Answer:
    try:
        async with errand.send(member) as reply:
            headers = headers_of(reply, member)
            if not (on_progress and reply.content_type == ndjson.CONTENT_TYPE):
                return _Answer(member, reply.status, headers, await reply.read())
            line = b""
            async for lines in whole_events(reply, b"\n"):
                for line in lines.splitlines(keepends=True):
                    said = msgspec.json.decode(line)
                    if "error" in said:
                        return _Answer(member, 500, {}, line)
                    if said.get("status", "success") != "success":
                        await on_progress(member, line)
            return _Answer(member, reply.status, headers, line)
    except NodeLostError as error:
        return _Answer(member, 503, {}, ndjson.line({"error": str(error)}))


def _refusal(answer: _Answer) -> web.Response:
    """One without headers was no HTTP error of the node's, and is not yet in any dialect."""
    if not answer.headers:
        raise ApiError(answer.status, _cause(answer))
    return answer.response()


def _partial_failure(failed: Sequence[_Answer], count: int) -> ApiError:
    first = failed[0]
    return ApiError(
        first.status,
        f"Failed on {len(failed)} of {count} nodes. On {first.member.name}: {_cause(first)}",
    )


def _cause(answer: _Answer) -> str:
    error = msgspec.json.decode(answer.body)["error"]
    return str(error["message"] if isinstance(error, dict) else error)
