"""What a server sends: server-sent events, lines of JSON, OpenAI's chat chunks, and errors."""

import re
from collections.abc import Iterator

import msgspec

from stoker.errors import StokerError
from stoker.units import MIB, format_bytes

MAX_EVENT_BYTES = 8 * MIB
_MAX_QUOTED = 300
_TOO_LONG = re.compile(r"the input length exceeds the context length(?:: (\d+) tokens for (\d+))?")


class ServerError(StokerError):
    """The server refused a request, or broke off its reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ContextFullError(ServerError):
    """The prompt is longer than the model's context."""


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Ollama's name for `reasoning_content`."""


class Choice(msgspec.Struct):
    delta: Delta = msgspec.field(default_factory=Delta)
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: PromptDetails | None = None


class Fault(msgspec.Struct):
    message: str = ""
    type: str | None = None
    n_prompt_tokens: int = 0
    n_ctx: int = 0


class Report(msgspec.Struct):
    error: Fault | str | None = None


class Chunk(Report):
    choices: list[Choice] | None = None
    usage: Usage | None = None


class EventSplitter:
    """The data of each event, however the network cuts the bytes."""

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
    """Each line that is not blank, however the network cuts the bytes."""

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


def _check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise ServerError(
            f"The server sent an event of over {format_bytes(MAX_EVENT_BYTES)}. "
            "Check that the address is that of a model server."
        )


def parse_chunk(data: bytes) -> Chunk:
    try:
        chunk = msgspec.json.decode(data, type=Chunk)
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


def parse_refusal(status: int, body: bytes) -> ServerError:
    try:
        fault = msgspec.json.decode(body, type=Report).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        fault = None
    quoted = " ".join(body[:_MAX_QUOTED].decode(errors="replace").split())
    return _as_error(fault or f"The server answered {status}: {quoted or 'no reason'}", status)


def _as_error(fault: Fault | str, status: int | None) -> ServerError:
    if isinstance(fault, str):
        if sizes := _TOO_LONG.match(fault):
            return _too_long(sizes[1], sizes[2], status)
        return ServerError(fault, status)
    if fault.type == "exceed_context_size_error":
        if not (fault.n_prompt_tokens and fault.n_ctx):
            return ContextFullError(f"{fault.message.rstrip('.')}.", status)
        return _too_long(fault.n_prompt_tokens, fault.n_ctx, status)
    return ServerError(
        fault.message or "The server failed and gave no reason. See its log.", status
    )


def _too_long(tokens: int | str, context: int | str, status: int | None) -> ContextFullError:
    if not tokens:
        return ContextFullError("The input length exceeds the context length.", status)
    return ContextFullError(f"This takes {tokens} tokens, and the context holds {context}.", status)
