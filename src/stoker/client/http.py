"""Requests to a model server: what all of them share, and llama-server's OpenAI dialect.

Ollama's routes that run a model.
"""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from stoker.client.endpoint import Endpoint
from stoker.client.wire import (
    EventSplitter,
    LineSplitter,
    Report,
    ServerError,
    Usage,
    parse_chunk,
    parse_refusal,
    raise_reported,
)
from stoker.errors import InputError, StokerError
from stoker.notes import Note
from stoker.settings import Settings
from stoker.telemetry.reports import ModelStatus

Body = TypeVar("Body")
OnText = Callable[[str, bool], None]
"""Takes a piece of the reply, and whether it is thinking."""

_CONNECT_SECONDS = 10
_MAX_REFUSAL_BYTES = 2**16


@dataclass(frozen=True)
class Ending:
    reason: str
    usage: Usage | None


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
    def __init__(self, endpoint: Endpoint) -> None:
        self.url = endpoint.url
        key = endpoint.api_key
        if key and not key.isprintable():
            raise InputError("The API key holds a line break or a control character. Remove it.")
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def forbid_saving(self) -> None:
        """The server then keeps nothing of its conversations on disk."""
        self._headers["Cache-Control"] = "no-store"

    def join_conversation(self, name: str, *, allows_saving: bool) -> None:
        """The server files snapshots of the next requests under this name, or writes none."""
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
        """None when nothing answers in time. Sends no key, as anything may hold the address."""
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

    async def models(self) -> list[ServedModel]:
        return (await self.fetch(_Models, "/v1/models")).data or []

    async def model(self, name: str) -> ServedModel:
        """A server that was started with one model gives that, whatever the name."""
        return await self.fetch(ServedModel, f"/v1/models/{quote(name, safe='', errors='replace')}")

    async def keeps_a_store(self) -> bool:
        return (await self.fetch(_Props, "/props")).role == "router"

    async def notes(self, model: str) -> list[Note]:
        return (await self.fetch(_Notes, "/stoker/notes", query={"model": model})).notes

    async def statuses(self) -> list[ModelStatus]:
        return (await self.fetch(_Statuses, "/stoker/ps")).models

    async def unload(self, model: str) -> None:
        await self.fetch(dict, "/stoker/stop", {"model": model})

    async def chat(self, request: Mapping[str, object], on_text: OnText) -> Ending:
        """Streams one reply. Cancelling closes the connection, which stops the generation."""
        body = {**request, "stream": True, "stream_options": {"include_usage": True}}
        reason, usage = None, None
        async with self.request("/v1/chat/completions", body) as response:
            events = EventSplitter()
            async for received in response.content.iter_any():
                for data in events.feed(received):
                    if data == b"[DONE]":
                        return self._ending(reason, usage)
                    chunk = parse_chunk(data)
                    usage = chunk.usage or usage
                    for choice in chunk.choices or ():
                        reason = choice.finish_reason or reason
                        if thinking := choice.delta.reasoning_content or choice.delta.reasoning:
                            on_text(thinking, True)
                        if choice.delta.content:
                            on_text(choice.delta.content, False)
        raise self.cut_short()

    def _ending(self, reason: str | None, usage: Usage | None) -> Ending:
        if reason is None:
            raise self.cut_short()
        return Ending(reason, usage)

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
    ) -> Body:
        async with self.request(path, body, query) as response:
            return self.decoded(kind, await response.read(), path)

    async def lines(
        self, kind: type[Body], response: aiohttp.ClientResponse
    ) -> AsyncIterator[Body]:
        """The objects of an NDJSON stream as they arrive. A line with `error` is raised."""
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
        """A response of success. `body` is sent as JSON, unless it is a payload already."""
        if not (body is None or isinstance(body, aiohttp.Payload)):
            body = aiohttp.BytesPayload(msgspec.json.encode(body))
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
                    raise parse_refusal(response.status, await _start_of(response))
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


async def ask_running_server(
    settings: Settings, question: Callable[[Client], Awaitable[Body]]
) -> Body:
    async with Client(Endpoint(settings.address.url, settings.api_key)) as client:
        health = await client.health(_CONNECT_SECONDS)
        if not (health and health.is_stoker):
            raise StokerError(
                f"No stoker server answers at {client.url}. "
                "Start one with `stoker serve`, or give its address with --host and --port. "
                "That of a server with TLS begins with https://."
            )
        try:
            return await question(client)
        except ServerError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise key_refused(client.url) from error
            raise


def key_refused(url: str) -> StokerError:
    return StokerError(
        f"The server at {url} needs an API key, and got none that it accepts. "
        "Set STOKER_API_KEY to its key, or to one from `stoker key create` on its machine."
    )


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


OnHeaders = Callable[[Mapping[str, str]], None]
"""Takes a response's headers, which ignore letter case, before any of its text."""


class Summary(msgspec.Struct):
    """The end of a reply. Durations are in nanoseconds."""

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


class _Piece(msgspec.Struct):
    content: str = ""
    thinking: str = ""


class _Line(Summary):
    message: _Piece = msgspec.field(default_factory=_Piece)
    done: bool = False


class _Debug(msgspec.Struct):
    rendered_template: str = ""


class _Rendered(msgspec.Struct):
    debug: _Debug = msgspec.field(name="_debug_info")


class _Vectors(Summary, kw_only=True):
    embeddings: tuple[list[float]]


def _ignore_headers(headers: Mapping[str, str]) -> None:
    pass


async def stream_chat(
    client: Client,
    request: Mapping[str, object],
    on_text: OnText,
    on_headers: OnHeaders = _ignore_headers,
) -> Summary:
    """Streams one reply. Cancelling closes the connection, which stops the generation."""
    async with client.request("/api/chat", {**request, "_count_cached": True}) as response:
        on_headers(response.headers)
        async for line in client.lines(_Line, response):
            if line.message.thinking:
                on_text(line.message.thinking, True)
            if line.message.content:
                on_text(line.message.content, False)
            if line.done:
                return line
    raise client.cut_short()


async def load(client: Client, terms: Mapping[str, object]) -> None:
    await client.fetch(Summary, "/api/chat", {**terms, "messages": [], "stream": False})


async def load_embedder(client: Client, terms: Mapping[str, object]) -> None:
    await client.fetch(Summary, "/api/embed", {**terms, "input": []})


async def render_prompt(
    client: Client, request: Mapping[str, object], on_headers: OnHeaders
) -> str:
    """What the model would be given for a chat request."""
    body = {**request, "stream": False, "_debug_render_only": True}
    rendered = await _post(client, _Rendered, "/api/chat", body, on_headers)
    return rendered.debug.rendered_template


async def embed(
    client: Client, request: Mapping[str, object], on_headers: OnHeaders
) -> tuple[list[float], Summary]:
    """For a request with one input."""
    vectors = await _post(client, _Vectors, "/api/embed", request, on_headers)
    return vectors.embeddings[0], vectors


async def _post(
    client: Client, kind: type[Body], path: str, body: object, on_headers: OnHeaders
) -> Body:
    async with client.request(path, body) as response:
        on_headers(response.headers)
        return client.decoded(kind, await response.read(), path)
