"""HTTP requests to a model server (stoker, Ollama or llama-server), and what it answers."""

import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp.http_exceptions import LineTooLong

from stoker.client.endpoint import Endpoint
from stoker.errors import ContextFullError, InputError, ServerError, StokerError
from stoker.notes import Note
from stoker.telemetry.reports import ModelStatus
from stoker.units import MIB, format_bytes

Body = TypeVar("Body")
OnText = Callable[[str, bool], None]
"""Takes a piece of the reply, and whether it is thinking."""
OnHeaders = Callable[[Mapping[str, str]], None]
"""Takes a response's headers, which ignore letter case, before any of its text."""

_CONNECT_SECONDS = 10
_MAX_REFUSAL_BYTES = 2**16
MAX_EVENT_BYTES = 8 * MIB
_MAX_QUOTED = 300
_OLLAMA_TOO_LONG = "the input length exceeds the context length"
"""Ollama has no error codes, so this is how it says `context-exceeded`."""


@dataclass
class StreamedCall:
    """A tool call, put together from its pieces."""

    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Ending:
    """How a reply in OpenAI's dialect ended. What the server does not say keeps its default."""

    reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    completion_tokens: int = 0
    drafted_tokens: int = 0
    """The tokens of the reply that speculative decoding supplied."""
    tool_calls: list[StreamedCall] = field(default_factory=list)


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


@dataclass(frozen=True)
class Health:
    is_stoker: bool
    status: int


class ServedModel(msgspec.Struct):
    id: str
    aliases: list[str] = []


class _Props(msgspec.Struct):
    role: str = ""


class _Models(msgspec.Struct):
    data: list[ServedModel] | None = None


class _Notes(msgspec.Struct):
    notes: list[Note]


class _Statuses(msgspec.Struct):
    models: list[ModelStatus]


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


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _DraftTimings(msgspec.Struct):
    draft_n_accepted: int = 0


class _Fault(msgspec.Struct):
    message: str = ""
    type: str | None = None
    n_prompt_tokens: int = 0
    n_ctx: int = 0


class Report(msgspec.Struct):
    error: _Fault | str | None = None


class _Chunk(Report):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _DraftTimings | None = None


class _Text(msgspec.Struct):
    content: str = ""
    thinking: str = ""


class _ChatLine(Summary):
    message: _Text = msgspec.field(default_factory=_Text)
    done: bool = False


