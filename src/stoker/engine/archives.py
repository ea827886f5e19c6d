"""Unpacks an archive from the network, within bounds and only into its folder."""

import gzip
import io
import math
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from stoker.errors import EngineError
from stoker.files import require_space
from stoker.units import GIB, MIB, format_bytes

MAX_BYTES = 16 * GIB
MAX_MEMBERS = 20_000
MAX_EXPANSION = 50
"""The most that an archive may grow, as a factor. Source code grows about five times."""
_ALWAYS_ALLOWED_BYTES = 64 * MIB
_MAX_TAR_HEADER_BYTES = 32 * 1024
_MAX_ZIP_INDEX_BYTES = 4 * MIB
_MAX_PATH_PARTS = 64
_MAX_LINK_BYTES = 4096
# zipfile expands the other kinds without a bound.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError),
    *(ValueError, OverflowError, RuntimeError),  # For an impossible name or size, or a password.
)


class _UnsafeError(Exception):
    pass


@dataclass(frozen=True)
class _Member:
    name: str
    end: int
    """The unpacked bytes of the archive up to the end of this member."""
    open: Callable[[], IO[bytes] | None] | None = None
    """None for a folder or a link."""
    executable: bool = False
    link: str | None = None


class _BoundedReader(io.BufferedReader):
    """Bounds reads, as tarfile and zipfile read into memory as much as a header claims."""

    _limit = _left = math.inf

    def allow(self, limit: float) -> None:
        self._limit = self._left = limit

    def read(self, size: int | None = -1, /) -> bytes:
        self._left -= max(size or 0, 0)
        if self._left < 0:
            raise _UnsafeError(f"a header is over the limit of {format_bytes(self._limit)}")
        return super().read(size)


def unpack(archive: Path, folder: Path) -> None:
    """Unpacks into a new or empty folder. Nothing is written unless the size is within the limits.

    Links are made last and may only point downwards, so nothing is written or reached through one.
    tarfile's own filters are missing before Python 3.11.4, and zipfile drops links and modes.
    """
    read = _zip_members if archive.suffix in (".zip", ".whl") else _tar_members
    try:
        with ExitStack() as opened:
            members = list(_within_limits(read(archive, opened), archive.stat().st_size))
            require_space(folder, members[-1].end if members else 0, f"Unpacking {archive.name}")
            for member in sorted(members, key=lambda member: member.link is not None):
                _write(member, folder)
    except (_UnsafeError, *_DAMAGE) as error:
        raise EngineError(
            f"{archive.name} cannot be unpacked: {error}. Try another release."
        ) from error
    except OSError as error:
        raise EngineError(
            f"{archive.name} cannot be unpacked: {error.strerror or error}. Check the disk, or try "
            "another release."
        ) from error


def _within_limits(members: Iterator[_Member], packed_bytes: int) -> Iterator[_Member]:
    most = min(max(MAX_EXPANSION * packed_bytes, _ALWAYS_ALLOWED_BYTES), MAX_BYTES)
    for count, member in enumerate(members, 1):
        if count > MAX_MEMBERS:
            raise _UnsafeError(f"it is over the limit of {MAX_MEMBERS:,} files and folders")
        if member.end > most:
            raise _UnsafeError(f"it is over the limit of {format_bytes(most)} once unpacked")
        if member.open or member.link is not None:
            yield member


def _relative(name: str) -> Path:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name or not path.parts:
        raise _UnsafeError(f"{name[:200]!r} leads out of its folder")
    if len(path.parts) > _MAX_PATH_PARTS:
        raise _UnsafeError(f"{name[:200]!r} is over the limit of {_MAX_PATH_PARTS} folders deep")
    return Path(*path.parts)


def _write(member: _Member, folder: Path) -> None:
    path = folder / _relative(member.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if member.link is not None:
        path.symlink_to(_relative(member.link))
    elif member.open and (source := member.open()):
        with source, path.open("wb") as file:
            shutil.copyfileobj(source, file, MIB)
        path.chmod(0o755 if member.executable else 0o644)


def _tar_members(archive: Path, opened: ExitStack) -> Iterator[_Member]:
    file = opened.enter_context(_BoundedReader(gzip.GzipFile(archive)))
    file.allow(_MAX_TAR_HEADER_BYTES)
    tar = opened.enter_context(tarfile.TarFile(fileobj=file))
    for info in tar:
        end = info.offset_data + info.size
        if info.isdir() or info.issym():
            yield _Member(info.name, end, link=info.linkname if info.issym() else None)
        elif info.isfile() and info.size >= 0 and not info.sparse:
            executable = bool(info.mode & stat.S_IXUSR)
            yield _Member(info.name, end, partial(tar.extractfile, info), executable)
        else:
            raise _UnsafeError(f"{info.name[:200]!r} is neither a plain file nor a symbolic link")
        file.allow(_MAX_TAR_HEADER_BYTES)
    file.allow(math.inf)


def _zip_members(archive: Path, opened: ExitStack) -> Iterator[_Member]:
    file = opened.enter_context(_BoundedReader(io.FileIO(archive)))
    file.allow(_MAX_ZIP_INDEX_BYTES)
    zip_file = opened.enter_context(zipfile.ZipFile(file))
    file.allow(math.inf)
    end = 0
    for info in zip_file.infolist():
        mode, end = info.external_attr >> 16, end + info.file_size
        if info.compress_type not in _ZIP_METHODS:
            raise _UnsafeError(f"{info.filename[:200]!r} is compressed in an unusual way")
        if info.filename.endswith("/"):
            yield _Member(info.filename, end)
        elif stat.S_ISLNK(mode):
            with zip_file.open(info) as source:
                link = source.read(_MAX_LINK_BYTES).decode(errors="replace")
            yield _Member(info.filename, end, link=link)
        else:
            executable = bool(mode & stat.S_IXUSR)
            yield _Member(info.filename, end, partial(zip_file.open, info), executable)
