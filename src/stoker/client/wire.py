"""What a server sends: errors, chat replies in both dialects, and the framing of streams."""

from collections.abc import Iterator, Mapping

import msgspec

from stoker.errors import StokerError
from stoker.notes import Note
from stoker.units import MIB, format_bytes

MAX_EVENT_BYTES = 8 * MIB
_MAX_QUOTED = 300
_OLLAMA_TOO_LONG = "the input length exceeds the context length"
"""Ollama has no error codes, so this is how it says `context-exceeded`."""


class ServerError(StokerError):
    """The server refused a request, or broke off its reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = ""
        """What stoker's X-Stoker-Error header calls the refusal, such as `no-thinking`."""


class ContextFullError(ServerError):
    """The prompt is longer than the model's context."""


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)


class _Delta(msgspec.Struct):
    tool_calls: list[_CallDelta] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Ollama's name for `reasoning_content`."""


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: PromptDetails | None = None


class DraftTimings(msgspec.Struct):
    draft_n_accepted: int = 0


class _Fault(msgspec.Struct):
    message: str = ""
    type: str | None = None
    n_prompt_tokens: int = 0
    n_ctx: int = 0


class Report(msgspec.Struct):
    error: _Fault | str | None = None


class CompletionChunk(Report):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    timings: DraftTimings | None = None


class Summary(msgspec.Struct):
    """The end of a reply in Ollama's dialect. Durations are in nanoseconds."""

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


class _Text(msgspec.Struct):
    content: str = ""
    thinking: str = ""


class ChatLine(Summary):
    message: _Text = msgspec.field(default_factory=_Text)
    done: bool = False


class EventSplitter:
    """Yields the data of each server-sent event, however the network splits the bytes."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, received: bytes) -> Iterator[bytes]:
        *ends, rest = received.split(b"\n")
        for end in ends:
            line = bytes(self._line + end).removesuffix(b"\r")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data += line[len(b"data:") :].removeprefix(b" ") + b"\n"
            elif not line and self._data:
                yield bytes(self._data[:-1])
                self._data.clear()
        self._line += rest
        _check_size(len(self._line) + len(self._data))


class LineSplitter:
    """Yields each line that is not blank, however the network splits the bytes."""

    def __init__(self) -> None:
        self._line = bytearray()

    def feed(self, received: bytes) -> Iterator[bytes]:
        *ends, rest = received.split(b"\n")
        for end in ends:
            line = bytes(self._line + end).strip()
            self._line.clear()
            if line:
                yield line
        self._line += rest
        _check_size(len(self._line))


def parse_chunk(data: bytes) -> CompletionChunk:
    try:
        chunk = msgspec.json.decode(data, type=CompletionChunk)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ServerError(
            f"The server sent an event that is not a chat chunk ({error}). "
            "Check that the address is that of a model server."
        ) from error
    raise_reported(chunk)
    return chunk


def raise_reported(report: Report) -> None:
    if report.error is not None:
        raise _as_error(report.error, None)


def parse_refusal(status: int, body: bytes, header: str = "") -> ServerError:
    """Reads an error response. `header` is its X-Stoker-Error: `CODE[; NAME=VALUE]...`."""
    code, *pairs = (part.strip() for part in header.split(";"))
    details = dict(pair.partition("=")[::2] for pair in pairs)
    try:
        fault = msgspec.json.decode(body, type=Report).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        fault = None
    if code == "context-exceeded" and not isinstance(fault, _Fault):
        return _too_long(details.get("tokens"), details.get("context"), status)
    quoted = " ".join(body[:_MAX_QUOTED].decode(errors="replace").split())
    error = _as_error(fault or f"The server answered {status}: {quoted or 'no reason'}", status)
    error.code = code
    return error


def reported_losses(headers: Mapping[str, str]) -> Iterator[Note]:
    """Yields a warning for each part of a request that the server says it left out."""
    if tokens := headers.get("X-Stoker-Truncated"):
        yield Note("input-cut", f"A request lost {tokens} tokens to fit the context.", "warning")
    if names := headers.get("X-Stoker-Ignored"):
        yield Note("ignored", f"The server ignored {names}.", "warning")


def _check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise ServerError(
            f"The server sent an event of over {format_bytes(MAX_EVENT_BYTES)}. "
            "Check that the address is that of a model server."
        )


def _as_error(fault: _Fault | str, status: int | None) -> ServerError:
    if isinstance(fault, str):
        if fault.startswith(_OLLAMA_TOO_LONG):
            return _too_long(None, None, status)
        return ServerError(fault, status)
    if fault.type == "exceed_context_size_error":
        if not (fault.n_prompt_tokens and fault.n_ctx):
            return ContextFullError(f"{fault.message.rstrip('.')}.", status)
        return _too_long(fault.n_prompt_tokens, fault.n_ctx, status)
    return ServerError(
        fault.message or "The server failed and gave no reason. See its log.", status
    )


def _too_long(tokens: object, context: object, status: int | None) -> ContextFullError:
    if not (tokens and context):
        return ContextFullError("The input length exceeds the context length.", status)
    return ContextFullError(f"This takes {tokens} tokens, and the context holds {context}.", status)
