"""Anthropic's Messages API.

It is translated here rather than relayed: the engine's own translation drops fields (`tool_choice`
by name or none, `output_config.format`, documents, disabled thinking) and the reply's `timings`.
"""

from aiohttp import web

from stoker.server import chat
from stoker.server.anthropic.reply import MessageWriter
from stoker.server.anthropic.request import to_chat
from stoker.server.prompting.terms import read_call
from stoker.server.services import json_response


async def create(request: web.Request) -> web.StreamResponse:
    call = await read_call(request)
    return await chat.answer(call, to_chat(call), MessageWriter(call.model.name))


async def count_tokens(request: web.Request) -> web.Response:
    call = await read_call(request)
    return json_response({"input_tokens": await chat.count_tokens(call, to_chat(call))})
