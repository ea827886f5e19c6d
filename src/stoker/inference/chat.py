"""Answers a chat, or only renders or counts its prompt."""

import contextlib
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace

from stoker.engine.client import EngineRefusalError
from stoker.inference import schemas
from stoker.inference.admission import Job, fit, lease_for, require_generation, with_defaults
from stoker.inference.call import Call
from stoker.inference.errors import NO_THINKING, ApiError, refuse
from stoker.inference.escaping import Escaper, control_tokens_of, read_context
from stoker.inference.events import Batches, ContextTokens, End, Event, TextDelta, ThinkingDelta
from stoker.inference.limits import check_batch
from stoker.inference.media import find_media, load_media, require_media
from stoker.inference.messages import (
    media_holders,
    media_of_tools,
    repaired,
    with_instructions,
    without_media_of_tools,
)
from stoker.inference.rendering import ChatRenderer, choose_renderer
from stoker.inference.request import ChatRequest
from stoker.inference.sampling import check_alternatives, check_lists
from stoker.inference.tools import (
    TOOLS_ADVICE,
    Strategy,
    as_forced_call,
    call_or_format,
    resolve_tool_choice,
)
from stoker.inference.truncation import PromptInputs
from stoker.scheduler.instance import Abilities
from stoker.scheduler.lease import Lease

_ABOUT_EFFORT = re.compile(r"reasoning.effort", re.IGNORECASE)


async def generate_chat(call: Call, chat: ChatRequest) -> Batches[Event]:
    """Yields an empty batch once the chat is admitted, and then the reply's events."""
    async with _admit(call, chat, slots=chat.choices) as admitted:
        require_generation(admitted.lease)
        while True:  # Once more, if the template refuses the level of effort.
            try:
                inputs = await admitted.fit()
                renderer = admitted.renderer()
                yield []  # It may still wait for room in the KV cache.
                async with aclosing(await _start_reply(admitted, renderer, inputs)) as batches:
                    async for events in batches:
                        yield events
                return
            except EngineRefusalError as error:
                if not (field := _refused_effort(admitted.chat, error)):
                    raise
                call.ignore(field)
                admitted = replace(admitted, chat=_without_effort(admitted.chat))


async def render_prompt(call: Call, chat: ChatRequest) -> str:
    """Returns the prompt that `generate_chat` would use, after any truncation."""
    async with _admit(call, chat, slots=0) as admitted:
        truncates = chat.truncation.drops_turns(call.config)
        inputs = await admitted.fit() if truncates else admitted.job.inputs
        return await admitted.renderer().text(inputs)


async def count_tokens(call: Call, chat: ChatRequest) -> int:
    """Counts before any truncation, since callers ask in order to stay within the context."""
    async with _admit(call, chat, slots=0) as admitted:
        return await admitted.renderer().count(admitted.job.inputs)


@dataclass(frozen=True)
class _Admitted:
    """A valid chat that holds a lease on its model."""

    call: Call
    lease: Lease
    chat: ChatRequest
    strategy: Strategy
    rewritten: schemas.Rewritten
    job: Job

    async def fit(self) -> PromptInputs:
        return await fit(self.call, self.lease, self.job, self.renderer)

    def renderer(self) -> ChatRenderer:
        """Makes one for the lease's present instance, and refuses what that cannot do."""
        fields = with_defaults(self.call, self.lease, self.job)
        chat = self.chat.with_fields(fields)
        context = self.lease.instance.abilities.context
        check_alternatives(fields | {"top_logprobs": chat.logprobs}, context)
        media = find_media(media_holders(self.job.inputs.messages), chat.messages_field)
        renderer = choose_renderer(self.call, self.lease, chat, self.rewritten, bool(media))
        require_media(media, renderer.abilities, chat.messages_field)
        _require_places(self.call, chat, self.strategy, renderer.abilities)
        return renderer


@contextlib.asynccontextmanager
async def _admit(call: Call, chat: ChatRequest, slots: int) -> AsyncIterator[_Admitted]:
    """Validates the chat and takes its lease. What can be refused without the model is first."""
    if (messages := repaired(chat.messages)) != chat.messages:
        chat = replace(chat, messages=messages)
    if not chat.messages:
        raise refuse(chat.messages_field, "is empty. Send at least one message.")
    given, (chat, strategy) = chat, resolve_tool_choice(chat)
    check_lists(chat.fields)
    rewritten = await schemas.for_chat(given, chat, call.caller.owner)
    # Which of a tool's media are loaded depends on what the model can see.
    if not (tool_media := media_of_tools(chat.messages)):
        await _load_media(call, chat)
    job = _job(call, chat, slots)
    async with lease_for(call, job, defers_slots=bool(tool_media)) as lease:
        if missing := tool_media - lease.instance.abilities.media:
            call.ignore("messages.tool_media")
            chat = replace(chat, messages=without_media_of_tools(chat.messages, missing))
            job = _job(call, chat, slots)
        if tool_media:
            await _load_media(call, chat)
        if chat.context:
            escaper = Escaper(lease.instance, control_tokens_of(call, lease.instance))
            earlier = await read_context(escaper, chat.context)
            job = replace(job, inputs=replace(job.inputs, earlier=earlier))
        yield _Admitted(call, lease, chat, strategy, rewritten, job)


