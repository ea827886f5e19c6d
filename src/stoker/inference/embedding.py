"""Embeds a batch of inputs of any length. One that the context cannot hold is read in windows."""

import base64
import contextlib
import itertools
import math
import time
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import msgspec

from stoker.engine import quirks
from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.inference.call import Call
from stoker.inference.errors import RERANKER, ApiError, TooLongError, refuse
from stoker.inference.limits import check_batch
from stoker.inference.media import find_media, load_media, require_media, require_media_room
from stoker.inference.request import Truncation
from stoker.scheduler.instance import Instance
from stoker.scheduler.lease import Lease

Item = TypeVar("Item")

Vector = Sequence[float]

UNNORMALIZED, _INT16, EUCLIDEAN = -1, 0, 2
"""Values of `embd_normalize`. Any other is the p of a p-norm."""
_INT16_RANGE = 32760

# ASCII has no more tokens than characters, besides a leading space and the special tokens.
_ADDED_TOKENS = 4
_RANKING_TEMPLATE_TOKENS = 128
# The engine serves its queue in order, so another request waits for one piece at most.
_PIECE_INPUTS = 32
_PIECE_TOKENS = 2048
_USUAL_TOKEN_CHARACTERS = 4
NOT_LAUNCHED_FOR_IT = 501
"""The engine's status when it is asked to embed or rank without the flag for that."""


class _Pooled(msgspec.Struct):
    embedding: str


class _PooledReply(msgspec.Struct):
    data: list[_Pooled]
    usage: dict[str, int]


class _Rows(msgspec.Struct):
    embedding: list[list[float | None]]
    """The engine writes NaN as null."""


@dataclass(frozen=True)
class Embedded:
    rows: list[list[Vector]]
    """For each input its vector or, from a model that does not pool, one for each token."""
    tokens: int

    @property
    def vectors(self) -> list[Vector]:
        return [rows[0] for rows in self.rows]


@dataclass(frozen=True)
class Batch:
    """Holds a model for many inputs. It goes back into the queue before each piece of them."""

    call: Call
    lease: Lease
    truncation: Truncation

    @property
    def instance(self) -> Instance:
        return self.lease.instance

    @property
    def limit(self) -> int:
        """The most tokens of one input."""
        facts = self.instance.launch.plan.facts
        # With a cache, the engine keeps the last position free.
        kept_free = 1 if facts.hparams.get("attention.causal", True) else 0
        loaded = self.instance.abilities.context - kept_free
        # No context is launched as small as a request may ask for.
        asked = cast("int", self.call.options.options.get("num_ctx")) or loaded
        return min(self.lease.window.tokens, asked, loaded, facts.context_length or loaded)

    @property
    def truncates(self) -> bool:
        return self.truncation.shortens_text(self.lease.config)

    @property
    def allows_windows(self) -> bool:
        return self.truncation.asked is not False

    async def take_turn(self) -> Lease:
        """Returns the lease with a slot. The model may have been reloaded, but is no smaller."""
        await self.lease.acquire_slots()
        return self.lease

    def too_long(self, name: str, tokens: int, limit: int, advice: str = "") -> TooLongError:
        advice = advice or 'Shorten it, or leave out "truncate": false to have it read in windows.'
        text = f"`{name}` has {tokens} tokens, and {self.call.model.name} has room for {limit}."
        return TooLongError(f"{text} {advice}", tokens, limit, name)


async def embed(
    call: Call,
    inputs: list[Any],
    field: str,
    truncation: Truncation,
    *,
    takes_rows: bool,
    extra: Json,
) -> Embedded:
    """Embeds texts, tokens and media. `extra` has `dimensions`, and more fields for the engine."""
    check_batch(inputs, field)
    await load_media(inputs, call.media, field)
    media, extra = find_media(inputs, field), dict(extra)
    dimensions = extra.pop("dimensions", 0)
    async with open_batch(call, inputs, truncation) as batch:
        require_media(media, batch.instance.abilities, field)
        for item in inputs:
            await require_media_room(batch.instance, item, field)
        norm = extra.get("embd_normalize", batch.instance.launch.plan.config.embedding_norm)
        read = await embed_all(batch, inputs, field, norm, takes_rows=takes_rows, extra=extra)
    if inputs and dimensions > (most := len(read.vectors[0])):
        raise refuse("dimensions", f"is more than this model's {most}. Ask for fewer.")
    rows = [[shortened(vector, dimensions, norm) for vector in own] for own in read.rows]
    return Embedded(rows, read.tokens)


