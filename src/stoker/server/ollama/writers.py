"""Writes a chat's events as the reply of Ollama's /api/chat or /api/generate."""

import abc
import secrets
import string
import time
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.inference.events import ContextTokens, Event
from stoker.server.ollama import ndjson
from stoker.server.ollama.requests import Generation, quoted
from stoker.server.replies import Block, Piece, Transcript, Writer

_NANOSECONDS_PER_MS = 1_000_000


class Stopwatch:
    def __init__(self) -> None:
        self._started = self._loaded = time.perf_counter_ns()

    def loaded(self) -> None:
        self._loaded = time.perf_counter_ns()

    def durations(self) -> Json:
        return {
            "total_duration": time.perf_counter_ns() - self._started,
            "load_duration": self._loaded - self._started,
        }


class GenerationWriter(Writer[Event]):
    content_type = ndjson.CONTENT_TYPE
    ping = b""

    def __init__(self, model: str, request: Generation, stopwatch: Stopwatch) -> None:
        self.model = model
        self._top_logprobs = request.top_logprobs
        self._counts_cached = request.counts_cached
        self._stopwatch = stopwatch
        self._transcript = Transcript()
        self._calls = 0
        self._context: list[int] = []

    @abc.abstractmethod
    def said(self, text: str, rest: Json) -> Json:
        """Puts the text, and `thinking` and `tool_calls`, in the route's place for them."""

    def admitted(self) -> None:
        self._stopwatch.loaded()

    def without_generation(self, reason: str) -> Json:
        return self._line() | {"done": True, "done_reason": reason}

    def rendered(self, prompt: str, images: int) -> Json:
        info = {"rendered_template": prompt, **_present(image_count=images)}
        return self._line() | {"_debug_info": info}

    def whole(self, items: list[Event]) -> Json:
        pieces = [piece for event in items for piece in self._read(event)]
        return self._line(pieces + self._transcript.close(), self._logprobs(items)) | self._ending()

    def write(self, item: Event) -> Iterable[Json]:
        pieces = [piece for piece in self._read(item) if _is_shown(piece)]
        logprobs = self._logprobs([item])
        progress = _present(prompt_progress=item.extra.get("prompt_progress"))
        return [self._line(pieces, logprobs) | progress] if pieces or logprobs or progress else []

    def finish(self) -> Iterable[Json]:
        if pieces := list(filter(_is_shown, self._transcript.close())):
            yield self._line(pieces)
        yield self._line() | self._ending()

    def fail(self, error: StokerError) -> Iterable[Json]:
        return [{"error": str(error)}]

    def frame(self, message: Json) -> bytes:
        return ndjson.line(message)

    def _read(self, event: Event) -> list[Piece]:
        if isinstance(event, ContextTokens):
            self._context = event.tokens
        return self._transcript.read(event)

    def _line(self, pieces: Iterable[Piece] = (), logprobs: list[Json] | None = None) -> Json:
        written, calls = {"text": "", "thinking": ""}, []
        for piece in filter(_is_shown, pieces):
            if piece.block.kind == "call":
                calls.append(self._call(piece.block))
            else:
                written[piece.block.kind] += piece.text
        return {
            "model": self.model,
            "created_at": datetime.now(UTC),
            **self.said(written["text"], _present(thinking=written["thinking"], tool_calls=calls)),
            "done": False,
            **_present(logprobs=logprobs),
        }

    def _call(self, block: Block) -> Json:
        try:
            arguments = msgspec.json.decode(block.text.strip() or "{}", type=Json)
        except msgspec.DecodeError:
            raise StokerError(
                f"The model wrote invalid tool call arguments for {quoted(block.name)}. If the "
                "reply was cut short, raise num_predict or num_ctx; else try again."
            ) from None
        function = {"index": self._calls, "name": block.name, "arguments": arguments}
        self._calls += 1
        letters = (secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8))
        return {"id": f"call_{''.join(letters)}", "function": function}

    def _logprobs(self, events: list[Event]) -> list[Json]:
        return [
            _logprob(token, token.get("top_logprobs", [])[: self._top_logprobs])
            for event in events
            for token in event.logprobs
        ]

    def _ending(self) -> Json:
        transcript, timings = self._transcript, self._transcript.timings
        ending = _present(
            done=True,
            done_reason="length" if transcript.finish_reason == "length" else "stop",
            context=self._context,
            **self._stopwatch.durations(),
            prompt_eval_count=transcript.prompt_tokens,
            prompt_eval_duration=round(timings.get("prompt_ms", 0) * _NANOSECONDS_PER_MS),
            eval_count=timings.get("predicted_n", transcript.output_tokens),
            eval_duration=round(timings.get("predicted_ms", 0) * _NANOSECONDS_PER_MS),
        )
        if self._counts_cached:
            ending["prompt_eval_cached_count"] = transcript.cached_tokens
        return ending


class ChatWriter(GenerationWriter):
    def said(self, text: str, rest: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **rest}}

    def rendered(self, prompt: str, images: int) -> Json:
        return super().rendered(prompt, images) | {"message": {"role": "", "content": ""}}


class GenerateWriter(GenerationWriter):
    def said(self, text: str, rest: Json) -> Json:
        return {"response": text, **rest}


def _is_shown(piece: Piece) -> bool:
    """Text is shown as it arrives, and a call once it is whole."""
    return piece.step == ("close" if piece.block.kind == "call" else "delta")


def _logprob(token: Json, alternatives: Iterable[Json] = ()) -> Json:
    rest = _present(bytes=token.get("bytes"), top_logprobs=list(map(_logprob, alternatives)))
    return {"token": token["token"], "logprob": token["logprob"], **rest}


def _present(**fields: object) -> Json:
    """Ollama leaves out what is empty or zero."""
    return {name: value for name, value in fields.items() if value}
