"""Keeps control tokens and a template's tags in messages as text.

An invisible joiner after a token's first character hides it from the tokenizer and survives any
template. It is taken out again before the model reads the prompt, or else after it has replied.
A joiner that the caller wrote in such a place is doubled, so that taking one out restores the text.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from stoker.inference.cutting import SYSTEM_ROLES
from stoker.inference.generation import Send
from stoker.scheduler import control_tokens
from stoker.scheduler.control_tokens import NO_CONTROL_TOKENS, ControlTokens
from stoker.scheduler.instance import Instance, Json
from stoker.server.prompting.draft import is_media, parts
from stoker.server.services import Call
from stoker.server.sources import Source

JOINER = "\N{WORD JOINER}"
Spelling = str | list[str | int]
"""A prompt for the engine's native route: text that it obeys, and tokens."""
_NO_TOKEN = -1
_NOTHING = frozenset[str]()
_INLINE_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_ESCAPED_JOINER = r"\u2060"


def control_tokens_of(call: Call, instance: Instance, template: str = "") -> ControlTokens:
    is_off = call.services.settings.obeys_control_tokens
    return NO_CONTROL_TOKENS if is_off else control_tokens.of(instance, template)


@dataclass(frozen=True)
class Quoter:
    instance: Instance
    control: ControlTokens = NO_CONTROL_TOKENS
    is_exact: bool = True
    """Whether the prompt can go to the engine as tokens, and so without the joiners."""

    def text(self, text: str) -> str:
        """Quotes what the model wrote, whose tags are its own."""
        return self._quote(text, obeyed=self.control.tags)

    def input(self, text: str) -> str:
        """Quotes what a user or a tool wrote."""
        return self._quote(text)

    def chat(self, body: Json) -> Json:
        """The same object if neither its messages nor its tools need a quote."""
        messages, tools = body["messages"], body.get("tools", [])
        theirs = [n for n in range(len(messages)) if self.control.ids and _is_quoted(messages, n)]
        if not (theirs and self._occur_in([messages[n] for n in theirs], tools)):
            return body
        quoted, following, longest = list(messages), "", self.control.with_markup.longest

        def content(text: str, obeyed: Set[str], is_reply: bool) -> str:
            nonlocal following
            later, following = following, (text.strip()[:longest] + following)[:longest]
            thought = found[0] if is_reply and (found := _INLINE_THOUGHT.match(text)) else ""
            return self.text(thought) + self._quote(text[len(thought) :], later, obeyed)

        for number, obeyed in reversed(list(self._obeyed_tags(messages, theirs))):
            is_reply = messages[number].get("role") == "assistant"
            edit = partial(content, obeyed=obeyed, is_reply=is_reply)
            quoted[number] = _message(messages[number], edit, partial(self._quote, obeyed=obeyed))
        edited = (
            body | {"messages": quoted} | ({"tools": _edited(tools, self.input)} if tools else {})
        )
        return body if edited == body else edited

    def has_quotes(self, prompt: str) -> bool:
        return bool(self.control.ids and JOINER in prompt and self._joiners.search(prompt))

    def shows_quotes(self, prompt: str) -> bool:
        """Whether the model reads a joiner. Markup that is no token has no other disguise."""
        if not self.is_exact:
            return self.has_quotes(prompt)
        return any(f"{tag[0]}{JOINER}{tag[1:]}" in prompt for tag in self.control.markup)

    async def spell(self, prompt: str) -> Spelling:
        return await self.spell_exactly(prompt) if self.is_exact else prompt

    async def spell_exactly(self, prompt: str) -> Spelling:
        """Each stretch between control tokens that has a quote becomes its ordinary tokens."""
        if not (self.has_quotes(prompt) and self._removable.search(prompt)):
            return prompt
        kept, stretches = self._split(prompt)
        halves = list(map(self._removable.split, stretches))
        tokens = await self._tokenize(["".join(each)] for each in halves)
        # The engine finds a user-defined token in any text, but not in its two halves.
        if found := [n for n, each in enumerate(tokens) if not self.control.ids.isdisjoint(each)]:
            for n, each in zip(found, await self._tokenize(halves[n] for n in found), strict=True):
                tokens[n] = each
        spelled: list[str | int] = [kept[0]]  # Even if empty: only a text gets the opening token.
        for stretch, text in zip(tokens, kept[1:], strict=True):
            spelled += [*stretch, text]
        return spelled

    @property
    def _joiners(self) -> re.Pattern[str]:
        """A Go template's `json` escapes the `<` before one."""
        first = re.escape(self.control.with_markup.first_characters)
        return re.compile(rf"{JOINER}(?:(?<=[{first}].)|(?<=\\u003c.))")

    @property
    def _removable(self) -> re.Pattern[str]:
        markup = "".join(f"(?!{re.escape(tag[1:])})" for tag in sorted(self.control.markup))
        return re.compile(self._joiners.pattern + markup)

    def _quote(self, text: str, following: str = "", obeyed: Set[str] = _NOTHING) -> str:
        """Also quotes a token that `following` completes, since templates trim and join texts."""
        own = text.rstrip() if following else text
        whole = own + following
        spans = self.control.with_markup.spans(whole)
        places = [a + 1 for a, b in spans if a < len(own) and whole[a:b] not in obeyed]
        if self.has_quotes(text):
            places = sorted({*places, *(found.start() for found in self._joiners.finditer(text))})
        return JOINER.join(text[a:b] for a, b in itertools.pairwise((0, *places, len(text))))

    def _obeyed_tags(
        self, messages: list[Json], numbers: list[int]
    ) -> Iterator[tuple[int, Set[str]]]:
        """A tag in a reply is the model's own, unless the model had read it as text before."""
        own = self.control.tags
        for number in numbers:
            if (message := messages[number]).get("role") == "assistant":
                yield number, own
            else:
                yield number, _NOTHING
                text = _searched([message], ())
                own -= {text[a:b] for a, b in self.control.with_markup.spans(text)}

    def _occur_in(self, messages: list[Json], tools: object) -> bool:
        text = _searched(messages, tools)
        return self.control.with_markup.occur_in(text) or self.has_quotes(text)

    def _split(self, prompt: str) -> tuple[list[str], list[str]]:
        """The text before, between and after the stretches that have a quote, and those."""
        kept, stretches, copied, start = [], [], 0, 0
        joiners = self._removable
        for end, after in [*self.control.spans(prompt), (len(prompt), len(prompt))]:
            if joiners.search(prompt, start, end):
                kept.append(prompt[copied:start])
                stretches.append(prompt[start:end])
                copied = end
            start = max(start, after)
        return [*kept, prompt[copied:]], stretches

    async def _tokenize(self, stretches: Iterable[list[str]]) -> list[list[int]]:
        """In one call: the engine passes a number among the texts through."""
        content: list[str | int] = []
        for stretch in stretches:
            content += [*stretch, _NO_TOKEN]
        tokens: list[list[int]] = [[]]
        for token in (await self.instance.tokenize(content, obeys=False))[:-1]:
            if token == _NO_TOKEN:
                tokens.append([])
            else:
                tokens[-1].append(token)
        return tokens


