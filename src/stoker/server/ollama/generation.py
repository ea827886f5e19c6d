"""Ollama's /api/chat and /api/generate."""

import asyncio
import base64
import secrets
import string
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from stoker.engine.protocol import Json
from stoker.errors import InputError, StokerError
from stoker.inference.call import Call
from stoker.inference.chat import generate_chat, render_prompt
from stoker.inference.errors import NO_THINKING, ApiError, refuse
from stoker.inference.events import ContextTokens, Event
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
from stoker.server.ollama import ndjson, requests
from stoker.server.ollama.requests import (
    MODEL_REQUIRED,
    UNNAMED_NOT_FOUND,
    Generation,
    Stopwatch,
    header_of,
    open_ollama_call,
    quoted,
    read_body,
    with_options,
)
from stoker.server.replies import Block, Piece, Transcript, Writer, respond
from stoker.server.services import SERVICES, json_response
from stoker.server.state import unload_named
from stoker.templates.choice import capabilities
from stoker.templates.template import BARE_TEMPLATE

_IMAGES = "images"
_NANOSECONDS_PER_MS = 1_000_000


async def chat(request: web.Request) -> web.StreamResponse:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, requests.ChatBody)
    if not body.messages and body.seconds_to_stay() == 0:
        return await _unload(request, body, MODEL_REQUIRED)
    call = open_ollama_call(request, body, MODEL_REQUIRED)
    call = with_options(request, call, body, unknown)
    is_jinja = await _require(request, call, body, "chat", needs="tools" if body.tools else "")
    if not body.messages:
        return await _load(call, body)
    messages = await _parse_messages(body.messages)
    parsed = replace(
        _chat_request(body, with_call_ids(messages) if is_jinja else messages),
        tools=[_tool(tool.function, is_jinja) for tool in body.tools],
    )
    return await _reply(request, call, parsed, body, stopwatch)


async def generate(request: web.Request) -> web.StreamResponse:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, requests.GenerateBody)
    if not body.prompt and body.seconds_to_stay() == 0:
        return await _unload(request, body, UNNAMED_NOT_FOUND)
    call = open_ollama_call(request, body, UNNAMED_NOT_FOUND)
    if body.raw and (body.template or body.system or body.context):
        raise InputError("raw mode does not support template, system, or context")
    call = with_options(request, call, body, unknown)
    await _require(request, call, body, "generate", needs="insert" if body.suffix else "")
    if not body.prompt:
        return await _load(call, body)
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
    return await _reply(request, call, parsed, body, stopwatch)


def parse_message(given: requests.Message) -> Message:
    """Blocks for as long as its images take to decode."""
    parts: list[Part] = [_attachment(image) for image in given.images]
    parts += [TextPart(given.content)] if given.content else []
    calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in given.tool_calls]
    role, content = given.role.lower(), content_of(parts)
    return Message(role, content, given.thinking, calls, given.tool_call_id, given.tool_name)


async def _reply(
    request: web.Request, call: Call, parsed: ChatRequest, body: Generation, stopwatch: Stopwatch
) -> web.StreamResponse:
    writer = _ReplyWriter(call.model.name, body, stopwatch)
    if not body.renders_only:
        return await respond(request, generate_chat(call, parsed), writer, parsed.streams)
    images = sum(len(message.media) for message in parsed.messages)
    return json_response(writer.rendered(await render_prompt(call, parsed), images))


def _chat_request(body: Generation, messages: list[Message]) -> ChatRequest:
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
    request: web.Request, call: Call, body: Generation, action: str, needs: str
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


async def _load(call: Call, body: Generation) -> web.Response:
    async with call.lease(slots=0):
        return _without_generation(call.model.name, body, "load")


async def _unload(request: web.Request, body: Generation, unnamed: tuple[int, str]) -> web.Response:
    name = await unload_named(
        request, body.model, lambda: open_ollama_call(request, body, unnamed).model
    )
    return _without_generation(name, body, "unload")


def _without_generation(model: str, body: Generation, reason: str) -> web.Response:
    return json_response(_ReplyWriter(model, body, Stopwatch()).without_generation(reason))


