"""OpenAI's chat completions."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
from aiohttp import web
from msgspec import structs

from stoker.engine import quirks
from stoker.engine.protocol import Json
from stoker.inference.call import Call
from stoker.inference.chat import count_tokens, generate_chat, render_prompt
from stoker.inference.errors import typed
from stoker.inference.events import (
    End,
    Event,
    Start,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    Usage,
)
from stoker.inference.messages import with_call_ids
from stoker.inference.request import (
    Attachment,
    ChatRequest,
    Count,
    Message,
    Part,
    TextPart,
    Thinking,
    TokenLimit,
    ToolCall,
)
from stoker.inference.schemas import ResponseFormat
from stoker.server.fields import (
    ACCOUNT_HINTS,
    NOT_OFFERED,
    SAMPLING,
    Fields,
    Unsupported,
    chat_request,
)
from stoker.server.openai.tools import CallShapes, parse_call, parse_tools
from stoker.server.replies import DONE, Writer, respond
from stoker.server.services import json_response, read_call

_TEXT_ONLY = "Chat replies are text; /v1/audio/speech makes speech."
FIELDS = Fields(
    required=("messages",),
    types={
        **SAMPLING,
        "messages": list[Json],
        "max_completion_tokens": TokenLimit,
        "logprobs": bool,
        "top_logprobs": Count,
        "parallel_tool_calls": bool,
        "tools": list[Json],
        "functions": list[Json],
        "response_format": ResponseFormat,
        "reasoning_effort": str,
        "think": bool | str,
        "chat_template_kwargs": dict,
        "_debug_render_only": bool,
    },
    unsupported={
        "audio": Unsupported(_TEXT_ONLY),
        "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
        "moderation": NOT_OFFERED,
    },
    hints=(*ACCOUNT_HINTS, "prediction", "verbosity", "web_search_options"),
)


async def complete(request: web.Request) -> web.StreamResponse:
    call, body = await read_call(request)
    chat = parse(call, body)
    if not body.get("_debug_render_only"):
        writer = ChatCompletionWriter(call.model.name, chat, CallShapes(body))
        return await respond(request, generate_chat(call, chat), writer, chat.streams)
    reply = {"object": "chat.completion", "model": call.model.name, "choices": []}
    info = {"rendered_template": await render_prompt(call, chat)}
    return json_response(reply | {"_debug_info": info})


async def count_input(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    count = await count_tokens(call, parse(call, body))
    return json_response({"input_tokens": count, "object": "response.input_tokens"})


async def apply_template(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    return json_response({"prompt": await render_prompt(call, parse(call, body))})


def parse(call: Call, body: Json) -> ChatRequest:
    body = FIELDS.accept(call, body)
    body.pop("_debug_render_only", None)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    tools, choice = parse_tools(call, body)
    thinking = _thinking(body)
    chat = chat_request(body, _messages(body["messages"]))
    return replace(chat, tools=tools, tool_choice=choice, thinking=thinking)


class ChatCompletionWriter(Writer[Event]):
    terminator = DONE

    def __init__(self, model: str, chat: ChatRequest, shapes: CallShapes) -> None:
        self._model = model
        self._chat = chat
        self._shapes = shapes
        self._identity: Json = {}

    def write(self, item: Event) -> Iterable[Json]:
        if isinstance(item, Usage):
            rest: Json = {"choices": [], "usage": _usage([item])}
        else:
            choice: Json = {"index": item.choice, "delta": _delta(item) | item.extra_delta}
            rest = {"choices": [self._choice(choice, [item])]}
        return [self._envelope([item], "chat.completion.chunk") | rest]

    def whole(self, items: list[Event]) -> Json:
        by_choice = defaultdict[int, list[Event]](list)
        for event in items:
            by_choice[event.choice].append(event)
        choices = [
            self._choice({"index": index, "message": self._message(events)}, events)
            for index, events in sorted(by_choice.items())
        ]
        reply = self._envelope(items, "chat.completion") | {"choices": choices}
        usages = [event for event in items if isinstance(event, Usage)]
        return reply | {"usage": _usage(usages)} if usages else reply

    def _envelope(self, events: Sequence[Event], kind: str) -> Json:
        """Returns the fields around the choices: the engine's own, or else stoker's."""
        fields: Json = {}
        for event in events:
            fields |= event.extra
            if event.timings:
                fields["timings"] = event.timings
        # A reply may take the engine several requests, and has the id of the first.
        self._identity = self._identity or {
            "id": events[0].extra.get("id") or f"chatcmpl-{secrets.token_hex(16)}",
            "created": events[0].extra.get("created") or int(time.time()),
            "system_fingerprint": events[0].extra.get("system_fingerprint", "fp_stoker"),
            "model": self._model,
        }
        quirks.hide_stale_cache(fields)
        return fields | self._identity | {"object": kind}

    def _choice(self, choice: Json, events: Sequence[Event]) -> Json:
        choice["finish_reason"] = next((e.reason for e in events if isinstance(e, End)), None)
        if tokens := [token for event in events for token in event.logprobs]:
            if self._chat.logprobs == 0:
                tokens = [token | {"top_logprobs": []} for token in tokens]
            choice["logprobs"] = {"content": tokens}
        self._shapes.restore(choice)
        return choice

    def _message(self, events: Sequence[Event]) -> Json:
        message: Json = {"role": "assistant"}
        calls: dict[int, Json] = {}
        for event in events:
            message |= event.extra_delta
            if isinstance(event, ToolCallDelta):
                call = calls.setdefault(event.number, _call(event.id, event.name, ""))
                call["function"]["arguments"] += event.text
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        message["content"] = None if self._chat.tool_choice.mode == "required" else text
        if thought := "".join(event.text for event in events if isinstance(event, ThinkingDelta)):
            message |= _thought(thought)
        return message | {"tool_calls": list(calls.values())} if calls else message


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: Json | None = None


def _thinking(body: Json) -> Thinking | None:
    """Takes out Ollama's `think`, OpenRouter's `reasoning` and OpenAI's `reasoning_effort`."""
    think, effort = body.pop("think", ""), body.pop("reasoning_effort", "")
    nested = typed(body.pop("reasoning", {}), _Reasoning, "reasoning").effort
    if think != "":
        thinking = Thinking.of(think, "think", is_required=True)
        return replace(thinking, effort=effort) if think is True else thinking
    if nested:
        return Thinking.of(nested, "reasoning.effort")
    return Thinking.of(effort, "reasoning_effort") if effort else None


