"""Downloads one file: in parallel ranges, resumably, and verified by its checksum."""

import functools
import hashlib
import math
import os
import re
import struct
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from stoker.download.http import NetworkError, Response, StatusError, public, request, with_retries
from stoker.errors import StokerError
from stoker.files import locked
from stoker.notes import OnProgress, Progress
from stoker.units import MIB

_HEADER = b"stoker pieces 1\n"
_ENTRY = struct.Struct("<QII")
"""A piece's offset, length and CRC-32."""
_LONGEST_PIECE = 16 * MIB
_READ_BYTES = MIB
_BYTES_BETWEEN_TICKS = 64 * MIB
_PIECES_BETWEEN_TICKS = 256
_TICK_SECONDS = 0.1
_SMALLEST_PART = 4 * MIB
_LARGEST_PART = 128 * MIB

Get = Callable[[str, Mapping[str, str]], Response]
"""Requests an address with these headers, and adds any credentials."""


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
    task: str,
    on_progress: OnProgress,
    streams: int = 1,
    get: Get = request,
) -> None:
    """Downloads `url` to `destination`, or keeps what has arrived for the next call.

    Only a checksum can show that two parts belong together, so without one nothing resumes.
    `on_progress` is called in this thread, also while nothing arrives, and never goes backwards. It
    may raise to cancel the download.
    """
    sha256 = sha256.lower() if sha256 else None
    digest, shown = f"sha256:{sha256}" if sha256 else "", 0

    def report(done: int, total: int | None) -> None:
        nonlocal shown
        shown = max(shown, min(done, total or done))
        if shown or total is not None:
            on_progress(Progress(task, shown, total, digest=digest))

    with locked(destination.with_name(f"{destination.name}.lock")):
        if sha256 and _is_whole(destination, sha256, size):
            report(destination.stat().st_size, size)
            return
        with PartialFile(destination) as partial:
            journalled = journalled_bytes(destination) if sha256 else 0
            partial.recover(lambda: report(journalled, size))
            # What an earlier run left may be the damaged part, so it earns one try from the start.
            for _ in range(2 if partial.held else 1):
                _Transfer(url, get, partial, size, bool(sha256), streams).run(report)
                if (found := partial.sha256) == sha256 or sha256 is None:
                    partial.finish()
                    return
                partial.clear()
            raise ChecksumError(url, str(sha256), found)


def bytes_kept(destination: Path) -> int:
    """Returns how much of a download an earlier run left on disk."""
    with suppress(FileNotFoundError):
        return destination.stat().st_size
    return journalled_bytes(destination)


class ByteRange(NamedTuple):
    start: int
    end: int


