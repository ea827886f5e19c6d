"""The embedding and rerank routes of OpenAI's and llama-server's dialects."""

import base64
from array import array

import msgspec
from aiohttp import web

from stoker.engine.protocol import Json
from stoker.inference import embedding, ranking
from stoker.inference.call import Call
from stoker.inference.embedding import Embedded, Vector
from stoker.inference.errors import refuse
from stoker.inference.ranking import Caps, Scores
from stoker.inference.request import Count, Positive, Truncation
from stoker.server.fields import Fields
from stoker.server.services import json_response, read_call

_EMBEDDING_TYPES = {"encoding_format": str, "dimensions": Count, "embd_normalize": int}
_HINTS = ("user", "truncation_direction", "truncate_prompt_tokens")
OPENAI_FIELDS = Fields(_EMBEDDING_TYPES, required=("input",), hints=_HINTS)
NATIVE_FIELDS = Fields(_EMBEDDING_TYPES, hints=_HINTS)
RERANK_FIELDS = Fields(
    {
        "query": str | Json,
        "documents": list[str | Json],
        "texts": list[str | Json],
        "top_n": Count,
        "return_documents": bool,
        "return_text": bool,
        "raw_scores": bool,
        "max_tokens_per_doc": Positive,
        "max_chunks_per_doc": Positive,
    },
    required=("query",),
    hints=_HINTS,
)


async def embed(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    body = OPENAI_FIELDS.accept(call, body)
    encoding = body.get("encoding_format", "").lower() or "float"
    if encoding not in ("float", "base64"):
        raise refuse("encoding_format", 'must be "float" or "base64".')
    read = await _embed(call, body, "input", takes_rows=False)
    data = [
        {"index": index, "object": "embedding", **_encoded(vector, encoding)}
        for index, vector in enumerate(read.vectors)
    ]
    return json_response(_listing(call, read.tokens) | {"data": data})


async def embed_natively(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    body = NATIVE_FIELDS.accept(call, body)
    read = await _embed(call, body, "input" if "input" in body else "content", takes_rows=True)
    return json_response(
        [{"index": i, "embedding": list(map(vector_json, own))} for i, own in enumerate(read.rows)]
    )


async def rerank(request: web.Request) -> web.Response:
    call, body = await read_call(request)
    body = RERANK_FIELDS.accept(call, body)
    for name in sorted(body.keys() - {*RERANK_FIELDS.types, "model", "truncate"}):
        call.ignore(name)  # No other field reaches the engine.
    field = "texts" if "texts" in body and "documents" not in body else "documents"
    if field not in body:
        raise refuse(field, "is required. Send the texts to rank.")
    scores = await ranking.rerank(
        call,
        body["query"],
        body[field],
        field,
        Truncation(body.get("truncate")),
        Caps(body.get("max_tokens_per_doc"), body.get("max_chunks_per_doc")),
        as_probabilities=body.get("raw_scores") is False,
    )
    return json_response(_ranked(call, scores, body, field))


def vector_json(vector: Vector) -> msgspec.Raw:
    """Encodes one vector at once, since a batch's numbers are far larger as objects."""
    return msgspec.Raw(msgspec.json.encode(list(vector)))


async def _embed(call: Call, body: Json, field: str, *, takes_rows: bool) -> Embedded:
    if (given := body.pop(field, None)) is None:
        raise refuse(field, "is required. Send the texts to embed.")
    is_batch = isinstance(given, list) and not any(isinstance(item, int) for item in given)
    inputs, truncation = given if is_batch else [given], Truncation(body.pop("truncate", None))
    return await embedding.embed(call, inputs, field, truncation, takes_rows=takes_rows, extra=body)


def _encoded(vector: Vector, encoding: str) -> Json:
    if encoding == "float":
        return {"embedding": vector_json(vector)}
    return {"embedding": base64.b64encode(array("f", vector)).decode(), "encoding_format": encoding}


def _listing(call: Call, tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": call.model.name, "object": "list", "usage": usage}


def _ranked(call: Call, scores: Scores, body: Json, field: str) -> Json | list[Json]:
    """Replies as the engine does: in TEI's shape to a request with `texts`, else in Jina's."""
    order = sorted(range(len(scores.values)), key=lambda index: -scores.values[index])
    is_tei, results = field == "texts", []
    for index in order[: body.get("top_n")]:
        given = body[field][index]
        result = {"index": index, "score" if is_tei else "relevance_score": scores.values[index]}
        text = {"text": given} if isinstance(given, str) else given
        results.append(
            result
            | ({"text": text.get("text", "")} if is_tei and body.get("return_text") else {})
            | ({"document": text} if body.get("return_documents") else {})
        )
    method = {"method": scores.method} if scores.method else {}
    return results if is_tei else _listing(call, scores.tokens) | method | {"results": results}
