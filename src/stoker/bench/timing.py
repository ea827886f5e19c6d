"""One request, timed by the client's clock."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stoker.bench.prompts import Prompt
from stoker.client.http import Client, OnText
from stoker.client.inference import stream_chat
from stoker.client.wire import ServerError, Usage
from stoker.facts.options import OPTIONS

Api = Literal["openai", "ollama"]
Message = Mapping[str, str]
_Counts = tuple[int, int | None, int]
"""Tokens of the prompt, those of them that were cached, and tokens of the reply."""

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
class Timed:
    """Moments are in seconds; counts are the server's own."""

    sent: float
    first_token: float
    finished: float
    prompt_tokens: int
    cached_tokens: int | None
    reply_tokens: int
    read_whole_prompt: bool
    drafted_tokens: int = 0
    """Those of the reply that speculation supplied. Counted only in llama-bench's tests."""

    def since(self, origin: float) -> "Timed":
        return replace(
            self,
            sent=self.sent - origin,
            first_token=self.first_token - origin,
            finished=self.finished - origin,
        )


async def timed_request(
    client: Client, api: Api, model: str, prompt: Prompt, reply_tokens: int
) -> Timed:
    messages = [
        {"role": "system", "content": prompt.system},
        {"role": "user", "content": prompt.user},
    ]
    timed, _ = await timed_chat(client, api, model, messages, reply_tokens)
    return timed


async def timed_chat(
    client: Client, api: Api, model: str, messages: Sequence[Message], reply_tokens: int
) -> tuple[Timed, str]:
    """With the reply as a client would send it back, which is without its thinking."""
    ask = _ask_ollama if api == "ollama" else _ask_openai
    arrivals: list[float] = []
    pieces: list[str] = []

    def on_text(text: str, is_thinking: bool) -> None:
        arrivals.append(time.perf_counter())
        pieces.append("" if is_thinking else text)

    request = {"model": model, "messages": messages}
    sent = time.perf_counter()
    read, cached, written = await ask(client, request, reply_tokens, on_text)
    finished = time.perf_counter()
    if read < 1:
        raise ServerError("It reports no token counts, so it cannot be measured.")
    # A word is a token or more, so a server that read fewer skipped part of the prompt.
    words = sum(len(message["content"].split()) for message in messages)
    timed = Timed(
        sent=sent,
        # A single token may have no text: half a character, or the tag that opens thinking.
        first_token=arrivals[0] if arrivals else finished,
        finished=finished,
        prompt_tokens=read,
        cached_tokens=cached,
        reply_tokens=written,
        read_whole_prompt=read - (cached or 0) >= words,
    )
    return timed, "".join(pieces)


async def _ask_openai(
    client: Client, request: Mapping[str, object], reply_tokens: int, on_text: OnText
) -> _Counts:
    ending = await client.chat({**request, "max_tokens": reply_tokens, **SAMPLING}, on_text)
    usage = ending.usage or Usage()
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return usage.prompt_tokens, cached, usage.completion_tokens


async def _ask_ollama(
    client: Client, request: Mapping[str, object], reply_tokens: int, on_text: OnText
) -> _Counts:
    options = {name: value for name, value in SAMPLING.items() if name in OPTIONS}
    request = {**request, "options": {**options, "num_predict": reply_tokens}}
    summary = await stream_chat(client, request, on_text)
    return summary.prompt_eval_count, summary.prompt_eval_cached_count, summary.eval_count
