"""Answers a chat whose prompt is finished text, on the engine's native route.

That route sends plain text, so the thinking and the tool calls in it are parsed here.
"""

import contextlib
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from stoker.engine.protocol import Chunk, Json, Timings, token_limit, with_token_limit
from stoker.inference.continuation import add_timings
from stoker.inference.errors import refuse
from stoker.inference.escaping import EncodedPrompt, Escaper
from stoker.inference.events import (
    Batches,
    End,
    Event,
    Start,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    Usage,
    mapped,
    new_call_id,
)
from stoker.inference.generation import generate
from stoker.inference.request import ChatRequest
from stoker.inference.sampling import check_choices
from stoker.inference.schemas import native_fields
from stoker.scheduler.lease import Lease
from stoker.templates.output import OutputParser, Parsed
from stoker.templates.template import Template

_MEDIA_TAG = re.compile(r"\[img-(\d{1,9})\]")
_CHAT_ROUTE_ONLY = ("verbose", "response_fields", "top_logprobs")
_TOKEN_LIKE = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_CLOSING_TOKENS = 8


class _DoesNotThinkError(Exception):
    """The reply began with something else than the opening tag."""


@dataclass(frozen=True)
class NativeChat:
    lease: Lease
    chat: ChatRequest
    """Gives the sampling, the format and the tools. Its messages are in `prompt`."""
    escaper: Escaper
    prompt: str
    media: Sequence[str] = ()
    template: Template | None = None
    """Says how thinking and calls are marked in the reply."""
    thinks: bool = False

    def generate(self) -> Batches[Event]:
        escaper, batches = self.escaper, self._generate()
        return escaper.unescaped(batches) if escaper.shows_joiners(self.prompt) else batches

    async def _generate(self) -> Batches[Event]:
        chat, instance = self.chat, self.lease.instance
        if chat.choices > (slots := instance.abilities.slots):
            raise refuse("n", f"is over {slots}, the replies that this model writes at once.")
        request = await self._request()
        check_choices(request, instance.added_bos)
        choices = [_Choice(index, self._parser(), chat) for index in range(chat.choices)]
        tags = self.template.thinking_tags if self.template and self.thinks else None
        if tags and request.keys() & {"json_schema", "thinking_budget_tokens"}:
            each = ((request | dict(chat.for_choice(c.index).sampling), c) for c in choices)
            passes = [self._think_then_answer(own, choice, tags) for own, choice in each]
        else:
            passes = [self._answer(request, choices)]
        for batches in passes:
            async with aclosing(batches):
                async for events in batches:
                    yield events

    def _answer(self, request: Json, choices: Sequence["_Choice"]) -> Batches[Event]:
        chunks = generate(self.lease, "/completion", request)
        return mapped(chunks, lambda chunk: choices[chunk.index or 0].read(chunk))

    async def _think_then_answer(
        self, request: Json, choice: "_Choice", tags: tuple[str, str]
    ) -> Batches[Event]:
        """Thinks in a pass of its own, since a schema would leave no place for it.

        The second pass gets the thought as a part of its prompt. If the model does not begin to
        think, the first pass is dropped.
        """
        opening, closing = tags
        limit, budget = token_limit(request), self.chat.sampling.get("thinking_budget_tokens", -1)
        free = {name: value for name, value in request.items() if name != "json_schema"}
        if budget >= 0 and (limit is None or budget < limit):
            free = with_token_limit(free, max(budget, 1))

        is_open, written, last = self.prompt.rstrip().endswith(opening), "", Json()
        thinking = generate(self.lease, "/completion", free | {"stop": [closing]})
        with contextlib.suppress(_DoesNotThinkError):
            async with aclosing(thinking):
                async for chunks in thinking:
                    for chunk in chunks:
                        text, written, last = chunk.text, written + chunk.text, chunk.raw
                        if not is_open:
                            is_open, text = written.lstrip().startswith(opening), written
                        if is_open:
                            yield choice.add(text, chunk.raw)
                        elif chunk.is_last or not opening.startswith(written.lstrip()):
                            raise _DoesNotThinkError

        if is_open:
            spent = last["timings"]["predicted_n"]
            used = last["tokens_evaluated"] + spent + _CLOSING_TOKENS
            context = self.lease.instance.abilities.context
            if used >= context or (limit is not None and spent >= limit):
                yield choice.finish(last | {"stop_type": "limit"})
                return
            choice.earlier_timings = last["timings"]
            yield choice.add(closing, {})
            thought = opening.join(map(self.escaper.output, written.split(opening)))
            prompt = await self._prompt(f"{self.prompt}{thought}{closing}\n\n")
            request = request | {"prompt": prompt}
            if limit is not None:
                request = with_token_limit(request, limit - spent)
        async with aclosing(self._answer(request, [choice])) as batches:
            async for events in batches:
                yield events

    def _parser(self) -> OutputParser | None:
        if self.template is None:
            return None
        chat = self.chat
        tools = [tool.to_json() for tool in chat.tools if chat.tool_choice.mode != "none"]
        return OutputParser(self.template, prompt=self.prompt, tools=tools, thinks=self.thinks)

    async def _request(self) -> Json:
        chat = self.chat
        request = {k: v for k, v in chat.fields.items() if k not in _CHAT_ROUTE_ONLY}
        request |= {"prompt": await self._prompt(self.prompt), "stream": True}
        if chat.grammar:
            request["grammar"] = chat.grammar
        elif chat.schema:
            request |= await native_fields(chat.schema, self.lease.instance)
        if chat.logprobs is not None:
            request["n_probs"] = max(chat.logprobs, 1)
        if self.template:
            # The engine leaves special tokens out of the text unless it is told to keep them.
            marks = " ".join((*self.template.tool_markup, *(self.template.thinking_tags or ())))
            request["preserved_tokens"] = _TOKEN_LIKE.findall(marks)
        return request

    async def _prompt(self, text: str) -> EncodedPrompt | Json:
        """Media go in the order of their tags, and those that the template dropped stay out."""
        instance = self.lease.instance
        text = text.removeprefix(instance.added_bos)
        waiting, placed = dict(enumerate(self.media)), list[str]()

        def place(tag: re.Match[str]) -> str:
            with contextlib.suppress(KeyError):
                placed.append(waiting.pop(int(tag[1])))
                return instance.media_marker
            return tag[0]

        text = _MEDIA_TAG.sub(place, text) if waiting else text
        if placed:
            return {"prompt_string": text, "multimodal_data": placed}
        return await self.escaper.encode(text)


