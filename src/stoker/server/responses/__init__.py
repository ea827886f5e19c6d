"""OpenAI's Responses API, without stored state: `request` parses, and `reply` writes the answer.

It is translated here rather than relayed: the engine's own translation skips tools that it does
not know, and depending on its age drops `text.format`, logprobs and `timings`, and calls a reply
that was cut short completed.
"""

from aiohttp import web

from stoker.inference.chat import count_tokens, generate_chat
from stoker.server.replies import respond
from stoker.server.responses.reply import ResponseWriter
from stoker.server.responses.request import parse
from stoker.server.services import json_response, read_call


async def create(request: web.Request) -> web.StreamResponse:
    call, body = await read_call(request)
    chat, tools = parse(call, body)
    writer = ResponseWriter(call.model.name, body, chat, tools)
    return await respond(request, generate_chat(call, chat), writer, chat.streams)


async def count_input(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    count = await count_tokens(call, parse(call, body)[0])
    return json_response({"input_tokens": count, "object": "response.input_tokens"})
