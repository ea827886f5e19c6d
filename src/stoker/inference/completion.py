"""Continues a prompt that needs no template. The engine's chunks are relayed as they are."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from stoker.engine import quirks
from stoker.engine.protocol import (
    Chunk,
    Json,
    choice_count,
    chunks_of_whole,
    slots_needed,
    split_prompts,
)
from stoker.inference import schemas
from stoker.inference.admission import Job, fit, lease_for, require_generation, with_defaults
from stoker.inference.call import Call
from stoker.inference.errors import refuse, typed
from stoker.inference.escaping import Escaper
from stoker.inference.events import Batches
from stoker.inference.generation import generate, generate_whole
from stoker.inference.limits import check_batch
from stoker.inference.media import load_media, require_media_room
from stoker.inference.request import Message, Truncation
from stoker.inference.sampling import check_choices, check_lists
from stoker.inference.truncation import PromptInputs
from stoker.scheduler import control_tokens
from stoker.scheduler.instance import Instance
from stoker.scheduler.lease import Lease

Tokens = list[int]

_PARTS = ("input_prefix", "input_suffix", "input_extra")
# What llama-server writes, which models and caches have therefore seen.
_PROJECT, _FILE, _SNIPPET = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"
# The most that the layout adds to the whole, and to each extra file.
_LAYOUT_TOKENS, _FILE_TOKENS = 12, 8
_JOINED = ("content", "text", "completion_probabilities")


async def generate_completion(
    call: Call, path: str, body: Json, truncation: Truncation
) -> Batches[Chunk]:
    """Yields the reply of `/completion`, `/v1/completions` or `/infill`, after an empty batch.

    Unless the body says `stream`, each chunk is a whole reply.
    """
    prompt, grammar, schema = body.get("prompt"), body.get("grammar"), schemas.asked_schema(body)
    check_lists(body)
    await schemas.validate(schema, grammar)
    check_batch(prompt, "prompt")
    await load_media([body.get("messages"), prompt], call.media, "prompt")
    if is_infill := path == "/infill":
        path, inputs = "/completion", _infill_prompt(body)
    elif isinstance(prompt, str):
        inputs = PromptInputs([Message("user", prompt)])
    else:  # Only a single text can be truncated.
        inputs = PromptInputs([Message("user")], fixed=prompt)
    job = Job(inputs, body, slots_needed(body), truncation, grows_by_turns=True)

    def renderer() -> _PlainRenderer | _InfillRenderer:
        kind = _InfillRenderer if is_infill else _PlainRenderer
        return kind(lease, with_defaults(call, lease, job))

    async with lease_for(call, job) as lease:
        require_generation(lease)
        inputs = await fit(call, lease, job, renderer)
        await require_media_room(lease.instance, prompt, "prompt")
        request = await renderer().request(inputs)
        if schema and not grammar:
            request = {name: value for name, value in request.items() if name != "json_schema"}
            request |= await schemas.native_fields(schema, lease.instance)
        check_choices(request, lease.instance.added_bos)
        yield []
        async with aclosing(_reply(lease, path, request, None if grammar else schema)) as batches:
            async for chunks in batches:
                yield chunks


def _reply(lease: Lease, path: str, body: Json, schema: Json | None) -> Batches[Chunk]:
    """A whole reply is put together from a stream, which stops if its caller leaves."""
    is_native = not path.startswith("/v1/")
    if body.get("stream"):
        return schemas.checked(generate(lease, path, body), schema, _progress)
    if is_native and body.get("return_tokens"):  # A stream omits those with part of a character.
        return schemas.checked(_whole(lease, path, body), schema, _progress)
    streamed = quirks.as_stream(body)
    if is_native:
        streamed.pop("response_fields", None)
    batches = schemas.checked(generate(lease, path, streamed), schema, _progress)
    return _assembled(batches, body, _assemble_native if is_native else _assemble_choices)


async def _assembled(
    batches: Batches[Chunk], body: Json, assemble: Callable[[list[Json], Json], object]
) -> Batches[Chunk]:
    async with aclosing(batches):
        raws = [chunk.raw async for chunks in batches for chunk in chunks]
    yield chunks_of_whole(assemble(raws, body))


async def _whole(lease: Lease, path: str, body: Json) -> Batches[Chunk]:
    yield chunks_of_whole(await generate_whole(lease, path, body))


def _progress(chunk: Chunk) -> schemas.ReplyPiece:
    is_finished = chunk.finish_reason == "stop" or chunk.raw.get("stop_type") == "eos"
    return schemas.ReplyPiece(chunk.index or 0, chunk.text, is_finished)


@dataclass(frozen=True)
class _PlainRenderer:
    lease: Lease
    body: Json

    @property
    def escaper(self) -> Escaper:
        return Escaper(self.lease.instance)

    async def request(self, inputs: PromptInputs) -> Json:
        text = inputs.messages[0].content
        return self.body if text is None else self.body | {"prompt": text}

    async def text(self, inputs: PromptInputs) -> str:
        """Returns the longest prompt that is a text."""
        prompts = (body["prompt"] for body in split_prompts(await self.request(inputs)))
        return max((prompt for prompt in prompts if isinstance(prompt, str)), key=len, default="")

    async def count(self, inputs: PromptInputs) -> int:
        """Counts the longest prompt. One with media is left for the engine to measure."""
        prompts = [body["prompt"] for body in split_prompts(await self.request(inputs))]
        countable = (prompt for prompt in prompts if isinstance(prompt, str | list))
        return max([await self.lease.instance.count_tokens(each) for each in countable], default=0)


@dataclass(frozen=True)
class _InfillRenderer:
    """Lays out a fill-in-the-middle prompt as llama-server does, but with all of its text.

    The engine's own /infill keeps one batch of the prefix and suffix, whatever the context holds.
    """

    lease: Lease
    body: Json

    @property
    def escaper(self) -> Escaper:
        return Escaper(self.lease.instance, control_tokens.of(self.lease.instance))

    async def text(self, inputs: PromptInputs) -> str:
        return "".join(text.text for text in inputs.texts)

    async def count(self, inputs: PromptInputs) -> int:
        """Counts a few too many: the marks take a slot to learn, and counting holds none."""
        files = _files(inputs)
        prefix, suffix = self._around(inputs)
        texts = itertools.chain(*files)
        tokens = await self._tokenize(*texts, *prefix, *suffix, self.body.get("prompt", ""))
        return len(tokens) + _LAYOUT_TOKENS + _FILE_TOKENS * len(files)

    async def request(self, inputs: PromptInputs) -> Json:
        """Returns the body for /completion."""
        instance, marks = self.lease.instance, await _marks(self.lease)
        context: list[str | int] = [*marks.repository, _PROJECT] if marks.repository else []
        for name, text in _files(inputs):
            context += [*marks.file, name + "\n"] if marks.file else [_SNIPPET]
            context.append(text)
        if marks.file:
            context += [*marks.file, _FILE]
        first, second = self._around(inputs)
        if begun := self.body.get("prompt"):
            first += await instance.tokenize(begun)
        if instance.launch.plan.config.suffix_first:
            first, second = second, first
        prompt = await self._tokenize(
            *context, *marks.opening, *first, *marks.between, *second, *marks.middle
        )
        return {k: v for k, v in self.body.items() if k not in _PARTS} | {"prompt": prompt}

    def _around(self, inputs: PromptInputs) -> tuple[list[str | int], list[str | int]]:
        """Returns the prefix and the suffix. One that was given as tokens is not in the prompt."""
        prefix, suffix = self.body["input_prefix"], self.body["input_suffix"]
        return (
            [str(inputs.messages[-1].content)] if isinstance(prefix, str) else list(prefix),
            [inputs.suffix] if isinstance(suffix, str) else list(suffix),
        )

    async def _tokenize(self, *parts: str | int) -> Tokens:
        return await self.lease.instance.tokenize(list(parts), obeys=False)


def _infill_prompt(body: Json) -> PromptInputs:
    """The extra files come as turns before the prefix, so the first of them is dropped first."""
    files = body.get("input_extra", [])
    if not all("text" in file for file in files):
        raise refuse("input_extra", "has an item without `text`. Give each its text.")
    turns = [Message("user", file["text"], name=file.get("filename", "tmp")) for file in files]
    prefix, suffix = (typed(body[name], str | list[str | int], name) for name in _PARTS[:2])
    return PromptInputs(
        [*turns, Message("user", prefix if isinstance(prefix, str) else None)],
        suffix=suffix if isinstance(suffix, str) else "",
        fixed=[given for given in (prefix, suffix) if isinstance(given, list)],
    )


def _files(inputs: PromptInputs) -> list[tuple[str, str]]:
    return [(turn.name, str(turn.content)) for turn in inputs.messages[:-1]]


@dataclass(frozen=True)
class _Marks:
    """A model's special tokens. Those that it lacks are empty."""

    repository: Tokens
    file: Tokens
    opening: Tokens
    between: Tokens
    middle: Tokens