@contextlib.asynccontextmanager
async def open_batch(
    call: Call, inputs: Sequence[object], truncation: Truncation, query: object = None
) -> AsyncIterator[Batch]:
    """Takes a lease without a slot, whose context holds the longest input if it can grow to.

    With a `query` the inputs are to be ranked, and otherwise embedded.
    """
    async with call.lease(0) as lease:
        instance, window = lease.instance, lease.window
        if window.largest > window.tokens:
            beside = await _length(instance, query) + _RANKING_TEMPLATE_TOKENS if query else 1
            long = (item for item in inputs if not surely_fits(item, window.tokens - beside))
            wanted = beside + max([await _length(instance, item) for item in long], default=0)
            if wanted > window.tokens:
                await lease.grow(wanted)
        try:
            yield Batch(call, lease, truncation)
        except EngineRefusalError as error:
            if error.status != NOT_LAUNCHED_FOR_IT:
                raise
            use, flag = ("embedding", "--embedding") if query is None else ("rerank", "--reranking")
            text = f"{call.model.name} is not a model for {use}. Use one, or serve it with {flag}."
            raise ApiError(400, text, param="model") from None


async def embed_all(
    batch: Batch,
    inputs: Sequence[object],
    field: str,
    norm: int,
    *,
    takes_rows: bool = False,
    extra: Json | None = None,
) -> Embedded:
    """Embeds the inputs piece by piece. Unless it `takes_rows`, the model must pool."""
    name = batch.call.model.name
    if batch.instance.launch.plan.facts.kind == "rerank":  # The engine would give garbage.
        raise ApiError(
            400, f"{name} is a model for rerank. Use it with /v1/rerank.", label=RERANKER
        )
    windows = await _windows(batch, inputs, field)
    read, tokens = list[list[Vector]](), 0
    for piece in pieces([window for own in windows for window in own]):
        body = {**(extra or {}), "input": piece, "embd_normalize": norm}
        try:
            part = await _read(await batch.take_turn(), body, takes_rows)
        except EngineRefusalError as error:
            if not quirks.INPUT_TOO_LONG.search(str(error)):
                raise
            raise await _name_longest(batch, inputs, piece, field) or error from None
        read += part.rows
        tokens += part.tokens
    remaining = iter(read)
    return Embedded([_joined(own, [next(remaining) for _ in own], norm) for own in windows], tokens)


def shortened(vector: Vector, dimensions: int, norm: int) -> Vector:
    return _normalized(vector[:dimensions], norm) if 0 < dimensions < len(vector) else vector


def pieces(inputs: Sequence[Item]) -> Iterator[list[Item]]:
    """Groups the inputs, in order, so that each group is short work for the engine."""
    piece: list[Item] = []
    tokens = 0
    for item in inputs:
        more = _guess_tokens(item)
        if piece and (len(piece) == _PIECE_INPUTS or tokens + more > _PIECE_TOKENS):
            yield piece
            piece, tokens = [], 0
        piece.append(item)
        tokens += more
    if piece:
        yield piece


def surely_fits(item: object, limit: int) -> bool:
    return isinstance(item, str) and item.isascii() and len(item) + _ADDED_TOKENS <= limit


async def tokenize_each(
    instance: Instance, texts: Sequence[str], *, obeys: bool = True
) -> list[list[int]]:
    each = []
    for piece in pieces(texts):
        each += await instance.tokenize_each(([text] for text in piece), obeys=obeys)
    return each


def _guess_tokens(item: object) -> int:
    if isinstance(item, str):
        return len(item.encode()) // _USUAL_TOKEN_CHARACTERS
    return len(item) if isinstance(item, list) else _PIECE_TOKENS  # Media go one at a time.


async def _length(instance: Instance, item: object) -> int:
    """Counts an input's tokens, without any media."""
    if isinstance(item, dict):
        item = item.get("text") or item.get("content") or item.get("prompt_string") or ""
    if isinstance(item, list):
        return sum([1 if isinstance(part, int) else await _length(instance, part) for part in item])
    return await instance.count_tokens(str(item))


def _normalized(vector: Vector, norm: int) -> Vector:
    """Normalises as the engine does."""
    if norm < _INT16:
        return vector
    largest = max(map(abs, vector))
    if not largest:
        return vector
    if norm == _INT16:
        size = largest / _INT16_RANGE
    else:
        size = largest * math.fsum(abs(value / largest) ** norm for value in vector) ** (1 / norm)
    return array("f", (value / size for value in vector))


def _joined(windows: Sequence[object], read: list[list[Vector]], norm: int) -> list[Vector]:
    """Returns the mean of the windows' vectors, weighted by their tokens."""
    if len(read) == 1 or any(len(rows) > 1 for rows in read):
        return list(itertools.chain(*read))
    weights = [len(window) for window in windows if isinstance(window, list)]
    total, mean = sum(weights), [0.0] * len(read[0][0])
    for weight, (vector,) in zip(weights, read, strict=True):
        mean = [own + value * weight / total for own, value in zip(mean, vector, strict=True)]
    return [_normalized(mean, norm)]


