"""What every chat dialect shares, once its request has the shape of OpenAI's chat."""

import contextlib
from collections.abc import AsyncIterator
from typing import Literal

import msgspec
from aiohttp import web

from stoker.api.errors import ApiError, refuse
from stoker.api.fields import SAMPLING, report_ignored, typed
from stoker.api.forced_call import ForcedCallWriter
from stoker.api.media import find_media, require_media
from stoker.api.prompting.request import Chat as Chat
from stoker.api.replies import Writer, respond
from stoker.api.services import Call
from stoker.api.tools import require_tools, resolve_tool_choice
from stoker.runtime.instance import CHAT, Instance, Json


class _NamedSchema(msgspec.Struct):
    schema: Json


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Json | None = None


async def answer(call: Call, chat: Chat, writer: Writer) -> web.StreamResponse:
    body, is_forced_call = resolve_tool_choice(chat.body)
    async with _lease(call, chat, slots=body.get("n", 1)) as instance:
        require_generation(call, instance)
        writer.leased(instance)
        writer = ForcedCallWriter(writer) if is_forced_call else writer
        return await respond(call, instance, CHAT, body, writer)


async def render_prompt(call: Call, chat: Chat) -> Json:
    """`{"prompt": text}`, as `answer` would have it after any cut."""
    body, _ = resolve_tool_choice(chat.body)
    async with _lease(call, chat, slots=0) as instance:
        rendered: Json = await instance.call("/apply-template", body)
        return rendered


async def count_tokens(call: Call, chat: Chat) -> int:
    body, _ = resolve_tool_choice(chat.body)
    async with _lease(call, chat, slots=0) as instance:
        return await instance.count_chat_tokens(body)


def with_extra_params(body: Json) -> Json:
    """llama-server's way to pass its own fields through a translated dialect."""
    extra = typed(body.pop("extra_params", {}), Json, "extra_params")
    for name, value in extra.items():
        if name not in SAMPLING and name in body:
            raise refuse("extra_params", f"sets {name!r}, which the request sets itself.")
        typed(value, SAMPLING.get(name, object), "extra_params")
    if (merged := body | extra).get("n", 1) != 1:
        raise refuse("n", "must be 1: this API has no place for several replies.")
    return merged


def require_generation(call: Call, instance: Instance) -> None:
    kind = instance.launch.planned.facts.kind
    if kind != "generation":
        route = "/v1/rerank" if kind == "rerank" else "/v1/embeddings"
        raise ApiError(400, f"{call.model.name} is a model for {kind}. Use it with {route}.")


@contextlib.asynccontextmanager
async def _lease(call: Call, chat: Chat, slots: int) -> AsyncIterator[Instance]:
    """An instance that can do all that the chat asks for."""
    field = chat.messages_field
    if not chat.body["messages"]:
        raise refuse(field, "is empty. Send at least one message.")
    media = find_media(chat.body["messages"], field)
    async with call.lease(slots) as instance:
        require_media(media, instance.abilities, field)
        require_tools(chat.body, instance.abilities, field)
        if not instance.abilities.renders_names and any(map(_is_named, chat.body["messages"])):
            report_ignored(call, "messages.name")
        if chat.thinking_field and not instance.abilities.thinks:
            raise refuse(
                chat.thinking_field,
                "asks for thinking, which this model's chat template has no place for. "
                "Leave it out, or use a model that thinks.",
            )
        yield instance


def _is_named(message: Json) -> bool:
    return bool(message.get("name")) and message.get("role") != "tool"
