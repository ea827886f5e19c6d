"""Makes a streamed reply that was preempted and resumed read as one."""

from stoker.engine.protocol import (
    CHAT,
    Chunk,
    Json,
    Timings,
    choice_count,
    token_limit,
    with_token_limit,
)

# With these, the engine's state at a pause is more than the text so far.
_STATEFUL = ("grammar", "json_schema", "response_format", "echo")


class Continuation:
    """Follows one reply, and makes the request that resumes it after a pause.

    What cannot be continued is held back while a pause is possible, and begun again after one.
    That is a tool call from its first token, and the whole of a reply that is constrained by a
    grammar or has several choices.
    """

    def __init__(self, path: str, body: Json) -> None:
        self._path = path
        self._body = body
        self._is_continuable = _is_continuable(path, body)
        self._held: list[Chunk] = []
        self._text = {"content": "", "reasoning_content": ""}
        self._resumed_after = ""
        self._first: Json = {}
        self._sent: Json = {}
        """The engine's timings as of the last chunk sent, for the current attempt."""
        self._earlier: Json = {}
        """The same, summed over the attempts before it."""
        self.can_continue = True
        self.is_finishing = False
        self.written = 0
        """Tokens of the reply that the engine holds, sent or not."""
        self.prompt_tokens: int | None = None

    def request(self) -> Json:
        body: Json = self._body | {"timings_per_token": True}
        if not self._earlier:
            return body
        if (limit := token_limit(body)) is not None:
            body = with_token_limit(body, max(limit - self.written, 1))
        if self._path != CHAT:
            prompt, text = body.get("prompt", ""), self._text["content"]
            return body | {"prompt": prompt + text if isinstance(prompt, str) else [*prompt, text]}
        messages, begun = body["messages"], {"role": "assistant", **self._text}
        if messages[-1].get("role") == "assistant":
            *messages, given = messages
            begun |= {key: (given.get(key) or "") + text for key, text in self._text.items()}
        continued = {"continue_final_message": True, "add_generation_prompt": False}
        return body | continued | {"messages": [*messages, begun]}

    def receive(self, chunks: list[Chunk], may_be_preempted: bool) -> list[Chunk]:
        """Returns the chunks that can go to the client now."""
        ready = []
        for chunk in chunks:
            self._count(chunk.timings)
            if self._held or not self._is_continuable or chunk.tool_calls:
                self._held.append(chunk)
            elif not (self._earlier and _announces_role(chunk)):
                ready.append(self._release(chunk))
        return ready if may_be_preempted else ready + self.flush()

    def flush(self) -> list[Chunk]:
        held, self._held = self._held, []
        self.can_continue &= not held
        return [self._release(chunk) for chunk in held]

    def pause(self) -> None:
        self._held = []
        self._earlier = add_timings(self._earlier, self._sent) if self._sent else self._earlier
        self._sent = {}
        self._resumed_after = self._text["content"]
        self.written = self._earlier.get("predicted_n", 0)

    def _count(self, timings: Timings | None) -> None:
        if timings:
            written = self._earlier.get("predicted_n", 0) + timings.predicted_n
            self.written = max(self.written, written)
            if not self._earlier:
                self.prompt_tokens = timings.cache_n + timings.prompt_n

    def _release(self, chunk: Chunk) -> Chunk:
        self._text["content"] += chunk.text
        self._text["reasoning_content"] += chunk.thinking
        self._first = self._first or chunk.raw
        self.is_finishing |= chunk.is_last or self.written == token_limit(self._body)
        self._sent = chunk.raw.get("timings") or self._sent
        if not self._earlier:
            return chunk
        self._join(chunk.raw)
        return Chunk.of(chunk.raw)

    def _join(self, chunk: Json) -> None:
        """Makes a chunk of a later attempt read as one of the first."""
        earlier, prompt = self._earlier["predicted_n"], self.prompt_tokens or 0
        chunk.update({key: self._first[key] for key in ("id", "created") if key in self._first})
        if "timings" in chunk:
            chunk["timings"] = add_timings(self._earlier, chunk["timings"])
        if "tokens_predicted" in chunk:
            chunk["tokens_predicted"] += earlier
            chunk["tokens_evaluated"] = prompt
        if isinstance(chunk.get("prompt"), str):
            chunk["prompt"] = chunk["prompt"].removesuffix(self._resumed_after)
        if usage := chunk.get("usage"):
            written = usage["completion_tokens"] + earlier
            usage |= {
                "prompt_tokens": prompt,
                "completion_tokens": written,
                "total_tokens": prompt + written,
                "prompt_tokens_details": {"cached_tokens": self._earlier.get("cache_n", 0)},
            }


def add_timings(earlier: Json, timings: Json) -> Json:
    """Keeps the first attempt's figures for the prompt, and adds up those for the reply."""
    if not earlier:
        return dict(timings)
    count = earlier["predicted_n"] + timings["predicted_n"]
    elapsed = earlier["predicted_ms"] + timings["predicted_ms"]
    counted = timings.keys() & {"draft_n", "draft_n_accepted"}
    drafts: Json = {name: earlier.get(name, 0) + timings[name] for name in counted}
    return {
        **earlier,
        **drafts,
        "predicted_n": count,
        "predicted_ms": elapsed,
        "predicted_per_token_ms": elapsed / count if count else 0,
        "predicted_per_second": 1000 * count / elapsed if elapsed else 0,
    }


def _announces_role(chunk: Chunk) -> bool:
    return any("role" in choice.get("delta", ()) for choice in chunk.raw.get("choices", ()))


def _is_continuable(path: str, body: Json) -> bool:
    is_constrained = any(body.get(name) not in (None, "", {"type": "text"}) for name in _STATEFUL)
    if is_constrained or choice_count(body) > 1:
        return False
    if path == CHAT:
        last = body["messages"][-1]
        return last.get("role") != "assistant" or isinstance(last.get("content"), str)
    prompt = body.get("prompt", "")
    is_tokens = isinstance(prompt, list) and any(isinstance(part, int) for part in prompt)
    return isinstance(prompt, str) or is_tokens