class _ReplyWriter(Writer[Event]):
    """Writes the reply of either route. They differ in that a chat has its text in `message`."""

    content_type = ndjson.CONTENT_TYPE
    ping = b""

    def __init__(self, model: str, body: Generation, stopwatch: Stopwatch) -> None:
        self.model = model
        self._body = body
        self._is_chat = isinstance(body, requests.ChatBody)
        self._stopwatch = stopwatch
        self._transcript = Transcript()
        self._calls = 0
        self._context: list[int] = []

    def admitted(self) -> None:
        self._stopwatch.loaded()

    def without_generation(self, reason: str) -> Json:
        return self._line() | {"done": True, "done_reason": reason}

    def rendered(self, prompt: str, images: int) -> Json:
        info = {"rendered_template": prompt, **_present(image_count=images)}
        blank = {"message": {"role": "", "content": ""}} if self._is_chat else {}
        return self._line() | blank | {"_debug_info": info}

    def whole(self, items: list[Event]) -> Json:
        pieces = [piece for event in items for piece in self._read(event)]
        return self._line(pieces + self._transcript.close(), self._logprobs(items)) | self._ending()

    def write(self, item: Event) -> Iterable[Json]:
        pieces = [piece for piece in self._read(item) if _is_shown(piece)]
        logprobs = self._logprobs([item])
        progress = _present(prompt_progress=item.extra.get("prompt_progress"))
        return [self._line(pieces, logprobs) | progress] if pieces or logprobs or progress else []

    def finish(self) -> Iterable[Json]:
        if pieces := list(filter(_is_shown, self._transcript.close())):
            yield self._line(pieces)
        yield self._line() | self._ending()

    def fail(self, error: StokerError) -> Iterable[Json]:
        return [{"error": str(error)}]

    def frame(self, message: Json) -> bytes:
        return ndjson.line(message)

    def _read(self, event: Event) -> list[Piece]:
        if isinstance(event, ContextTokens):
            self._context = event.tokens
        return self._transcript.read(event)

    def _line(self, pieces: Iterable[Piece] = (), logprobs: list[Json] | None = None) -> Json:
        written, calls = {"text": "", "thinking": ""}, []
        for piece in filter(_is_shown, pieces):
            if piece.block.kind == "call":
                calls.append(self._call(piece.block))
            else:
                written[piece.block.kind] += piece.text
        text, rest = written["text"], _present(thinking=written["thinking"], tool_calls=calls)
        message = {"role": "assistant", "content": text, **rest}
        return {
            "model": self.model,
            "created_at": datetime.now(UTC),
            **({"message": message} if self._is_chat else {"response": text, **rest}),
            "done": False,
            **_present(logprobs=logprobs),
        }

    def _call(self, block: Block) -> Json:
        try:
            arguments = msgspec.json.decode(block.text.strip() or "{}", type=Json)
        except msgspec.DecodeError:
            raise StokerError(
                f"The model wrote invalid tool call arguments for {quoted(block.name)}. If the "
                "reply was cut short, raise num_predict or num_ctx; else try again."
            ) from None
        function = {"index": self._calls, "name": block.name, "arguments": arguments}
        self._calls += 1
        letters = (secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8))
        return {"id": f"call_{''.join(letters)}", "function": function}

    def _logprobs(self, events: list[Event]) -> list[Json]:
        return [
            _logprob(token, token.get("top_logprobs", [])[: self._body.top_logprobs])
            for event in events
            for token in event.logprobs
        ]

    def _ending(self) -> Json:
        transcript, timings = self._transcript, self._transcript.timings
        ending = _present(
            done=True,
            done_reason="length" if transcript.finish_reason == "length" else "stop",
            context=self._context,
            **self._stopwatch.durations(),
            prompt_eval_count=transcript.prompt_tokens,
            prompt_eval_duration=round(timings.get("prompt_ms", 0) * _NANOSECONDS_PER_MS),
            eval_count=timings.get("predicted_n", transcript.output_tokens),
            eval_duration=round(timings.get("predicted_ms", 0) * _NANOSECONDS_PER_MS),
        )
        if self._body.counts_cached:
            ending["prompt_eval_cached_count"] = transcript.cached_tokens
        return ending


def _is_shown(piece: Piece) -> bool:
    """Text is shown as it arrives, and a call once it is whole."""
    return piece.step == ("close" if piece.block.kind == "call" else "delta")


def _logprob(token: Json, alternatives: Iterable[Json] = ()) -> Json:
    rest = _present(bytes=token.get("bytes"), top_logprobs=list(map(_logprob, alternatives)))
    return {"token": token["token"], "logprob": token["logprob"], **rest}


def _present(**fields: object) -> Json:
    """Ollama leaves out what is empty or zero."""
    return {name: value for name, value in fields.items() if value}
