"""Scores documents for a query, as the model's kind allows. A long one gets its best window's."""

import itertools
import math
import operator
import statistics
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from stoker.inference.generation import generate_whole
from stoker.models.compatibility import marked_query, tokenize_request
from stoker.scheduler.instance import EngineRefusalError, Instance, Json
from stoker.server.embedding import EUCLIDEAN, TOO_LONG, embed_all
from stoker.server.errors import ApiError, refuse
from stoker.server.fields import typed
from stoker.server.inputs import Lease, pieces
from stoker.server.passages import Caps, Passages, cap_texts, fit_passages
from stoker.telemetry.requests import current_request

_ASKING = "Passage: {}\nWrite a question about this passage.\nQuestion:"
_NOT_LAUNCHED_FOR_IT = 501
# A text's first and last token may differ inside a template from what they are alone.
_SEAM_TOKENS = 4
_MOST_UNTEMPLATED_TOKENS = 4

_added_tokens = weakref.WeakKeyDictionary[Instance, int]()


@dataclass(frozen=True)
class Scores:
    method: str | None
    """None for a reranker's own."""
    values: list[float]
    tokens: int


async def score(
    lease: Lease, query: object, documents: Sequence[object], field: str, caps: Caps
) -> Scores:
    """The engine says what it was launched for, since flags can overrule the model's kind."""
    if not documents:
        return Scores(None, [], 0)
    for method in (_by_model, _by_cosine):
        try:
            return await method(lease, query, documents, field, caps)
        except EngineRefusalError as error:
            kind = lease.instance.launch.plan.facts.kind
            if error.status != _NOT_LAUNCHED_FOR_IT or kind == "rerank":
                raise
    return await _by_likelihood(lease, query, documents, field, caps)


async def _by_model(
    lease: Lease, query: object, documents: Sequence[object], field: str, caps: Caps
) -> Scores:
    async def read(query: object, windows: Sequence[object]) -> Scores:
        values, tokens = list[float](), 0
        asked = await _spell_query(lease.instance, query)
        for piece in pieces(windows):
            instance, began = await lease.take_turn(), time.monotonic()
            try:
                reply = await instance.call("/v1/rerank", {"query": asked, "documents": piece})
            except EngineRefusalError as error:
                if not (TOO_LONG.search(str(error)) and dict in map(type, (query, *piece))):
                    raise
                raise ApiError(
                    400,
                    f"One of `{field}` is too long for {lease.call.model.name} with the query, "
                    "and media cannot be read in windows. Send less.",
                    type="exceed_context_size_error",
                    param=field,
                ) from None
            current_request().read(reply["usage"]["prompt_tokens"], began)
            values += (
                r["relevance_score"] for r in sorted(reply["results"], key=lambda r: r["index"])
            )
            tokens += reply["usage"]["prompt_tokens"]
        return Scores(None, values, tokens)

    added = await _tokens_around_a_pair(lease)
    return await _best(
        await fit_passages(lease, query, documents, field, lease.limit - added, caps), read
    )


async def _tokens_around_a_pair(lease: Lease) -> int:
    """Those of the model's separators or template, which only the engine applies."""
    if lease.instance not in _added_tokens:
        instance = await lease.take_turn()
        reply = await instance.call("/v1/rerank", {"query": "a", "documents": ["a"]})
        added = reply["usage"]["prompt_tokens"] - 2
        _added_tokens[instance] = added + _SEAM_TOKENS * (added > _MOST_UNTEMPLATED_TOKENS)
    return _added_tokens[lease.instance]


async def _spell_query(instance: Instance, query: object) -> object:
    if not isinstance(query, str):
        return query
    reply = await instance.call("/tokenize", tokenize_request(query))
    return marked_query(query, reply["tokens"])


async def _best(
    passages: Passages, read: Callable[[object, Sequence[object]], Awaitable[Scores]]
) -> Scores:
    windows = list(itertools.chain(*passages.documents))
    each = [await read(query, windows) for query in passages.queries]
    values = map(max, zip(*(scores.values for scores in each), strict=True))
    best = [max(itertools.islice(values, len(own))) for own in passages.documents]
    return Scores(each[0].method, best, sum(scores.tokens for scores in each))


async def _by_cosine(
    lease: Lease, query: object, documents: Sequence[object], field: str, caps: Caps
) -> Scores:
    asked = await embed_all(lease, [typed(query, str, "query")], "query", EUCLIDEAN)
    texts = await cap_texts(lease, typed(documents, list[str], field), caps)
    read = await embed_all(lease, texts, field, EUCLIDEAN)
    values = [sum(map(operator.mul, asked.vectors[0], vector)) for vector in read.vectors]
    return Scores("cosine", values, asked.tokens + read.tokens)


async def _by_likelihood(
    lease: Lease, query: object, documents: Sequence[object], field: str, caps: Caps
) -> Scores:
    """How likely the model is to ask the query after each document: a geometric mean by token.

    The engine gives no probabilities for a prompt, so a grammar makes it write the query.
    """

    async def read(query: object, windows: Sequence[object]) -> Scores:
        asked = {"content": f" {query}", "parse_special": False, "with_pieces": True}
        tokens = (await lease.instance.call("/tokenize", asked))["tokens"]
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
            reply = await generate_whole(await lease.take_turn(), "/completion", body | prompt)
            # The token that ends the reply has no bytes.
            logprobs = [t["logprob"] for t in reply["completion_probabilities"] if t["bytes"]]
            scores.append(math.exp(statistics.fmean(logprobs or [-math.inf])))
            used += reply["tokens_evaluated"] + len(tokens)
        return Scores("query_likelihood", scores, used)

    if not typed(query, str, "query").strip():
        raise refuse("query", "is empty. Send a question.")
    room = lease.limit - await lease.instance.count_tokens(_ASKING.format("")) - _SEAM_TOKENS
    texts = typed(documents, list[str], field)
    return await _best(await fit_passages(lease, query, texts, field, room, caps), read)


def _spelled(tokens: list[Json]) -> Iterator[str]:
    """A grammar can name a token only if it holds whole characters."""
    for is_whole, run in itertools.groupby(tokens, lambda token: isinstance(token["piece"], str)):
        if is_whole:
            yield from (f"<[{token['id']}]>" for token in run)
        else:
            text = b"".join(bytes(token["piece"]) for token in run).decode(errors="ignore")
            yield '"' + "".join(f"\\U{ord(character):08X}" for character in text) + '"'


def as_probabilities(scores: Scores, instance: Instance) -> Scores:
    """A reranker gives logits, except that the engine takes Qwen3's through a softmax."""
    if scores.method or instance.launch.plan.facts.architecture.startswith("qwen3"):
        return scores
    return replace(scores, values=[(1 + math.tanh(logit / 2)) / 2 for logit in scores.values])
