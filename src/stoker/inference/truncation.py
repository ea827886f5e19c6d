"""Measures a prompt against its context, and truncates it: whole turns first, then text."""

import bisect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Protocol, Self

import msgspec
from msgspec import structs

from stoker.inference.escaping import JOINER, Escaper
from stoker.inference.media import count_media
from stoker.inference.request import SYSTEM_ROLES, Attachment, Message, Part, TextPart
from stoker.scheduler.instance import Instance

_MOST_UNASKED_ROOM = 8192
_MOST_LEAST_ROOM = 256

_SHORTENING_ROUNDS = 4
_PLACEHOLDER = Message("user", ".")
_PROBE_CHARACTERS = 32_768
# Prose takes about 4.5 bytes a token, and code less.
_MOST_USUAL_TOKEN_BYTES = 6


class Rank(IntEnum):
    """The kinds of text in a prompt, in the order in which they are shortened."""

    EARLIER = 0
    TURN = 1
    SYSTEM = 2


@dataclass(frozen=True)
class RankedText:
    text: str
    rank: Rank
    is_suffix: bool = False


@dataclass(frozen=True)
class PromptInputs:
    """A prompt before it is rendered, in the parts that truncation may drop or shorten."""

    messages: list[Message]
    earlier: str = ""
    """Finished text that goes before the rendered messages."""
    suffix: str = ""
    fixed: object = None
    """What else takes room and cannot be truncated: tools, or a prompt that is given as tokens."""

    @property
    def roles(self) -> list[str]:
        return [message.role for message in self.messages]

    @property
    def media(self) -> list[Attachment]:
        return [part for message in self.messages for part in message.media]

    @property
    def texts(self) -> list[RankedText]:
        found: list[RankedText] = []

        def note(text: RankedText) -> str:
            found.append(text)
            return text.text

        self.edited(note)
        return found

    @property
    def size(self) -> int:
        """The size in bytes, with the punctuation of JSON standing for that of a template."""
        return len(msgspec.json.encode((self.earlier, self.messages, self.suffix, self.fixed)))

    def starting_at(self, start: int) -> Self:
        return replace(self, messages=[self.messages[i] for i in kept(self.roles, start)])

    def without_media(self) -> Self:
        return replace(self, messages=[_without_media(message) for message in self.messages])

    def edited(self, edit: Callable[[RankedText], str]) -> Self:
        """Replaces each text by what `edit` returns for it, in the order of `texts`."""
        return replace(
            self,
            earlier=edit(RankedText(self.earlier, Rank.EARLIER)),
            messages=[_edited(message, edit) for message in self.messages],
            suffix=edit(RankedText(self.suffix, Rank.TURN, is_suffix=True)),
        )


class Renderer(Protocol):
    """Renders the inputs of a prompt for one instance, and counts its tokens."""

    @property
    def escaper(self) -> Escaper: ...

    async def text(self, inputs: PromptInputs) -> str: ...

    async def count(self, inputs: PromptInputs) -> int: ...


@dataclass(frozen=True)
class Overflow:
    tokens: int
    is_estimate: bool = False