class PartialFile:
    """A file that arrives in pieces in any order, with a journal that lets a later run resume.

    Each piece is written once, then entered in the journal with its CRC. Nothing is synced until
    the end: after a power cut, the CRCs show which pieces never reached the disk.

    Any thread may call `write` and `gaps`; one thread calls the rest, `recover` first.
    """

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self._lock = threading.Lock()
        self._held: list[ByteRange] = []
        """The ranges on disk, sorted, with adjacent ones merged."""
        self._hash, self._hashed = hashlib.sha256(), 0
        self._data_path, self._journal_path = _paths(destination)
        self._data_path.touch()
        self._data = self._data_path.open("r+b", buffering=0)
        self._journal = self._journal_path.open("ab", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        if not journalled_bytes(self._destination):
            self._data_path.unlink(missing_ok=True)
            self._journal_path.unlink(missing_ok=True)

    @property
    def held(self) -> int:
        with self._lock:
            return sum(end - start for start, end in self._held)

    def recover(self, tick: Callable[[], None]) -> None:
        """Takes over the pieces of an earlier run that are intact."""
        journal = bytearray(_HEADER)
        for index, (offset, length, crc) in enumerate(_entries(self._destination)):
            if index % _PIECES_BETWEEN_TICKS == 0:
                tick()
            if zlib.crc32(self._read(offset, length)) == crc:
                self._hold(ByteRange(offset, offset + length))
                journal += _ENTRY.pack(offset, length, crc)
        self._journal.truncate(0)
        self._journal.write(journal)

    def clear(self) -> None:
        with self._lock:
            self._journal.truncate(len(_HEADER))
            self._data.truncate(0)
            self._held = []
            self._hash, self._hashed = hashlib.sha256(), 0

    def gaps(self, within: ByteRange) -> list[ByteRange]:
        with self._lock:
            return list(self._gaps(within))

    def write(self, offset: int, data: bytes) -> None:
        """Leaves out what is held, so that bytes which have been hashed never change."""
        with self._lock:
            for gap in list(self._gaps(ByteRange(offset, offset + len(data)))):
                piece = rest = memoryview(data)[gap.start - offset : gap.end - offset]
                self._data.seek(gap.start)
                while rest:
                    rest = rest[self._data.write(rest) :]
                self._journal.write(_ENTRY.pack(gap.start, len(piece), zlib.crc32(piece)))
                self._hold(gap)

    def hash_more(self) -> bool:
        """Hashes more of the file's gapless start while it is cached. True if more is left."""
        with self._lock:
            unbroken = self._held[0].end if self._held and self._held[0].start == 0 else 0
        offsets = range(
            self._hashed, min(unbroken, self._hashed + _BYTES_BETWEEN_TICKS), _READ_BYTES
        )
        for offset in offsets:
            self._hash.update(self._read(offset, min(_READ_BYTES, offsets.stop - offset)))
        self._hashed = offsets.stop
        return self._hashed < unbroken

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def finish(self) -> None:
        self._data.truncate(self.held)
        os.fsync(self._data.fileno())
        self._close()
        self._data_path.replace(self._destination)
        self._journal_path.unlink()

    def _close(self) -> None:
        with self._lock:
            self._data.close()
            self._journal.close()

    def _read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._data.seek(offset)
            return self._data.read(length)

    def _gaps(self, within: ByteRange) -> Iterator[ByteRange]:
        position = within.start
        for start, end in (*self._held, ByteRange(within.end, within.end)):
            if position < min(start, within.end):
                yield ByteRange(position, min(start, within.end))
            position = max(position, end)

    def _hold(self, span: ByteRange) -> None:
        merged: list[ByteRange] = []
        for start, end in sorted([*self._held, span]):
            if merged and start <= merged[-1].end:
                merged[-1] = ByteRange(merged[-1].start, max(merged[-1].end, end))
            else:
                merged.append(ByteRange(start, end))
        self._held = merged


def journalled_bytes(destination: Path) -> int:
    return sum(length for _, length, _ in _entries(destination))


class ThreadGroup:
    """Runs network jobs in threads, so that the caller can report progress and leave at once.

    Leaving the `with` block cancels the jobs without joining them, since one may be blocked on a
    socket. Each ends at its next `pause`.
    """

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._started: list[threading.Thread] = []
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancelled.set()

    def start(self, job: Callable[[], None]) -> None:
        """Starts a job, which may start others."""
        thread = threading.Thread(target=self._run, args=(job,), daemon=True)
        self._started.append(thread)
        thread.start()

    def wait(self, tick: Callable[[], None]) -> None:
        """Calls `tick` in this thread until every job has ended, or one has failed."""
        ended = 0
        while ended < len(self._started):
            try:
                failure = self._outcomes.get(timeout=_TICK_SECONDS)
            except Empty:
                tick()
                continue
            if failure:
                raise failure
            ended += 1

    def pause(self, seconds: float = 0) -> None:
        """Sleeps in a job, and ends the job if the group is cancelled."""
        if self._cancelled.wait(seconds):
            raise _CancelledError

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)


class _CancelledError(Exception):
    """Ends a job whose group has been left."""


