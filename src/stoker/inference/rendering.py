"""Chooses a chat's template, makes the engine's request with it, and starts the reply.

With a Jinja template the engine renders the messages and parses the reply. With a Go template, a
raw prompt or earlier tokens, stoker finishes the prompt and `native_chat` parses the reply.
"""

import asyncio
import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
from msgspec import structs

from stoker.engine import quirks
from stoker.engine.protocol import CHAT, Json, token_limit
from stoker.errors import InputError
from stoker.gguf.header import ModelFacts
from stoker.inference import jinja
from stoker.inference.call import Call
from stoker.inference.errors import refuse
from stoker.inference.escaping import Escaper, control_tokens_of
from stoker.inference.events import Batches, ChatChunks, Event, mapped
from stoker.inference.generation import generate, generate_whole
from stoker.inference.media import count_media
from stoker.inference.native_chat import NativeChat
from stoker.inference.request import (
    SYSTEM_ROLES,
    Attachment,
    ChatRequest,
    Message,
    TextPart,
    Tool,
    ToolCall,
)
from stoker.inference.schemas import Rewritten, native_fields
from stoker.inference.truncation import PromptInputs
from stoker.launch.template import configured_template, template_in_use
from stoker.scheduler.control_tokens import NO_CONTROL_TOKENS
from stoker.scheduler.instance import Abilities, Instance
from stoker.scheduler.launch import PLACEHOLDER_TEMPLATE
from stoker.scheduler.lease import Lease
from stoker.templates.choice import TemplateChoice
from stoker.templates.template import Template

_LEVELS = {"minimal": "low", "xhigh": "max", "ultra": "max"}
_THINK_TAGS = ("<think>", "</think>")
_THINK_TAGS_ONLY = "{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}"
_INLINE_THINKING = re.compile(r"\A\s*<think>.*?(</think>\s*|\Z)", re.DOTALL)
_SHORT_REPLY = 64
"""Up to so many tokens, a reply whose caller has left ends soon enough by itself."""


@dataclass(frozen=True)
class JinjaRenderer:
    """The engine renders the chat and parses the reply."""

    lease: Lease
    chat: ChatRequest
    escaper: Escaper
    rewritten: Rewritten
    thinking_tags = _THINK_TAGS

    @property
    def abilities(self) -> Abilities:
        return self.lease.instance.abilities

    async def text(self, inputs: PromptInputs) -> str:
        return await self.lease.instance.apply_template((await self._body(inputs))[0])

    async def count(self, inputs: PromptInputs) -> int:
        body, is_escaped = await self._body(inputs)
        if not (is_escaped and self.escaper.is_exact):
            return await self.lease.instance.count_chat_tokens(body)
        return await _count(self.escaper, await self.lease.instance.apply_template(body))

    async def start(self, inputs: PromptInputs) -> Batches[Event]:
        """Makes the engine's request, and returns the generator that sends it."""
        body, is_escaped = await self._body(inputs)
        if not is_escaped:
            return self._relay(body)
        if not self.escaper.is_exact:
            return self.escaper.unescaped(self._relay(body))
        # Only the native route takes tokens. It ignores these fields, by which the KV cache finds
        # the slot that holds the turns from the chat route.
        turns = {name: body[name] for name in body.keys() & {"messages", "chat_template_kwargs"}}
        chat = replace(self.chat, extra=self.chat.extra | turns)
        prompt = await self.lease.instance.apply_template(body)
        return NativeChat(self.lease, chat, self.escaper, prompt).generate()

    async def _body(self, inputs: PromptInputs) -> tuple[Json, bool]:
        """Returns the body for the chat route, and whether anything in it had to be escaped."""
        instance = self.lease.instance
        given = await jinja.arrange(instance, inputs.messages)
        escaped = self.escaper.chat(given, self.rewritten.tools)
        messages, tools = escaped or (given, self.rewritten.tools)
        messages = await jinja.without_references(instance, messages, tools)
        chat = self.chat
        if arguments := jinja.template_arguments(instance, tools):
            chat = replace(chat, template_arguments=arguments | chat.template_arguments)
        body = _chat_body(chat, messages, tools)
        if chat.schema and not chat.grammar and self.lease.config.unread("--no-jinja"):
            body |= await native_fields(chat.schema, instance)
        elif chat.schema is not None:
            body["response_format"] = self.rewritten.response_format
        return body, escaped is not None

    def _relay(self, body: Json) -> Batches[Event]:
        """Streams from the engine even for a whole reply, since only a stream can be stopped."""
        chat, limit = self.chat, token_limit(body)
        is_short = limit is not None and limit <= _SHORT_REPLY
        if chat.logprobs is not None and is_short and not chat.streams:
            return self._whole(body)  # A stream has no probabilities for tokens that add no text.
        if chat.tools or not chat.streams:
            body = quirks.with_native_logprobs(body)
        body = body | {"stream": True} if chat.streams else quirks.as_stream(body)
        return mapped(generate(self.lease, CHAT, body), ChatChunks().read)

    async def _whole(self, body: Json) -> Batches[Event]:
        yield ChatChunks().read_whole(await generate_whole(self.lease, CHAT, body))