_known_marks = weakref.WeakKeyDictionary[Instance, _Marks]()


async def _marks(lease: Lease) -> _Marks:
    """Only the engine knows them, so they are read from its prompt for an empty request."""
    if (instance := lease.instance) not in _known_marks:
        empty = {"input_prefix": "", "input_suffix": "", "n_predict": 0}
        prompt = (await generate_whole(lease, "/infill", empty))["prompt"]

        async def mark_before(text: str) -> Tokens:
            before, found, _ = prompt.partition(text)
            last = (await instance.tokenize(before.rstrip(" ")))[-1:] if found else []
            return [token for token in last if token in control_tokens.of(instance).ids]

        *_, first, second, middle = await instance.tokenize(prompt)
        bos = await instance.tokenize(instance.added_bos)
        repository, file = await mark_before(_PROJECT), await mark_before(_FILE)
        _known_marks[instance] = _Marks(repository, file, [*bos, first], [second], [middle])
    return _known_marks[instance]


def _assemble_choices(chunks: list[Json], body: Json) -> Json:
    reply: Json = {}
    for chunk in chunks:
        reply |= chunk
    if usages := [chunk["usage"] for chunk in chunks if chunk.get("usage")]:
        written = sum(usage["completion_tokens"] for usage in usages)
        # Each choice reports its prompt, and there may be several prompts.
        read = sum(usage["prompt_tokens"] for usage in usages) // choice_count(body)
        counts = {"prompt_tokens": read, "completion_tokens": written}
        reply["usage"] = usages[0] | counts | {"total_tokens": read + written}
    return reply | {"choices": _merge_by_index(c for chunk in chunks for c in chunk["choices"])}


def _assemble_native(chunks: list[Json], body: Json) -> Json | list[Json]:
    replies = _merge_by_index(chunks)
    for reply in replies:
        reply["tokens"] = []
        reply.get("generation_settings", {})["stream"] = False
    if (paths := body.get("response_fields")) and isinstance(paths, list):
        replies = [_selected(reply, map(str, paths)) for reply in replies]
    return replies[0] if len(replies) == 1 else replies


def _selected(reply: Json, paths: Iterable[str]) -> Json:
    """Filters as the engine does: `a/b` names a nested field, which may be absent."""
    selected = {}
    for path in paths:
        with contextlib.suppress(KeyError, TypeError):
            selected[path] = functools.reduce(operator.getitem, path.split("/"), reply)
    return selected


def _merge_by_index(parts: Iterable[Json]) -> list[Json]:
    merged: dict[int, Json] = {}
    for part in parts:
        _merge(merged.setdefault(part.get("index", 0), {}), part)
    return [merged[index] for index in sorted(merged)]


def _merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if whole.get(key) is None:
            whole[key] = value
        elif key == "logprobs" and isinstance(value, dict):
            _merge(whole[key], value)
        elif value is not None:
            whole[key] = whole[key] + value if key in _JOINED else value
