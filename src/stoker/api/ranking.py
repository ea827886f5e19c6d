"""Scores for documents from a model that was not made to rerank."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stoker.api.errors import refuse
from stoker.runtime.generation import generate_whole
from stoker.runtime.instance import Instance, Json

_ASKING = "Passage: {}\nWrite a question about this passage.\nQuestion:"


@dataclass(frozen=True)
class Scores:
    method: str
    values: list[float]
    tokens: int


def by_cosine(query: Sequence[float], documents: list[list[float]], tokens: int) -> Scores:
    """Of vectors whose length is 1."""
    products = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in documents]
    return Scores("cosine", products, tokens)


async def by_likelihood(instance: Instance, query: str, documents: list[str]) -> Scores:
    """How likely the model is to ask the query after each document: a geometric mean by token.

    The engine gives no probabilities for a prompt, so a grammar makes it write the query.
    """
    asked = {"content": f" {query}", "parse_special": False, "with_pieces": True}
    tokens = (await instance.call("/tokenize", asked))["tokens"]
    if not query.strip() or len(tokens) >= instance.abilities.context:
        raise refuse("query", f"must have 1 to {instance.abilities.context - 1} tokens.")
    body = {
        "grammar": "root ::= " + " ".join(_spelled(tokens)),
        "n_predict": len(query.encode()) + 1,
        "n_probs": 1,
        "temperature": 0,
        "stop": [],
    }
    scores, used = [], 0
    for document in documents:
        reply = await generate_whole(
            instance, "/completion", body | {"prompt": _ASKING.format(document)}
        )
        # The token that ends the reply has no bytes.
        logprobs = [t["logprob"] for t in reply["completion_probabilities"] if t["bytes"]]
        scores.append(math.exp(statistics.fmean(logprobs or [-math.inf])))
        used += reply["tokens_evaluated"] + len(tokens)
    return Scores("query_likelihood", scores, used)


def _spelled(tokens: list[Json]) -> Iterator[str]:
    """A grammar can name a token only if it holds whole characters."""
    for is_whole, run in itertools.groupby(tokens, lambda token: isinstance(token["piece"], str)):
        if is_whole:
            yield from (f"<[{token['id']}]>" for token in run)
        else:
            text = b"".join(bytes(token["piece"]) for token in run).decode(errors="ignore")
            yield '"' + "".join(f"\\U{ord(character):08X}" for character in text) + '"'


def ranked(scores: Scores, body: Json, model: str) -> Json | list[Json]:
    """As the engine replies: in TEI's shape to a request with `texts`, else in Jina's."""
    order = sorted(range(len(scores.values)), key=lambda index: -scores.values[index])
    order = order[: body.get("top_n")]
    if "documents" not in body:
        texts = [{"text": text} if body.get("return_text") else {} for text in body["texts"]]
        return [{"index": i, "score": scores.values[i], **texts[i]} for i in order]
    return {
        "model": model,
        "object": "list",
        "method": scores.method,
        "usage": {"prompt_tokens": scores.tokens, "total_tokens": scores.tokens},
        "results": [{"index": i, "relevance_score": scores.values[i]} for i in order],
    }