@dataclass(frozen=True)
class TextRenderer:
    """stoker finishes the prompt and parses the reply."""

    lease: Lease
    chat: ChatRequest
    escaper: Escaper
    template: Template | None
    """None for a raw prompt, and for earlier tokens before a Jinja template's text."""

    @property
    def thinking_tags(self) -> tuple[str, str]:
        return (self.template and self.template.thinking_tags) or _THINK_TAGS

    @property
    def abilities(self) -> Abilities:
        if not self.template:
            return self.lease.instance.abilities
        return replace(
            self.lease.instance.abilities,
            describes_tools="tools" in self.template.capabilities,
            defers_tools=False,
            renders_tool_calls=".ToolCalls" in self.template.source,
            renders_names=False,
            thinks="thinking" in self.template.capabilities,
        )

    async def text(self, inputs: PromptInputs) -> str:
        return (await self._render(inputs))[0]

    async def count(self, inputs: PromptInputs) -> int:
        tokens = await _count(self.escaper, await self.text(inputs.without_media()))
        return tokens + sum(
            [await count_media(self.lease.instance, p.fields) for p in inputs.media]
        )

    async def start(self, inputs: PromptInputs) -> Batches[Event]:
        """Makes the engine's request, and returns the generator that sends it."""
        prompt, media = await self._render(inputs)
        parsed_by = self.template
        if not parsed_by and self.abilities.thinks and not self.chat.raw:
            parsed_by = Template(_THINK_TAGS_ONLY)
        thinks = bool(self._think)
        reply = NativeChat(self.lease, self.chat, self.escaper, prompt, media, parsed_by, thinks)
        return reply.generate()

    @property
    def _think(self) -> bool | str | None:
        """The switch or the level that a Go template reads."""
        arguments = _template_arguments(self.chat)
        if (enabled := arguments.get("enable_thinking")) is None:
            if not self.abilities.thinks:
                return None
            enabled = self.lease.instance.launch.plan.config.reasoning != "off"
        level = arguments.get("reasoning_effort")
        return _LEVELS.get(level, level) if enabled and isinstance(level, str) else bool(enabled)

    async def _render(self, inputs: PromptInputs) -> tuple[str, list[str]]:
        """Returns the prompt and its media in base64. `[img-N]` stands for the Nth of them."""
        chat, instance, media = self.chat, self.lease.instance, list[str]()
        is_jinja = not (self.template or chat.raw)
        given = await jinja.arrange(instance, inputs.messages) if is_jinja else inputs.messages
        messages, tools = self.escaper.chat(given, chat.tools) or (given, chat.tools)
        texts = [_tagged(message, media, chat.messages_field) for message in messages]
        if chat.raw:
            return texts[-1], media
        if not self.template:
            tagged = [structs.replace(m, content=t) for m, t in zip(messages, texts, strict=True)]
            text = await instance.apply_template(_chat_body(chat, tagged, tools))
            return inputs.earlier + text, media
        render = partial(self.template.render, think=self._think, today=datetime.date.today())
        if chat.suffix:
            render = partial(render, [], prompt=texts[-1], suffix=inputs.suffix)
        else:
            if _drops_old_thinking(self.lease):
                texts = _without_old_thinking(messages, texts)
            values = _go_messages(messages, texts, chat.messages_field)
            render = partial(render, values, tools=[tool.to_json() for tool in tools])
        # Any template may loop for as long as the interpreter allows.
        return inputs.earlier + await asyncio.to_thread(render), media


