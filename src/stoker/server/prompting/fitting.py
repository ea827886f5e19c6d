"""Measures a draft against its window, and cuts it."""

from dataclasses import dataclass, replace
from typing import Protocol

from stoker.inference import cutting
from stoker.scheduler.instance import Instance
from stoker.server.prompting import forms
from stoker.server.prompting.counting import count_media
from stoker.server.prompting.draft import Draft, Part, Text
from stoker.server.prompting.quoting import JOINER

_SHORTENING_ROUNDS = 4
_PLACEHOLDER = {"role": "user", "content": "."}
_PROBE_CHARACTERS = 32_768
# Prose takes about 4.5 bytes a token, and code less.
_MOST_USUAL_TOKEN_BYTES = 6


class Form(forms.Form, Protocol):
    async def text(self, draft: Draft) -> str: ...


@dataclass(frozen=True)
class Overflow:
    tokens: int
    is_estimate: bool = False


def is_oversized(size: int, window: int) -> bool:
    """Whether so many bytes are unlikely to fit, and slow to tokenize."""
    return size > max(_MOST_USUAL_TOKEN_BYTES * window, 2 * _PROBE_CHARACTERS)


class Fitter:
    def __init__(self, instance: Instance, form: Form, draft: Draft) -> None:
        self._instance = instance
        self._form = form
        self._draft = draft
        self._counts: dict[int, int] = {}
        self._media: dict[str, int] = {}

    async def total(self) -> int:
        return await self._count_from(0)

    async def overflow(self, window: int, *, drops_turns: bool) -> Overflow | None:
        """The size of what must stay, if the window cannot hold that."""
        start = cutting.starts(self._draft.roles)[-1] if drops_turns else 0
        if drops_turns and self._draft.earlier:
            rest = Fitter(self._instance, self._form, replace(self._draft, earlier=""))
            return await rest.overflow(window, drops_turns=True)
        if estimate := await self._probe(self._draft.starting_at(start).without_media(), window):
            return Overflow(estimate, is_estimate=True)
        tokens = await self._count_from(start)
        return Overflow(tokens) if tokens >= window else None

    async def _probe(self, draft: Draft, window: int) -> int | None:
        """Extrapolates the tokens of a prompt whose beginning fills the window twice over.

        It reads the rendered prompt, since a template may leave out much, such as old thinking.
        """
        if not is_oversized(draft.size(None), window):
            return None
        text, tokens = (await self._form.text(draft)).replace(JOINER, ""), 0
        for end in range(_PROBE_CHARACTERS, len(text), _PROBE_CHARACTERS):
            tokens += len(await self._instance.tokenize(text[end - _PROBE_CHARACTERS : end]))
            if tokens > 2 * window:
                return tokens * len(text) // end
        return None

    async def cut(
        self, window: int, limit: int | None, num_keep: int, *, in_steps: bool, cuts_text: bool
    ) -> tuple[Draft, int]:
        """The draft and its tokens, which still exceed the window if no cut can help.

        `in_steps` is for a single text that holds a growing conversation. Without `cuts_text`,
        only earlier turns go.
        """
        budget = window - cutting.reply_room(window, limit)
        start, candidates = 0, cutting.starts(self._draft.roles)
        if len(candidates) > 1 and await self.total() > budget:
            system = self._draft.starting_at(len(self._draft.messages)).messages
            fixed = await self._count(Draft([*system, _PLACEHOLDER]))
            start = await cutting.choose_start(candidates, self._count_from, budget, fixed)
        draft, tokens = self._draft.starting_at(start), await self._count_from(start)
        most = budget if draft.earlier else window - cutting.least_room(window, limit)
        if tokens <= most or not (cuts_text or draft.earlier):
            return draft, tokens
        if in_steps:
            budget = tokens - cutting.round_up(tokens - budget, cutting.step_for(budget // 2))
        # No text is cut to a stub while another can give, unless nothing else makes it fit.
        for target, floor in ((budget, window // 8), (most, window // 64 + 1)):
            for _ in range(_SHORTENING_ROUNDS):
                if tokens <= target:
                    break
                shorter = await self._shorten(draft, tokens - target, floor, num_keep, cuts_text)
                if shorter == draft:
                    break
                draft, tokens = shorter, await self._count(shorter)
        return draft, tokens

    async def _count_from(self, start: int) -> int:
        if start not in self._counts:
            self._counts[start] = await self._count(self._draft.starting_at(start))
        return self._counts[start]

    async def _count(self, draft: Draft) -> int:
        """Each image goes to the engine once, however many cuts are tried."""
        tokens = await self._form.count(draft.without_media())
        for part in draft.media:
            if (key := str(part)) not in self._media:
                self._media[key] = await count_media(self._instance, part)
            tokens += self._media[key]
        return tokens

    async def _shorten(
        self, draft: Draft, excess: int, floor: int, num_keep: int, cuts_text: bool
    ) -> Draft:
        """The texts lose their middles before they are rendered, so the template stays whole."""
        texts = draft.texts
        tokens = [
            await self._tokenize(text)
            if text.text and (cuts_text or text.part == Part.EARLIER)
            else []
            for text in texts
        ]
        ranks = [text.part for text in texts]
        lengths = cutting.shorten([len(each) for each in tokens], ranks, excess, floor)
        shortened = [
            await self._without_middle(text, own, length, num_keep)
            for text, own, length in zip(texts, tokens, lengths, strict=True)
        ]
        remaining = iter(shortened)
        return draft.edited(lambda _: next(remaining))

    async def _tokenize(self, text: Text) -> list[int]:
        is_obeyed = text.part != Part.TURN or not self._form.quoter.control.ids
        return await self._instance.tokenize(text.text, obeys=is_obeyed)

    async def _without_middle(
        self, text: Text, tokens: list[int], length: int, num_keep: int
    ) -> str:
        if length == len(tokens):
            return text.text
        head = length if text.is_suffix else cutting.head_length(length, num_keep)
        opening = await self._characters(tokens[:head])
        # SentencePiece puts a space of its own before a text.
        before = len(opening if text.text.startswith(opening) else opening.removeprefix(" "))
        after = len(await self._characters(tokens[len(tokens) - (length - head) :]))
        return text.text[:before] + text.text[max(len(text.text) - after, before) :]

    async def _characters(self, tokens: list[int]) -> str:
        """A token may hold part of a character, which then does not count."""
        return (await self._instance.detokenize(tokens)).strip("\N{REPLACEMENT CHARACTER}")
