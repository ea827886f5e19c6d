"""Ollama's /api/chat and /api/generate."""

import asyncio
import base64
from dataclasses import replace

import msgspec
from aiohttp import web

from stoker.engine.protocol import Json
from stoker.errors import InputError
from stoker.inference.call import Call
from stoker.inference.chat import generate_chat, render_prompt
from stoker.inference.errors import NO_THINKING, ApiError, refuse
from stoker.inference.limits import check_media_count
from stoker.inference.media import check_encoded_size, check_file
from stoker.inference.messages import with_call_ids
from stoker.inference.rendering import template_of
from stoker.inference.request import (
    Attachment,
    ChatRequest,
    Message,
    Part,
    TextPart,
    Thinking,
    Tool,
    ToolCall,
    Truncation,
    content_of,
)
from stoker.inference.sampling import OLLAMA_DEFAULTS
from stoker.models.names import parse_name
from stoker.server.ollama import requests
from stoker.server.ollama.calls import (
    MODEL_REQUIRED,
    UNNAMED_NOT_FOUND,
    header_of,
    open_ollama_call,
    with_options,
)
from stoker.server.ollama.requests import quoted, read_body
from stoker.server.ollama.writers import ChatWriter, GenerateWriter, GenerationWriter, Stopwatch
from stoker.server.replies import respond
from stoker.server.services import SERVICES, json_response
from stoker.server.state import unload_model, unload_shown
from stoker.templates.choice import capabilities
from stoker.templates.template import BARE_TEMPLATE

_IMAGES = "images"


async def chat(request: web.Request) -> web.StreamResponse:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, requests.ChatBody)
    if not body.messages and await _unloads_by_name(request, body):
        return json_response(ChatWriter(body.model, body, stopwatch).without_generation("unload"))
    call = open_ollama_call(request, body, MODEL_REQUIRED)
    writer = ChatWriter(call.model.name, body, stopwatch)
    if not body.messages and call.options.keep_alive == 0:
        return await _unload(request, call, writer)
    call = with_options(request, call, body, unknown)
    is_jinja = await _require(request, call, body, "chat", needs="tools" if body.tools else "")
    if not body.messages:
        return await _load(call, writer)
    messages = await _parse_messages(body.messages)
    parsed = replace(
        _chat_request(body, with_call_ids(messages) if is_jinja else messages),
        tools=[_tool(tool.function, is_jinja) for tool in body.tools],
    )
    return await _reply(request, call, parsed, body, writer)


async def generate(request: web.Request) -> web.StreamResponse:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, requests.GenerateBody)
    if not body.prompt and await _unloads_by_name(request, body):
        return json_response(
            GenerateWriter(body.model, body, stopwatch).without_generation("unload")
        )
    call = open_ollama_call(request, body, UNNAMED_NOT_FOUND)
    writer = GenerateWriter(call.model.name, body, stopwatch)
    if not body.prompt and call.options.keep_alive == 0:
        return await _unload(request, call, writer)
    if body.raw and (body.template or body.system or body.context):
        raise InputError("raw mode does not support template, system, or context")
    call = with_options(request, call, body, unknown)
    await _require(request, call, body, "generate", needs="insert" if body.suffix else "")
    if not body.prompt:
        return await _load(call, writer)
    if body.system:  # Unlike a chat's system message, it goes before the model's own messages.
        instructions = replace(call.model.instructions, system=body.system)
        call = replace(call, model=replace(call.model, instructions=instructions))
    messages = await _parse_messages([requests.Message("user", body.prompt, images=body.images)])
    parsed = replace(
        _chat_request(body, messages),
        messages_field=_IMAGES,
        template=body.template,
        raw=body.raw,
        suffix=body.suffix,
        context=body.context,
        wants_context=not body.raw,
    )
    return await _reply(request, call, parsed, body, writer)


def parse_message(given: requests.Message) -> Message:
    """Blocks for as long as its images take to decode."""
    parts: list[Part] = [_attachment(image) for image in given.images]
    parts += [TextPart(given.content)] if given.content else []
    calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in given.tool_calls]
    role, content = given.role.lower(), content_of(parts)
    return Message(role, content, given.thinking, calls, given.tool_call_id, given.tool_name)