async def _start_reply(
    admitted: _Admitted, renderer: ChatRenderer, inputs: PromptInputs
) -> Batches[Event]:
    match admitted.strategy:
        case Strategy.PLAIN:
            batches = _checked(await renderer.start(inputs), admitted.chat)
        case Strategy.FORCED_CALL:
            batches = as_forced_call(await renderer.start(inputs))
        case Strategy.CALL_OR_FORMAT:
            batches = _checked(call_or_format(renderer, inputs), admitted.chat)
    return _with_context(batches, renderer, inputs) if admitted.chat.wants_context else batches


def _job(call: Call, chat: ChatRequest, slots: int) -> Job:
    instructions = call.model.instructions
    return Job(
        PromptInputs(with_instructions(chat, instructions), suffix=chat.suffix, fixed=chat.tools),
        chat.fields,
        slots,
        chat.truncation,
        defaults=chat.defaults,
        wants_logprobs=chat.logprobs is not None,
        template_bytes=len(chat.template or instructions.template),
        grows_by_turns=chat.raw or bool(chat.context),
    )


async def _load_media(call: Call, chat: ChatRequest) -> None:
    """A `prompt` among the unknown fields would reach the engine too, so it is checked alike."""
    stray = chat.extra.get("prompt")
    check_batch(stray, chat.messages_field)
    await load_media([media_holders(chat.messages), stray], call.media, chat.messages_field)


def _require_places(call: Call, chat: ChatRequest, strategy: Strategy, can: Abilities) -> None:
    """Refuses or reports whatever the chat holds and the template has no place for."""
    may_call = chat.tool_choice.mode != "none" or strategy is not Strategy.PLAIN
    if chat.tools and may_call and not can.describes_tools:
        raise refuse("tools", f"has no place in this model's chat template. {TOOLS_ADVICE}")
    if not can.defers_tools and any(tool.is_deferred for tool in chat.tools):
        call.ignore("tools.defer_loading")
    renders_calls = can.describes_tools or can.renders_tool_calls
    if not renders_calls and any(message.tool_calls for message in chat.messages):
        if not chat.allows_omitted_calls:
            reason = f"has tool calls, which this model's chat template omits. {TOOLS_ADVICE}"
            raise refuse(chat.messages_field, reason)
        call.ignore("messages.tool_calls")
    if not can.renders_names and any(m.name and m.role != "tool" for m in chat.messages):
        call.ignore("messages.name")
    if chat.thinking and not can.thinks:
        if chat.thinking.field and chat.thinking.is_required:
            text = f'"{call.model.name}" does not support thinking'
            raise ApiError(400, text, label=NO_THINKING, param=chat.thinking.field)
        for field in filter(None, (chat.thinking.field, chat.thinking.effort_field)):
            call.ignore(field)


def _refused_effort(chat: ChatRequest, error: EngineRefusalError) -> str:
    """Names the field whose level of effort the template lacks. Only trying tells which it has."""
    asked = chat.thinking
    if not (asked and asked.effort and _ABOUT_EFFORT.search(str(error))):
        return ""
    return asked.effort_field or asked.field


def _without_effort(chat: ChatRequest) -> ChatRequest:
    if chat.thinking is None:
        return chat
    arguments = {k: v for k, v in chat.template_arguments.items() if k != "reasoning_effort"}
    return replace(chat, thinking=replace(chat.thinking, effort=""), template_arguments=arguments)


def _checked(batches: Batches[Event], chat: ChatRequest) -> Batches[Event]:
    def progress(event: Event) -> schemas.ReplyPiece:
        text = event.text if isinstance(event, TextDelta) else ""
        is_finished = isinstance(event, End) and event.reason == "stop"
        return schemas.ReplyPiece(event.choice, text, is_finished)

    return schemas.checked(batches, None if chat.grammar else chat.schema, progress)


async def _with_context(
    batches: Batches[Event], renderer: ChatRenderer, inputs: PromptInputs
) -> Batches[Event]:
    """Ends the reply with its tokens. The prompt is rendered last, to not delay the first token."""
    thoughts, texts = list[str](), list[str]()
    async with aclosing(batches):
        async for events in batches:
            thoughts += (event.text for event in events if isinstance(event, ThinkingDelta))
            texts += (event.text for event in events if isinstance(event, TextDelta))
            yield events
    escaper, (opening, closing) = renderer.escaper, renderer.thinking_tags
    whole = await renderer.text(inputs)
    if thought := "".join(thoughts):
        opening = "" if whole.rstrip().endswith(opening) else opening
        whole += f"{opening}{escaper.output(thought)}{closing}"
    encoded = await escaper.encode_exactly(whole + escaper.output("".join(texts)))
    yield [ContextTokens(await escaper.instance.tokenize(encoded))]
