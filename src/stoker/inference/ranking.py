"""Scores documents for a query, as the model's kind allows.

A pair that is too long is split into windows, as text, and a document gets its best window's score.
"""

import itertools
import math
import operator
import statistics
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.engine import quirks
from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Json
from stoker.inference import limits
from stoker.inference.call import Call
from stoker.inference.embedding import (
    EUCLIDEAN,
    NOT_LAUNCHED_FOR_IT,
    Batch,
    embed_all,
    open_batch,
    pieces,
    surely_fits,
    tokenize_each,
)
from stoker.inference.errors import (
    CONTEXT_EXCEEDED,
    OVERFLOW_TYPE,
    ApiError,
    over_limit,
    refuse,
    typed,
)
from stoker.inference.generation import generate_whole
from stoker.inference.media import find_media, load_media, require_media, require_media_room
from stoker.inference.request import Truncation
from stoker.models.compatibility import marked_query, tokenize_request
from stoker.scheduler.instance import Instance

_ASKING = "Passage: {}\nWrite a question about this passage.\nQuestion:"
# A text's first and last token may differ inside a template from what they are alone.
_SEAM_TOKENS = 4
_MOST_UNTEMPLATED_TOKENS = 4

_added_tokens = weakref.WeakKeyDictionary[Instance, int]()

# The part of a window that it shares with the one before, so that a sentence is whole in one.
_OVERLAP = 1 / 8
_LONGEST_WORD = 32


@dataclass(frozen=True)
class Scores:
    method: str | None
    """`cosine` or `query_likelihood`, or None for a reranker's own scores."""
    values: list[float]
    tokens: int


@dataclass(frozen=True)
class Caps:
    """The caller's own limits on each document."""

    tokens: int | None = None
    windows: int | None = None


async def rerank(
    call: Call,
    query: str | Json,
    documents: list[str | Json],
    field: str,
    truncation: Truncation,
    caps: Caps,
    *,
    as_probabilities: bool,
) -> Scores:
    limits.check_batch(documents, field)
    await load_media([query, documents], call.media, field)
    media = find_media(query, "query") | find_media(documents, field)
    query, documents = _plain(query, "query"), [_plain(each, field) for each in documents]
    call = replace(call, options=replace(call.options, probabilities="logits"))  # For likelihoods.
    async with open_batch(call, documents, truncation, query) as batch:
        require_media(media, batch.instance.abilities, field)
        for document in documents if media else ():
            await require_media_room(batch.instance, [query, document], field)
        scores = await _Ranker(batch, query, documents, field, caps).score()
    return _as_probabilities(scores, batch.instance) if as_probabilities else scores


def _plain(item: str | Json, field: str) -> str | Json:
    """Only a string can be read in windows, and older engines take nothing else."""
    if isinstance(item, str) or item.keys() & {"image", "video"}:
        return item
    text = item.get("text")
    parts: list[Any] = text if isinstance(text, list) else [text]
    if not all(isinstance(part, str) for part in parts):
        raise refuse(field, "has an object without a `text`. Send strings, or give each a `text`.")
    return "".join(parts)


