"""The ways in which a draft becomes a request to the engine."""

import asyncio
import datetime
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from stoker.errors import InputError
from stoker.gguf.header import ModelFacts
from stoker.launch.template import configured_template, template_in_use
from stoker.models.model import Model
from stoker.scheduler.control_tokens import NO_CONTROL_TOKENS
from stoker.scheduler.instance import CHAT, Abilities, Instance, Json
from stoker.scheduler.launch import PLACEHOLDER_TEMPLATE
from stoker.server.errors import refuse, speaks_ollama
from stoker.server.fields import typed
from stoker.server.prompting.completion import Completion
from stoker.server.prompting.counting import count_media
from stoker.server.prompting.draft import Draft
from stoker.server.prompting.messages import to_ollama, with_tags, without_old_thinking
from stoker.server.prompting.quoting import Quoter, Unquoted, control_tokens_of
from stoker.server.prompting.request import Chat
from stoker.server.prompting.roles import arrange
from stoker.server.services import Call
from stoker.server.sources import Relay, Source
from stoker.templates.choice import TemplateChoice
from stoker.templates.template import BARE_TEMPLATE, Template

_LEVELS = {"minimal": "low", "xhigh": "max", "ultra": "max"}
_THINK_TAGS = ("<think>", "</think>")
_THINK_TAGS_ONLY = "{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}"


class Form(Protocol):
    @property
    def quoter(self) -> Quoter: ...

    async def count(self, draft: Draft) -> int: ...


@dataclass(frozen=True)
class JinjaForm:
    """The engine renders the chat and parses the reply."""

    instance: Instance
    body: Json
    quoter: Quoter
    thinking_tags = _THINK_TAGS

    @property
    def abilities(self) -> Abilities:
        return self.instance.abilities

    async def text(self, draft: Draft) -> str:
        return await _apply_template(self.instance, (await self._body(draft))[0])

    async def count(self, draft: Draft) -> int:
        body, is_quoted = await self._body(draft)
        if not (is_quoted and self.quoter.is_exact):
            return await self.instance.count_chat_tokens(body)
        return await _count(self.quoter, await _apply_template(self.instance, body))

    async def source(self, draft: Draft) -> Source:
        body, is_quoted = await self._body(draft)
        if not is_quoted:
            return Relay(self.instance, CHAT, body)
        if not self.quoter.is_exact:
            return Unquoted(Relay(self.instance, CHAT, body), self.quoter)
        # The engine ignores these. They find the slot that holds the turns from the chat route.
        chat = {name: body[name] for name in body.keys() & {"messages", "chat_template_kwargs"}}
        prompt = await _apply_template(self.instance, body)
        reply = Completion(self.instance, body, self.quoter, prompt, extra=chat)
        return Unquoted(reply, self.quoter) if self.quoter.shows_quotes(prompt) else reply

    async def _body(self, draft: Draft) -> tuple[Json, bool]:
        """Also whether anything in it had to be quoted."""
        given = self.body | {"messages": await arrange(self.instance, draft.messages)}
        quoted = self.quoter.chat(given)
        return quoted, quoted is not given


