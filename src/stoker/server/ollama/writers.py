"""A generation, in the shape of /api/chat's or /api/generate's reply."""

import secrets
import string
import time
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from stoker.errors import EngineError, StokerError
from stoker.scheduler.instance import Json
from stoker.server.chunks import Block, Piece, Transcript
from stoker.server.ollama import ndjson
from stoker.server.ollama.requests import Generation, quoted
from stoker.server.replies import Writer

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


class GenerationWriter(Writer):
    content_type = ndjson.CONTENT_TYPE
    ping = b""

    def __init__(self, model: str, request: Generation, stopwatch: Stopwatch) -> None:
        super().__init__(model)
        self._top_logprobs = request.top_logprobs
        self._counts_cached = request.counts_cached
        self._stopwatch = stopwatch
        self._transcript = Transcript()
        self._calls = 0
        self._context: list[int] = []

    def said(self, text: str, rest: Json) -> Json:
        """The route's place for the text, and for `thinking` and `tool_calls`."""
        raise NotImplementedError

    def leased(self) -> None:
        self._stopwatch.loaded()

    def without_generation(self, reason: str) -> Json:
        return self._line() | {"done": True, "done_reason": reason}

    def rendered(self, prompt: str, images: int) -> Json:
        info = {"rendered_template": prompt, **_present(image_count=images)}
        return self._line() | {"_debug_info": info}

    def whole(self, reply: Json) -> Json:
        pieces = [*self._read(reply), *self._transcript.close()]
        return self._line(pieces, self._logprobs(reply)) | self._ending()

    def events(self, chunk: Json) -> Iterable[Json]:
        pieces = [piece for piece in self._read(chunk) if _is_shown(piece)]
        logprobs = self._logprobs(chunk)
        return [self._line(pieces, logprobs)] if pieces or logprobs else []

    def last_events(self) -> Iterable[Json]:
        if pieces := list(filter(_is_shown, self._transcript.close())):
            yield self._line(pieces)
        yield self._line() | self._ending()

    def failure(self, error: StokerError) -> Iterable[Json]:
        return [{"error": str(error)}]

    def frame(self, event: Json) -> bytes:
        return ndjson.line(event)

    def _read(self, chunk: Json) -> Iterable[Piece]:
        self._context = chunk.get("context", self._context)
        return self._transcript.read(chunk)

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
            raise EngineError(
                f"The model wrote invalid tool call arguments for {quoted(block.name)}. If the "
                "reply was cut short, raise num_predict or num_ctx; else try again."
            ) from None
        function = {"index": self._calls, "name": block.name, "arguments": arguments}
        self._calls += 1
        letters = (secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8))
        return {"id": f"call_{''.join(letters)}", "function": function}

    def _logprobs(self, chunk: Json) -> list[Json]:
        return [
            _logprob(token, token.get("top_logprobs", [])[: self._top_logprobs])
            for choice in chunk.get("choices", [])
            for token in (choice.get("logprobs") or {}).get("content") or []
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
