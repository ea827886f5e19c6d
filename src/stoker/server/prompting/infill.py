"""Lays out a fill-in-the-middle prompt as llama-server does, but with all of its text.

The engine's own /infill keeps one batch of the prefix and suffix, whatever the context holds.
"""

import weakref
from dataclasses import dataclass

from stoker.inference.generation import generate_whole
from stoker.scheduler import control_tokens
from stoker.scheduler.instance import Instance, Json
from stoker.server.errors import refuse
from stoker.server.fields import typed
from stoker.server.prompting.draft import Draft
from stoker.server.prompting.quoting import Quoter

Tokens = list[int]

_PARTS = ("input_prefix", "input_suffix", "input_extra")
# What llama-server writes, which models and caches have therefore seen.
_PROJECT, _FILE, _SNIPPET = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"
# The most that the layout adds to the whole, and to each extra file.
_LAYOUT_TOKENS, _FILE_TOKENS = 12, 8


@dataclass(frozen=True)
class _Marks:
    """A model's special tokens. Those that it lacks are empty."""

    repository: Tokens
    file: Tokens
    opening: Tokens
    between: Tokens
    middle: Tokens


_known = weakref.WeakKeyDictionary[Instance, _Marks]()


def infill_draft(body: Json) -> Draft:
    """The extra files come as turns before the prefix, so a cut drops the first of them first."""
    files = body.get("input_extra", [])
    if not all("text" in file for file in files):
        raise refuse("input_extra", "has an item without `text`. Give each its text.")
    turns = [
        {"role": "user", "content": file["text"], "name": file.get("filename", "tmp")}
        for file in files
    ]
    prefix, suffix = (typed(body[name], str | list[str | int], name) for name in _PARTS[:2])
    last: Json = {"role": "user", "content" if isinstance(prefix, str) else "prefix": prefix}
    if isinstance(suffix, str):
        return Draft([*turns, last], suffix=suffix)
    return Draft([*turns, last | {"suffix": suffix}])


@dataclass(frozen=True)
class InfillForm:
    instance: Instance
    body: Json

    @property
    def quoter(self) -> Quoter:
        return Quoter(self.instance, control_tokens.of(self.instance))

    async def text(self, draft: Draft) -> str:
        return "".join(text.text for text in draft.texts)

    async def count(self, draft: Draft) -> int:
        """A few too many: the marks take a slot to learn, and counting holds none."""
        files = draft.messages[:-1]
        prefix, suffix = _around(draft)
        texts = [file[key] for file in files for key in ("name", "content")]
        tokens = await self._tokenize(*texts, *prefix, *suffix, self.body.get("prompt", ""))
        return len(tokens) + _LAYOUT_TOKENS + _FILE_TOKENS * len(files)

    async def request(self, draft: Draft) -> Json:
        """For /completion."""
        marks = await _marks(self.instance)
        context: list[str | int] = [*marks.repository, _PROJECT] if marks.repository else []
        for file in draft.messages[:-1]:
            context += [*marks.file, file["name"] + "\n"] if marks.file else [_SNIPPET]
            context.append(file["content"])
        if marks.file:
            context += [*marks.file, _FILE]
        first, second = _around(draft)
        if begun := self.body.get("prompt"):
            first += await self.instance.tokenize(begun)
        if self.instance.launch.plan.config.suffix_first:
            first, second = second, first
        prompt = await self._tokenize(
            *context, *marks.opening, *first, *marks.between, *second, *marks.middle
        )
        return {k: v for k, v in self.body.items() if k not in _PARTS} | {"prompt": prompt}

    async def _tokenize(self, *parts: str | int) -> Tokens:
        return await self.instance.tokenize(list(parts), obeys=False)


def _around(draft: Draft) -> tuple[list[str | int], list[str | int]]:
    """The prefix and the suffix. Either may have been given as tokens."""
    last = draft.messages[-1]
    return list(last.get("prefix", [last.get("content")])), list(last.get("suffix", [draft.suffix]))


async def _marks(instance: Instance) -> _Marks:
    """Only the engine knows them, so they are read from its prompt for an empty request."""
    if instance not in _known:
        empty = {"input_prefix": "", "input_suffix": "", "n_predict": 0}
        prompt = (await generate_whole(instance, "/infill", empty))["prompt"]

        async def mark_before(text: str) -> Tokens:
            before, found, _ = prompt.partition(text)
            last = (await instance.tokenize(before.rstrip(" ")))[-1:] if found else []
            return [token for token in last if token in control_tokens.of(instance).ids]

        *_, first, second, middle = await instance.tokenize(prompt)
        bos = await instance.tokenize(instance.added_bos)
        repository, file = await mark_before(_PROJECT), await mark_before(_FILE)
        _known[instance] = _Marks(repository, file, [*bos, first], [second], [middle])
    return _known[instance]
