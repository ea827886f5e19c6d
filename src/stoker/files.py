"""Handles files safely: text from users, stoker's own records, locks, signatures and clones."""

import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.errors import InputError, StokerError
from stoker.units import format_bytes

Record = TypeVar("Record")

MAX_TEXT_BYTES = 64 * 2**20
_LINUX_FICLONE = 0x40049409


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


def identity_of(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()


def storable(path: Path) -> str:
    """Returns the path as text for JSON, which cannot hold a file name that is not Unicode."""
    return str(path).encode(errors="replace").decode()


def file_signature(path: Path) -> str:
    """Returns a text that changes when the file does, without reading the file."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def file_size(path: Path) -> int | None:
    """Returns None unless it is a regular file, so that nobody blocks on opening a pipe."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def clone(original: Path, target: Path) -> bool:
    """Tries a copy-on-write clone, which Btrfs, XFS, ZFS and APFS support."""
    if sys.platform == "linux":
        import fcntl

        with original.open("rb") as source, target.open("xb") as twin, suppress(OSError):
            fcntl.ioctl(twin, _LINUX_FICLONE, source.fileno())
            os.fsync(twin.fileno())
            return True
        target.unlink()
    elif sys.platform == "darwin":
        import ctypes

        return not ctypes.CDLL(None).clonefile(bytes(original.resolve()), bytes(target), 0)
    return False