class _Choice:
    """Makes the events of one reply, which may take the engine two passes."""

    def __init__(self, index: int, parser: OutputParser | None, chat: ChatRequest) -> None:
        self.index = index
        self.earlier_timings: Json = {}
        """Those of the pass in which it thought."""
        self._parser = parser
        self._chat = chat
        self._has_begun = False
        self._calls = 0

    def read(self, chunk: Chunk) -> list[Event]:
        events = self.add(chunk.text, chunk.raw)
        return events + self.finish(chunk.raw) if chunk.is_last else events

    def add(self, text: str, raw: Json) -> list[Event]:
        """Takes more text, with the probabilities and the timings of the chunk that brought it."""
        opening: list[Event] = [] if self._has_begun else [Start(choice=self.index)]
        self._has_begun = True
        if progress := raw.get("prompt_progress"):
            opening = [Start(choice=self.index, extra={"prompt_progress": progress})]
        events = self._deltas(self._parser.feed(text) if self._parser else Parsed("", text, ()))
        if tokens := raw.get("completion_probabilities"):
            events = events or [TextDelta("", choice=self.index)]
            next((e for e in events if isinstance(e, TextDelta)), events[0]).logprobs = tokens
        if self._chat.extra.get("timings_per_token") and "timings" in raw:
            for event in events:
                event.timings = add_timings(self.earlier_timings, raw["timings"])
        return opening + events

    def finish(self, raw: Json) -> list[Event]:
        events = self._deltas(self._parser.finish()) if self._parser else []
        reason = "tool_calls" if self._calls else "stop"
        reason = reason if raw["stop_type"] in ("eos", "word") else "length"
        end = End(reason, raw["stopping_word"], choice=self.index)
        if self._chat.extra.get("verbose"):
            end.extra = {"__verbose": {"stopping_word": end.stop_word}}
        events.append(end)
        timings = add_timings(self.earlier_timings, raw["timings"])
        if self._chat.wants_usage or not self._chat.streams:
            counts = Timings.of(timings)
            prompt_tokens = counts.cache_n + counts.prompt_n
            events.append(Usage(prompt_tokens, counts.cache_n, counts.predicted_n))
        events[-1].timings = timings
        return events

    def _deltas(self, parsed: Parsed) -> list[Event]:
        events: list[Event] = []
        if parsed.thinking:
            events.append(ThinkingDelta(parsed.thinking))
        if parsed.content:
            events.append(TextDelta(parsed.content))
        for call in parsed.calls:
            if self._chat.parallel_tool_calls is not False or not self._calls:
                text = msgspec.json.encode(call.arguments).decode()
                events.append(ToolCallDelta(self._calls, text, new_call_id(), call.name))
                self._calls += 1
        for event in events:
            event.choice = self.index
        return events
