"""The engine's native events, parsed into the chunks that its chat route would send."""

import secrets
import time
from collections.abc import Iterator

import msgspec

from stoker.inference.continuation import add_timings
from stoker.scheduler.instance import Json
from stoker.server.chat_body import tool_call
from stoker.templates.output import OutputParser, Parsed


class Envelope:
    """What the chunks of one reply share."""

    def __init__(self) -> None:
        self._fields = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": "",
            "system_fingerprint": "fp_stoker",
        }

    def chunk(self, *choices: Json) -> Json:
        return {**self._fields, "choices": list(choices)}


class Choice:
    """One reply, which may take the engine two passes: its thinking, then the rest."""

    def __init__(self, index: int, parser: OutputParser | None, body: Json, envelope: Envelope):
        self._index = index
        self._parser = parser
        self._body = body
        self._envelope = envelope
        self._has_begun = False
        self._calls = 0
        self._earlier: Json = {}

    def read(self, event: Json) -> Iterator[Json]:
        """Ends the reply if the event is the last of its pass."""
        is_last = bool(event.get("stop"))
        yield from self.add(event, event["content"])
        if is_last:
            yield from self._finish(event)

    def add(self, event: Json, text: str) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield self._chunk({"role": "assistant", "content": None})
        delta = self._delta(self._parser.feed(text) if self._parser else Parsed("", text, ()))
        tokens = event.get("completion_probabilities")
        if delta or tokens:
            chunk = self._chunk(delta)
            if tokens:
                chunk["choices"][0]["logprobs"] = {"content": tokens}
            if self._body.get("timings_per_token") and "timings" in event:
                chunk["timings"] = self._total(event["timings"])
            yield chunk

    def end_pass(self, event: Json) -> None:
        self._earlier = event["timings"]

    def _finish(self, event: Json) -> Iterator[Json]:
        if self._parser and (delta := self._delta(self._parser.finish())):
            yield self._chunk(delta)
        ended = "tool_calls" if self._calls else "stop"
        last = self._chunk({}, ended if event["stop_type"] in ("eos", "word") else "length")
        if self._body.get("verbose"):
            last["__verbose"] = {"stopping_word": event["stopping_word"]}
        timings = self._total(event["timings"])
        if not self._body.get("stream") or self._body.get("stream_options", {}).get(
            "include_usage"
        ):
            yield last
            last = self._envelope.chunk() | {"usage": _usage(timings)}
        yield last | {"timings": timings}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": self._index, "delta": delta, "finish_reason": finish_reason}
        return self._envelope.chunk(choice)

    def _delta(self, parsed: Parsed) -> Json:
        calls = []
        for call in parsed.calls:
            if self._body.get("parallel_tool_calls", True) or not self._calls:
                arguments = msgspec.json.encode(call.arguments).decode()
                whole = tool_call(f"call_{secrets.token_hex(12)}", call.name, arguments)
                calls.append({"index": self._calls, **whole})
                self._calls += 1
        delta = {"reasoning_content": parsed.thinking, "content": parsed.content}
        return {key: value for key, value in {**delta, "tool_calls": calls}.items() if value}

    def _total(self, timings: Json) -> Json:
        return add_timings(self._earlier, timings)


def _usage(timings: Json) -> Json:
    cached, written = timings.get("cache_n", 0), timings["predicted_n"]
    read = cached + timings["prompt_n"]
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
