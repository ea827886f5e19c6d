"""Embeds inputs of any length: one that the context cannot hold is read in windows."""

import base64
import itertools
import math
import re
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from stoker.errors import EngineError
from stoker.scheduler.instance import EngineRefusalError, Instance, Json
from stoker.server.errors import ApiError, refuse
from stoker.server.inputs import (
    Lease,
    length,
    pieces,
    refused_input,
    surely_fits,
    tokenize_each,
    too_long_input,
)
from stoker.server.services import report_truncated
from stoker.telemetry.requests import current_request

Vector = Sequence[float]

UNNORMALIZED, _INT16, EUCLIDEAN = -1, 0, 2
"""Values of `embd_normalize`. Any other is the p of a p-norm."""
_INT16_RANGE = 32760
TOO_LONG = re.compile(r"too large to process|larger than the max context|exceeds the available")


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


async def embed_all(
    lease: Lease,
    inputs: Sequence[object],
    field: str,
    norm: int,
    *,
    takes_rows: bool = False,
    extra: Json | None = None,
) -> Embedded:
    """`extra` has more fields for the engine. Unless it `takes_rows`, the model must pool."""
    name = lease.call.model.name
    if lease.instance.launch.plan.facts.kind == "rerank":  # The engine would give garbage.
        raise ApiError(400, f"{name} is a model for rerank. Use it with /v1/rerank.")
    windows = await _windows(lease, inputs, field)
    read, tokens = list[list[Vector]](), 0
    for piece in pieces([window for own in windows for window in own]):
        body = {**(extra or {}), "input": piece, "embd_normalize": norm}
        try:
            part = await _read(await lease.take_turn(), body, takes_rows)
        except EngineRefusalError as error:
            if not TOO_LONG.search(str(error)):
                raise
            raise await _name_longest(lease, inputs, piece, field) or error from None
        read += part.rows
        tokens += part.tokens
    remaining = iter(read)
    return Embedded([_joined(own, [next(remaining) for _ in own], norm) for own in windows], tokens)


def shortened(vector: Vector, dimensions: int, norm: int) -> Vector:
    return _normalized(vector[:dimensions], norm) if 0 < dimensions < len(vector) else vector


def _normalized(vector: Vector, norm: int) -> Vector:
    """As the engine does it."""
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
    """The mean of the windows' vectors, weighted by their tokens."""
    if len(read) == 1 or any(len(rows) > 1 for rows in read):
        return list(itertools.chain(*read))
    weights = [len(window) for window in windows if isinstance(window, list)]
    total, mean = sum(weights), [0.0] * len(read[0][0])
    for weight, (vector,) in zip(weights, read, strict=True):
        mean = [own + value * weight / total for own, value in zip(mean, vector, strict=True)]
    return [_normalized(mean, norm)]


async def _windows(lease: Lease, inputs: Sequence[object], field: str) -> list[Sequence[object]]:
    """A text that had to be counted stays in tokens, so that the engine does not read it twice."""
    call, instance, limit = lease.call, lease.instance, lease.limit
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
    cut = 0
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
        if call.truncate is False or room < 1:
            raise refused_input(call, f"{field}[{index}]", len(tokens), limit)
        parts = [text[:room]] if call.cuts_text() else _split_evenly(text, room)
        windows[index] = [[*head, *part, *closing] for part in parts]
        cut += len(tokens) - limit if call.cuts_text() else 0
    if cut:
        report_truncated(call, cut)
    return windows


def _split_evenly(tokens: list[int], room: int) -> list[list[int]]:
    """Evenly, since a last window of a few tokens would have no context."""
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
    """What the tokenizer puts before and after a text. Some models pool from that very token."""
    plain, whole = await instance.tokenize("a"), await _as_tokens(instance, ["a"], "")
    start = whole.index(plain[0])
    return whole[:start], whole[start + len(plain) :]


async def _read(instance: Instance, body: Json, takes_rows: bool) -> Embedded:
    began = time.monotonic()
    path = "/embeddings" if takes_rows else "/v1/embeddings"
    async with instance.open(path, body | {"encoding_format": "base64"}) as response:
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
        current_request().read(tokens, began)
    if not all(math.isfinite(sum(vector)) for own in rows for vector in own):
        raise EngineError(
            "The embedding contains NaN or Inf values. Try another quantisation of the model."
        )
    return Embedded(rows, tokens)


async def _name_longest(
    lease: Lease, inputs: Sequence[object], piece: list[object], field: str
) -> ApiError | None:
    """An object may hold media, which have no windows. Only the engine can measure it."""
    objects = [item for item in piece if isinstance(item, dict)]
    if not objects:
        return None
    tokens, index = max([(await length(lease.instance, o), inputs.index(o)) for o in objects])
    advice = "Its media count as well. Split it, or send a text as a string."
    return too_long_input(lease.call, f"{field}[{index}]", tokens, lease.limit, advice)
