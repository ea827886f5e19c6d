"""Reading forwards through a header that may lie about any length."""

import struct
from typing import Any, BinaryIO

from stoker.facts.units import MIB, format_bytes

MAX_HEADER_BYTES = 256 * MIB
MAX_DECODED_BYTES = 16 * MIB
MAX_DECODED_VALUES = 2**20
MAX_SKIPPED_STRINGS = 2**22
_WINDOW_BYTES = MIB
_LENGTH = struct.Struct("<Q")


class TruncatedError(Exception):
    pass


class MalformedError(Exception):
    """The text completes "its header ..."."""


class Cursor:
    """Charges every read to a budget, so that no input costs more than the limits above."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.position = 0
        self._file = file
        self._size = size
        self._decoded_bytes = 0
        self._decoded_values = 0
        self._skipped_strings = 0

    def skip(self, length: int) -> None:
        self.position += length
        if self.position > self._size and length <= MAX_HEADER_BYTES:
            raise TruncatedError
        if self.position > MAX_HEADER_BYTES:
            raise MalformedError(f"is over the limit of {format_bytes(MAX_HEADER_BYTES)}")
        self._file.seek(self.position)

    def read(self, length: int, values: int = 1) -> bytes:
        self._decoded_bytes += length
        self._decoded_values += values
        if self._decoded_bytes > MAX_DECODED_BYTES or self._decoded_values > MAX_DECODED_VALUES:
            raise MalformedError(
                f"is over the limit of {format_bytes(MAX_DECODED_BYTES)} or "
                f"{MAX_DECODED_VALUES:,} values outside the vocabulary"
            )
        data = self._file.read(length)
        if len(data) < length:
            raise TruncatedError
        self.position += length
        return data

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.read(count * struct.calcsize(f"<{code}"), count)
        return struct.unpack(f"<{count}{code}", data)

    def uint32(self) -> int:
        return int.from_bytes(self.read(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def skip_strings(self, count: int) -> None:
        """Nearly all of a header's time is this loop, so it has no bounds check of its own."""
        self._skipped_strings += count
        if self._skipped_strings > MAX_SKIPPED_STRINGS:
            raise MalformedError(f"is over the limit of {MAX_SKIPPED_STRINGS:,} strings")
        length_at = _LENGTH.unpack_from
        while count:
            window = self._file.read(min(_WINDOW_BYTES, 64 * count))
            if len(window) < _LENGTH.size:
                raise TruncatedError
            offset = done = 0
            try:
                for done in range(count):  # noqa: B007
                    offset += 8 + length_at(window, offset)[0]
                done = count
            except (struct.error, OverflowError):
                pass  # The next length lies beyond the window.
            count -= done
            self.skip(offset)