ChatRenderer = JinjaRenderer | TextRenderer


def choose_renderer(
    call: Call, lease: Lease, chat: ChatRequest, rewritten: Rewritten, has_media: bool
) -> ChatRenderer:
    instance = lease.instance
    template = _go_template(call, chat, instance)
    if chat.suffix and not (template and "insert" in template.capabilities):
        raise refuse("suffix", "has no place in this model's template. Use /infill.")
    is_finished = chat.raw or chat.suffix or (template and not template.has_turns)
    source = template.source if template else _jinja_source(instance)
    control = NO_CONTROL_TOKENS if is_finished else control_tokens_of(call, instance, source)
    if template or chat.raw or chat.context:
        return TextRenderer(lease, chat, Escaper(instance, control, not has_media), template)
    # Only the chat route parses calls and thinking, and neither it nor media go with tokens.
    needs_text = has_media or chat.tools or instance.abilities.thinks
    return JinjaRenderer(lease, chat, Escaper(instance, control, not needs_text), rewritten)


def template_of(call: Call, header: ModelFacts) -> TemplateChoice:
    return template_in_use(call.model, header, call.settings.go_template, call.config)


def _go_template(call: Call, chat: ChatRequest, instance: Instance) -> Template | None:
    """Returns the Go template that renders the chat, or None if the engine's Jinja one does."""
    instructions, planned = call.model.instructions, instance.launch.plan
    if source := chat.template or (instructions.template if chat.suffix else ""):
        return Template(source)
    if PLACEHOLDER_TEMPLATE in planned.config.choices:
        if not (instructions.template or chat.raw):
            raise InputError(
                f"The engine cannot parse the chat template of {call.model.name}. "
                "Give it a TEMPLATE in a Modelfile."
            )
        return Template(instructions.template)
    choice = template_of(call, planned.facts)
    if choice.unknown_renderer and not chat.raw:
        raise InputError(
            f"{call.model.name} needs Ollama's renderer {choice.unknown_renderer[:80]!r}. stoker "
            "has no template for it, and the GGUF has none. Pull a GGUF of this model from Hugging "
            "Face, or give it a template with --chat-template-file."
        )
    if choice.is_missing and chat.fallback_template:
        return Template(chat.fallback_template)
    return Template(choice.source) if choice.is_go else None


def _jinja_source(instance: Instance) -> str:
    planned = instance.launch.plan
    flagged = configured_template(planned.config)
    return flagged or planned.facts.chat_template or ""


def _chat_body(chat: ChatRequest, messages: Sequence[Message], tools: Sequence[Tool]) -> Json:
    """Returns the body for the engine's chat route, without the schema and `stream`."""
    body: Json = chat.fields | {"messages": [message.to_json() for message in messages]}
    if tools:
        body |= {"tools": [tool.to_json() for tool in tools], "tool_choice": chat.tool_choice.mode}
    if chat.parallel_tool_calls is not None:
        body["parallel_tool_calls"] = chat.parallel_tool_calls
    if chat.grammar:
        body["grammar"] = chat.grammar
    if chat.logprobs is not None:
        # Asked for no alternatives, the engine leaves out the chosen token's probability too.
        body |= {"logprobs": True, "top_logprobs": max(chat.logprobs, 1)}
    if chat.wants_usage:
        body["stream_options"] = {**body.get("stream_options", {}), "include_usage": True}
    if chat.wants_stop_word:  # Only the verbose reply has it.
        body |= {"verbose": True, "response_fields": ["stopping_word"]}
    if chat.thinking and chat.thinking.effort:
        body["reasoning_effort"] = chat.thinking.effort
    if arguments := _template_arguments(chat):
        body["chat_template_kwargs"] = arguments
    return body