@dataclass(frozen=True)
class FinishedForm:
    """stoker finishes the prompt and parses the reply."""

    instance: Instance
    body: Json
    quoter: Quoter
    chat: Chat
    template: Template | None
    drops_old_thinking: bool

    @property
    def thinking_tags(self) -> tuple[str, str]:
        return (self.template and self.template.thinking_tags) or _THINK_TAGS

    @property
    def abilities(self) -> Abilities:
        if not self.template:
            return self.instance.abilities
        return replace(
            self.instance.abilities,
            describes_tools="tools" in self.template.capabilities,
            renders_tool_calls=".ToolCalls" in self.template.source,
            renders_names=False,
            thinks="thinking" in self.template.capabilities,
        )

    async def text(self, draft: Draft) -> str:
        return (await self._render(draft))[0]

    async def count(self, draft: Draft) -> int:
        tokens = await _count(self.quoter, await self.text(draft.without_media()))
        return tokens + sum([await count_media(self.instance, part) for part in draft.media])

    async def source(self, draft: Draft) -> Source:
        prompt, media = await self._render(draft)
        parsed_by = self.template
        if not parsed_by and self.abilities.thinks and not self.chat.raw:
            parsed_by = Template(_THINK_TAGS_ONLY)
        quoter, thinks = self.quoter, bool(self._think)
        reply = Completion(self.instance, self.body, quoter, prompt, media, parsed_by, thinks)
        return Unquoted(reply, quoter) if quoter.shows_quotes(prompt) else reply

    @property
    def _think(self) -> bool | str | None:
        given = typed(self.body.get("chat_template_kwargs", {}), Json, "chat_template_kwargs")
        if (enabled := given.get("enable_thinking")) is None:
            return _thinks_unasked(self.instance) if self.abilities.thinks else None
        level = given.get("reasoning_effort")
        return _LEVELS.get(level, level) if enabled and isinstance(level, str) else bool(enabled)

    async def _render(self, draft: Draft) -> tuple[str, list[str]]:
        field = self.chat.messages_field
        is_jinja = not (self.template or self.chat.raw)
        given = await arrange(self.instance, draft.messages) if is_jinja else draft.messages
        body = self.quoter.chat(self.body | {"messages": given})
        if is_jinja:
            messages, media = with_tags(body["messages"], field)
            text = await _apply_template(self.instance, body | {"messages": messages})
            return draft.earlier + text, media
        messages, media = to_ollama(body["messages"], field)
        if self.chat.raw or not self.template:
            return messages[-1]["content"], media
        render = partial(self.template.render, think=self._think, today=datetime.date.today())
        tools = body.get("tools", ())
        if self.chat.suffix:
            render = partial(render, [], prompt=messages[-1]["content"], suffix=draft.suffix)
        else:
            messages = without_old_thinking(messages) if self.drops_old_thinking else messages
            render = partial(render, messages, tools=tools)
        # Any template may loop for as long as the interpreter allows.
        return draft.earlier + await asyncio.to_thread(render), media


ChatForm = JinjaForm | FinishedForm


def choose_form(
    call: Call, chat: Chat, instance: Instance, body: Json, has_media: bool = False
) -> ChatForm:
    template = _template(call, chat, instance)
    if chat.suffix and not (template and "insert" in template.capabilities):
        raise refuse("suffix", "has no place in this model's template. Use /infill.")
    is_finished = chat.raw or chat.suffix or (template and not template.has_turns)
    source = template.source if template else _jinja_source(instance)
    control = NO_CONTROL_TOKENS if is_finished else control_tokens_of(call, instance, source)
    if template or chat.raw or chat.context:
        quoter = Quoter(instance, control, is_exact=not has_media)
        drops_old_thinking = _drops_old_thinking(call.model, instance)
        return FinishedForm(instance, body, quoter, chat, template, drops_old_thinking)
    # Only the chat route parses calls and thinking, and neither it nor media go with tokens.
    needs_text = has_media or body.get("tools") or instance.abilities.thinks
    return JinjaForm(instance, body, Quoter(instance, control, is_exact=not needs_text))


async def _apply_template(instance: Instance, body: Json) -> str:
    return str((await instance.call("/apply-template", body))["prompt"])


async def _count(quoter: Quoter, prompt: str) -> int:
    instance = quoter.instance
    return await instance.count_tokens(await quoter.spell(prompt.removeprefix(instance.added_bos)))


def _drops_old_thinking(model: Model, instance: Instance) -> bool:
    """Ollama's own rule, names included: any other would give some model a different prompt."""
    stem = model.name.rpartition("/")[2].partition(":")[0].lower()
    return stem == "deepseek-r1" or instance.launch.plan.facts.architecture == "qwen3"


def _template(call: Call, chat: Chat, instance: Instance) -> Template | None:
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
    if choice.is_missing and speaks_ollama(call.request):
        return Template(BARE_TEMPLATE)  # The engine would make up ChatML for this base model.
    return Template(choice.source) if choice.is_go else None


def template_of(call: Call, header: ModelFacts) -> TemplateChoice:
    services = call.services
    return template_in_use(call.model, header, services.settings.go_template, call.config)


def _jinja_source(instance: Instance) -> str:
    planned = instance.launch.plan
    flagged = configured_template(planned.config)
    return flagged or planned.facts.chat_template or ""


def _thinks_unasked(instance: Instance) -> bool:
    return instance.launch.plan.config.reasoning != "off"
