"""One request: its redirects, its errors in words, and its body in bounded pieces.

urllib, cut down to one exchange: with proxies and the system's certificates, and no more.

How a request can fail, and which failures earn another try.
"""

import errno
import functools
import http.client
import io
import ipaddress
import re
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.message import Message
from http import HTTPStatus
from types import MappingProxyType
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from stoker import __version__
from stoker.errors import StokerError
from stoker.units import MIB, format_bytes


def exchange(
    request: urllib.request.Request, timeout: float, *, proxied: bool
) -> http.client.HTTPResponse:
    """The answer, whatever its status. A body is an iterable, whose length a header gives."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler(None if proxied else {}))
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(_Handler())
    response: http.client.HTTPResponse = opener.open(request, timeout=timeout)
    return response


class _Handler(urllib.request.AbstractHTTPHandler, urllib.request.BaseHandler):
    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_Connection, request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_TlsConnection, request, context=tls_context())

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_


class _Connection(http.client.HTTPConnection):
    """Listens while it sends. A server that redirects or refuses an upload answers without
    reading it and hangs up, and http.client would report only the broken pipe."""

    def request(self, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> None:
        super().request(method, url, None, *args, **kwargs)
        self._answer = self.response_class(self.sock, method=method)
        for chunk in body or ():
            if self._is_answered():
                return
            try:
                self.sock.sendall(chunk)
            except OSError:
                if not self._is_answered():
                    self._answer.close()
                    raise

    def getresponse(self) -> http.client.HTTPResponse:
        try:
            self._answer.begin()
        except BaseException:
            self._answer.close()
            raise
        return self._answer

    def _is_answered(self) -> bool:
        reader: io.BufferedReader = self._answer.fp
        self.sock.settimeout(0)
        try:
            with suppress(OSError):
                return bool(reader.peek(1))
            return False
        finally:
            self.sock.settimeout(self.timeout)


class _TlsConnection(_Connection, http.client.HTTPSConnection):
    pass


@functools.cache
def tls_context() -> ssl.SSLContext:
    """The system's own certificates, which Python on macOS does not find by itself."""
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


Result = TypeVar("Result")

RETRY_DELAYS = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0)
"""Seconds before each further try. A try that gets further than any before starts them again."""
_LONGEST_RETRY_AFTER = 60
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_EXPIRED_SIGNATURE_STATUSES = frozenset({400, 401, 403, 410})


class RequestError(StokerError):
    may_pass = True
    wait_seconds = 0
    """What the server asked for."""


class NetworkError(RequestError):
    """The server could not be reached, or stopped answering."""

    def __init__(self, url: str, cause: object) -> None:
        self.fault = f"Cannot reach {public(url)}: {getattr(cause, 'strerror', None) or cause}"
        super().__init__(f"{self.fault}. Check the network and any HTTPS_PROXY, then try again.")


class UnreachableError(NetworkError):
    """Nothing listens at the address, no route leads there, or the name is unknown."""


class TlsError(NetworkError):
    may_pass = False


class StatusError(RequestError):
    def __init__(
        self, url: str, status: int, headers: Message, body: bytes, *, is_relayed: bool
    ) -> None:
        self.status = status
        self.headers = headers
        self.body = body
        """Its start only."""
        self.is_relayed = is_relayed
        """The answer is from another host, which a redirect led to."""
        # Asking the first host again brings a newly signed address.
        self.may_pass = status in _TRANSIENT_STATUSES or (
            is_relayed and status in _EXPIRED_SIGNATURE_STATUSES
        )
        if (seconds := headers.get("Retry-After", "").strip()).isdecimal():
            self.wait_seconds = min(int(seconds[:9]), _LONGEST_RETRY_AFTER)
        reason = http.client.responses.get(status, "Error")
        step = "Try again later." if self.may_pass else "Check the address."
        super().__init__(f"{public(url)} answered {status} {reason}. {step}")


def with_retries(
    attempt: Callable[[], Result],
    progress: Callable[[], int] | None = None,
    pause: Callable[[float], object] = time.sleep,
) -> Result:
    """Only a transfer, which has `progress` to lose, waits for an absent server to come back."""
    measure = progress or (lambda: 0)
    failures, furthest = 0, measure()
    while True:
        try:
            return attempt()
        except RequestError as error:
            if measure() > furthest:
                failures, furthest = 0, measure()
            is_absent = isinstance(error, UnreachableError) and progress is None
            if is_absent or not error.may_pass or failures == len(RETRY_DELAYS):
                raise
            pause(max(RETRY_DELAYS[failures], error.wait_seconds))
        failures += 1


def public(url: str) -> str:
    """Without a login, and without the query, which can hold a signature."""
    return re.sub(r"^((?:\w+://)?)[^/]*@", r"\1", url).partition("?")[0]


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