def _template_arguments(chat: ChatRequest) -> Json:
    """`enable_thinking` is the one switch that engines of every age obey."""
    if chat.thinking is None:
        return chat.template_arguments
    switch = (
        {} if chat.thinking.is_enabled is None else {"enable_thinking": chat.thinking.is_enabled}
    )
    arguments = switch | chat.template_arguments
    if chat.thinking.effort not in ("", "none"):
        arguments.setdefault("reasoning_effort", chat.thinking.effort)
    return arguments


async def _count(escaper: Escaper, prompt: str) -> int:
    instance = escaper.instance
    return await instance.count_tokens(
        await escaper.encode(prompt.removeprefix(instance.added_bos))
    )


def _go_messages(messages: Sequence[Message], texts: Sequence[str], field: str) -> list[Json]:
    """Returns the values that a Go template reads, with `texts` as their contents."""
    values, names = [], dict[str, str]()
    for message, text in zip(messages, texts, strict=True):
        names |= {call.id: call.name for call in message.tool_calls if call.id}
        tool_name = message.name or names.get(message.tool_call_id, "")
        values.append(
            {
                "role": "system" if message.role in SYSTEM_ROLES else message.role,
                "content": text,
                "thinking": message.thinking,
                "tool_calls": [_go_call(c, n, field) for n, c in enumerate(message.tool_calls)],
                "tool_name": tool_name if message.role == "tool" else "",
                "tool_call_id": message.tool_call_id,
            }
        )
    return values


def _go_call(call: ToolCall, number: int, field: str) -> Json:
    arguments = call.arguments
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=Json)
        except (msgspec.DecodeError, RecursionError):
            reason = f"has a call of {call.name!r} whose arguments are not a JSON object."
            raise refuse(field, reason) from None
    return {"id": call.id, "function": {"index": number, "name": call.name, "arguments": arguments}}


def _tagged(message: Message, media: list[str], field: str) -> str:
    """Returns the content with a tag for each file, and appends the files to `media`.

    As in Ollama, they go where a text has `[img]`, and otherwise stay in their place.
    """
    if not isinstance(message.content, list):
        return message.content or ""
    places = sum(part.text.count("[img]") for part in message.content if isinstance(part, TextPart))
    placed, opening, pieces = list[str](), list[str](), list[str]()
    for part in message.content:
        if isinstance(part, TextPart):
            pieces.append(part.text)
        elif part.referenced_tool:
            pieces.append(part.referenced_tool)
        else:
            (placed if len(placed) < places else pieces or opening).append(f"[img-{len(media)}]")
            media.append(_base64_of(part, field))
    text = "".join(opening) + "\n\n".join(pieces)
    around = text.split("[img]", len(placed))
    return "".join(piece + tag for piece, tag in zip(around, [*placed, ""], strict=True))


def _base64_of(part: Attachment, field: str) -> str:
    if part.type in ("image_url", "input_audio"):
        match part.fields.get(part.type):
            case {"data": str(source)} | {"url": str(source)} if source:
                return source.rpartition(",")[2]
    reason = f"has a part of the type {part.type[:40]!r} that this model's template cannot take."
    raise refuse(field, f"{reason} Send text, an image or audio.")


def _drops_old_thinking(lease: Lease) -> bool:
    """Follows Ollama's rule, names included: any other would change some model's prompt."""
    stem = lease.model.name.rpartition("/")[2].partition(":")[0].lower()
    return stem == "deepseek-r1" or lease.instance.launch.plan.facts.architecture == "qwen3"


def _without_old_thinking(messages: Sequence[Message], texts: Sequence[str]) -> list[str]:
    """Some clients send a model's thinking back inside its content."""
    asked = max((index for index, m in enumerate(messages) if m.role == "user"), default=0)
    return [
        _INLINE_THINKING.sub("", text) if message.role == "assistant" and index < asked else text
        for index, (message, text) in enumerate(zip(messages, texts, strict=True))
    ]
