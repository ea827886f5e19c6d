"""Reads users' text files, stores stoker's own records atomically, and locks files."""

import json
import os
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.errors import InputError, StokerError
from stoker.units import format_bytes

Record = TypeVar("Record")

MAX_TEXT_BYTES = 64 * 2**20


def decode_text(data: bytes, source: str, *, errors: str = "strict") -> str:
    """Decodes UTF-8, -16 or -32, without the byte order mark and with LF line endings.

    `source` names the text in an error, and `errors` is as for `bytes.decode`.
    """
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{source} is not text in {error.encoding.upper()}: line {line} has the byte "
            f"0x{error.object[error.start]:02X}. Save it as UTF-8 and try again."
        ) from None
    if "\0" in text:
        raise InputError(f"{source} is not text. Save it as UTF-8 and try again.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {format_bytes(limit)}. Check the path.")
    return decode_text(data, str(path))


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read. Readers never see a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    temporary = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class NewerFormatError(StokerError):
    """The record was written by a later version of stoker."""


class _Versioned(msgspec.Struct):
    format: int


def save_record(path: Path, record: object, version: int) -> None:
    """Stores a dataclass as JSON, with its format's version under the key `format`."""
    document = {"format": version, **msgspec.to_builtins(record)}
    write_atomically(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def load_record(path: Path, kind: type[Record], version: int) -> Record | None:
    """Reads what `save_record` stored. Returns None if the file does not exist."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        text = data.decode("utf-8-sig")
        stored = msgspec.json.decode(text, type=_Versioned).format
        if stored > version:
            raise NewerFormatError(
                f"{path} has format {stored}, and this stoker reads up to {version}. "
                "Upgrade stoker."
            )
        return msgspec.json.decode(text, type=kind)
    except (UnicodeDecodeError, msgspec.DecodeError, RecursionError) as error:
        cause = error if isinstance(error, msgspec.DecodeError) else "it is not JSON in UTF-8"
        raise StokerError(f"{path} is damaged ({cause}). Restore or delete it.") from error


def load_renewable(path: Path, kind: type[Record], version: int) -> Record | None:
    """Works like `load_record`, but returns None for a damaged record too."""
    try:
        return load_record(path, kind, version)
    except NewerFormatError:
        raise
    except StokerError:
        return None


def locked(path: Path, *, timeout: float | None = None) -> AbstractContextManager[object]:
    """Takes a lock between processes at once, as `open` opens a file, for a `with` to release.

    Raises TimeoutError if another process still holds it after `timeout` seconds. The system
    releases the lock of a process that dies.
    """
    from filelock import FileLock  # Imported here because it is slow to import.

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, mode=0o600).acquire(timeout)


def require_space(folder: Path, needed: int, purpose: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StokerError(
            f"{purpose} needs {format_bytes(needed)} in {folder}, which has {format_bytes(free)} "
            "free. Free some space, or set STOKER_HOME to a folder on a larger disk."
        )