async def _windows(batch: Batch, inputs: Sequence[object], field: str) -> list[Sequence[object]]:
    """Returns each input's windows, which all begin and end with the model's special tokens.

    A text that had to be counted stays in tokens, so that the engine does not read it twice.
    """
    instance, limit = batch.instance, batch.limit
    windows: list[Sequence[object]] = [[item] for item in inputs]
    if all(surely_fits(item, limit) for item in inputs):
        return windows
    opening, closing = await _special_tokens(instance)
    texts = {
        index: item
        for index, item in enumerate(inputs)
        if isinstance(item, str) and not surely_fits(item, limit)
    }
    counted = dict(zip(texts, await tokenize_each(instance, list(texts.values())), strict=True))
    dropped = 0
    for index, item in enumerate(inputs):
        if index in counted:
            tokens = [*opening, *counted.pop(index), *closing]
        elif isinstance(item, list):
            tokens = await _as_tokens(instance, item, f"{field}[{index}]")
        else:
            continue
        windows[index] = [tokens]
        if len(tokens) <= limit:
            continue
        head = opening if tokens[: len(opening)] == opening else []
        end = len(tokens) - len(closing)
        text = tokens[len(head) : end if tokens[end:] == closing else None]
        room = limit - len(head) - len(closing)
        if not batch.allows_windows or room < 1:
            raise batch.too_long(f"{field}[{index}]", len(tokens), limit)
        parts = [text[:room]] if batch.truncates else _split_evenly(text, room)
        windows[index] = [[*head, *part, *closing] for part in parts]
        dropped += len(tokens) - limit if batch.truncates else 0
    if dropped:
        batch.call.report_truncated(dropped)
    return windows


def _split_evenly(tokens: list[int], room: int) -> list[list[int]]:
    """The windows are of one size, since a last one of a few tokens would have no context."""
    count = math.ceil(len(tokens) / room)
    bounds = (len(tokens) * number // count for number in range(count + 1))
    return [tokens[start:end] for start, end in itertools.pairwise(bounds)]


async def _as_tokens(instance: Instance, parts: list[object], name: str) -> list[int]:
    if len(tokens := [part for part in parts if isinstance(part, int)]) == len(parts):
        return tokens
    if not all(isinstance(part, str | int) for part in parts):
        raise refuse(name, "must be a text, or a list of tokens and texts.")
    reply = await instance.call("/tokenize", {"content": parts, "add_special": True})
    return list(reply["tokens"])


async def _special_tokens(instance: Instance) -> tuple[list[int], list[int]]:
    """Returns what the tokenizer puts before and after a text. Some models pool from it."""
    plain, whole = await instance.tokenize("a"), await _as_tokens(instance, ["a"], "")
    start = whole.index(plain[0])
    return whole[:start], whole[start + len(plain) :]


async def _read(lease: Lease, body: Json, takes_rows: bool) -> Embedded:
    began = time.monotonic()
    path = "/embeddings" if takes_rows else "/v1/embeddings"
    async with lease.open(path, body | {"encoding_format": "base64"}) as response:
        reply = await response.read()
    rows: list[list[Vector]]
    if takes_rows:  # This route reports no tokens.
        items, tokens = msgspec.json.decode(reply, type=list[_Rows]), 0
        rows = [
            [array("f", (math.nan if v is None else v for v in row)) for row in item.embedding]
            for item in items
        ]
    else:
        pooled = msgspec.json.decode(reply, type=_PooledReply)
        rows = [[array("f", base64.b64decode(item.embedding))] for item in pooled.data]
        tokens = pooled.usage["prompt_tokens"]
        lease.record.add_prefill(tokens, began)
    if not all(math.isfinite(sum(vector)) for own in rows for vector in own):
        raise StokerError(
            "The embedding contains NaN or Inf values. Try another quantisation of the model."
        )
    return Embedded(rows, tokens)


async def _name_longest(
    batch: Batch, inputs: Sequence[object], piece: list[object], field: str
) -> ApiError | None:
    """An object may hold media, which have no windows. Only the engine can measure it."""
    objects = [item for item in piece if isinstance(item, dict)]
    if not objects:
        return None
    tokens, index = max([(await _length(batch.instance, o), inputs.index(o)) for o in objects])
    advice = "Its media count as well. Split it, or send a text as a string."
    return batch.too_long(f"{field}[{index}]", tokens, batch.limit, advice)