def _messages(given: list[Json]) -> list[Message]:
    messages, older = list[Message](), list[int]()
    for fields, known in zip(given, typed(given, list[_Message], "messages"), strict=True):
        # A null or empty field stays among the extras, as it was sent.
        extra = {k: v for k, v in fields.items() if not (v and k in _Message.__struct_fields__)}
        thought = fields.get("reasoning")  # Ollama's name for it.
        content = known.content
        message = Message(
            known.role,
            list(map(_part, content)) if isinstance(content, list) else content,
            known.reasoning_content or (thought if isinstance(thought, str) else ""),
            [parse_call(call) for call in known.tool_calls or ()],
            known.tool_call_id or "",
            known.name or "",
            extra,
        )
        if known.function_call:
            older.append(len(messages))
            message = structs.replace(
                message, tool_calls=[parse_call({"function": known.function_call})]
            )
        elif known.role == "function":
            older.append(len(messages))
            message = structs.replace(message, role="tool", content=message.content or "")
        messages.append(message)
    # Calls and results of the older shape have no ids.
    for index, linked in zip(older, with_call_ids([messages[i] for i in older]), strict=True):
        messages[index] = linked
    return messages


def _part(given: Json) -> Part:
    match given:
        case {"type": "text", "text": str(text), **extra}:
            return TextPart(text, extra)
        case {"image_url": str(url)}:  # Ollama takes a URL without an object around it.
            return Attachment(given | {"image_url": {"url": url}})
    return Attachment(given)


def _delta(event: Event) -> Json:
    match event:
        case Start():
            return {"role": "assistant", "content": None}
        case TextDelta(text) if text:
            return {"content": text}
        case ThinkingDelta(text):
            return _thought(text)
        case ToolCallDelta(number, text, call_id, name) if call_id or name:
            return {"tool_calls": [{"index": number, **_call(call_id, name, text)}]}
        case ToolCallDelta(number, text):
            return {"tool_calls": [{"index": number, "function": {"arguments": text}}]}
    return {}


def _thought(text: str) -> Json:
    """Has it under llama-server's name and under Ollama's."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return ToolCall(call_id, name, arguments).to_json()


def _usage(usages: Sequence[Usage]) -> Json:
    """Each choice reports the prompt, which they share."""
    first, written = usages[0], sum(usage.output_tokens for usage in usages)
    return {
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        **first.extra.get("usage", {}),
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": first.prompt_tokens + written,
    }
