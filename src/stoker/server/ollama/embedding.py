"""Ollama's /api/embed, and the older /api/embeddings."""

import asyncio
import functools
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from stoker.gguf.header import read_header
from stoker.inference.call import Call
from stoker.inference.embedding import EUCLIDEAN, UNNORMALIZED, embed_all, open_batch, shortened
from stoker.inference.errors import RERANKER, ApiError
from stoker.inference.limits import check_batch
from stoker.inference.request import Truncation
from stoker.server.ollama.requests import (
    MODEL_REQUIRED,
    UNNAMED_NOT_FOUND,
    EmbedBody,
    EmbeddingsBody,
    Request,
    Stopwatch,
    header_of,
    open_ollama_call,
    quoted,
    read_body,
    with_options,
)
from stoker.server.services import SERVICES, json_response
from stoker.server.vectors import vector_json


async def embed(request: web.Request) -> web.Response:
    stopwatch = Stopwatch()
    body, unknown = await read_body(request, EmbedBody)
    check_batch(body.input, "input")
    texts = body.texts()
    call = await _open(request, body, unknown, UNNAMED_NOT_FOUND)
    async with open_batch(call, texts, Truncation(body.truncate)) as batch:
        stopwatch.loaded()
        if not texts:
            return json_response({"model": call.model.name, "embeddings": []})
        read = await embed_all(batch, texts, "input", EUCLIDEAN)
    vectors = [vector_json(shortened(v, body.dimensions, EUCLIDEAN)) for v in read.vectors]
    counts = {**stopwatch.durations(), "prompt_eval_count": read.tokens}
    return json_response({"model": call.model.name, "embeddings": vectors, **counts})


async def embed_one(request: web.Request) -> web.Response:
    body, unknown = await read_body(request, EmbeddingsBody)
    call = await _open(request, body, unknown, MODEL_REQUIRED)
    texts = [body.prompt] if body.prompt else []
    async with open_batch(call, texts, Truncation(body.truncate)) as batch:
        if not texts:
            return json_response({"embedding": []})
        is_raw = batch.instance.launch.plan.facts.kind == "generation" or await asyncio.to_thread(
            _is_left_raw, call.model.identity, call.model.weights[0]
        )
        read = await embed_all(batch, texts, "prompt", UNNORMALIZED if is_raw else EUCLIDEAN)
    return json_response({"embedding": vector_json(read.vectors[0])})


async def _open(
    request: web.Request, body: Request, unknown: list[str], unnamed: tuple[int, str]
) -> Call:
    """A model that generates is launched a second way, to give its last token's state."""
    call = open_ollama_call(request, body, unnamed, suggests_pull=True)
    call = with_options(request, call, body, unknown)
    kind = (await header_of(call)).kind
    if kind == "rerank":
        text = f"{quoted(call.model.name)} is a reranker. Use it with /api/rerank."
        raise ApiError(400, text, label=RERANKER)
    if kind == "embedding" or request.app[SERVICES].catalog.pinned:
        return call
    return replace(call, options=replace(call.options, embeds=True))


@functools.lru_cache(maxsize=64)
def _is_left_raw(identity: str, path: Path) -> bool:
    """Ollama's older route normalises for some embedders only, and stored vectors depend on it."""
    header = read_header(path)
    architecture = header.text("general.architecture")
    normalizes = header.metadata.get(f"{architecture}.normalize_embeddings")
    if architecture == "bert":
        return header.text("tokenizer.ggml.model") != "bert" or normalizes is False
    return architecture.startswith("nomic-bert") and not normalizes
