"""Parses a GGUF header that may lie about any length, and says what is wrong with a bad file."""

import io
import math
import re
import stat
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from stoker.errors import InputError
from stoker.units import MIB, format_bytes

MAX_HEADER_BYTES = 256 * MIB
MAX_DECODED_BYTES = 16 * MIB
MAX_DECODED_VALUES = 2**20
MAX_SKIPPED_STRINGS = 2**22
_WINDOW_BYTES = MIB
_LENGTH = struct.Struct("<Q")

_HEAD_BYTES = 512
_AGAIN = "Download it again."
_NEWER = "Get a current GGUF of the model, or import its safetensors."

# Matched against the first bytes; each text completes "FILE ...".
_LOOKALIKES = (
    (rb"\Z", f"is empty. {_AGAIN}"),
    (rb"(G|GG|GGU|GGUF.{0,3})\Z", f"is truncated: it ends inside its header. {_AGAIN}"),
    (rb"GGUF\x01\0\0\0", f"is GGUF version 1, which llama.cpp no longer reads. {_NEWER}"),
    (
        rb"GGUF\0\0\0[^\0]",
        "is a big-endian GGUF, made for IBM Z. Get the little-endian file of the model.",
    ),
    (rb"GGUF[^\0]\0\0\0", "has a GGUF version newer than 3. Upgrade stoker."),
    (rb"GGUF", f"is damaged: its GGUF version is not a known one. {_AGAIN}"),
    (rb"lmgg|fmgg|tjgg|algg", f"is in the old GGML format, which GGUF replaced. {_NEWER}"),
    (
        rb".{4}\0{4}\{",
        "holds safetensors, not GGUF. Run `stoker import FOLDER NAME` on the folder that has "
        "the .safetensors files and config.json.",
    ),
    (
        rb"PK\x03\x04|\x80[\x02-\x05]",
        "is a zip archive or a PyTorch checkpoint, not GGUF. Unpack it, or get a GGUF or "
        "safetensors of the model.",
    ),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ", "is a compressed archive, not GGUF. Unpack it first."),
    (rb"\0{16}", f"starts with zeros, as an unfinished download does. {_AGAIN}"),
)
_TEXT_LOOKALIKES = (
    (
        rb"version https://(git-lfs|hawser)",
        "is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository, or "
        "use `stoker pull`.",
    ),
    (
        rb"<[!?a-z]",
        "is an HTML page, not a model. Download the file itself (on Hugging Face, the link with "
        "/resolve/ in place of /blob/), or use `stoker pull`.",
    ),
    (rb"\{\s*\"", f"is JSON, not a model; it may be a server's error message. {_AGAIN}"),
)

ModelKind = Literal["generation", "embedding", "rerank"]
Scalar = str | int | float | bool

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


class TensorType(NamedTuple):
    name: str
    block_elements: int
    block_bytes: int


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    9: TensorType("Q8_1", 32, 36),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    15: TensorType("Q8_K", 256, 292),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}


@dataclass(frozen=True)
class ModelFacts:
    """What the GGUF headers say. A number that they lack is 0."""

    architecture: str
    kind: ModelKind
    context_length: int
    parameters: int
    quantization: str
    chat_template: str | None
    hparams: Mapping[str, Scalar | tuple[Scalar, ...]]
    """The keys under the architecture's prefix, without it: `attention.head_count_kv`."""
    tensors: Mapping[str, int] = field(default_factory=dict)
    """Each tensor's bytes, by name."""
    tensor_types: Mapping[str, str] = field(default_factory=dict)
    """Each tensor's type, such as `Q4_K`, by name."""
    vocabulary: int = 0
    merges: int = 0
    """The pairs of a BPE tokenizer."""
    has_tool_template: bool = False
    """The engine renders a chat that has tools with a second template."""

    @property
    def has_mtp_head(self) -> bool:
        """Whether the file holds the head's tensors, not only the key that announces them."""
        return any(".nextn." in name for name in self.tensors)


@dataclass(frozen=True)
class Skipped:
    """Stands in for a long array (`length` items) or a long string (`length` bytes)."""

    length: int
    position: int = field(default=0, compare=False)
    """Where in the file the value's type is."""
    holds_strings: bool = field(default=False, compare=False)


Value = Scalar | tuple[Scalar, ...] | Skipped


