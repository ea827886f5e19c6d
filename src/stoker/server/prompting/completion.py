"""The reply to a finished prompt, from the engine's native route, in the shape of a chat's."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.inference.generation import Send, generate
from stoker.inference.request_shape import choice_count, token_limit, with_token_limit
from stoker.inference.sampling import check_choices
from stoker.scheduler.instance import Instance, Json
from stoker.server.errors import refuse
from stoker.server.prompting.choices import Choice, Envelope
from stoker.server.prompting.messages import MEDIA_TAG
from stoker.server.prompting.quoting import Quoter, Spelling
from stoker.server.schemas.requests import ORIGINAL, asked_schema, for_native_route
from stoker.server.sources import collected
from stoker.templates.output import OutputParser
from stoker.templates.template import Template

_CHAT_ONLY = {"messages", "tools", "tool_choice", "response_format", "json_schema", "logprobs"}
_CHAT_ONLY |= {"top_logprobs", "verbose", "response_fields", "chat_template_kwargs", ORIGINAL}
_TOKEN_LIKE = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_DEFAULT_ALTERNATIVES = 20
_CLOSING_TOKENS = 8


class _DoesNotThinkError(Exception):
    """The reply began with something else than the opening tag."""


@dataclass(frozen=True)
class Completion:
    instance: Instance
    body: Json
    """A chat's, for its sampling, format and tools."""
    quoter: Quoter
    prompt: str
    media: Sequence[str] = ()
    template: Template | None = None
    """What the reply is parsed by."""
    thinks: bool = False
    extra: Json = field(default_factory=dict)
    """More fields for the engine's request."""

    async def whole(self) -> Json | list[Json]:
        return await collected(self, self.body)

    async def stream(self, send: Send) -> None:
        if choice_count(self.body) > (slots := self.instance.abilities.slots):
            raise refuse("n", f"is over {slots}, the replies that this model writes at once.")
        whole = await for_native_route(await self._request())
        check_choices(whole, self.instance.added_bos)
        envelope = Envelope()
        choices = [self._choice(index, envelope) for index in range(choice_count(self.body))]
        tags = self.template.thinking_tags if self.template and self.thinks else None
        if not (tags and whole.keys() & {"json_schema", "thinking_budget_tokens"}):
            await self._answer(whole, choices, send)
            return
        for index, choice in enumerate(choices):
            request = whole | {"n": 1, "n_cmpl": 1}
            if request.get("seed", -1) != -1:
                request["seed"] += index
            try:
                await self._think_then_answer(request, choice, tags, send)
            except _DoesNotThinkError:
                await self._answer(request, [choice], send)

    async def _answer(self, request: Json, choices: Sequence[Choice], send: Send) -> None:
        async def forward(events: list[Json]) -> None:
            if chunks := [c for e in events for c in choices[e.get("index", 0)].read(e)]:
                await send(chunks)

        await generate(self.instance, "/completion", request, forward)

    async def _think_then_answer(
        self, request: Json, choice: Choice, tags: tuple[str, str], send: Send
    ) -> None:
        """A schema would leave no place for thinking, so that is a pass of its own."""
        opening, closing = tags
        is_open, written, ending = self.prompt.rstrip().endswith(opening), "", Json()

        async def forward(events: list[Json]) -> None:
            nonlocal is_open, written, ending
            for event in events:
                text = event["content"]
                written += text
                ending = event
                if not is_open:
                    is_open, text = written.lstrip().startswith(opening), written
                if is_open:
                    await send(list(choice.add(event, text)))
                elif event.get("stop") or not opening.startswith(written.lstrip()):
                    raise _DoesNotThinkError

        limit, budget = token_limit(request), self.body.get("thinking_budget_tokens", -1)
        free = {name: value for name, value in request.items() if name != "json_schema"}
        if budget >= 0 and (limit is None or budget < limit):
            free = with_token_limit(free, max(budget, 1))
        await generate(self.instance, "/completion", free | {"stop": [closing]}, forward)
        spent = ending["timings"]["predicted_n"]
        is_full = (
            ending["tokens_evaluated"] + spent + _CLOSING_TOKENS >= self.instance.abilities.context
        )
        if is_full or (limit is not None and spent >= limit):
            await send(list(choice.read(ending | {"content": "", "stop_type": "limit"})))
            return
        choice.end_pass(ending)
        await send(list(choice.add({}, closing)))
        thought = opening.join(map(self.quoter.text, written.split(opening)))
        request = request | {"prompt": await self._prompt(f"{self.prompt}{thought}{closing}\n\n")}
        if limit is not None:
            request = with_token_limit(request, limit - spent)
        await self._answer(request, [choice], send)

    def _choice(self, index: int, envelope: Envelope) -> Choice:
        parser = None
        if self.template:
            tools = self.body.get("tools", ()) if self.body.get("tool_choice") != "none" else ()
            parser = OutputParser(
                self.template, prompt=self.prompt, tools=tools, thinks=self.thinks
            )
        return Choice(index, parser, self.body, envelope)

    async def _request(self) -> Json:
        body = self.body
        request = {name: value for name, value in body.items() if name not in _CHAT_ONLY}
        request |= {**self.extra, "prompt": await self._prompt(self.prompt), "stream": True}
        if isinstance(body.get("stop"), str):
            request["stop"] = [body["stop"]]
        if schema := asked_schema(body):
            request["json_schema"] = schema
        if body.get("logprobs"):
            request["n_probs"] = body.get("top_logprobs") or _DEFAULT_ALTERNATIVES
        if self.template:
            # The engine leaves special tokens out of the text unless it is told to keep them.
            marks = " ".join((*self.template.tool_markup, *(self.template.thinking_tags or ())))
            request["preserved_tokens"] = _TOKEN_LIKE.findall(marks)
        return request

    async def _prompt(self, text: str) -> Spelling | Json:
        """Media go in the order of their tags, and those that the template dropped stay out."""
        text = text.removeprefix(self.instance.added_bos)
        waiting, placed = dict(enumerate(self.media)), list[str]()

        def place(tag: re.Match[str]) -> str:
            with contextlib.suppress(KeyError):
                placed.append(waiting.pop(int(tag[1])))
                return self.instance.media_marker
            return tag[0]

        text = MEDIA_TAG.sub(place, text) if waiting else text
        if placed:
            return {"prompt_string": text, "multimodal_data": placed}
        return await self.quoter.spell(text)
