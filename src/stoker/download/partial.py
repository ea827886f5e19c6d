"""A file that arrives in pieces, in any order, and the journal that lets a later run go on.

Each piece is written once, and then noted in the journal with its CRC. Nothing is synced until
the end: after a power cut the CRCs show which of the noted pieces never reached the disk.
"""

import hashlib
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from stoker.facts.units import MIB

_HEADER = b"stoker pieces 1\n"
_ENTRY = struct.Struct("<QII")
"""A piece's offset, length and CRC-32."""
_LONGEST_PIECE = 16 * MIB
_READ_BYTES = MIB
_BYTES_BETWEEN_TICKS = 64 * MIB
_PIECES_BETWEEN_TICKS = 256


class Span(NamedTuple):
    start: int
    end: int


def bytes_noted(destination: Path) -> int:
    return sum(length for _, length, _ in _entries(destination))


class Partial:
    """Any thread may call `write` and `gaps`; one thread calls the rest, `recover` first."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self._lock = threading.Lock()
        self._held: list[Span] = []
        """In order, and none touches another."""
        self._hash, self._hashed = hashlib.sha256(), 0
        self._data_path, self._journal_path = _paths(destination)
        self._data_path.touch()
        self._data = self._data_path.open("r+b", buffering=0)
        self._journal = self._journal_path.open("ab", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        if not bytes_noted(self._destination):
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
                self._hold(Span(offset, offset + length))
                journal += _ENTRY.pack(offset, length, crc)
        self._journal.truncate(0)
        self._journal.write(journal)

    def clear(self) -> None:
        with self._lock:
            self._journal.truncate(len(_HEADER))
            self._data.truncate(0)
            self._held = []
            self._hash, self._hashed = hashlib.sha256(), 0

    def gaps(self, within: Span) -> list[Span]:
        with self._lock:
            return list(self._gaps(within))

    def write(self, offset: int, data: bytes) -> None:
        """Leaves out what is held, so that bytes which have been hashed never change."""
        with self._lock:
            for gap in list(self._gaps(Span(offset, offset + len(data)))):
                piece = rest = memoryview(data)[gap.start - offset : gap.end - offset]
                self._data.seek(gap.start)
                while rest:
                    rest = rest[self._data.write(rest) :]
                self._journal.write(_ENTRY.pack(gap.start, len(piece), zlib.crc32(piece)))
                self._hold(gap)

    def hash_more(self) -> bool:
        """Hashes some of the unbroken start, while it is still cached. True if more is left."""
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

    def _gaps(self, within: Span) -> Iterator[Span]:
        position = within.start
        for start, end in (*self._held, Span(within.end, within.end)):
            if position < min(start, within.end):
                yield Span(position, min(start, within.end))
            position = max(position, end)

    def _hold(self, span: Span) -> None:
        merged: list[Span] = []
        for start, end in sorted([*self._held, span]):
            if merged and start <= merged[-1].end:
                merged[-1] = Span(merged[-1].start, max(merged[-1].end, end))
            else:
                merged.append(Span(start, end))
        self._held = merged


def _paths(destination: Path) -> tuple[Path, Path]:
    name = destination.name
    return destination.with_name(f"{name}.partial"), destination.with_name(f"{name}.pieces")


def _entries(destination: Path) -> list[tuple[int, int, int]]:
    """None from a journal of another format, and none that the data file is too short for."""
    data_path, journal_path = _paths(destination)
    try:
        size, journal = data_path.stat().st_size, journal_path.read_bytes()
    except FileNotFoundError:
        return []
    body = journal[len(_HEADER) :] if journal.startswith(_HEADER) else b""
    entries = _ENTRY.iter_unpack(body[: len(body) - len(body) % _ENTRY.size])
    return [e for e in entries if 0 < e[1] <= _LONGEST_PIECE and e[0] + e[1] <= size]
