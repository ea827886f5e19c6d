"""A tarball or a zip file puts nothing outside its folder, and no link that leads there."""

import contextlib
import gzip
import io
import os
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import Literal

from fuzz.target import Target, scratch
from stoker.engine.archives import unpack
from stoker.errors import StokerError

_BLOCK = tarfile.BLOCKSIZE
_CHECKSUM = slice(148, 156)
_MEMBERS = (("d/", tarfile.DIRTYPE), ("d/" + "é" * 60, tarfile.REGTYPE), ("l", tarfile.SYMTYPE))


def _tar(form: Literal[1, 2]) -> bytes:
    infos = [tarfile.TarInfo(name) for name, _ in _MEMBERS]
    for info, (_, kind) in zip(infos, _MEMBERS, strict=True):
        info.type, info.linkname = kind, "d"
    return b"".join(info.tobuf(form) for info in infos)


def _zip(method: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, kind in _MEMBERS:
            info = zipfile.ZipInfo(name[:5])
            info.external_attr = (stat.S_IFLNK if kind == tarfile.SYMTYPE else 0o755) << 16
            archive.writestr(info, "d", method)
    return buffer.getvalue()


def _with_checksums(data: bytes) -> bytes:
    """Repairs the checksums, since any change to a header would otherwise end the archive."""
    blocks = [bytearray(data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK)]
    for block in filter(lambda block: b"ustar" in block, blocks):
        block[_CHECKSUM] = b" " * 8
        block[_CHECKSUM] = b"%06o\0 " % sum(block)
    return b"".join(blocks)


def _check(data: bytes) -> None:
    if data.startswith(b"PK"):
        archive = scratch("a.zip", data)
    else:
        archive = scratch("a.tar.gz", gzip.compress(_with_checksums(data), 1, mtime=0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "out").resolve()
        with contextlib.suppress(StokerError):
            unpack(archive, folder)
        for path in Path(name).rglob("*"):
            assert Path(os.path.realpath(path)).is_relative_to(folder)


TARGET = Target(
    _check,
    seeds=[_tar(tarfile.GNU_FORMAT), _tar(tarfile.PAX_FORMAT), _zip(0), _zip(zipfile.ZIP_DEFLATED)],
    words=["../", "..\\", "./", "l/", "path=", "size=", "linkpath=", "GNU.sparse.map=", "7" * 11],
)
