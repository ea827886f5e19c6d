"""Reading logs of any size and encoding, a block at a time."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import IO, cast

from stoker.diagnose.reading import read_numbered
from stoker.diagnose.run import Run
from stoker.errors import InputError
from stoker.files import likely_encodings

STANDARD_INPUT = "-"
_BLOCK = 2**18
_LONGEST_LINE = 2**20
_GZIP = b"\x1f\x8b"


def read_log(path: str) -> list[Run]:
    name = "stdin" if path == STANDARD_INPUT else path
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else Path(path).open("rb") as file:
            is_packed = cast(io.BufferedReader, file).peek(2).startswith(_GZIP)
            return read_numbered(_lines(gzip.GzipFile(fileobj=file) if is_packed else file), name)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {reason}. Name a log file.") from error


def _lines(file: IO[bytes] | gzip.GzipFile) -> Iterator[tuple[int, str]]:
    """To bound memory, a long line is parted at carriage returns, or else loses its middle."""
    block = file.read(_BLOCK)
    decoder = codecs.getincrementaldecoder(likely_encodings(block)[0])(errors="replace")
    number, rest = 1, ""
    while block:
        # Zeros are left by a crash, and by PowerShell when it appends UTF-16 to a file in UTF-8.
        *lines, rest = (rest + decoder.decode(block).replace("\0", "")).split("\n")
        yield from enumerate(lines, number)
        number += len(lines)
        *parts, rest = rest.split("\r")
        yield from zip(repeat(number), parts)
        if len(rest) > 2 * _LONGEST_LINE:
            rest = rest[:_LONGEST_LINE] + rest[-_BLOCK:]
        block = file.read(_BLOCK)
    yield number, rest