@dataclass(frozen=True)
class _Ranker:
    """Scores the documents of one request. An object holds media, and is its own only window."""

    batch: Batch
    query: object
    documents: Sequence[object]
    field: str
    caps: Caps

    async def score(self) -> Scores:
        """The engine says what it was launched for, since flags can overrule the model's kind."""
        if not self.documents:
            return Scores(None, [], 0)
        for method in (self._by_model, self._by_cosine):
            try:
                return await method()
            except EngineRefusalError as error:
                kind = self.batch.instance.launch.plan.facts.kind
                if error.status != NOT_LAUNCHED_FOR_IT or kind == "rerank":
                    raise
        return await self._by_likelihood()

    async def _by_model(self) -> Scores:
        added = await _tokens_around_a_pair(self.batch)
        return await self._best_windows(self.batch.limit - added, self._rank)

    async def _by_cosine(self) -> Scores:
        batch, field = self.batch, self.field
        asked = await embed_all(batch, [typed(self.query, str, "query")], "query", EUCLIDEAN)
        texts = await _capped(batch, typed(self.documents, list[str], field), self.caps)
        read = await embed_all(batch, texts, field, EUCLIDEAN)
        values = [sum(map(operator.mul, asked.vectors[0], vector)) for vector in read.vectors]
        return Scores("cosine", values, asked.tokens + read.tokens)

    async def _by_likelihood(self) -> Scores:
        if not typed(self.query, str, "query").strip():
            raise refuse("query", "is empty. Send a question.")
        typed(self.documents, list[str], self.field)
        added = await self.batch.instance.count_tokens(_ASKING.format("")) + _SEAM_TOKENS
        return await self._best_windows(self.batch.limit - added, self._likelihoods)

    async def _rank(self, query: object, windows: Sequence[object]) -> Scores:
        batch, values, tokens = self.batch, list[float](), 0
        if isinstance(query, str):
            reply = await batch.instance.call("/tokenize", tokenize_request(query))
            query = marked_query(query, reply["tokens"])
        for piece in pieces(windows):
            lease, began = await batch.take_turn(), time.monotonic()
            try:
                reply = await lease.call("/v1/rerank", {"query": query, "documents": piece})
            except EngineRefusalError as error:
                has_media = any(isinstance(item, dict) for item in (query, *piece))
                if not (has_media and quirks.INPUT_TOO_LONG.search(str(error))):
                    raise
                raise ApiError(
                    400,
                    f"One of `{self.field}` is too long for {batch.call.model.name} with the "
                    "query, and media cannot be read in windows. Send less.",
                    label=CONTEXT_EXCEEDED,
                    type=OVERFLOW_TYPE,
                    param=self.field,
                ) from None
            results = sorted(reply["results"], key=lambda result: result["index"])
            values += (result["relevance_score"] for result in results)
            tokens += reply["usage"]["prompt_tokens"]
            lease.record.add_prefill(reply["usage"]["prompt_tokens"], began)
        return Scores(None, values, tokens)

    async def _likelihoods(self, query: object, windows: Sequence[object]) -> Scores:
        """Scores how likely the model is to ask the query after each window, as a mean by token.

        The engine gives no probabilities for a prompt, so a grammar makes it write the query.
        """
        asked = {"content": f" {query}", "parse_special": False, "with_pieces": True}
        tokens = (await self.batch.instance.call("/tokenize", asked))["tokens"]
        body = {
            "grammar": "root ::= " + " ".join(_spelled(tokens)),
            "n_predict": len(str(query).encode()) + 1,
            "n_probs": 1,
            "temperature": 0,
            "stop": [],
        }
        scores, used = [], 0
        for window in windows:
            prompt = {"prompt": _ASKING.format(window)}
            reply = await generate_whole(await self.batch.take_turn(), "/completion", body | prompt)
            # The token that ends the reply has no bytes.
            logprobs = [t["logprob"] for t in reply["completion_probabilities"] if t["bytes"]]
            scores.append(math.exp(statistics.fmean(logprobs or [-math.inf])))
            used += reply["tokens_evaluated"] + len(tokens)
        return Scores("query_likelihood", scores, used)

    async def _best_windows(
        self, room: int, score: Callable[[object, Sequence[object]], Awaitable[Scores]]
    ) -> Scores:
        """Scores every window of the query with every window of a document, and keeps the best."""
        queries, documents = await self._windows(room)
        windows = list(itertools.chain(*documents))
        each = [await score(query, windows) for query in queries]
        values = map(max, zip(*(scores.values for scores in each), strict=True))
        best = [max(itertools.islice(values, len(own))) for own in documents]
        return Scores(each[0].method, best, sum(scores.tokens for scores in each))

    async def _windows(self, room: int) -> tuple[list[object], list[Sequence[object]]]:
        """Returns the windows of the query and of each document. Any pair fits in `room` tokens.

        The query stays whole unless it takes over three quarters of the room, and a document does
        not fit beside it. Each document is cut to the caps, and gets the room that is left.
        """
        batch, query, documents, caps = self.batch, self.query, self.documents, self.caps
        instance = batch.instance
        (asked,) = await _count_each(instance, [query], 0)
        lengths = await _count_each(instance, documents, min(room - asked, caps.tokens or room))
        kept = [min(tokens, caps.tokens or tokens) for tokens in lengths]
        queries, dropped = [query], 0
        if isinstance(query, str) and asked > room * 3 // 4 and asked + max(kept) > room:
            most = max(room // 2, room - max(kept))
            if not batch.allows_windows or most < 1:
                raise batch.too_long("query", asked, max(most, 0))
            if batch.truncates:
                queries, dropped = [await _beginning(instance, query, most)], asked - most
            else:
                queries = [*await _split(instance, query, asked, most)]
            asked = most
        left, windows = room - asked, list[Sequence[object]]()
        for index, (text, tokens, keeps) in enumerate(zip(documents, lengths, kept, strict=True)):
            if not isinstance(text, str) or tokens == keeps <= left:
                windows.append([text])
                continue
            if keeps > left and (not batch.allows_windows or left < 1):
                raise batch.too_long(f"{self.field}[{index}]", keeps, max(left, 0))
            if most_windows := 1 if batch.truncates else caps.windows:
                keeps = min(keeps, left * most_windows)
            if keeps < tokens:
                text, dropped = await _beginning(instance, text, keeps), dropped + tokens - keeps
            windows.append(await _split(instance, text, keeps, left))
        if len(queries) > 1 and len(queries) * sum(map(len, windows)) > limits.BATCH:
            limit = f"{limits.BATCH:,} pairs of windows with the documents"
            raise over_limit("`query`", limit, "Shorten it.", "query")
        if dropped:
            batch.call.report_truncated(dropped)
        return queries, windows


async def _tokens_around_a_pair(batch: Batch) -> int:
    """Counts the tokens of the model's separators or template, which only the engine applies."""
    if batch.instance not in _added_tokens:
        lease = await batch.take_turn()
        reply = await lease.call("/v1/rerank", {"query": "a", "documents": ["a"]})
        added = reply["usage"]["prompt_tokens"] - 2
        _added_tokens[lease.instance] = added + _SEAM_TOKENS * (added > _MOST_UNTEMPLATED_TOKENS)
    return _added_tokens[batch.instance]


def _spelled(tokens: list[Json]) -> Iterator[str]:
    """A grammar can name a token only if it holds whole characters."""
    for is_whole, run in itertools.groupby(tokens, lambda token: isinstance(token["piece"], str)):
        if is_whole:
            yield from (f"<[{token['id']}]>" for token in run)
        else:
            text = b"".join(bytes(token["piece"]) for token in run).decode(errors="ignore")
            yield '"' + "".join(f"\\U{ord(character):08X}" for character in text) + '"'


def _as_probabilities(scores: Scores, instance: Instance) -> Scores:
    """A reranker gives logits, except that the engine takes Qwen3's through a softmax."""
    if scores.method or instance.launch.plan.facts.architecture.startswith("qwen3"):
        return scores
    return replace(scores, values=[(1 + math.tanh(logit / 2)) / 2 for logit in scores.values])


async def _capped(batch: Batch, texts: list[str], caps: Caps) -> list[str]:
    """Applies the caller's caps for an embedder, which reads a document apart from the query."""
    most = min(caps.tokens or math.inf, (caps.windows or math.inf) * batch.limit)
    if not isinstance(most, int):
        return texts
    lengths = await _count_each(batch.instance, texts, most)
    if dropped := sum(max(tokens - most, 0) for tokens in lengths):
        batch.call.report_truncated(dropped)
    return [
        await _beginning(batch.instance, text, most) if tokens > most else text
        for text, tokens in zip(texts, lengths, strict=True)
    ]


async def _count_each(instance: Instance, items: Sequence[object], room: int) -> list[int]:
    """Counts 0 for an object, and the characters, never fewer, of a text that surely fits."""
    counts = [len(item) + 1 if isinstance(item, str) else 0 for item in items]
    texts = {i: t for i, t in enumerate(items) if isinstance(t, str) and not surely_fits(t, room)}
    each = await tokenize_each(instance, list(texts.values()), obeys=False)
    for index, tokens in zip(texts, each, strict=True):
        counts[index] = len(tokens)
    return counts


async def _split(instance: Instance, text: str, tokens: int, room: int) -> list[str]:
    """Returns overlapping windows. Tokens are not spread evenly, so each is counted again."""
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
    """Returns a space up to `slack` characters before the place, or else the place."""
    space = text.rfind(" ", max(place - slack, 0), place + 1)
    return place if space < 0 or place == len(text) else space


async def _beginning(instance: Instance, text: str, tokens: int) -> str:
    """Returns the longest start with at most so many tokens. Detokenizing would not be exact."""
    low, high = 0, min(len(text), tokens * _LONGEST_WORD)
    while low < high:
        middle = (low + high + 1) // 2
        if len(await instance.tokenize(text[:middle], obeys=False)) <= tokens:
            low = middle
        else:
            high = middle - 1
    return text[:low]