class Client:
    """Sends requests to one server, within `async with`.

    Every failure is raised as a ServerError. Cancelling a request closes its connection, which
    stops the generation.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.url = endpoint.url
        key = endpoint.api_key
        if key and not key.isprintable():
            raise InputError("The API key holds a line break or a control character. Remove it.")
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def forbid_saving(self) -> None:
        """Asks the server to keep no snapshot of the next requests on disk."""
        self._headers["Cache-Control"] = "no-store"

    def join_conversation(self, name: str, *, allows_saving: bool) -> None:
        """Has the server file snapshots of the next requests under `name`, or write none."""
        self._headers["X-Stoker-Conversation"] = name
        self._headers.pop("Cache-Control", None)
        if not allows_saving:
            self.forbid_saving()

    async def forget(self, conversation: str) -> None:
        async with self.request(f"/stoker/conversations/{conversation}", method="DELETE"):
            pass

    async def __aenter__(self) -> Self:
        # No read limit: a long prompt is silent for minutes. No reuse: llama-server closes idle
        # connections sooner than aiohttp expects.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True, limit=0, ssl=_trust(self.url)),
            timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def health(self, seconds: float) -> Health | None:
        """Returns None if nothing answers. It sends no key, as anything may hold the address."""
        try:
            async with self._session.get(
                f"{self.url}/health", timeout=aiohttp.ClientTimeout(seconds), allow_redirects=False
            ) as response:
                is_stoker = response.headers.get("Server", "").startswith("stoker/")
                return Health(is_stoker, response.status)
        except aiohttp.ClientConnectorCertificateError as error:
            raise _untrusted(self.url, error) from error
        except (aiohttp.ClientError, TimeoutError, UnicodeError):
            return None

    async def is_stoker(self, seconds: float) -> bool:
        health = await self.health(seconds)
        return health is not None and health.is_stoker

    async def models(self) -> list[ServedModel]:
        return (await self.fetch(_Models, "/v1/models")).data or []

    async def model(self, name: str) -> ServedModel:
        """Looks up a name. A server that was started with one model gives that for any name."""
        return await self.fetch(ServedModel, f"/v1/models/{quote(name, safe='', errors='replace')}")

    async def keeps_a_store(self) -> bool:
        return (await self.fetch(_Props, "/props")).role == "router"

    async def notes(self, model: str) -> list[Note]:
        return (await self.fetch(_Notes, "/stoker/notes", query={"model": model})).notes

    async def statuses(self) -> list[ModelStatus]:
        return (await self.fetch(_Statuses, "/stoker/ps")).models

    async def unload(self, model: str) -> None:
        await self.fetch(dict, "/stoker/stop", {"model": model})

    async def chat(
        self, request: Mapping[str, object], on_text: OnText, on_headers: OnHeaders | None = None
    ) -> Ending:
        """Streams one reply in OpenAI's dialect."""
        body = {**request, "stream": True, "stream_options": {"include_usage": True}}
        ending, calls = Ending(), defaultdict[int, StreamedCall](StreamedCall)
        async with self.request("/v1/chat/completions", body) as response:
            if on_headers:
                on_headers(response.headers)
            async for data in self.events(response):
                if data == b"[DONE]":
                    ending.tool_calls = list(calls.values())
                    return ending
                chunk = _parse_chunk(data)
                _take_counts(chunk, ending)
                for choice in chunk.choices or ():
                    ending.reason = choice.finish_reason or ending.reason
                    if thinking := choice.delta.reasoning_content or choice.delta.reasoning:
                        on_text(thinking, True)
                    if choice.delta.content:
                        on_text(choice.delta.content, False)
                    for piece in choice.delta.tool_calls or ():
                        call = calls[piece.index]
                        call.id, call.name = piece.id or call.id, piece.function.name or call.name
                        call.arguments += piece.function.arguments or ""
        raise self.cut_short()

    async def ollama_chat(
        self, request: Mapping[str, object], on_text: OnText, on_headers: OnHeaders | None = None
    ) -> Summary:
        """Streams one reply in Ollama's dialect."""
        async with self.request("/api/chat", {**request, "_count_cached": True}) as response:
            if on_headers:
                on_headers(response.headers)
            async for line in self.lines(_ChatLine, response):
                if line.message.thinking:
                    on_text(line.message.thinking, True)
                if line.message.content:
                    on_text(line.message.content, False)
                if line.done:
                    return line
        raise self.cut_short()

    async def events(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """Yields the data of each server-sent event as it arrives."""
        data = bytearray()
        while line := await _read_line(response):
            if line.startswith(b"data:"):
                data += line.removeprefix(b"data:").removeprefix(b" ").rstrip(b"\r\n") + b"\n"
                if len(data) > MAX_EVENT_BYTES:
                    raise _oversized()
            elif data and line in (b"\n", b"\r\n"):
                yield bytes(data[:-1])
                data.clear()

    def cut_short(self) -> ServerError:
        return ServerError(
            f"The reply from {self.url} broke off before its end. "
            "See the server's log, and try again."
        )

    async def fetch(
        self,
        kind: type[Body],
        path: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
        on_headers: OnHeaders | None = None,
    ) -> Body:
        """Returns the JSON of a response as a `kind`."""
        async with self.request(path, body, query) as response:
            if on_headers:
                on_headers(response.headers)
            return self.decoded(kind, await response.read(), path)

    async def lines(
        self, kind: type[Body], response: aiohttp.ClientResponse
    ) -> AsyncIterator[Body]:
        """Yields the objects of an NDJSON stream as they arrive, and raises an `error` line."""
        while line := await _read_line(response):
            if line.strip():
                raise_reported(self.decoded(Report, line, response.url.path))
                yield self.decoded(kind, line, response.url.path)

    def decoded(self, kind: type[Body], data: bytes, path: str) -> Body:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ServerError(
                f"{self.url}{path} did not answer as a model server does ({error}). "
                "Check the address."
            ) from error

    @asynccontextmanager
    async def request(
        self,
        path: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
        *,
        method: str | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. `body` is sent as JSON, unless it is a payload."""
        if not (body is None or isinstance(body, aiohttp.Payload)):
            body = aiohttp.BytesPayload(_encoded(body))
        try:
            async with self._session.request(
                method or ("GET" if body is None else "POST"),
                self.url + path,
                params=query,
                data=body,
                headers=self._headers,
                allow_redirects=False,
            ) as response:
                if response.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
                    code = response.headers.get("X-Stoker-Error", "")
                    raise parse_refusal(response.status, await _start_of(response), code)
                yield response
        except aiohttp.ClientPayloadError as error:
            raise self.cut_short() from error
        except aiohttp.ClientConnectorCertificateError as error:
            raise _untrusted(self.url, error) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(
                f"No answer from {self.url} ({str(error) or 'timed out'}). "
                "Check that the server is running, and whether it speaks http or https."
            ) from error


@contextmanager
def explaining_refused_key(url: str) -> Iterator[None]:
    """Turns a 401 into an error that says how to set the key."""
    try:
        yield
    except ServerError as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise
        raise StokerError(
            f"The server at {url} needs an API key, and got none that it accepts. "
            "Set STOKER_API_KEY to its key, or to one from `stoker key create` on its machine."
        ) from error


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


async def _read_line(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readline(max_line_length=MAX_EVENT_BYTES)
    except LineTooLong:
        raise _oversized() from None


def _oversized() -> ServerError:
    return ServerError(
        f"The server sent an event of over {format_bytes(MAX_EVENT_BYTES)}. "
        "Check that the address is that of a model server."
    )


def _parse_chunk(data: bytes) -> _Chunk:
    try:
        chunk = msgspec.json.decode(data, type=_Chunk)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ServerError(
            f"The server sent an event that is not a chat chunk ({error}). "
            "Check that the address is that of a model server."
        ) from error
    raise_reported(chunk)
    return chunk


def _take_counts(chunk: _Chunk, ending: Ending) -> None:
    if usage := chunk.usage:
        details = usage.prompt_tokens_details
        ending.prompt_tokens = usage.prompt_tokens
        ending.cached_tokens = details.cached_tokens if details else None
        ending.completion_tokens = usage.completion_tokens
    if chunk.timings:
        ending.drafted_tokens = chunk.timings.draft_n_accepted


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


def _encoded(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeEncodeError) as error:
        raise InputError(f"The request cannot be sent as JSON: {error}.") from error


def _trust(url: str) -> ssl.SSLContext | bool:
    if not url.startswith("https:"):
        return True
    from stoker.download.http import tls_context

    return tls_context()


def _untrusted(url: str, error: aiohttp.ClientConnectorCertificateError) -> ServerError:
    cause = getattr(error.certificate_error, "verify_message", error.certificate_error)
    return ServerError(
        f"The certificate of {url} is not trusted: {str(cause).rstrip('.')}. Use a name that it "
        "is for, and if it is your own, set SSL_CERT_FILE to its file."
    )


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    data = b""
    while more := await response.content.read(_MAX_REFUSAL_BYTES - len(data)):
        data += more
    return data
