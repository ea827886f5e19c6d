"""The embedding and rerank routes of OpenAI's and llama-server's dialects."""

import base64
import contextlib
from array import array
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from stoker.scheduler.instance import EngineRefusalError, Json
from stoker.server.embedding import Embedded, Vector, embed_all, shortened
from stoker.server.errors import ApiError, refuse
from stoker.server.fields import Count, Fields, Positive
from stoker.server.inputs import lease_for
from stoker.server.media import find_media, require_media
from stoker.server.passages import Caps
from stoker.server.prompting.media_room import require_media_room
from stoker.server.prompting.terms import read_call
from stoker.server.ranking import Scores, as_probabilities, score
from stoker.server.services import Call, json_response
from stoker.server.vetting import check_batch, vet_media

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
        "raw_scores": bool,
        "max_tokens_per_doc": Positive,
        "max_chunks_per_doc": Positive,
    },
    required=("query",),
    hints=_HINTS,
)


async def embed(request: web.Request) -> web.Response:
    call = await read_call(request)
    body = OPENAI_FIELDS.accept(call)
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
    call = await read_call(request)
    body = NATIVE_FIELDS.accept(call)
    read = await _embed(call, body, "input" if "input" in body else "content", takes_rows=True)
    return json_response(
        [{"index": i, "embedding": list(map(vector_json, own))} for i, own in enumerate(read.rows)]
    )


async def rerank(request: web.Request) -> web.Response:
    call = await read_call(request)
    body = RERANK_FIELDS.accept(call)
    field = "texts" if "texts" in body and "documents" not in body else "documents"
    if field not in body:
        raise refuse(field, "is required. Send the texts to rank.")
    check_batch(body[field], field)
    await vet_media(call, [body["query"], body[field]], field)
    media = find_media(body["query"], "query") | find_media(body[field], field)
    query, documents = _plain(body["query"], "query"), [_plain(d, field) for d in body[field]]
    caps = Caps(body.get("max_tokens_per_doc"), body.get("max_chunks_per_doc"))
    async with lease_for(call, documents, query) as lease:
        require_media(media, lease.instance.abilities, field)
        for document in documents if media else ():
            await require_media_room(lease.instance, [query, document], field)
        with _requiring(call, "rerank", "--reranking"):
            scores = await score(lease, query, documents, field, caps)
    if body.get("raw_scores") is False:
        scores = as_probabilities(scores, lease.instance)
    return json_response(_ranked(call, scores, body, field))


def vector_json(vector: Vector) -> msgspec.Raw:
    """One at a time, since a batch's numbers are far larger as objects than as text."""
    return msgspec.Raw(msgspec.json.encode(list(vector)))


def requiring_embedder(call: Call) -> contextlib.AbstractContextManager[None]:
    return _requiring(call, "embedding", "--embedding")


@contextlib.contextmanager
def _requiring(call: Call, purpose: str, flag: str) -> Iterator[None]:
    try:
        yield
    except EngineRefusalError as error:
        if error.status != 501:
            raise
        text = f"{call.model.name} is not a model for {purpose}. Use one, or serve it with {flag}."
        raise ApiError(400, text, param="model") from None


async def _embed(call: Call, body: Json, field: str, *, takes_rows: bool) -> Embedded:
    if (given := body.pop(field, None)) is None:
        raise refuse(field, "is required. Send the texts to embed.")
    is_batch = isinstance(given, list) and not any(isinstance(item, int) for item in given)
    inputs: list[Any] = given if is_batch else [given]
    check_batch(inputs, field)
    await vet_media(call, inputs, field)
    media, dimensions = find_media(inputs, field), body.pop("dimensions", 0)
    async with lease_for(call, inputs) as lease:
        require_media(media, lease.instance.abilities, field)
        for item in inputs:
            await require_media_room(lease.instance, item, field)
        norm = body.get("embd_normalize", lease.instance.launch.plan.config.embedding_norm)
        with requiring_embedder(call):
            read = await embed_all(lease, inputs, field, norm, takes_rows=takes_rows, extra=body)
    if inputs and dimensions > (most := len(read.vectors[0])):
        raise refuse("dimensions", f"is more than this model's {most}. Ask for fewer.")
    rows = [[shortened(vector, dimensions, norm) for vector in own] for own in read.rows]
    return Embedded(rows, read.tokens)


def _encoded(vector: Vector, encoding: str) -> Json:
    if encoding == "float":
        return {"embedding": vector_json(vector)}
    return {"embedding": base64.b64encode(array("f", vector)).decode(), "encoding_format": encoding}


def _plain(item: str | Json, field: str) -> str | Json:
    """Only a string can be read in windows, and older engines take nothing else."""
    if isinstance(item, str) or item.keys() & {"image", "video"}:
        return item
    text = item.get("text")
    parts: list[Any] = text if isinstance(text, list) else [text]
    if not all(isinstance(part, str) for part in parts):
        raise refuse(field, "has an object without a `text`. Send strings, or give each a `text`.")
    return "".join(parts)


def _listing(call: Call, tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": call.model.name, "object": "list", "usage": usage}


def _ranked(call: Call, scores: Scores, body: Json, field: str) -> Json | list[Json]:
    """As the engine replies: in TEI's shape to a request with `texts`, else in Jina's."""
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
