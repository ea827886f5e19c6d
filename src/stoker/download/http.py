"""Makes HTTP requests with stoker's rules for redirects, credentials, errors and retries.

httpx is imported at the first request, so that commands which make none do not pay for it.
"""

import errno
import functools
import ipaddress
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from stoker import __version__
from stoker.errors import StokerError
from stoker.units import MIB, format_bytes

if TYPE_CHECKING:
    import httpx2

Result = TypeVar("Result")

RETRY_DELAYS = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0)
"""Seconds before each further try. A try that gets further than any before starts them again."""
_LONGEST_RETRY_AFTER = 60
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_EXPIRED_SIGNATURE_STATUSES = frozenset({400, 401, 403, 410})

STALL_SECONDS = 30.0
CHUNK_BYTES = MIB // 4
NO_HEADERS: Mapping[str, str] = MappingProxyType({})
_DEFAULT_HEADERS = {
    "User-Agent": f"stoker/{__version__}",
    "Accept-Encoding": "identity",
    "Connection": "close",
}
_MAX_REDIRECTS = 10
_MAX_ERROR_BYTES = 4096
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_CREDENTIALS = ("authorization", "cookie")
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_PORTS = {"http": 80, "https": 443}
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # As OpenSSL names it.
_NO_ROUTE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)


class RequestError(StokerError):
    """A request failed. `with_retries` repeats it if it is `retryable`."""

    retryable = True
    wait_seconds = 0
    """The pause that the server asked for in Retry-After."""


class NetworkError(RequestError):
    """The server could not be reached, or stopped answering."""

    def __init__(self, url: str, cause: object) -> None:
        self.fault = f"Cannot reach {public(url)}: {getattr(cause, 'strerror', None) or cause}"
        super().__init__(f"{self.fault}. Check the network and any HTTPS_PROXY, then try again.")


class UnreachableError(NetworkError):
    """Nothing listens at the address, no route leads there, or the name is unknown."""


class TlsError(NetworkError):
    """The certificate is not trusted, or the server does not speak TLS."""

    retryable = False


class StatusError(RequestError):
    """The server answered with a status of 400 or above."""

    def __init__(
        self, url: str, status: int, headers: "httpx2.Headers", body: bytes, *, is_relayed: bool
    ) -> None:
        self.status = status
        self.headers = headers
        self.body = body
        """The first few kilobytes of the body."""
        self.is_relayed = is_relayed
        """The answer is from another host, which a redirect led to."""
        # Asking the first host again brings a newly signed address.
        self.retryable = status in _TRANSIENT_STATUSES or (
            is_relayed and status in _EXPIRED_SIGNATURE_STATUSES
        )
        if (seconds := headers.get("Retry-After", "").strip()).isdecimal():
            self.wait_seconds = min(int(seconds[:9]), _LONGEST_RETRY_AFTER)
        reason = _PHRASES.get(status, "Error")
        step = "Try again later." if self.retryable else "Check the address."
        super().__init__(f"{public(url)} answered {status} {reason}. {step}")


