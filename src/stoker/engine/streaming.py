"""Reads a streamed reply straight from an engine's socket.

A general HTTP client adds about a millisecond before the first token, and takes more of the cores
that the engine computes on for each one after it.
"""

import asyncio
import socket
from collections.abc import Mapping
from typing import Self

import httptools

_READ_BYTES = 65536

SocketAddress = str | tuple[str, int]


class Stream:
    """One POST of JSON. Closing it stops the generation. Any fault is an `OSError`."""

    def __init__(self, address: SocketAddress, headers: Mapping[str, str]) -> None:
        self._address = address
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        self._socket.setblocking(False)
        self._received = _Received()
        self._parser = httptools.HttpResponseParser(self._received)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    async def post(self, path: str, body: bytes) -> int:
        """The reply's status."""
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{self._headers}"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        await self._loop.sock_connect(self._socket, self._address)
        await self._loop.sock_sendall(self._socket, head.encode() + body)
        while not self._received.has_headers:
            await self._receive()
        return self._parser.get_status_code()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """As much of the body as has arrived."""
        while not self._received.parts:
            if self._received.is_complete:
                raise StopAsyncIteration
            await self._receive()
        parts, self._received.parts = self._received.parts, []
        return b"".join(parts)

    async def _receive(self) -> None:
        if not (data := await self._loop.sock_recv(self._socket, _READ_BYTES)):
            raise ConnectionResetError("The engine closed the connection.")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionError(f"The engine's reply is not HTTP: {error}") from error


class _Received:
    """The parser calls these methods by name."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.has_headers = False
        self.is_complete = False

    def on_headers_complete(self) -> None:
        self.has_headers = True

    def on_body(self, part: bytes) -> None:
        self.parts.append(part)

    def on_message_complete(self) -> None:
        self.is_complete = True
