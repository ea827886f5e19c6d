"""HTTP requests to a model server: stoker, Ollama or llama-server."""

import ssl
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from stoker.client.endpoint import Endpoint
from stoker.client.wire import (
    ChatLine,
    DraftTimings,
    EventSplitter,
    LineSplitter,
    Report,
    ServerError,
    Summary,
    Usage,
    parse_chunk,
    parse_refusal,
    raise_reported,
)
from stoker.errors import InputError, StokerError
from stoker.notes import Note
from stoker.telemetry.reports import ModelStatus

Body = TypeVar("Body")
OnText = Callable[[str, bool], None]
"""Takes a piece of the reply, and whether it is thinking."""

_CONNECT_SECONDS = 10
_MAX_REFUSAL_BYTES = 2**16

OnHeaders = Callable[[Mapping[str, str]], None]
"""Takes a response's headers, which ignore letter case, before any of its text."""


@dataclass
class StreamedCall:
    """A tool call, put together from its pieces."""

    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True)
class Ending:
    """How a reply in OpenAI's dialect ended."""

    reason: str | None
    """None from a server that ends its stream properly, but gives no `finish_reason`."""
    usage: Usage | None
    drafted_tokens: int = 0
    """The tokens of the reply that speculative decoding supplied, if the server says."""
    tool_calls: tuple[StreamedCall, ...] = ()


@dataclass(frozen=True)
class ReplyText:
    text: str
    is_thinking: bool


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
        reason, usage, timings = None, None, DraftTimings()
        calls = defaultdict[int, StreamedCall](StreamedCall)
        async with self.request("/v1/chat/completions", body) as response:
            if on_headers:
                on_headers(response.headers)
            async for data in self.events(response):
                if data == b"[DONE]":
                    return Ending(reason, usage, timings.draft_n_accepted, tuple(calls.values()))
                chunk = parse_chunk(data)
                usage, timings = chunk.usage or usage, chunk.timings or timings
                for choice in chunk.choices or ():
                    reason = choice.finish_reason or reason
                    if thinking := choice.delta.reasoning_content or choice.delta.reasoning:
                        on_text(thinking, True)
                    if choice.delta.content:
                        on_text(choice.delta.content, False)
                    for piece in choice.delta.tool_calls or ():
                        call = calls[piece.index]
                        call.id, call.name = piece.id or call.id, piece.function.name or call.name
                        call.arguments += piece.function.arguments or ""
        raise self.cut_short()

    async def stream(
        self, request: Mapping[str, object], on_headers: OnHeaders | None = None
    ) -> AsyncGenerator[ReplyText | Summary, None]:
        """Yields one reply in Ollama's dialect: its text as it arrives, then its summary."""
        async with self.request("/api/chat", {**request, "_count_cached": True}) as response:
            if on_headers:
                on_headers(response.headers)
            async for line in self.lines(ChatLine, response):
                if line.message.thinking:
                    yield ReplyText(line.message.thinking, is_thinking=True)
                if line.message.content:
                    yield ReplyText(line.message.content, is_thinking=False)
                if line.done:
                    yield line
                    return
        raise self.cut_short()

    async def events(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """Yields the data of each server-sent event as it arrives."""
        splitter = EventSplitter()
        async for received in response.content.iter_any():
            for data in splitter.feed(received):
                yield data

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
        splitter = LineSplitter()
        while True:
            received = await response.content.readany()
            for line in splitter.feed(received or b"\n"):
                raise_reported(self.decoded(Report, line, response.url.path))
                yield self.decoded(kind, line, response.url.path)
            if not received:
                return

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
                f"No answer from {self.url} ({error or 'timed out'}). "
                "Check that the server is running, and whether it speaks http or https."
            ) from error


async def stream_chat(
    client: Client,
    request: Mapping[str, object],
    on_text: OnText,
    on_headers: OnHeaders | None = None,
) -> Summary:
    """Passes the text of `Client.stream` to a callback, as `Client.chat` does."""
    async with aclosing(client.stream(request, on_headers)) as events:
        async for event in events:
            if isinstance(event, Summary):
                return event
            on_text(event.text, event.is_thinking)
    raise client.cut_short()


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
