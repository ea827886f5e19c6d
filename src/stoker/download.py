"""Fetching over HTTP: resumed, verified, and in its place only once it is whole."""

import functools
import hashlib
import http.client
import os
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar
from urllib.parse import urlsplit

from stoker import __version__
from stoker.errors import StokerError
from stoker.facts.reports import OnProgress, Progress
from stoker.facts.units import MIB, format_bytes

Result = TypeVar("Result")

STALL_SECONDS = 30.0
RETRY_DELAYS = (0.2, 1.0, 3.0)
"""Seconds before each further try. A try that adds to the file starts the list again."""
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_CHUNK_BYTES = MIB
_NO_HEADERS: Mapping[str, str] = MappingProxyType({})


class NetworkError(StokerError):
    """The server could not be reached, or stopped answering."""


class StatusError(StokerError):
    def __init__(self, url: str, status: int, headers: Message) -> None:
        reason = http.client.responses.get(status, "Error")
        step = "Try again later." if status in _TRANSIENT_STATUSES else "Check the address."
        super().__init__(f"{_public(url)} answered {status} {reason}. {step}")
        self.status = status
        self.headers = headers


def fetch(url: str, *, limit: int, headers: Mapping[str, str] = _NO_HEADERS) -> bytes:
    """The body of a small document."""
    return fetch_with_headers(url, limit=limit, headers=headers)[0]


def fetch_with_headers(
    url: str, *, limit: int, headers: Mapping[str, str]
) -> tuple[bytes, Message]:
    def attempt() -> tuple[bytes, Message]:
        body = bytearray()
        with _open(url, headers) as response:
            for chunk in _chunks(url, response):
                body += chunk
                if len(body) > limit:
                    raise StokerError(
                        f"{_public(url)} sent over {format_bytes(limit)}. Check the address."
                    )
        return bytes(body), response.headers

    return _with_retries(attempt, lambda: 0)


def download(
    url: str,
    destination: Path,
    *,
    sha256: str | None,
    size: int | None,
    headers: Mapping[str, str] = _NO_HEADERS,
    task: str,
    on_progress: OnProgress,
) -> None:
    """Only a checksum can show that two parts belong together, so without one nothing resumes."""
    from filelock import FileLock

    destination.parent.mkdir(parents=True, exist_ok=True)
    sha256 = sha256.lower() if sha256 else None
    with FileLock(destination.with_name(f"{destination.name}.lock")):
        if sha256 and destination.is_file() and _hash(destination).hexdigest() == sha256:
            return
        transfer = _Transfer(url, headers, _partial_path(destination), sha256, size)
        transfer.complete(lambda done, total: on_progress(Progress(task, done, total)))
        transfer.partial.replace(destination)


def bytes_kept(destination: Path) -> int:
    """How much of a download an earlier run left on disk."""
    paths = (destination, _partial_path(destination))
    return max((path.stat().st_size for path in paths if path.exists()), default=0)


def _partial_path(destination: Path) -> Path:
    return destination.with_name(f"{destination.name}.partial")


@dataclass(frozen=True)
class _Transfer:
    url: str
    headers: Mapping[str, str]
    partial: Path
    sha256: str | None
    size: int | None

    def complete(self, report: Callable[[int, int | None], None]) -> None:
        # What an earlier run left may be the damaged part, so it earns one try from the start.
        for _ in range(2 if self._kept() else 1):
            digest = _with_retries(lambda: self._attempt(report), self._kept)
            received = self.partial.stat().st_size
            if self.size not in (None, received):
                fault = f"does not have the {self.size:,} bytes that were announced"
            elif self.sha256 not in (None, digest):
                fault = f"fails its checksum (SHA-256 {digest}, not {self.sha256})"
            else:
                return
            self.partial.unlink()
        raise StokerError(f"{_public(self.url)} {fault}. It was discarded; try again.")

    def _kept(self) -> int:
        return self.partial.stat().st_size if self.sha256 and self.partial.exists() else 0

    def _attempt(self, report: Callable[[int, int | None], None]) -> str:
        """Brings the partial file to its end, and returns its digest."""
        done = self._kept()
        if done:
            report(done, self.size)
        digest = _hash(self.partial) if done else hashlib.sha256()
        if done and self.size is not None and done >= self.size:
            return digest.hexdigest()
        wanted = {"Range": f"bytes={done}-"} if done else {}
        try:
            response = _open(self.url, {**self.headers, **wanted})
        except StatusError as error:
            if done and error.status == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return digest.hexdigest()
            raise
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            done, digest = 0, hashlib.sha256()
        total = self.size or (done + response.length if response.length else None)
        with response, self.partial.open("ab" if done else "wb") as file:
            for chunk in _chunks(self.url, response):
                file.write(chunk)
                digest.update(chunk)
                done += len(chunk)
                if self.size is not None and done > self.size:
                    break
                report(done, total)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()


def _hash(path: Path) -> "hashlib._Hash":
    with path.open("rb") as file:
        return hashlib.file_digest(file, hashlib.sha256)


def _with_retries(attempt: Callable[[], Result], progress: Callable[[], int]) -> Result:
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except (NetworkError, StatusError) as error:
            if progress() > furthest:
                failures, furthest = 0, progress()
            is_final = isinstance(error, StatusError) and error.status not in _TRANSIENT_STATUSES
            if is_final or failures == len(RETRY_DELAYS):
                raise
        time.sleep(RETRY_DELAYS[failures])
        failures += 1


class _Redirects(urllib.request.HTTPRedirectHandler):
    """urllib would send a token on to whichever host the server names."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **kwargs: Any) -> Any:
        following = super().redirect_request(req, *args, **kwargs)
        if following and urlsplit(following.full_url)[:2] != urlsplit(req.full_url)[:2]:
            for name in ("Authorization", "Cookie"):
                following.remove_header(name)
        return following


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """The system's own certificates, which Python on macOS does not find by itself."""
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _open(url: str, headers: Mapping[str, str]) -> http.client.HTTPResponse:
    if not url.lower().startswith(("http://", "https://")):
        raise StokerError(f"{url} is not an http or https address. Check the address.")
    tls = urllib.request.HTTPSHandler(context=_tls_context())
    with _network_errors(url):
        request = urllib.request.Request(
            url, headers={"User-Agent": f"stoker/{__version__}", **headers}
        )
        opener = urllib.request.build_opener(_Redirects, tls)
        response: http.client.HTTPResponse = opener.open(request, timeout=STALL_SECONDS)
        return response


def _chunks(url: str, response: http.client.HTTPResponse) -> Iterator[bytes]:
    with _network_errors(url):
        while chunk := response.read(_CHUNK_BYTES):
            yield chunk
        if response.length:
            raise ConnectionError("the connection closed early")


@contextmanager
def _network_errors(url: str) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        error.close()
        raise StatusError(url, error.code, error.headers) from None
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise NetworkError(
            f"Cannot get {_public(url)}: {getattr(cause, 'strerror', None) or cause}. "
            "Check the network and any HTTPS_PROXY, then try again."
        ) from error
    except ValueError as error:
        # The error's own text may quote a header, and so a token.
        raise StokerError(
            f"Cannot ask for {_public(url)}: the address or a token has a character that HTTP "
            "does not allow. Check both."
        ) from error


def _public(url: str) -> str:
    """Without the query, which can hold a signature."""
    return url.partition("?")[0]
