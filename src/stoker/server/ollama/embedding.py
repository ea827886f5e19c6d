"""/api/embed, and the older /api/embeddings."""

import asyncio
import functools
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from stoker.gguf.header import read_header
from stoker.scheduler.catalog import OneModel
from stoker.server.embedding import EUCLIDEAN, UNNORMALIZED, embed_all, shortened
from stoker.server.errors import ApiError
from stoker.server.inputs import lease_for
from stoker.server.ollama.calls import MODEL_REQUIRED, UNNAMED_NOT_FOUND, open_call, with_options
from stoker.server.ollama.capabilities import header_of
from stoker.server.ollama.lenient import read_body
from stoker.server.ollama.requests import EmbeddingsRequest, EmbedRequest, quoted
from stoker.server.ollama.writers import Stopwatch
from stoker.server.services import Call, json_response
from stoker.server.vectors import requiring_embedder, vector_json
from stoker.server.vetting import check_batch


async def embed(request: web.Request) -> web.Response:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, EmbedRequest)
    check_batch(body.input, "input")
    texts = body.texts()
    call = open_call(request, body, UNNAMED_NOT_FOUND, suggests_pull=True)
    call = await _for_embedding(with_options(call, body, unknown))
    async with lease_for(call, texts) as lease:
        stopwatch.loaded()
        if not texts:
            return json_response({"model": call.model.name, "embeddings": []})
        with requiring_embedder(call):
            read = await embed_all(lease, texts, "input", EUCLIDEAN)
    vectors = [vector_json(shortened(v, body.dimensions, EUCLIDEAN)) for v in read.vectors]
    counts = {**stopwatch.durations(), "prompt_eval_count": read.tokens}
    return json_response({"model": call.model.name, "embeddings": vectors, **counts})


async def embed_one(request: web.Request) -> web.Response:
    body, unknown = await read_body(request, EmbeddingsRequest)
    call = open_call(request, body, MODEL_REQUIRED, suggests_pull=True)
    call = await _for_embedding(with_options(call, body, unknown))
    texts = [body.prompt] if body.prompt else []
    async with lease_for(call, texts) as lease:
        if not texts:
            return json_response({"embedding": []})
        is_raw = lease.instance.launch.plan.facts.kind == "generation" or await asyncio.to_thread(
            _is_left_raw, call.model.identity, call.model.weights[0]
        )
        with requiring_embedder(call):
            read = await embed_all(lease, texts, "prompt", UNNORMALIZED if is_raw else EUCLIDEAN)
    return json_response({"embedding": vector_json(read.vectors[0])})


async def _for_embedding(call: Call) -> Call:
    """A model that generates is launched a second way, to give its last token's state."""
    kind = (await header_of(call)).kind
    if kind == "rerank":
        raise ApiError(400, f"{quoted(call.model.name)} is a reranker. Use it with /api/rerank.")
    if kind == "embedding" or isinstance(call.services.catalog, OneModel):
        return call
    return replace(call, terms=replace(call.terms, embeds=True))


@functools.lru_cache(maxsize=64)
def _is_left_raw(identity: str, path: Path) -> bool:
    """Ollama's older route normalises for some embedders only, and stored vectors depend on it."""
    header = read_header(path)
    architecture = header.text("general.architecture")
    normalizes = header.metadata.get(f"{architecture}.normalize_embeddings")
    if architecture == "bert":
        return header.text("tokenizer.ggml.model") != "bert" or normalizes is False
    return architecture.startswith("nomic-bert") and not normalizes
