"""One request: its redirects, its errors in words, and its body in bounded pieces."""

import errno
import http.client
import ipaddress
import re
import socket
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.message import Message
from http import HTTPStatus
from types import MappingProxyType
from urllib.parse import quote, urljoin, urlsplit

from stoker import __version__
from stoker.download.connections import exchange
from stoker.download.failures import (
    NetworkError,
    StatusError,
    TlsError,
    UnreachableError,
    public,
    with_retries,
)
from stoker.errors import StokerError
from stoker.facts.units import MIB, format_bytes

Response = http.client.HTTPResponse

STALL_SECONDS = 30.0
CHUNK_BYTES = MIB // 4
NO_HEADERS: Mapping[str, str] = MappingProxyType({})
_MAX_REDIRECTS = 10
_MAX_ERROR_BYTES = 4096
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_CREDENTIALS = ("authorization", "cookie")
_PORTS = {"http": 80, "https": 443}
_NO_ROUTE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)


def fetch(url: str, *, limit: int, headers: Mapping[str, str] = NO_HEADERS) -> bytes:
    """The body of a small document."""
    return fetch_with_headers(url, limit=limit, headers=headers)[0]


def fetch_with_headers(
    url: str, *, limit: int, headers: Mapping[str, str]
) -> tuple[bytes, Message]:
    def attempt() -> tuple[bytes, Message]:
        response = request(url, headers)
        return read_body(response, limit), response.headers

    return with_retries(attempt)


def request(
    url: str,
    headers: Mapping[str, str],
    *,
    method: str = "GET",
    body: Iterable[bytes] | None = None,
    timeout: float | None = None,
    proxy_loopback: bool = True,
) -> Response:
    """Only GET and HEAD follow redirects, and credentials stay with the host that was asked."""
    if not url.lower().startswith(("http://", "https://")):
        raise StokerError(f"{public(url)} is not an http or https address. Check the address.")
    if "@" in re.split(r"[/?#]", url)[2]:
        raise StokerError(f"The address {public(url)} was given with a login. Leave that out.")
    asked, headers = url, {"User-Agent": f"stoker/{__version__}", **headers}
    with _network_errors(asked):
        for _ in range(_MAX_REDIRECTS + 1):
            response = exchange(
                urllib.request.Request(url, body, headers, method=method),
                timeout or STALL_SECONDS,
                proxied=proxy_loopback or not _is_loopback(url),
            )
            if response.status >= HTTPStatus.BAD_REQUEST:
                raise _refusal(asked, response, is_relayed=origin(url) != origin(asked))
            if response.status not in _REDIRECTS or method not in ("GET", "HEAD"):
                return response
            response.close()
            url = location(response)
            if origin(url) != origin(asked):
                headers = {k: v for k, v in headers.items() if k.lower() not in _CREDENTIALS}
    raise StokerError(f"{public(asked)} redirects over {_MAX_REDIRECTS} times. Check the address.")


def location(response: Response, header: str = "Location") -> str:
    """The address that an answer leads to, unless that is less secure than its own."""
    named = response.headers.get(header, "")
    with suppress(ValueError):
        url = urljoin(response.url, quote(named, "%/:?#[]@!$&'()*+,;=~", "latin-1"))
        if named and origin(url)[0] in ("https", origin(response.url)[0]):
            return url
    raise StokerError(
        f"{public(response.url)} leads to {public(named)!r}, which is not an https address, so "
        "it was not followed. Check the server's settings."
    )


def origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _PORTS.get(parts.scheme)


def read_body(response: Response, limit: int) -> bytes:
    body = bytearray()
    with response:
        for chunk in chunks(response):
            body += chunk
            if len(body) > limit:
                raise StokerError(
                    f"{public(response.url)} sent over {format_bytes(limit)}. Check the address."
                )
    return bytes(body)


def chunks(response: Response) -> Iterator[bytes]:
    """Large enough to be cheap, yet never holding back over a sixteenth of what has arrived."""
    pending, received = bytearray(), 0
    try:
        with _network_errors(response.url):
            while data := response.read1(CHUNK_BYTES):
                pending += data
                received += len(data)
                if len(pending) >= min(CHUNK_BYTES, received // 16):
                    yield bytes(pending)
                    pending.clear()
            if response.length:
                raise ConnectionError("the connection closed early")
    except NetworkError:
        yield bytes(pending)
        raise
    yield bytes(pending)


def _refusal(url: str, response: Response, *, is_relayed: bool) -> StatusError:
    body = b""
    with response, suppress(OSError, http.client.HTTPException):
        body = response.read(_MAX_ERROR_BYTES)
    return StatusError(url, response.status, response.headers, body, is_relayed=is_relayed)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def _network_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise _kind_of(cause)(url, cause) from error
    except ValueError as error:
        # The error's own text may quote a header, and so a token.
        raise StokerError(
            f"Cannot ask for {public(url)}: the address or a token has a character that HTTP "
            "does not allow. Check both."
        ) from error


def _kind_of(cause: object) -> type[NetworkError]:
    if isinstance(cause, ssl.SSLCertVerificationError) or _is_plain_http(cause):
        return TlsError
    is_absent = isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) in _NO_ROUTE
    return UnreachableError if is_absent else NetworkError


def _is_plain_http(cause: object) -> bool:
    """OpenSSL's words for an answer that is not TLS at all."""
    return getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
