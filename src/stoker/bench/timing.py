"""Sends one chat request and times it by the client's clock."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from stoker.bench.prompts import BenchPrompt
from stoker.client.http import Client, OnText, stream_chat
from stoker.client.wire import (
    PromptDetails,
    ServerError,
    Usage,
)
from stoker.models.model import OPTIONS

Api = Literal["openai", "ollama"]
Message = Mapping[str, Any]
_Counts = tuple[int, int | None, int, int]
"""Tokens of the prompt, the cached ones of those, tokens of the reply, and the drafted ones."""

# Servers have different defaults, so nothing is left to them.
SAMPLING = {
    "temperature": 0,
    "top_k": 1,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "mirostat": 0,
    "seed": 1,
    "ignore_eos": True,
}


@dataclass(frozen=True)
class TimedRequest:
    """A request's times in seconds, and its token counts as the server reported them."""

    sent: float
    first_token: float
    finished: float
    prompt_tokens: int
    cached_tokens: int | None
    reply_tokens: int
    read_whole_prompt: bool
    drafted_tokens: int = 0
    """The tokens of the reply that speculation supplied. It is 0 where drafts count as speed."""

    @property
    def new_tokens(self) -> int:
        return self.prompt_tokens - (self.cached_tokens or 0)

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / (self.first_token - self.sent)

    @property
    def decode_rate(self) -> float:
        """The first token comes out of the prefill, so it is not counted."""
        seconds = self.finished - self.first_token
        return (self.reply_tokens - self.drafted_tokens - 1) / seconds if seconds else 0

    def since(self, origin: float) -> "TimedRequest":
        return replace(
            self,
            sent=self.sent - origin,
            first_token=self.first_token - origin,
            finished=self.finished - origin,
        )


async def timed_request(
    client: Client, api: Api, model: str, prompt: BenchPrompt, reply_tokens: int
) -> TimedRequest:
    """Times a single prompt. Drafted tokens count as speed, as they do for a user."""
    messages = [
        {"role": "system", "content": prompt.system},
        {"role": "user", "content": prompt.user},
    ]
    timed, _ = await timed_chat(client, api, model, messages, reply_tokens)
    return replace(timed, drafted_tokens=0)


async def timed_chat(
    client: Client,
    api: Api,
    model: str,
    messages: Sequence[Message],
    reply_tokens: int,
    sampling: Mapping[str, float] = SAMPLING,
    tools: Sequence[object] = (),
) -> tuple[TimedRequest, str]:
    """Returns the timings, and the reply as a client would send it back: without thinking."""
    ask = _ask_ollama if api == "ollama" else _ask_openai
    arrivals: list[float] = []
    pieces: list[str] = []

    def on_text(text: str, is_thinking: bool) -> None:
        arrivals.append(time.perf_counter())
        pieces.append("" if is_thinking else text)

    request = {"model": model, "messages": messages, **({"tools": tools} if tools else {})}
    sent = time.perf_counter()
    prompt, cached, reply, drafted = await ask(client, request, sampling, reply_tokens, on_text)
    finished = time.perf_counter()
    if prompt < 1:
        raise ServerError("It reports no token counts, so it cannot be measured.")
    # A word is a token or more, so a server that counted fewer skipped part of the prompt.
    words = sum(len(message["content"].split()) for message in messages)
    timed = TimedRequest(
        sent=sent,
        # A single token may have no text: half a character, or the tag that opens thinking.
        first_token=arrivals[0] if arrivals else finished,
        finished=finished,
        prompt_tokens=prompt,
        cached_tokens=cached,
        reply_tokens=reply,
        read_whole_prompt=prompt - (cached or 0) >= words,
        drafted_tokens=drafted,
    )
    return timed, "".join(pieces)


async def _ask_openai(
    client: Client,
    request: Mapping[str, object],
    sampling: Mapping[str, float],
    reply_tokens: int,
    on_text: OnText,
) -> _Counts:
    ending = await client.chat({**request, **sampling, "max_tokens": reply_tokens}, on_text)
    usage = ending.usage or Usage()
    cached = (usage.prompt_tokens_details or PromptDetails()).cached_tokens
    return usage.prompt_tokens, cached, usage.completion_tokens, ending.drafted_tokens


async def _ask_ollama(
    client: Client,
    request: Mapping[str, object],
    sampling: Mapping[str, float],
    reply_tokens: int,
    on_text: OnText,
) -> _Counts:
    options = {name: value for name, value in sampling.items() if name in OPTIONS}
    request = {**request, "options": {**options, "num_predict": reply_tokens}}
    summary = await stream_chat(client, request, on_text)
    return summary.prompt_eval_count, summary.prompt_eval_cached_count, summary.eval_count, 0