class Response:
    """An answer whose body is yet to be read, with `read` or `chunks`."""

    def __init__(self, url: str, raw: "httpx2.Response") -> None:
        self.url = url
        self.status = raw.status_code
        self.headers = raw.headers
        length = raw.headers.get("Content-Length", "")
        is_known = length.isdecimal() and "Transfer-Encoding" not in raw.headers
        self.length = int(length) if is_known else None
        self._raw = raw

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[bytes]:
        with _network_errors(self.url):
            yield from self._raw.iter_raw()

    def close(self) -> None:
        self._raw.close()

    def read(self, limit: int) -> bytes:
        """Returns the whole body, and closes the answer."""
        body = bytearray()
        with self:
            for data in self:
                body += data
                if len(body) > limit:
                    raise StokerError(
                        f"{public(self.url)} sent over {format_bytes(limit)}. Check the address."
                    )
        return bytes(body)

    def chunks(self) -> Iterator[bytes]:
        """Yields the body in large pieces, but holds back at most a sixteenth of what has come."""
        pending, received = bytearray(), 0
        try:
            for data in self:
                pending += data
                received += len(data)
                if len(pending) >= min(CHUNK_BYTES, received // 16):
                    yield bytes(pending)
                    pending.clear()
        except NetworkError:
            yield bytes(pending)
            raise
        yield bytes(pending)

    def location(self, header: str = "Location") -> str:
        """Returns the address that the answer leads to. Refuses a step from https to http."""
        named = self.headers.get(header, "")
        with suppress(ValueError):
            url = urljoin(self.url, quote(named, "%/:?#[]@!$&'()*+,;=~", self.headers.encoding))
            if named and origin(url)[0] in ("https", origin(self.url)[0]):
                return url
        raise StokerError(
            f"{public(self.url)} leads to {public(named)!r}, which is not an https address, so "
            "it was not followed. Check the server's settings."
        )


def fetch(url: str, *, limit: int, headers: Mapping[str, str] = NO_HEADERS) -> bytes:
    """Returns the body of a small document, with retries."""
    return with_retries(lambda: request(url, headers).read(limit))


def request(
    url: str,
    headers: Mapping[str, str],
    *,
    method: str = "GET",
    body: Iterable[bytes] | None = None,
    timeout: float | None = None,
    proxy_loopback: bool = True,
) -> Response:
    """Sends a request once, and raises StatusError for a status of 400 or above.

    Only GET and HEAD follow redirects, and credentials stay with the host that was asked.
    """
    if not url.lower().startswith(("http://", "https://")):
        raise StokerError(f"{public(url)} is not an http or https address. Check the address.")
    if "@" in re.split(r"[/?#]", url)[2]:
        raise StokerError(f"The address {public(url)} was given with a login. Leave that out.")
    asked, headers = url, {**_DEFAULT_HEADERS, **headers}
    with _network_errors(asked):
        for _ in range(_MAX_REDIRECTS + 1):
            proxy = _proxy_for(url) if proxy_loopback or not _is_loopback(url) else None
            response = _send(method, url, headers, body, timeout or STALL_SECONDS, proxy)
            if response.status >= HTTPStatus.BAD_REQUEST:
                raise _refusal(asked, response, is_relayed=origin(url) != origin(asked))
            if response.status not in _REDIRECTS or method not in ("GET", "HEAD"):
                return response
            response.close()
            url = response.location()
            if origin(url) != origin(asked):
                headers = {k: v for k, v in headers.items() if k.lower() not in _CREDENTIALS}
    raise StokerError(f"{public(asked)} redirects over {_MAX_REDIRECTS} times. Check the address.")


def with_retries(
    attempt: Callable[[], Result],
    progress: Callable[[], int] | None = None,
    pause: Callable[[float], object] = time.sleep,
) -> Result:
    """Calls `attempt` until it succeeds, fails for good, or has used up `RETRY_DELAYS`.

    Only a transfer, which has `progress` to lose, waits for an unreachable server to come back.
    """
    measure = progress or (lambda: 0)
    failures, furthest = 0, measure()
    while True:
        try:
            return attempt()
        except RequestError as error:
            if measure() > furthest:
                failures, furthest = 0, measure()
            is_absent = isinstance(error, UnreachableError) and progress is None
            if is_absent or not error.retryable or failures == len(RETRY_DELAYS):
                raise
            pause(max(RETRY_DELAYS[failures], error.wait_seconds))
        failures += 1


def origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _PORTS.get(parts.scheme)


def public(url: str) -> str:
    """Removes an address's login, and its query, which can hold a signature."""
    return re.sub(r"^((?:\w+://)?)[^/]*@", r"\1", url).partition("?")[0]


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's own certificates, which Python on macOS does not find by itself."""
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _InterruptibleBody:
    """A request's body that stops as soon as the server answers.

    Ollama's registry redirects each part of a push without reading it. httpx looks for an answer
    only once a write fails, so each part would be sent twice if a proxy drained the first copy.
    """

    def __init__(self, body: Iterable[bytes]) -> None:
        self._body = body
        self._stream: Any = None

    def trace(self, event: str, info: Mapping[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self._stream = info["return_value"]

    def __iter__(self) -> Iterator[bytes]:
        import httpcore2

        for chunk in self._body:
            # A readable socket is not enough, since TLS 1.3 sends session tickets unasked.
            try:
                first = self._stream.read(1, timeout=0)
            except httpcore2.ReadError:
                yield chunk
            else:
                self._unread(first)
                raise httpcore2.WriteError

    def _unread(self, data: bytes) -> None:
        def read_once(*_: object, **__: object) -> bytes:
            del self._stream.read
            return data

        self._stream.read = read_once


def _send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: Iterable[bytes] | None,
    timeout: float,
    proxy: str | None,
) -> Response:
    """Makes one exchange on a connection of its own. A header must give the body's length.

    It uses httpx's transport directly: a client would log each signed address, and would fail
    on a SOCKS proxy in ALL_PROXY.
    """
    import httpx2

    upload = _InterruptibleBody(body or ())
    sent = httpx2.Request(
        method,
        url,
        headers=headers,
        content=None if body is None else upload,
        extensions={"timeout": httpx2.Timeout(timeout).as_dict(), "trace": upload.trace},
    )
    transport = httpx2.HTTPTransport(verify=tls_context(), proxy=proxy)
    return Response(url, transport.handle_request(sent))


def _proxy_for(url: str) -> str | None:
    """Returns the proxy that the environment or the system names for the address."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        variable = f"{parts.scheme.upper()}_PROXY"
        raise StokerError(f"{public(proxy)} is not an HTTP proxy. Set {variable} to one.")
    return proxy


def _refusal(url: str, response: Response, *, is_relayed: bool) -> StatusError:
    body = b""
    with response, suppress(NetworkError):
        for data in response:
            body += data[: _MAX_ERROR_BYTES - len(body)]
            if len(body) == _MAX_ERROR_BYTES:
                break
    return StatusError(url, response.status, response.headers, body, is_relayed=is_relayed)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def _network_errors(url: str) -> Iterator[None]:
    import httpx2

    try:
        yield
    except (httpx2.TransportError, httpx2.InvalidURL, OSError, ValueError) as error:
        is_network = isinstance(error, httpx2.TransportError | OSError)
        if not is_network or isinstance(error, httpx2.LocalProtocolError):
            # The library's own message may quote a header, and so a token.
            raise StokerError(
                f"Cannot ask for {public(url)}: the address or a token has a character that HTTP "
                "does not allow. Check both."
            ) from None
        # httpx wraps httpcore's error, whose argument is the socket's own.
        cause = next(iter((error.__cause__ or error).args), None)
        cause = cause if isinstance(cause, OSError) else error
        raise _kind_of(cause)(url, cause) from error


def _kind_of(cause: object) -> type[NetworkError]:
    is_plain_http = getattr(cause, "reason", None) in _NOT_TLS
    if is_plain_http or isinstance(cause, ssl.SSLCertVerificationError):
        return TlsError
    is_absent = isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) in _NO_ROUTE
    return UnreachableError if is_absent else NetworkError
