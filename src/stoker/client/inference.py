"""Ollama's routes that run a model."""

from collections.abc import Callable, Mapping

import msgspec

from stoker.client.http import Client, OnText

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


def _ignore_headers(headers: Mapping[str, str]) -> None:
    pass


async def stream_chat(
    client: Client,
    request: Mapping[str, object],
    on_text: OnText,
    on_headers: OnHeaders = _ignore_headers,
) -> Summary:
    """Streams one reply. Cancelling closes the connection, which stops the generation."""
    async with client.request("/api/chat", request) as response:
        on_headers(response.headers)
        async for line in client.lines(_Line, response):
            if line.message.thinking:
                on_text(line.message.thinking, True)
            if line.message.content:
                on_text(line.message.content, False)
            if line.done:
                return line
    raise client.cut_short()
