"""OpenAI's Responses API, without stored state.

It is translated here rather than relayed: the engine's own translation skips tools that it does
not know, and depending on its age drops `text.format`, logprobs and `timings`, and calls a reply
that was cut short completed.
"""

from functools import partial

from aiohttp import web

from stoker.server import chat
from stoker.server.fields import report_ignored
from stoker.server.prompting.terms import read_call
from stoker.server.responses.reply import ResponseWriter
from stoker.server.responses.request import to_chat
from stoker.server.responses.tools import Toolbox
from stoker.server.services import json_response


async def create(request: web.Request) -> web.StreamResponse:
    call = await read_call(request)
    tools = Toolbox(partial(report_ignored, call))
    asked = to_chat(call, tools)
    return await chat.answer(call, asked, ResponseWriter(call.model.name, call.body, tools))


async def count_tokens(request: web.Request) -> web.Response:
    call = await read_call(request)
    count = await chat.count_tokens(call, to_chat(call, Toolbox(partial(report_ignored, call))))
    return json_response({"input_tokens": count, "object": "response.input_tokens"})
