"""Splits or cuts a query and its documents, as text, so that each pair fits a reranker."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.scheduler.instance import Instance
from stoker.server import limits
from stoker.server.errors import over_limit
from stoker.server.inputs import Lease, refused_input, surely_fits, tokenize_each
from stoker.server.services import report_truncated

# Of a window's length. It is shared with the one before, so that a sentence is whole in one.
_OVERLAP = 1 / 8
_LONGEST_WORD = 32


@dataclass(frozen=True)
class Caps:
    """The caller's own limits on each document."""

    tokens: int | None = None
    windows: int | None = None


@dataclass(frozen=True)
class Passages:
    queries: Sequence[object]
    documents: list[Sequence[object]]
    """The windows of each. An object, which holds media, is its own only window."""


async def fit_passages(
    lease: Lease, query: object, documents: Sequence[object], field: str, room: int, caps: Caps
) -> Passages:
    """`room` is the tokens for a query and a document together."""
    call, instance = lease.call, lease.instance
    (asked,) = await _count_each(instance, [query], 0)
    lengths = await _count_each(instance, documents, min(room - asked, caps.tokens or room))
    kept = [min(tokens, caps.tokens or tokens) for tokens in lengths]
    queries, cut = [query], 0
    if isinstance(query, str) and asked > room * 3 // 4 and asked + max(kept) > room:
        most = max(room // 2, room - max(kept))
        if call.truncate is False or most < 1:
            raise refused_input(call, "query", asked, max(most, 0))
        if call.cuts_text():
            queries, cut = [await _beginning(instance, query, most)], asked - most
        else:
            queries = [*await _split(instance, query, asked, most)]
        asked = most
    left, windows = room - asked, list[Sequence[object]]()
    for index, (text, tokens, keeps) in enumerate(zip(documents, lengths, kept, strict=True)):
        if not isinstance(text, str) or tokens == keeps <= left:
            windows.append([text])
            continue
        if keeps > left and (call.truncate is False or left < 1):
            raise refused_input(call, f"{field}[{index}]", keeps, max(left, 0))
        if call.cuts_text() or caps.windows:
            keeps = min(keeps, left * (1 if call.cuts_text() else caps.windows or 1))
        if keeps < tokens:
            text, cut = await _beginning(instance, text, keeps), cut + tokens - keeps
        windows.append(await _split(instance, text, keeps, left))
    if len(queries) > 1 and len(queries) * sum(map(len, windows)) > limits.BATCH:
        limit = f"{limits.BATCH:,} pairs of windows with the documents"
        raise over_limit("`query`", limit, "Shorten it.", "query")
    if cut:
        report_truncated(call, cut)
    return Passages(queries, windows)


async def cap_texts(lease: Lease, texts: list[str], caps: Caps) -> list[str]:
    """For an embedder, which reads a document apart from the query."""
    most = min(caps.tokens or math.inf, (caps.windows or math.inf) * lease.limit)
    if not isinstance(most, int):
        return texts
    lengths = await _count_each(lease.instance, texts, most)
    if cut := sum(max(tokens - most, 0) for tokens in lengths):
        report_truncated(lease.call, cut)
    return [
        await _beginning(lease.instance, text, most) if tokens > most else text
        for text, tokens in zip(texts, lengths, strict=True)
    ]


async def _count_each(instance: Instance, items: Sequence[object], room: int) -> list[int]:
    """0 for an object. A text that surely fits `room` gets its length, which is no less."""
    counts = [len(item) + 1 if isinstance(item, str) else 0 for item in items]
    texts = {i: t for i, t in enumerate(items) if isinstance(t, str) and not surely_fits(t, room)}
    each = await tokenize_each(instance, list(texts.values()), obeys=False)
    for index, tokens in zip(texts, each, strict=True):
        counts[index] = len(tokens)
    return counts


async def _split(instance: Instance, text: str, tokens: int, room: int) -> list[str]:
    """Overlapping windows. Tokens are not spread evenly, so each is counted again."""
    if tokens <= room or len(text) == 1:
        return [text]
    count = min(math.ceil(tokens / room * (1 + 2 * _OVERLAP)), len(text))
    overlap, parts = int(len(text) / count * _OVERLAP), []
    slack = min(overlap // 2, _LONGEST_WORD)
    for start, end in itertools.pairwise(len(text) * n // count for n in range(count + 1)):
        start = _word_start(text, max(start - overlap, 0), slack)
        parts.append(text[start : _word_start(text, end, slack)])
    windows = []
    for part, own in zip(parts, await _count_each(instance, parts, room), strict=True):
        windows += await _split(instance, part, own, room)
    return windows


def _word_start(text: str, place: int, slack: int) -> int:
    """A space up to `slack` characters before the place, or else the place."""
    space = text.rfind(" ", max(place - slack, 0), place + 1)
    return place if space < 0 or place == len(text) else space


async def _beginning(instance: Instance, text: str, tokens: int) -> str:
    """As much as has at most so many tokens. Tokens do not give their text back exactly."""
    low, high = 0, min(len(text), tokens * _LONGEST_WORD)
    while low < high:
        middle = (low + high + 1) // 2
        if len(await instance.tokenize(text[:middle], obeys=False)) <= tokens:
            low = middle
        else:
            high = middle - 1
    return text[:low]