@dataclass(frozen=True, slots=True)
class TensorInfo:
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
        """The size in bytes, or None for a type newer than stoker's table."""
        layout = TENSOR_TYPES.get(self.type)
        return self.elements // layout.block_elements * layout.block_bytes if layout else None


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Value]
    tensors: tuple[TensorInfo, ...]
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
            return parse_header(file, size, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def parse_header(file: BinaryIO, size: int, name: str) -> Header:
    """Works like `read_header` on an open file of `size` bytes, which errors call `name`."""
    head = file.read(_HEAD_BYTES)
    if not head.startswith(_SIGNATURES):
        raise InputError(f"{name} {_describe_lookalike(head)}")
    try:
        header = _parse(_Cursor(file, size))
    except TruncatedError:
        raise InputError(f"{name} is truncated: it ends inside its header. {_AGAIN}") from None
    except MalformedError as error:
        raise InputError(f"{name} is damaged: its header {error}. {_AGAIN}") from None
    ends = (header.data_offset + t.offset + (t.size or 0) for t in header.tensors)
    if size < (needed := max(ends, default=0)):
        raise InputError(
            f"{name} is truncated: it has {size:,} bytes, and its tensors need {needed:,}. {_AGAIN}"
        )
    return header


def read_skipped(path: Path, skipped: Skipped) -> str | tuple[Scalar, ...]:
    """Reads a value that `read_header` skipped. The limits apply to each such value afresh."""
    try:
        with path.open("rb") as file:
            cursor = _Cursor(file, _regular_size(path))
            cursor.skip(skipped.position)
            if cursor.uint32() == _STRING:
                return cursor.text(cursor.uint64())
            return _items(cursor, cursor.uint32(), cursor.uint64())
    except (OSError, TruncatedError, MalformedError) as error:
        raise InputError(f"Cannot read all of {path}'s header. Ask for less of it.") from error


def encoded_metadata(path: Path) -> dict[str, bytes]:
    """Returns the raw bytes of each key and value, for a file that `read_header` accepts."""
    with path.open("rb") as file:
        return _encoded_pairs(file, path.stat().st_size)


def without_tensors(start: bytes) -> bytes:
    """Returns a GGUF with only the metadata of the one whose valid header is in `start`."""
    pairs = _encoded_pairs(io.BytesIO(start), len(start))
    kept = [pair for key, pair in pairs.items() if not key.startswith("split.")]
    data = _SIGNATURES[-1] + struct.pack("<QQ", 0, len(kept)) + b"".join(kept)
    return data + bytes(-len(data) % _DEFAULT_ALIGNMENT)


def _describe_lookalike(head: bytes) -> str:
    """Says what a file that is not a readable GGUF really is, from its first bytes."""
    for pattern, description in _LOOKALIKES:
        if re.match(pattern, head, re.DOTALL):
            return description
    # Text shows through any byte order mark, and through UTF-16 once the zeros are gone.
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").lstrip().lower()
    for pattern, description in _TEXT_LOOKALIKES:
        if re.match(pattern, text):
            return description
    return "is not a GGUF file: it does not start with GGUF. Check the path, or download it again."


class TruncatedError(Exception):
    """The file ends inside its header."""


class MalformedError(Exception):
    """The header is invalid. The message completes the words "its header"."""


class _Cursor:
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

    def text(self, length: int) -> str:
        """Reads a string, which was counted as a value when its length was read."""
        return self.read(length, values=0).decode(errors="replace")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.read(count * struct.calcsize(f"<{code}"), count)
        return struct.unpack(f"<{count}{code}", data)

    def uint32(self) -> int:
        return int.from_bytes(self.read(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def skip_strings(self, count: int) -> None:
        """Skips a vocabulary. This loop is most of a header's time, so it checks no bounds."""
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


def _regular_size(path: Path) -> int:
    """Returns a regular file's size without opening it, since opening a pipe would block."""
    status = path.stat()
    if stat.S_ISREG(status.st_mode):
        return status.st_size
    kinds = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}
    kind = kinds.get(stat.S_IFMT(status.st_mode), "a device")
    raise InputError(f"{path} is {kind}, not a GGUF file. Give the path of the file itself.")


def _parse(cursor: _Cursor) -> Header:
    cursor.skip(len(_SIGNATURES[0]))
    tensor_count = _count(cursor.uint64(), MAX_TENSORS, "tensors")
    key_count = _count(cursor.uint64(), MAX_KEYS, "keys")
    metadata = {_name(cursor): _value(cursor) for _ in range(key_count)}
    tensors = tuple(_tensor(cursor) for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise MalformedError("gives an alignment that is not a power of two")
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment)


def _encoded_pairs(file: BinaryIO, size: int) -> dict[str, bytes]:
    cursor = _Cursor(file, size)
    cursor.skip(len(_SIGNATURES[0]) + 8)
    spans = {}
    for _ in range(cursor.uint64()):
        start, key = cursor.position, _name(cursor)
        _value(cursor)
        spans[key] = slice(start, cursor.position)
    file.seek(0)
    data = file.read(cursor.position)
    return {key: data[span] for key, span in spans.items()}


def _count(count: int, limit: int, things: str) -> int:
    if count > limit:
        raise MalformedError(f"claims {count:,} {things}, over the limit of {limit:,}")
    return count


def _name(cursor: _Cursor) -> str:
    return cursor.text(_count(cursor.uint64(), _MAX_NAME_BYTES, "bytes for a name"))


def _value(cursor: _Cursor) -> Value:
    position, kind = cursor.position, cursor.uint32()
    if kind == _ARRAY:
        return _array(cursor, position, cursor.uint32(), cursor.uint64())
    if kind != _STRING:
        number: Scalar = cursor.numbers(_number_code(kind), 1)[0]
        return number
    length = cursor.uint64()
    if length <= LONGEST_KEPT_STRING:
        return cursor.text(length)
    cursor.skip(length)
    return Skipped(length, position)


def _array(cursor: _Cursor, position: int, kind: int, length: int) -> Value:
    if length <= LONGEST_KEPT_ARRAY:
        return _items(cursor, kind, length)
    if kind == _STRING:
        cursor.skip_strings(length)
    else:
        cursor.skip(length * struct.calcsize(f"<{_number_code(kind)}"))
    return Skipped(length, position, kind == _STRING)


def _items(cursor: _Cursor, kind: int, length: int) -> tuple[Scalar, ...]:
    if kind == _STRING:
        return tuple(cursor.text(cursor.uint64()) for _ in range(length))
    return cursor.numbers(_number_code(kind), length)


def _number_code(kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise MalformedError(f"has a value of type {kind}, which llama.cpp does not read")
    return _NUMBER_CODES[kind]


def _tensor(cursor: _Cursor) -> TensorInfo:
    name = _name(cursor)
    dimensions = _count(cursor.uint32(), _MAX_DIMENSIONS, "dimensions for a tensor")
    return TensorInfo(name, cursor.numbers("Q", dimensions), cursor.uint32(), cursor.uint64())