@dataclass(frozen=True)
class Unquoted:
    """The reply of a model that saw joiners, and may copy them."""

    source: Source
    quoter: Quoter

    async def stream(self, send: Send) -> None:
        unquoter = _Unquoter(self.quoter.control)
        await self.source.stream(lambda chunks: send(list(map(unquoter.chunk, chunks))))

    async def whole(self) -> Json | list[Json]:
        reply = await self.source.whole()
        if isinstance(reply, list):
            return [_Unquoter(self.quoter.control).chunk(each) for each in reply]
        return _Unquoter(self.quoter.control).chunk(reply)


class _Unquoter:
    """Takes out a joiner after a token's first character, wherever the chunks divide the text."""

    def __init__(self, control: ControlTokens) -> None:
        first = f"(?<=[{re.escape(control.with_markup.first_characters)}])"
        escape = re.escape(_ESCAPED_JOINER)
        beginnings = (re.escape(_ESCAPED_JOINER[:n]) for n in range(1, len(_ESCAPED_JOINER)))
        self._in_text = re.compile(first + JOINER)
        self._in_json = re.compile(f"{first}(?:{JOINER}|{escape})")
        self._unfinished = re.compile(rf"{first}(?:{'|'.join(beginnings)})\Z")
        self._tails: dict[object, str] = {}
        """Each field's last character, then any start of an escape that is held back."""

    def chunk(self, chunk: Json) -> Json:
        choices = [
            choice
            | {
                key: self._message(choice[key], choice.get("index"))
                for key in choice.keys() & {"delta", "message"}
            }
            for choice in chunk.get("choices", ())
        ]
        return chunk | {"choices": choices} if choices else chunk

    def _message(self, message: Json, index: object) -> Json:
        edited = dict(message)
        for key in ("content", "reasoning_content"):
            if message.get(key):
                edited[key] = self._text(message[key], (index, key))
        if calls := message.get("tool_calls"):
            edited["tool_calls"] = [
                self._call(call, (index, call.get("index", n))) for n, call in enumerate(calls)
            ]
        return edited

    def _call(self, call: Json, field: object) -> Json:
        if not (given := call.get("function", {}).get("arguments")):
            return call
        arguments = self._text(given, field, is_json=True)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _text(self, piece: str, field: object, is_json: bool = False) -> str:
        text = self._tails.get(field, "\0") + piece
        held = self._unfinished.search(text) if is_json else None
        end = held.start() if held else len(text)
        self._tails[field] = text[end - 1 :]
        return (self._in_json if is_json else self._in_text).sub("", text[:end])[1:]


