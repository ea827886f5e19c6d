"""Marks a query for a BERT cross-encoder, which must tell query tokens from document tokens.

llama.cpp gives every token the same token type, which ruins such a model's ranking. A converted
reranker therefore has a second copy of each token for the query, spelled as `query_word` does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

# A caseless letter that no normalisation changes, found in one manuscript.
_MARK = "\ua66e"


def query_word(token: int) -> str:
    return f"{_MARK}{token}"


def tokenize_request(query: str) -> dict[str, object]:
    """A body for the engine's /tokenize. The first word shows whether the model has the copies."""
    return {"content": f"{query_word(0)} {query}", "with_pieces": True}


def marked_query(query: str, tokens: Sequence[Mapping[str, Any]]) -> str:
    """What to send to /rerank, given the `tokens` of that reply. Other models get `query`."""
    if not tokens or str(tokens[0]["piece"]).strip() != query_word(0):
        return query
    return " ".join(query_word(token["id"]) for token in tokens[1:])


def marks_queries(template: str) -> bool:
    """Whether a GGUF with this rerank template has the copies."""
    return template.startswith(_MARK)
