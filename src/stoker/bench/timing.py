"""One request, timed by the client's clock."""

import time
from dataclasses import dataclass, replace

from stoker.bench.prompts import Prompt
from stoker.client.http import Client
from stoker.client.wire import ServerError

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

    def since(self, origin: float) -> "Timed":
        return replace(
            self,
            sent=self.sent - origin,
            first_token=self.first_token - origin,
            finished=self.finished - origin,
        )


async def timed_request(client: Client, model: str, prompt: Prompt, reply_tokens: int) -> Timed:
    request = {
        "model": model,
        "messages": [
            {"role": "system", "content": prompt.system},
            {"role": "user", "content": prompt.user},
        ],
        "max_tokens": reply_tokens,
        **SAMPLING,
    }
    arrivals: list[float] = []
    sent = time.perf_counter()
    ending = await client.chat(request, lambda *_: arrivals.append(time.perf_counter()))
    finished = time.perf_counter()
    usage = ending.usage
    if usage is None or usage.prompt_tokens < 1:
        raise ServerError("It reports no token counts in `usage`, so it cannot be measured.")
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return Timed(
        sent=sent,
        # A single token may have no text: half a character, or the tag that opens thinking.
        first_token=arrivals[0] if arrivals else finished,
        finished=finished,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=cached,
        reply_tokens=usage.completion_tokens,
        read_whole_prompt=usage.prompt_tokens - (cached or 0) >= prompt.fewest_tokens,
    )
