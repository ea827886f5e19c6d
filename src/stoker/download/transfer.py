"""One file, in parallel ranges where its size and checksum are known."""

import functools
import hashlib
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from stoker.download.crew import Crew
from stoker.download.failures import NetworkError, StatusError, public, with_retries
from stoker.download.partial import Partial, Span, bytes_noted
from stoker.download.web import NO_HEADERS, Response, chunks, request
from stoker.errors import StokerError
from stoker.facts.reports import OnProgress, Progress
from stoker.facts.units import MIB

Get = Callable[[str, Mapping[str, str]], Response]

_SMALLEST_PART = 4 * MIB
_LARGEST_PART = 128 * MIB


class ChecksumError(StokerError):
    def __init__(self, url: str, expected: str, found: str) -> None:
        super().__init__(
            f"{public(url)} fails its checksum (SHA-256 {found}, not {expected}). It was "
            "discarded; try again."
        )
        self.found = found


def download(
    url: str,
    destination: Path,
    *,
    sha256: str | None,
    size: int | None,
    headers: Mapping[str, str] = NO_HEADERS,
    task: str,
    on_progress: OnProgress,
    streams: int = 1,
    get: Get = request,
) -> None:
    """Only a checksum can show that two parts belong together, so without one nothing resumes.

    `on_progress` is called in this thread, also while nothing arrives, and never with less than
    before. If it raises, what has arrived is kept.
    """
    from filelock import FileLock

    destination.parent.mkdir(parents=True, exist_ok=True)
    sha256 = sha256.lower() if sha256 else None
    digest, shown = f"sha256:{sha256}" if sha256 else "", 0

    def report(done: int, total: int | None) -> None:
        nonlocal shown
        shown = max(shown, min(done, total or done))
        if shown or total is not None:
            on_progress(Progress(task, shown, total, digest=digest))

    with FileLock(destination.with_name(f"{destination.name}.lock")):
        if sha256 and _is_whole(destination, sha256, size):
            report(destination.stat().st_size, size)
            return
        with Partial(destination) as partial:
            noted = bytes_noted(destination) if sha256 else 0
            partial.recover(lambda: report(noted, size))
            # What an earlier run left may be the damaged part, so it earns one try from the start.
            for _ in range(2 if partial.held else 1):
                _Transfer(url, headers, get, partial, size, bool(sha256), streams).run(report)
                if (found := partial.sha256) == sha256 or sha256 is None:
                    partial.finish()
                    return
                partial.clear()
            raise ChecksumError(url, str(sha256), found)


def bytes_kept(destination: Path) -> int:
    """How much of a download an earlier run left on disk."""
    with suppress(FileNotFoundError):
        return destination.stat().st_size
    return bytes_noted(destination)


def split(size: int, streams: int) -> list[Span]:
    """Equal parts: one for each stream if they are large enough, more if they are too large."""
    count = max(min(streams, size // _SMALLEST_PART), math.ceil(size / _LARGEST_PART))
    return [Span(size * n // count, size * (n + 1) // count) for n in range(count)]


class _Transfer:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        get: Get,
        partial: Partial,
        size: int | None,
        has_checksum: bool,
        streams: int,
    ) -> None:
        self._url, self._headers, self._get = url, headers, get
        self._partial = partial
        self._size = self._total = size
        self._has_checksum = has_checksum
        self._whole = Span(0, sys.maxsize if size is None else size)
        parts = split(size, streams) if size and has_checksum else [self._whole]
        self._parts = deque(parts)
        self._idle_streams = min(streams, len(parts)) - 1
        self._crew = Crew()

    def run(self, report: Callable[[int, int | None], None]) -> None:
        def tick() -> None:
            report(self._partial.held, self._total)
            while self._has_checksum and self._partial.hash_more():
                report(self._partial.held, self._total)

        with self._crew:
            self._crew.start(self._take_parts)
            self._crew.wait(tick)
        tick()

    def _take_parts(self) -> None:
        def progress() -> int:
            return self._partial.held if self._has_checksum else 0

        while True:
            try:
                part = self._parts.popleft()
            except IndexError:
                return
            with_retries(functools.partial(self._fill, part), progress, self._crew.pause)

    def _fill(self, part: Span) -> None:
        if not self._has_checksum:
            self._partial.clear()
        while gaps := self._partial.gaps(part):
            self._crew.pause()
            try:
                response = self._get(self._url, {**self._headers, **self._range(gaps[0])})
            except StatusError as error:
                if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
                if self._size is None:
                    return
                raise self._wrong_size() from None
            with response:
                end = self._receive(response)
            if self._size is None and self._total in (None, end):
                return
            # A server may send a shorter range than it was asked for, but not a shorter whole.
            is_range = response.status == HTTPStatus.PARTIAL_CONTENT
            if self._partial.gaps(part) == gaps or not (is_range or end == self._total):
                raise NetworkError(self._url, "its answer ended early")

    def _range(self, gap: Span) -> dict[str, str]:
        last = "" if gap.end == self._whole.end else gap.end - 1
        return {} if gap == self._whole else {"Range": f"bytes={gap.start}-{last}"}

    def _receive(self, response: Response) -> int:
        """Stores what the server chose to send, which may be the whole file. Returns its end."""
        offset, total = 0, response.length
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            offset, total = self._placement(response)
            # Other streams start only now, since a server without ranges would send each it all.
            idle, self._idle_streams = self._idle_streams, 0
            for _ in range(idle):
                self._crew.start(self._take_parts)
        if self._size is None:
            self._total = total
        elif total not in (None, self._size):
            raise self._wrong_size()
        for chunk in chunks(response):
            if offset + len(chunk) > self._whole.end:
                raise self._wrong_size()
            self._partial.write(offset, chunk)
            offset += len(chunk)
        return offset

    def _placement(self, response: Response) -> tuple[int, int | None]:
        """Where a range starts, and the size of the file that it is from."""
        header = response.headers.get("Content-Range", "")
        if found := re.fullmatch(r"bytes (\d{1,18})-\d+/(?:(\d{1,18})|\*)", header.strip()):
            return int(found[1]), int(found[2]) if found[2] else None
        raise NetworkError(self._url, "it sent a range without saying which")

    def _wrong_size(self) -> StokerError:
        return StokerError(
            f"{public(self._url)} does not have the {self._size:,} bytes that were announced. "
            "Try again later."
        )


def _is_whole(path: Path, sha256: str, size: int | None) -> bool:
    if not path.is_file() or size not in (None, path.stat().st_size):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, hashlib.sha256).hexdigest() == sha256