class Truncator:
    """Counts and truncates one prompt. It remembers each count, which takes calls to the engine."""

    def __init__(self, instance: Instance, renderer: Renderer, inputs: PromptInputs) -> None:
        self._instance = instance
        self._renderer = renderer
        self._inputs = inputs
        self._counts: dict[int, int] = {}
        self._media: dict[str, int] = {}

    async def total(self) -> int:
        return await self._count_from(0)

    async def overflow(self, window: int, drops_turns: bool) -> Overflow | None:
        """Returns the size of what must stay, if the window cannot hold that."""
        start = starts(self._inputs.roles)[-1] if drops_turns else 0
        if drops_turns and self._inputs.earlier:
            rest = Truncator(self._instance, self._renderer, replace(self._inputs, earlier=""))
            return await rest.overflow(window, drops_turns=True)
        if estimate := await self._probe(self._inputs.starting_at(start).without_media(), window):
            return Overflow(estimate, is_estimate=True)
        tokens = await self._count_from(start)
        return Overflow(tokens) if tokens >= window else None

    async def _probe(self, inputs: PromptInputs, window: int) -> int | None:
        """Extrapolates the tokens of a prompt whose beginning fills the window twice over.

        It reads the rendered prompt, since a template may leave out much, such as old thinking.
        """
        if not is_oversized(inputs.size, window):
            return None
        text, tokens = (await self._renderer.text(inputs)).replace(JOINER, ""), 0
        for end in range(_PROBE_CHARACTERS, len(text), _PROBE_CHARACTERS):
            tokens += len(await self._instance.tokenize(text[end - _PROBE_CHARACTERS : end]))
            if tokens > 2 * window:
                return tokens * len(text) // end
        return None

    async def truncate(
        self, window: int, limit: int | None, num_keep: int, *, in_steps: bool, shortens_text: bool
    ) -> tuple[PromptInputs, int]:
        """Returns a shorter prompt and its tokens, which exceed the window if nothing helps.

        The oldest turns go first. If that is not enough, the longest texts lose their middles.
        `in_steps` is for a single text that holds a growing conversation. Without `shortens_text`,
        only earlier turns go.
        """
        budget = window - reply_room(window, limit)
        start, candidates = 0, starts(self._inputs.roles)
        if len(candidates) > 1 and await self.total() > budget:
            system = self._inputs.starting_at(len(self._inputs.messages)).messages
            fixed = await self._count(PromptInputs([*system, _PLACEHOLDER]))
            start = await choose_start(candidates, self._count_from, budget, fixed)
        inputs, tokens = self._inputs.starting_at(start), await self._count_from(start)
        most = budget if inputs.earlier else window - least_room(window, limit)
        if tokens <= most or not (shortens_text or inputs.earlier):
            return inputs, tokens
        if in_steps:
            budget = tokens - round_up(tokens - budget, step_for(budget // 2))
        # No text is reduced to a stub while another can give, unless nothing else makes it fit.
        for target, floor in ((budget, window // 8), (most, window // 64 + 1)):
            for _ in range(_SHORTENING_ROUNDS):
                if tokens <= target:
                    break
                shorter = await self._shorten(
                    inputs, tokens - target, floor, num_keep, shortens_text
                )
                if shorter == inputs:
                    break
                inputs, tokens = shorter, await self._count(shorter)
        return inputs, tokens

    async def _count_from(self, start: int) -> int:
        if start not in self._counts:
            self._counts[start] = await self._count(self._inputs.starting_at(start))
        return self._counts[start]

    async def _count(self, inputs: PromptInputs) -> int:
        """Each image goes to the engine once, however many starts are tried."""
        tokens = await self._renderer.count(inputs.without_media())
        for part in inputs.media:
            if (key := str(part.fields)) not in self._media:
                self._media[key] = await count_media(self._instance, part.fields)
            tokens += self._media[key]
        return tokens

    async def _shorten(
        self, inputs: PromptInputs, excess: int, floor: int, num_keep: int, shortens_text: bool
    ) -> PromptInputs:
        """The texts lose their middles before they are rendered, so the template stays whole."""
        texts = inputs.texts
        tokens = [
            await self._tokenize(text)
            if text.text and (shortens_text or text.rank == Rank.EARLIER)
            else []
            for text in texts
        ]
        ranks = [text.rank for text in texts]
        lengths = shorten([len(each) for each in tokens], ranks, excess, floor)
        shortened = [
            await self._without_middle(text, own, length, num_keep)
            for text, own, length in zip(texts, tokens, lengths, strict=True)
        ]
        remaining = iter(shortened)
        return inputs.edited(lambda _: next(remaining))

    async def _tokenize(self, text: RankedText) -> list[int]:
        is_obeyed = text.rank != Rank.TURN or not self._renderer.escaper.control.ids
        return await self._instance.tokenize(text.text, obeys=is_obeyed)

    async def _without_middle(
        self, text: RankedText, tokens: list[int], length: int, num_keep: int
    ) -> str:
        if length == len(tokens):
            return text.text
        head = length if text.is_suffix else head_length(length, num_keep)
        opening = await self._characters(tokens[:head])
        # SentencePiece puts a space of its own before a text.
        before = len(opening if text.text.startswith(opening) else opening.removeprefix(" "))
        after = len(await self._characters(tokens[len(tokens) - (length - head) :]))
        return text.text[:before] + text.text[max(len(text.text) - after, before) :]

    async def _characters(self, tokens: list[int]) -> str:
        """A token may hold part of a character, which then does not count."""
        return (await self._instance.detokenize(tokens)).strip("\N{REPLACEMENT CHARACTER}")


def is_oversized(size: int, window: int) -> bool:
    """Says whether so many bytes are unlikely to fit, and slow to tokenize."""
    return size > max(_MOST_USUAL_TOKEN_BYTES * window, 2 * _PROBE_CHARACTERS)


def reply_room(window: int, limit: int | None) -> int:
    """Returns the tokens that truncation leaves free. A limit over the window says nothing."""
    if limit is None or limit >= window:
        return max(min(window // 4, _MOST_UNASKED_ROOM), 1)
    return max(min(limit, window // 2), 1)


def least_room(window: int, limit: int | None) -> int:
    """Returns the free tokens with which no message loses a part of its text."""
    return max(min(reply_room(window, limit), window // 16, _MOST_LEAST_ROOM), 1)


def step_for(free: int) -> int:
    """Returns one to two thirds of `free`: a power of two, which small changes do not move."""
    return 1 << max((free * 2 // 3).bit_length() - 1, 0)


def starts(roles: Sequence[str]) -> list[int]:
    """Lists the messages at which a conversation may begin. The first is 0, which drops nothing.

    Those are the user's, and each round of a tool loop, but none between a call and its results.
    """
    found, awaits_results = [], False
    for index in range(len(roles) - 1, 0, -1):
        role = roles[index]
        if role in ("tool", "assistant"):
            awaits_results = role == "tool"
        is_round = role == "assistant" and roles[index - 1] != "user" and index < len(roles) - 1
        if is_round or (role == "user" and not awaits_results):
            found.append(index)
    return [0, *reversed(found)]


def kept(roles: Sequence[str], start: int) -> list[int]:
    """Lists the messages that stay if the conversation begins at `start`.

    System messages stay, and so does the user's request that a tool loop works on.
    """
    pinned = {index for index in range(start) if roles[index] in SYSTEM_ROLES}
    if start < len(roles) and roles[start] != "user":
        pinned.update([index for index in range(start) if roles[index] == "user"][-1:])
    return [*sorted(pinned), *range(start, len(roles))]


async def choose_start(
    candidates: Sequence[int], count: Callable[[int], Awaitable[int]], budget: int, fixed: int
) -> int:
    """Returns the first start that fits, moved on to the end of its step, or else the last.

    Steps are measured in dropped tokens, which later turns do not change. So a growing
    conversation keeps its start, and the engine its cache, until the step's room is used up.
    `fixed` is the size of what is never dropped.
    """

    async def first_within(tokens: int, low: int) -> int:
        high = len(candidates)
        while low < high:
            middle = (low + high) // 2
            if await count(candidates[middle]) <= tokens:
                high = middle
            else:
                low = middle + 1
        return low

    total = await count(candidates[0])
    if total <= budget:
        return candidates[0]
    first = await first_within(budget, 1)
    if first == len(candidates):
        return candidates[-1]
    dropped = round_up(total - await count(candidates[first]), step_for(budget - fixed))
    return candidates[await first_within(total - dropped - 1, first + 1) - 1]


def round_up(tokens: int, step: int) -> int:
    return -(-tokens // step) * step


def shorten(lengths: Sequence[int], ranks: Sequence[int], excess: int, floor: int) -> list[int]:
    """Returns new lengths for texts that must lose `excess` tokens, or as many as they can.

    Texts of a lower rank give first and, within a rank, the longest do. None goes below `floor`.
    """
    result = list(lengths)
    for rank in sorted(set(ranks)):
        members = [index for index, own in enumerate(ranks) if own == rank]
        cap = _cap([lengths[index] for index in members], excess, floor)
        for index in members:
            result[index] = min(lengths[index], cap)
            excess -= lengths[index] - result[index]
    return result


def head_length(length: int, num_keep: int) -> int:
    """Says how much of a text shortened to `length` is from its beginning, and not its end."""
    most = length * 3 // 4
    return most if num_keep < 0 else min(num_keep, most)


def _cap(lengths: Sequence[int], excess: int, floor: int) -> int:
    """Returns the highest length that frees `excess`."""

    def frees_too_little(cap: int) -> bool:
        return sum(max(length - cap, 0) for length in lengths) < excess

    return max(bisect.bisect_left(range(max(lengths) + 1), True, key=frees_too_little) - 1, floor)


def _without_media(message: Message) -> Message:
    if not message.media:
        return message
    parts = [p for p in message.parts if isinstance(p, TextPart) or not p.is_media]
    return structs.replace(message, content=parts or "")


def _edited(message: Message, edit: Callable[[RankedText], str]) -> Message:
    rank = Rank.SYSTEM if message.role in SYSTEM_ROLES else Rank.TURN

    def part(given: Part) -> Part:
        if isinstance(given, Attachment):
            return given
        return TextPart(edit(RankedText(given.text, rank)), given.extra)

    thinking, content = edit(RankedText(message.thinking, rank)), message.content
    if isinstance(content, str):
        content = edit(RankedText(content, rank))
    elif content:
        content = list(map(part, content))
    return structs.replace(message, thinking=thinking, content=content)