async def _reply(
    request: web.Request,
    call: Call,
    parsed: ChatRequest,
    body: requests.Generation,
    writer: GenerationWriter,
) -> web.StreamResponse:
    if not body.renders_only:
        return await respond(request, generate_chat(call, parsed), writer, parsed.streams)
    images = sum(len(message.media) for message in parsed.messages)
    return json_response(writer.rendered(await render_prompt(call, parsed), images))


def _chat_request(body: requests.Generation, messages: list[Message]) -> ChatRequest:
    return ChatRequest(
        messages,
        allows_omitted_calls=True,
        thinking=None if body.think is None else Thinking.of(body.think),
        truncation=Truncation(body.truncate, drops_turns_unasked=True),
        schema=_schema(body.format),
        defaults=OLLAMA_DEFAULTS,
        extra={"return_progress": True} if body.reports_progress and body.stream else {},
        streams=body.stream,
        logprobs=body.top_logprobs if body.logprobs else None,
        fallback_template=BARE_TEMPLATE,
    )


async def _parse_messages(given: list[requests.Message]) -> list[Message]:
    def parse_all() -> list[Message]:
        return list(map(parse_message, given))

    check_media_count(images := sum(len(message.images) for message in given), _IMAGES)
    return await asyncio.to_thread(parse_all) if images else parse_all()


def _attachment(encoded: str) -> Attachment:
    """Ollama's `images` are bare base64 of any type, which the engine must be told."""
    encoded = encoded.replace("\r", "").replace("\n", "")  # As `base64` wraps it.
    try:
        check_encoded_size(encoded, _IMAGES)
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise refuse(
            _IMAGES,
            "has illegal base64 data. Send each file's bytes in base64: not a path, a URL or a "
            "data: URI.",
        ) from None
    kind, _ = check_file(data, _IMAGES)
    if kind.startswith("audio/"):
        audio = {"data": encoded, "format": kind.removeprefix("audio/")}
        return Attachment({"type": "input_audio", "input_audio": audio})
    if kind.startswith("video/"):
        raise refuse(_IMAGES, "has a video, AVIF or HEIC file. Send PNG, JPEG, GIF, BMP or WebP.")
    return Attachment.image(f"data:{kind};base64,{encoded}")


def _tool(function: requests.Function, is_jinja: bool) -> Tool:
    """A Go template prints only the parts that were given."""
    if is_jinja:
        return Tool.complete(function.name, function.description, function.parameters)
    return Tool(function.name, function.description or None, function.parameters or None)


def _schema(given: object) -> Json | None:
    if given == "":
        return None
    if given == "json":
        return {"type": "object"}
    if isinstance(given, dict):
        return given or {"type": "object"}
    shown = msgspec.json.encode(given).decode()[:80]
    raise InputError(f'invalid format: {shown}; expected "json" or a valid JSON Schema object')


async def _require(
    request: web.Request, call: Call, body: requests.Generation, action: str, needs: str
) -> bool:
    """Refuses what the model cannot do, without loading it. Returns whether its template is Jinja.

    The order and the words are Ollama's: clients match them, and try again without the feature.
    """
    header, name = await header_of(call), call.model.name
    template = template_of(call, header)
    has = capabilities(template, header, call.model.projector is not None)
    if body.think and "thinking" not in has:
        raise ApiError(400, f"{quoted(name)} does not support thinking", label=NO_THINKING)
    if "completion" not in has:
        raise ApiError(400, f"{quoted(name)} does not support {action}")
    if needs and needs not in has:
        if not request.app[SERVICES].catalog.pinned:
            full = parse_name(name)
            name = f"{full.host}/{full.repository}:{full.tag}"
        raise ApiError(400, f"{name} does not support {needs}")
    return not template.is_go


async def _unloads_by_name(request: web.Request, body: requests.Generation) -> bool:
    """The store may no longer have the name of a model that is loaded."""
    return body.seconds_to_stay() == 0 and await unload_shown(request, body.model)


async def _load(call: Call, writer: GenerationWriter) -> web.Response:
    async with call.lease(slots=0):
        return json_response(writer.without_generation("load"))


async def _unload(request: web.Request, call: Call, writer: GenerationWriter) -> web.Response:
    await unload_model(request, call.model)
    return json_response(writer.without_generation("unload"))