def split(size: int, streams: int) -> list[ByteRange]:
    """Splits a file into equal parts: one for each stream, within the limits on their size."""
    count = max(min(streams, size // _SMALLEST_PART), math.ceil(size / _LARGEST_PART))
    return [ByteRange(size * n // count, size * (n + 1) // count) for n in range(count)]


class _Transfer:
    """Fills a PartialFile's gaps. It starts with one stream, and adds more if ranges work."""

    def __init__(
        self,
        url: str,
        get: Get,
        partial: PartialFile,
        size: int | None,
        has_checksum: bool,
        streams: int,
    ) -> None:
        self._url, self._get, self._partial = url, get, partial
        self._size = self._total = size
        self._has_checksum = has_checksum
        self._whole = ByteRange(0, sys.maxsize if size is None else size)
        parts = split(size, streams) if size and has_checksum else [self._whole]
        self._parts = deque(parts)
        self._idle_streams = min(streams, len(parts)) - 1
        self._threads = ThreadGroup()

    def run(self, report: Callable[[int, int | None], None]) -> None:
        def tick() -> None:
            report(self._partial.held, self._total)
            while self._has_checksum and self._partial.hash_more():
                report(self._partial.held, self._total)

        with self._threads:
            self._threads.start(self._take_parts)
            self._threads.wait(tick)
        tick()

    def _take_parts(self) -> None:
        def progress() -> int:
            return self._partial.held if self._has_checksum else 0

        while True:
            try:
                part = self._parts.popleft()
            except IndexError:
                return
            with_retries(functools.partial(self._fill, part), progress, self._threads.pause)

    def _fill(self, part: ByteRange) -> None:
        if not self._has_checksum:
            self._partial.clear()
        while gaps := self._partial.gaps(part):
            self._threads.pause()
            try:
                response = self._get(self._url, self._range(gaps[0]))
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

    def _range(self, gap: ByteRange) -> dict[str, str]:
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
                self._threads.start(self._take_parts)
        if self._size is None:
            self._total = total
        elif total not in (None, self._size):
            raise self._wrong_size()
        for chunk in response.chunks():
            if offset + len(chunk) > self._whole.end:
                raise self._wrong_size()
            self._partial.write(offset, chunk)
            offset += len(chunk)
        return offset

    def _placement(self, response: Response) -> tuple[int, int | None]:
        """Returns where a range starts, and the size of the file that it is from."""
        header = response.headers.get("Content-Range", "")
        if found := re.fullmatch(r"bytes (\d{1,18})-\d+/(?:(\d{1,18})|\*)", header.strip()):
            return int(found[1]), int(found[2]) if found[2] else None
        raise NetworkError(self._url, "it sent a range without saying which")

    def _wrong_size(self) -> StokerError:
        return StokerError(
            f"{public(self._url)} does not have the {self._size:,} bytes that were announced. "
            "Try again later."
        )


def _paths(destination: Path) -> tuple[Path, Path]:
    name = destination.name
    return destination.with_name(f"{name}.partial"), destination.with_name(f"{name}.pieces")


def _entries(destination: Path) -> list[tuple[int, int, int]]:
    """Reads the journal's entries, except those that the data file is too short for."""
    data_path, journal_path = _paths(destination)
    try:
        size, journal = data_path.stat().st_size, journal_path.read_bytes()
    except FileNotFoundError:
        return []
    body = journal[len(_HEADER) :] if journal.startswith(_HEADER) else b""
    entries = _ENTRY.iter_unpack(body[: len(body) - len(body) % _ENTRY.size])
    return [e for e in entries if 0 < e[1] <= _LONGEST_PIECE and e[0] + e[1] <= size]


def _is_whole(path: Path, sha256: str, size: int | None) -> bool:
    if not path.is_file() or size not in (None, path.stat().st_size):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, hashlib.sha256).hexdigest() == sha256
