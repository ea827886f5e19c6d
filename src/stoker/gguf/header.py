import math
import stat
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stoker.errors import InputError
from stoker.facts.model import Scalar
from stoker.facts.units import MIB
from stoker.gguf.cursor import Cursor, MalformedError, TruncatedError
from stoker.gguf.lookalikes import HEAD_BYTES, describe_lookalike
from stoker.gguf.tables import TENSOR_TYPES

MAX_KEYS = 2**16
MAX_TENSORS = 2**16
LONGEST_KEPT_ARRAY = 4096
LONGEST_KEPT_STRING = MIB
_MAX_NAME_BYTES = 2**16
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32
_SIGNATURES = (b"GGUF\x02\0\0\0", b"GGUF\x03\0\0\0")
_STRING, _ARRAY = 8, 9
_NUMBER_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Skipped:
    """In place of a long array (`length` items) or a long string (`length` bytes)."""

    length: int
    position: int = field(default=0, compare=False)
    """Where in the file the value's type is."""
    holds_strings: bool = field(default=False, compare=False)


Value = Scalar | tuple[Scalar, ...] | Skipped


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """In ggml's order: the length of a row comes first."""
    type: int
    offset: int
    """From the start of the tensor data."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int | None:
        """In bytes; None for a type newer than stoker's table."""
        layout = TENSOR_TYPES.get(self.type)
        return self.elements // layout.block_elements * layout.block_bytes if layout else None


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Value]
    tensors: tuple[Tensor, ...]
    data_offset: int

    def text(self, key: str) -> str:
        value = self.metadata.get(key)
        return value if isinstance(value, str) else ""

    def integer(self, key: str, default: int = 0) -> int:
        value = self.metadata.get(key)
        return value if isinstance(value, int) else default


def read_header(path: Path) -> Header:
    """Raises InputError, naming the fault, unless `path` is a whole GGUF file."""
    try:
        size = _regular_size(path)
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
            if not head.startswith(_SIGNATURES):
                raise InputError(f"{path} {describe_lookalike(head)}")
            header = _parse(Cursor(file, size))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except TruncatedError:
        raise InputError(
            f"{path} is truncated: it ends inside its header. Download it again."
        ) from None
    except MalformedError as error:
        raise InputError(f"{path} is damaged: its header {error}. Download it again.") from None
    ends = (header.data_offset + t.offset + (t.size or 0) for t in header.tensors)
    if size < (needed := max(ends, default=0)):
        raise InputError(
            f"{path} is truncated: it has {size:,} bytes, and its tensors need {needed:,}. "
            "Download it again."
        )
    return header


def encoded_metadata(path: Path) -> dict[str, bytes]:
    """Each key with its value as the file has them, for a file that `read_header` accepts."""
    with path.open("rb") as file:
        cursor = Cursor(file, path.stat().st_size)
        cursor.skip(len(_SIGNATURES[0]) + 8)
        spans = {}
        for _ in range(cursor.uint64()):
            start, key = cursor.position, _name(cursor)
            _value(cursor)
            spans[key] = slice(start, cursor.position)
        file.seek(0)
        data = file.read(cursor.position)
    return {key: data[span] for key, span in spans.items()}


def _regular_size(path: Path) -> int:
    """Asked before opening, since opening a pipe waits for a writer."""
    status = path.stat()
    if stat.S_ISREG(status.st_mode):
        return status.st_size
    kinds = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}
    kind = kinds.get(stat.S_IFMT(status.st_mode), "a device")
    raise InputError(f"{path} is {kind}, not a GGUF file. Give the path of the file itself.")


def _parse(cursor: Cursor) -> Header:
    cursor.skip(len(_SIGNATURES[0]))
    tensor_count = _count(cursor.uint64(), MAX_TENSORS, "tensors")
    key_count = _count(cursor.uint64(), MAX_KEYS, "keys")
    metadata = {_name(cursor): _value(cursor) for _ in range(key_count)}
    tensors = tuple(_tensor(cursor) for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise MalformedError("gives an alignment that is not a power of two")
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment)


def _count(count: int, limit: int, things: str) -> int:
    if count > limit:
        raise MalformedError(f"claims {count:,} {things}, over the limit of {limit:,}")
    return count


def _name(cursor: Cursor) -> str:
    length = _count(cursor.uint64(), _MAX_NAME_BYTES, "bytes for a name")
    return cursor.read(length).decode(errors="replace")


def read_skipped(path: Path, skipped: Skipped) -> str | tuple[Scalar, ...]:
    """What `read_header` passed over. The limits apply to each such value afresh."""
    try:
        with path.open("rb") as file:
            cursor = Cursor(file, _regular_size(path))
            cursor.skip(skipped.position)
            if cursor.uint32() == _STRING:
                return cursor.read(cursor.uint64()).decode(errors="replace")
            kind, length = cursor.uint32(), cursor.uint64()
            if kind != _STRING:
                return cursor.numbers(_number_code(kind), length)
            strings = (cursor.read(cursor.uint64(), values=0) for _ in range(length))
            return tuple(string.decode(errors="replace") for string in strings)
    except (OSError, TruncatedError, MalformedError) as error:
        raise InputError(f"Cannot read all of {path}'s header. Ask for less of it.") from error


def _value(cursor: Cursor) -> Value:
    position, kind = cursor.position, cursor.uint32()
    if kind == _ARRAY:
        return _array(cursor, position, cursor.uint32(), cursor.uint64())
    if kind != _STRING:
        number: Scalar = cursor.numbers(_number_code(kind), 1)[0]
        return number
    length = cursor.uint64()
    if length <= LONGEST_KEPT_STRING:
        return cursor.read(length).decode(errors="replace")
    cursor.skip(length)
    return Skipped(length, position)


def _array(cursor: Cursor, position: int, kind: int, length: int) -> Value:
    if kind == _STRING:
        if length <= LONGEST_KEPT_ARRAY:
            strings = (cursor.read(cursor.uint64()) for _ in range(length))
            return tuple(string.decode(errors="replace") for string in strings)
        cursor.skip_strings(length)
    else:
        code = _number_code(kind)
        if length <= LONGEST_KEPT_ARRAY:
            return cursor.numbers(code, length)
        cursor.skip(length * struct.calcsize(f"<{code}"))
    return Skipped(length, position, kind == _STRING)


def _number_code(kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise MalformedError(f"has a value of type {kind}, which llama.cpp does not read")
    return _NUMBER_CODES[kind]


def _tensor(cursor: Cursor) -> Tensor:
    name = _name(cursor)
    dimensions = _count(cursor.uint32(), _MAX_DIMENSIONS, "dimensions for a tensor")
    return Tensor(name, cursor.numbers("Q", dimensions), cursor.uint32(), cursor.uint64())
