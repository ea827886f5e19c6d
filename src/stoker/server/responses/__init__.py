"""OpenAI's Responses API: `store` adds the earlier turns, `request` parses, and `reply` writes.

It is translated here rather than relayed: the engine's own translation skips tools that it does
not know, and depending on its age drops `text.format`, logprobs and `timings`, and calls a reply
that was cut short completed.
"""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from stoker.engine.protocol import Json
from stoker.inference.call import Call
from stoker.inference.chat import count_tokens, generate_chat
from stoker.inference.errors import refuse
from stoker.server.replies import respond
from stoker.server.responses.reply import ResponseWriter
from stoker.server.responses.request import parse
from stoker.server.responses.store import STORE
from stoker.server.services import CALLER, json_response, read_call


async def create(request: web.Request) -> web.StreamResponse:
    call, body, keep = await _read(request)
    chat, tools = parse(call, body)
    if not (call.caller.allows_saving and call.settings.cache_expiry):
        if body.get("store"):
            call.ignore("store")
        body = body | {"store": False}
    writer = ResponseWriter(call.model.name, body, chat, tools, keep)
    return await respond(request, generate_chat(call, chat), writer, chat.streams)


async def count_input(request: web.Request) -> web.Response:
    call, body, _ = await _read(request)
    count = await count_tokens(call, parse(call, body)[0])
    return json_response({"input_tokens": count, "object": "response.input_tokens"})


async def retrieve(request: web.Request) -> web.Response:
    if request.query.get("stream") == "true":
        raise refuse("stream", "is not supported here. Leave it out to get the whole response.")
    response = await request.app[STORE].retrieve(request[CALLER], request.match_info["id"])
    return json_response(response)


async def delete(request: web.Request) -> web.Response:
    response_id = request.match_info["id"]
    await request.app[STORE].delete(request[CALLER], response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _read(request: web.Request) -> tuple[Call, Json, Callable[[Json], None]]:
    """Returns the call, the body with its whole conversation, and what keeps the response."""
    call, body = await read_call(request)
    if (store := request.app.get(STORE)) is None:
        return call, body, lambda response: None
    turn = await store.expand(call.caller, body)
    return call, turn.body, partial(store.keep, turn, model=call.model)
