"""Unpacking an archive from the network, within bounds and only into its folder."""

import gzip
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from stoker.errors import EngineError
from stoker.facts.units import GIB, format_bytes
from stoker.files import require_space

MAX_BYTES = 16 * GIB
MAX_MEMBERS = 50_000
_MAX_LINK_BYTES = 4096
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


class _UnsafeError(Exception):
    pass


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    executable: bool
    open: Callable[[], IO[bytes] | None]
    link: str | None


def unpack(archive: Path, folder: Path) -> None:
    """`folder` must be new or empty.

    Links are made last and may only point downwards, so nothing is written or reached through
    one. tarfile's own filters are missing before Python 3.11.4, and zipfile drops links and modes.
    """
    members = _zip_members if archive.suffix == ".zip" else _tar_members
    links: dict[Path, Path] = {}
    total = 0
    try:
        for count, member in enumerate(members(archive), 1):
            total += member.size
            if count > MAX_MEMBERS or total > MAX_BYTES:
                raise _UnsafeError(f"it is over {MAX_MEMBERS} files or {format_bytes(MAX_BYTES)}")
            path = folder / _relative(member.name)
            if member.link is not None:
                links[path] = _relative(member.link)
            else:
                require_space(path.parent, member.size, f"Unpacking {archive.name}")
                _write(member, path)
    except (_UnsafeError, *_DAMAGE) as error:
        raise EngineError(
            f"{archive.name} cannot be unpacked: {error}. Try another release."
        ) from error
    for path, target in links.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)


def _relative(name: str) -> Path:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name or not path.parts:
        raise _UnsafeError(f"{name!r} leads out of its folder")
    return Path(*path.parts)


def _write(member: _Member, path: Path) -> None:
    source = member.open()
    assert source is not None
    with source, path.open("wb") as file:
        shutil.copyfileobj(source, file, 2**20)
    path.chmod(0o755 if member.executable else 0o644)


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as tar:
        for info in tar:
            if info.isdir():
                continue
            if not (info.isfile() or info.issym()):
                raise _UnsafeError(f"{info.name!r} is neither a file nor a symbolic link")
            link = info.linkname if info.issym() else None
            executable = bool(info.mode & stat.S_IXUSR)
            yield _Member(info.name, info.size, executable, partial(tar.extractfile, info), link)


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zip_file:
        for info in zip_file.infolist():
            if info.is_dir():
                continue
            mode, link = info.external_attr >> 16, None
            if stat.S_ISLNK(mode):
                with zip_file.open(info) as file:
                    link = file.read(_MAX_LINK_BYTES).decode(errors="replace")
            executable = bool(mode & stat.S_IXUSR)
            yield _Member(
                info.filename, info.file_size, executable, partial(zip_file.open, info), link
            )
