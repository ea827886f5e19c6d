"""What every chat dialect shares, once its request has the shape of OpenAI's chat."""

import re
from dataclasses import replace
from functools import partial

from aiohttp import web

from stoker.scheduler.instance import Abilities, EngineRefusalError, Instance, Json
from stoker.server.call_or_format import CallOrFormat
from stoker.server.chat_body import apply_think, with_nested_schema, without_effort
from stoker.server.errors import ApiError, refuse, speaks_ollama
from stoker.server.fields import SAMPLING, report_ignored, typed, without_empty_stops
from stoker.server.forced_call import ForcedCallWriter
from stoker.server.history import media_of_tools, repaired, without_media_of_tools
from stoker.server.media import find_media, require_media
from stoker.server.prompting.context_tokens import WithContext
from stoker.server.prompting.draft import Draft
from stoker.server.prompting.forms import ChatForm, JinjaForm, choose_form
from stoker.server.prompting.leasing import Job, fitted
from stoker.server.prompting.messages import instructed
from stoker.server.prompting.request import Chat as Chat
from stoker.server.replies import Writer, respond
from stoker.server.schemas.check import checked
from stoker.server.schemas.requests import for_chat_route
from stoker.server.services import Call
from stoker.server.sources import Source
from stoker.server.tools import TOOLS_ADVICE, Reply, omits_calls, require_tools, resolve_tool_choice
from stoker.server.vetting import vet

_ABOUT_EFFORT = re.compile(r"reasoning.effort", re.IGNORECASE)


async def answer(call: Call, chat: Chat, writer: Writer) -> web.StreamResponse:
    chat = await _prepared(call, chat)
    try:
        return await _answer(call, chat, writer)
    except EngineRefusalError as error:
        # Some templates raise on a level of effort that they lack, and only trying tells which.
        field = chat.thinking_field
        if not (field and "reasoning_effort" in chat.body and _ABOUT_EFFORT.search(str(error))):
            raise
    report_ignored(call, field)
    return await _answer(call, replace(chat, body=without_effort(chat.body)), writer)


async def _answer(call: Call, chat: Chat, writer: Writer) -> web.StreamResponse:
    body, reply = resolve_tool_choice(chat.body)
    async with fitted(call, await _job(call, chat, body), slots=body.get("n", 1)) as ready:
        instance, form = ready.instance, ready.form
        require_generation(call, instance)
        writer.leased()
        if reply is Reply.CALL_OR_FORMAT:
            source: Source = CallOrFormat(form, ready.draft)
        else:
            source = await form.source(ready.draft)
        if reply is not Reply.FORCED_CALL:
            source = checked(source, chat.body)
        if chat.returns_context:
            source = WithContext(
                source, form.quoter, partial(form.text, ready.draft), form.thinking_tags
            )
        writer = ForcedCallWriter(writer) if reply is Reply.FORCED_CALL else writer
        return await respond(call, source, writer, bool(chat.body.get("stream")))


async def render_prompt(call: Call, chat: Chat) -> Json:
    """`{"prompt": text}`, as `answer` would have it after any cut. No length is refused."""
    chat = await _prepared(call, chat)
    job = await _job(call, chat, resolve_tool_choice(chat.body)[0])
    async with fitted(call, replace(job, is_measured=call.cuts(chat.cuts)), slots=0) as ready:
        return {"prompt": await ready.form.text(ready.draft)}


async def count_tokens(call: Call, chat: Chat) -> int:
    """Before any cut, since callers ask in order to stay within the context."""
    chat = await _prepared(call, chat)
    job = await _job(call, chat, resolve_tool_choice(chat.body)[0])
    async with fitted(call, replace(job, is_measured=False), slots=0) as ready:
        return await ready.form.count(ready.draft)


def with_extra_params(body: Json) -> Json:
    """llama-server's way to pass its own fields through a translated dialect."""
    extra = typed(body.pop("extra_params", {}), Json, "extra_params")
    for name, value in extra.items():
        if name not in SAMPLING and name in body:
            raise refuse("extra_params", f"sets {name!r}, which the request sets itself.")
        typed(value, SAMPLING.get(name, object), "extra_params")
    if (merged := body | extra).get("n", 1) != 1:
        raise refuse("n", "must be 1: this API has no place for several replies.")
    return without_empty_stops(merged)


def require_generation(call: Call, instance: Instance) -> None:
    kind = instance.launch.plan.facts.kind
    if kind != "generation":
        route = "/v1/rerank" if kind == "rerank" else "/v1/embeddings"
        raise ApiError(400, f"{call.model.name} is a model for {kind}. Use it with {route}.")


async def _prepared(call: Call, chat: Chat) -> Chat:
    messages = repaired(chat.body["messages"])
    if needed := media_of_tools(messages):
        # With a keep_alive of 0 this look would unload the model.
        async with replace(call, terms=replace(call.terms, keep_alive=None)).lease(0) as instance:
            missing = needed - instance.abilities.media
        if missing:
            messages = without_media_of_tools(messages, missing)
            report_ignored(call, "messages.tool_media")
    return replace(chat, body=with_nested_schema(chat.body) | {"messages": messages})


async def _job(call: Call, chat: Chat, body: Json) -> Job[ChatForm]:
    if not body["messages"]:
        raise refuse(chat.messages_field, "is empty. Send at least one message.")
    await vet(call, chat.body, chat.messages_field)
    schemas = await for_chat_route(body)
    if chat.think is not None:
        apply_think(body, chat.think)
    instructions = call.model.instructions
    draft = Draft(instructed(chat, instructions), suffix=chat.suffix)
    media = find_media(draft.messages, chat.messages_field)

    def form(instance: Instance, whole: Json) -> ChatForm:
        chosen = choose_form(call, chat, instance, whole, has_media=bool(media))
        require_media(media, chosen.abilities, chat.messages_field)
        _require_places(call, chat, chosen.abilities)
        is_relayed = isinstance(chosen, JinjaForm)
        return replace(chosen, body=chosen.body | schemas) if is_relayed else chosen

    return Job(
        body,
        draft,
        form,
        cuts=chat.cuts,
        defaults=chat.defaults,
        context=chat.context,
        template_bytes=len(chat.template or instructions.template),
        grows_by_turns=chat.raw or bool(chat.context),
    )


def _require_places(call: Call, chat: Chat, abilities: Abilities) -> None:
    """The template must have one for all that the chat holds."""
    messages = chat.body["messages"]
    require_tools(chat.body, abilities)
    if omits_calls(messages, abilities):
        if not speaks_ollama(call.request):
            raise refuse(
                chat.messages_field,
                f"has tool calls, which this model's chat template omits. {TOOLS_ADVICE}",
            )
        report_ignored(call, "messages.tool_calls")
    if not abilities.renders_names and any(map(_is_named, messages)):
        report_ignored(call, "messages.name")
    if chat.thinking_field and not abilities.thinks:
        if chat.think:
            raise ApiError(400, f'"{call.model.name}" does not support thinking', param="think")
        report_ignored(call, chat.thinking_field)


def _is_named(message: Json) -> bool:
    return bool(message.get("name")) and message.get("role") != "tool"