def _searched(messages: list[Json], tools: object) -> str:
    """All their texts, with the contents joined as closely as any template might join them."""
    contents, others = list[str](), [tools]
    for message in messages:
        content = message.get("content")
        if isinstance(content, str):
            contents.append(content.strip())
        else:
            contents += (str(part.get("text", "")).strip() for part in parts(message))
            others += (part for part in parts(message) if not is_media(part))
        others += (value for key, value in message.items() if key != "content")
    return "\0".join(["".join(contents), *_texts(others)])


def _message(
    message: Json, edit_content: Callable[[str], str], edit_rest: Callable[[str], str]
) -> Json:
    def part(given: Any) -> Any:
        if not isinstance(given, dict) or is_media(given):
            return given
        has_text = isinstance(given.get("text"), str)
        text = {"text": edit_content(given["text"])} if has_text else {}
        return _edited(given, edit_rest) | text

    quoted: Json = _edited({k: v for k, v in message.items() if k != "content"}, edit_rest)
    if isinstance(content := message.get("content"), str):
        content = edit_content(content)
    elif isinstance(content, list):
        content = [part(each) for each in reversed(content)][::-1]
    return quoted | ({"content": content} if "content" in message else {})


def _is_quoted(messages: list[Json], number: int) -> bool:
    """Some models are told how to think by control tokens in a system message or a begun reply."""
    role = messages[number].get("role")
    return role not in SYSTEM_ROLES and (role != "assistant" or number < len(messages) - 1)


def _texts(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += (*item, *item.values())
            if "arguments" in item:
                pending.append(_escaped_arguments(item))


def _edited(value: Any, edit: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, list):
        return [_edited(item, edit) for item in value]
    if not isinstance(value, dict):
        return value
    edited = {edit(key): _edited(item, edit) for key, item in value.items()}
    if (given := _escaped_arguments(value)) and (arguments := _edited(given, edit)) != given:
        edited["arguments"] = msgspec.json.encode(arguments).decode()
    return edited


def _escaped_arguments(function: Json) -> object:
    """Templates get a call's arguments decoded, and Go's encoder writes `<` as an escape."""
    if isinstance(arguments := function.get("arguments"), str) and "\\" in arguments:
        try:
            return msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            pass
    return None
