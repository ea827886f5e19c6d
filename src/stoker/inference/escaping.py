"""Keeps control tokens and a template's tags in messages as text.

An invisible joiner after a token's first character hides it from the tokenizer and survives any
template. It is taken out again before the model reads the prompt, or else after it has replied.
A joiner that the caller wrote in such a place is doubled, so that taking one out restores the text.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec import structs

from stoker.inference.call import Call
from stoker.inference.errors import refuse
from stoker.inference.events import Batches, Event, TextDelta, ThinkingDelta, ToolCallDelta, mapped
from stoker.inference.request import (
    SYSTEM_ROLES,
    Attachment,
    Message,
    Part,
    TextPart,
    Tool,
    ToolCall,
)
from stoker.scheduler import control_tokens
from stoker.scheduler.control_tokens import NO_CONTROL_TOKENS, ControlTokens
from stoker.scheduler.instance import Instance

JOINER = "\N{WORD JOINER}"
EncodedPrompt = str | list[str | int]
"""A prompt for the engine's native route: text that it obeys, and tokens."""
_NOTHING = frozenset[str]()
_INLINE_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_ESCAPED_JOINER = r"\u2060"


@dataclass(frozen=True)
class Escaper:
    instance: Instance
    control: ControlTokens = NO_CONTROL_TOKENS
    is_exact: bool = True
    """Whether the prompt can go to the engine as tokens, and so without the joiners."""

    def output(self, text: str) -> str:
        """Escapes what the model wrote, whose tags are its own."""
        return self._escape(text, obeyed=self.control.tags)

    def input(self, text: str) -> str:
        """Escapes what a user or a tool wrote."""
        return self._escape(text)

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[list[Message], list[Tool]] | None:
        """Returns the escaped messages and tools, or None if nothing in them needs it."""
        theirs = [n for n in range(len(messages)) if self.control.ids and _is_escaped(messages, n)]
        if not (theirs and self._occur_in([messages[n] for n in theirs], tools)):
            return None
        escaped, following, longest = list(messages), "", self.control.with_markup.longest

        def content(text: str, obeyed: Set[str], is_reply: bool) -> str:
            nonlocal following
            later, following = following, (text.strip()[:longest] + following)[:longest]
            thought = found[0] if is_reply and (found := _INLINE_THOUGHT.match(text)) else ""
            return self.output(thought) + self._escape(text[len(thought) :], later, obeyed)

        # Backwards, since a token may begin in one text and end in the next.
        for number, obeyed in reversed(list(self._obeyed_tags(messages, theirs))):
            message = messages[number]
            edit = partial(content, obeyed=obeyed, is_reply=message.role == "assistant")
            escaped[number] = _edited_message(message, edit, partial(self._escape, obeyed=obeyed))
        edited = escaped, [_edited_tool(tool, self.input) for tool in tools]
        return None if edited == (list(messages), list(tools)) else edited

    def unescaped(self, batches: Batches[Event]) -> Batches[Event]:
        """Takes the joiners out of the reply of a model that saw them, and may copy them."""
        return mapped(batches, _Unescaper(self.control).read)

    def has_joiners(self, prompt: str) -> bool:
        return bool(self.control.ids and JOINER in prompt and self._joiners.search(prompt))

    def shows_joiners(self, prompt: str) -> bool:
        """Says whether the model reads a joiner. Markup that is no token has no other disguise."""
        if not self.is_exact:
            return self.has_joiners(prompt)
        return any(f"{tag[0]}{JOINER}{tag[1:]}" in prompt for tag in self.control.markup)

    async def encode(self, prompt: str) -> EncodedPrompt:
        return await self.encode_exactly(prompt) if self.is_exact else prompt

    async def encode_exactly(self, prompt: str) -> EncodedPrompt:
        """Each stretch between control tokens that has a joiner becomes its ordinary tokens."""
        if not (self.has_joiners(prompt) and self._removable.search(prompt)):
            return prompt
        kept, stretches = self._split(prompt)
        halves = list(map(self._removable.split, stretches))
        tokenize = partial(self.instance.tokenize_each, obeys=False)
        tokens = await tokenize(["".join(each)] for each in halves)
        # The engine finds a user-defined token in any text, but not in its two halves.
        if found := [n for n, each in enumerate(tokens) if not self.control.ids.isdisjoint(each)]:
            for n, each in zip(found, await tokenize(halves[n] for n in found), strict=True):
                tokens[n] = each
        encoded: list[str | int] = [kept[0]]  # Even if empty: only a text gets the opening token.
        for stretch, text in zip(tokens, kept[1:], strict=True):
            encoded += [*stretch, text]
        return encoded

    @property
    def _joiners(self) -> re.Pattern[str]:
        """Finds a joiner after a token's first character. Go's `json` writes `<` as an escape."""
        first = re.escape(self.control.with_markup.first_characters)
        return re.compile(rf"{JOINER}(?:(?<=[{first}].)|(?<=\\u003c.))")

    @property
    def _removable(self) -> re.Pattern[str]:
        """Finds the joiners that hide a token. Those in markup must stay."""
        markup = "".join(f"(?!{re.escape(tag[1:])})" for tag in sorted(self.control.markup))
        return re.compile(self._joiners.pattern + markup)

    def _escape(self, text: str, following: str = "", obeyed: Set[str] = _NOTHING) -> str:
        """Also escapes a token that `following` completes, since templates trim and join texts."""
        own = text.rstrip() if following else text
        whole = own + following
        spans = self.control.with_markup.spans(whole)
        places = [a + 1 for a, b in spans if a < len(own) and whole[a:b] not in obeyed]
        if self.has_joiners(text):
            places = sorted({*places, *(found.start() for found in self._joiners.finditer(text))})
        return JOINER.join(text[a:b] for a, b in itertools.pairwise((0, *places, len(text))))

    def _obeyed_tags(
        self, messages: Sequence[Message], numbers: list[int]
    ) -> Iterator[tuple[int, Set[str]]]:
        """A tag in a reply is the model's own, unless the model had read it as text before."""
        own = self.control.tags
        for number in numbers:
            if (message := messages[number]).role == "assistant":
                yield number, own
            else:
                yield number, _NOTHING
                text = _searched([message])
                own -= {text[a:b] for a, b in self.control.with_markup.spans(text)}

    def _occur_in(self, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
        text = _searched(messages, tools)
        return self.control.with_markup.occur_in(text) or self.has_joiners(text)

    def _split(self, prompt: str) -> tuple[list[str], list[str]]:
        """Returns the text around the stretches that have a joiner, and those stretches."""
        kept, stretches, copied, start = [], [], 0, 0
        joiners = self._removable
        for end, after in [*self.control.spans(prompt), (len(prompt), len(prompt))]:
            if joiners.search(prompt, start, end):
                kept.append(prompt[copied:start])
                stretches.append(prompt[start:end])
                copied = end
            start = max(start, after)
        return [*kept, prompt[copied:]], stretches


def control_tokens_of(call: Call, instance: Instance, template: str = "") -> ControlTokens:
    is_off = call.settings.obeys_control_tokens
    return NO_CONTROL_TOKENS if is_off else control_tokens.of(instance, template)


async def read_context(escaper: Escaper, tokens: tuple[int, ...]) -> str:
    """Returns the text of Ollama's `context`. A control token that was text there stays text."""
    instance, control = escaper.instance, escaper.control
    size = instance.description["meta"]["n_vocab"]
    if not all(0 <= token < size for token in tokens):
        raise refuse("context", "has tokens that this model lacks. Send the one that it returned.")
    text = await instance.detokenize(tokens)
    if len(control.spans(text)) == sum(token in control.ids for token in tokens):
        return text
    pieces = (await instance.call("/tokenize", {"content": tokens, "with_pieces": True}))["tokens"]
    texts = []
    for is_control, run in itertools.groupby(pieces, lambda piece: piece["id"] in control.ids):
        text = b"".join(_bytes_of(piece["piece"]) for piece in run).decode(errors="replace")
        texts.append(text if is_control else escaper.input(text))
    return "".join(texts)


def _bytes_of(piece: str | list[int]) -> bytes:
    return piece.encode() if isinstance(piece, str) else bytes(piece)


class _Unescaper:
    """Takes out a joiner after a token's first character, wherever the events divide the text."""

    def __init__(self, control: ControlTokens) -> None:
        first = f"(?<=[{re.escape(control.with_markup.first_characters)}])"
        escape = re.escape(_ESCAPED_JOINER)
        beginnings = (re.escape(_ESCAPED_JOINER[:n]) for n in range(1, len(_ESCAPED_JOINER)))
        self._in_text = re.compile(first + JOINER)
        self._in_json = re.compile(f"{first}(?:{JOINER}|{escape})")
        self._unfinished = re.compile(rf"{first}(?:{'|'.join(beginnings)})\Z")
        self._tails: dict[object, str] = {}
        """Each text's last character, then any start of a JSON escape that is held back."""

    def read(self, event: Event) -> list[Event]:
        if isinstance(event, ToolCallDelta):
            event.text = self._text(event.text, (event.choice, event.number), is_json=True)
        elif isinstance(event, TextDelta | ThinkingDelta):
            event.text = self._text(event.text, (event.choice, type(event)), is_json=False)
        return [event]

    def _text(self, piece: str, key: object, is_json: bool) -> str:
        text = self._tails.get(key, "\0") + piece
        held = self._unfinished.search(text) if is_json else None
        end = held.start() if held else len(text)
        self._tails[key] = text[end - 1 :]
        return (self._in_json if is_json else self._in_text).sub("", text[:end])[1:]


def _is_escaped(messages: Sequence[Message], number: int) -> bool:
    """Spares system messages and a begun reply, whose control tokens may say how to think."""
    role = messages[number].role
    return role not in SYSTEM_ROLES and (role != "assistant" or number < len(messages) - 1)


def _searched(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
    """Returns all their texts, with the contents joined as closely as any template might."""
    contents, others = list[str](), list[object]()
    for message in messages:
        for part in message.parts:
            if isinstance(part, TextPart):
                contents.append(part.text.strip())
                others.append(part.extra)
            elif not part.is_media:
                others.append(part.fields)
        others += (message.role, message.name, message.thinking, message.tool_call_id)
        others.append(message.extra)
        for call in message.tool_calls:
            others += (call.id, call.name, call.arguments, _decoded_arguments(call), call.extra)
    for tool in tools:
        others += (tool.name, tool.description, tool.parameters, tool.extra)
    return "\0".join(["".join(contents), *_texts(others)])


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


def _edited_message(
    message: Message, edit_content: Callable[[str], str], edit: Callable[[str], str]
) -> Message:
    """`edit_content` gets the texts of the content, last first, and `edit` every other text."""

    def part(given: Part) -> Part:
        if isinstance(given, TextPart):
            return TextPart(edit_content(given.text), _edited(given.extra, edit))
        return given if given.is_media else Attachment(_edited(given.fields, edit))

    if isinstance(content := message.content, str):
        content = edit_content(content)
    elif content:
        content = [part(each) for each in reversed(content)][::-1]
    return Message(
        edit(message.role),
        content,
        edit(message.thinking),
        [_edited_call(call, edit) for call in message.tool_calls],
        edit(message.tool_call_id),
        edit(message.name),
        _edited(message.extra, edit),
    )


def _edited_call(call: ToolCall, edit: Callable[[str], str]) -> ToolCall:
    arguments = _edited(call.arguments, edit)
    if (decoded := _decoded_arguments(call)) and (edited := _edited(decoded, edit)) != decoded:
        arguments = msgspec.json.encode(edited).decode()
    return ToolCall(edit(call.id), edit(call.name), arguments, _edited(call.extra, edit))


def _edited_tool(tool: Tool, edit: Callable[[str], str]) -> Tool:
    return Tool(*_edited(list(structs.astuple(tool)), edit))


def _edited(value: Any, edit: Callable[[str], str]) -> Any:
    """Edits every string of a JSON value, keys included."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, list):
        return [_edited(item, edit) for item in value]
    if isinstance(value, dict):
        return {edit(key): _edited(item, edit) for key, item in value.items()}
    return value


def _decoded_arguments(call: ToolCall) -> object:
    """Templates get a call's arguments decoded, and Go's encoder writes `<` as an escape."""
    if isinstance(call.arguments, str) and "\\" in call.arguments:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(call.arguments)
    return None
