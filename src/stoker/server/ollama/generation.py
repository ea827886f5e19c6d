"""/api/chat and /api/generate."""

import asyncio
from dataclasses import replace

from aiohttp import web

from stoker.errors import InputError
from stoker.inference.sampling import OLLAMA_DEFAULTS
from stoker.scheduler.instance import Json
from stoker.server import chat
from stoker.server.history import link_calls
from stoker.server.ollama.calls import MODEL_REQUIRED, UNNAMED_NOT_FOUND, open_call, with_options
from stoker.server.ollama.capabilities import Capabilities, capabilities_of, require
from stoker.server.ollama.lenient import read_body
from stoker.server.ollama.messages import translate_format, translate_messages, translate_tool
from stoker.server.ollama.requests import ChatRequest, GenerateRequest, Generation, Message
from stoker.server.ollama.writers import ChatWriter, GenerateWriter, GenerationWriter, Stopwatch
from stoker.server.services import Call, json_response
from stoker.server.state import unload_model, unload_shown


async def converse(request: web.Request) -> web.StreamResponse:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, ChatRequest)
    if not body.messages and await _unloads_by_name(request, body):
        return json_response(ChatWriter(body.model, body, stopwatch).without_generation("unload"))
    call = open_call(request, body, MODEL_REQUIRED)
    writer = ChatWriter(call.model.name, body, stopwatch)
    if not body.messages and call.terms.keep_alive == 0:
        return await _unload(call, writer)
    call = _with_terms(call, body, unknown)
    has = await capabilities_of(call)
    require(call, has, action="chat", thinks=bool(body.think), needs="tools" if body.tools else "")
    if not body.messages:
        return await _load(call, writer)
    asked = await _chat(body, body.messages, has)
    if body.tools:
        asked.body["tools"] = [translate_tool(t, fills_gaps=has.is_jinja) for t in body.tools]
    return await _reply(call, asked, body, body.messages, writer)


async def generate(request: web.Request) -> web.StreamResponse:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, GenerateRequest)
    if not body.prompt and await _unloads_by_name(request, body):
        return json_response(
            GenerateWriter(body.model, body, stopwatch).without_generation("unload")
        )
    call = open_call(request, body, UNNAMED_NOT_FOUND)
    writer = GenerateWriter(call.model.name, body, stopwatch)
    if not body.prompt and call.terms.keep_alive == 0:
        return await _unload(call, writer)
    if body.raw and (body.template or body.system or body.context):
        raise InputError("raw mode does not support template, system, or context")
    call = _with_terms(call, body, unknown)
    has = await capabilities_of(call)
    needs = "insert" if body.suffix else ""
    require(call, has, action="generate", thinks=bool(body.think), needs=needs)
    if not body.prompt:
        return await _load(call, writer)
    if body.system:  # Unlike a chat's system message, it goes before the model's own messages.
        instructions = replace(call.model.instructions, system=body.system)
        call = replace(call, model=replace(call.model, instructions=instructions))
    messages = [Message("user", body.prompt, images=body.images)]
    asked = replace(
        await _chat(body, messages, has),
        messages_field="images",
        template=body.template,
        raw=body.raw,
        suffix=body.suffix,
        context=body.context,
        returns_context=not body.raw,
    )
    return await _reply(call, asked, body, messages, writer)


async def _unloads_by_name(request: web.Request, body: Generation) -> bool:
    """The store may no longer have the name of a model that is loaded."""
    return body.seconds_to_stay() == 0 and await unload_shown(request, body.model)


def _with_terms(call: Call, body: Generation, unknown_fields: list[str]) -> Call:
    call = with_options(call, body, unknown_fields)
    return replace(call, terms=replace(call.terms, shifts=body.shift))


async def _chat(body: Generation, messages: list[Message], has: Capabilities) -> chat.Chat:
    if any(message.images for message in messages):
        translated = await asyncio.to_thread(translate_messages, messages)
    else:
        translated = translate_messages(messages)
    if has.is_jinja:
        link_calls(translated)
    fields: Json = {"messages": translated, "stream": body.stream}
    if response_format := translate_format(body.format):
        fields["response_format"] = response_format
    if body.logprobs:
        # Asked for no alternatives, the engine leaves out the chosen token's probability too.
        fields |= {"logprobs": True, "top_logprobs": max(body.top_logprobs, 1)}
    return chat.Chat(fields, think=body.think, cuts=body.truncate, defaults=OLLAMA_DEFAULTS)


async def _reply(
    call: Call,
    asked: chat.Chat,
    body: Generation,
    messages: list[Message],
    writer: GenerationWriter,
) -> web.StreamResponse:
    if not body.renders_only:
        return await chat.answer(call, asked, writer)
    prompt = (await chat.render_prompt(call, asked))["prompt"]
    return json_response(writer.rendered(prompt, sum(len(m.images) for m in messages)))


async def _load(call: Call, writer: GenerationWriter) -> web.Response:
    async with call.lease(slots=0):
        return json_response(writer.without_generation("load"))


async def _unload(call: Call, writer: GenerationWriter) -> web.Response:
    await unload_model(call.request, call.model)
    return json_response(writer.without_generation("unload"))
