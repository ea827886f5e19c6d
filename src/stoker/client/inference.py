"""Ollama's routes that run a model."""

from collections.abc import Callable, Mapping

import msgspec

from stoker.client.http import Body, Client, OnText

OnHeaders = Callable[[Mapping[str, str]], None]
"""Takes a response's headers, which ignore letter case, before any of its text."""


class Summary(msgspec.Struct):
    """The end of a reply. Durations are in nanoseconds."""

    done_reason: str = ""
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_count: int = 0
    """Includes cached tokens, which `prompt_eval_duration` does not cover."""
    prompt_eval_cached_count: int | None = None
    """None from a server that does not say."""
    prompt_eval_duration: int = 0
    eval_count: int = 0
    eval_duration: int = 0


class _Piece(msgspec.Struct):
    content: str = ""
    thinking: str = ""


class _Line(Summary):
    message: _Piece = msgspec.field(default_factory=_Piece)
    done: bool = False


class _Debug(msgspec.Struct):
    rendered_template: str = ""


class _Rendered(msgspec.Struct):
    debug: _Debug = msgspec.field(name="_debug_info")


class _Vectors(Summary, kw_only=True):
    embeddings: tuple[list[float]]


def _ignore_headers(headers: Mapping[str, str]) -> None:
    pass


async def stream_chat(
    client: Client,
    request: Mapping[str, object],
    on_text: OnText,
    on_headers: OnHeaders = _ignore_headers,
) -> Summary:
    """Streams one reply. Cancelling closes the connection, which stops the generation."""
    async with client.request("/api/chat", {**request, "_count_cached": True}) as response:
        on_headers(response.headers)
        async for line in client.lines(_Line, response):
            if line.message.thinking:
                on_text(line.message.thinking, True)
            if line.message.content:
                on_text(line.message.content, False)
            if line.done:
                return line
    raise client.cut_short()


async def load(client: Client, terms: Mapping[str, object]) -> None:
    await client.fetch(Summary, "/api/chat", {**terms, "messages": [], "stream": False})


async def load_embedder(client: Client, terms: Mapping[str, object]) -> None:
    await client.fetch(Summary, "/api/embed", {**terms, "input": []})


async def render_prompt(
    client: Client, request: Mapping[str, object], on_headers: OnHeaders
) -> str:
    """What the model would be given for a chat request."""
    body = {**request, "stream": False, "_debug_render_only": True}
    rendered = await _post(client, _Rendered, "/api/chat", body, on_headers)
    return rendered.debug.rendered_template


async def embed(
    client: Client, request: Mapping[str, object], on_headers: OnHeaders
) -> tuple[list[float], Summary]:
    """For a request with one input."""
    vectors = await _post(client, _Vectors, "/api/embed", request, on_headers)
    return vectors.embeddings[0], vectors


async def _post(
    client: Client, kind: type[Body], path: str, body: object, on_headers: OnHeaders
) -> Body:
    async with client.request(path, body) as response:
        on_headers(response.headers)
        return client.decoded(kind, await response.read(), path)
