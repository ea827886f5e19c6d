"""Anthropic's Messages API: `request` parses a body, and `reply` writes the answer.

It is translated here rather than relayed: the engine's own translation drops fields (`tool_choice`
by name or none, `output_config.format`, documents, disabled thinking) and the reply's `timings`.
"""

from aiohttp import web

from stoker.inference.chat import count_tokens, generate_chat
from stoker.server.anthropic.reply import MessageWriter
from stoker.server.anthropic.request import parse
from stoker.server.replies import respond
from stoker.server.services import json_response, read_call


async def create(request: web.Request) -> web.StreamResponse:
    call, body = await read_call(request)
    chat = parse(call, body)
    writer = MessageWriter(call.model.name)
    return await respond(request, generate_chat(call, chat), writer, chat.streams)


async def count_input(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    return json_response({"input_tokens": await count_tokens(call, parse(call, body))})
