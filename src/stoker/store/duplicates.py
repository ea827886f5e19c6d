"""Layers from bytes in memory, and from copies of other people's files."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.facts.reports import OnProgress, Progress, ignore_progress
from stoker.facts.units import MIB
from stoker.files import require_space, write_atomically
from stoker.store.blobs import Staged
from stoker.store.in_place import file_size
from stoker.store.manifests import GGUF_KINDS, Layer

_CHUNK_BYTES = 4 * MIB
_LINUX_FICLONE = 0x40049409


class MismatchError(StokerError):
    """A file does not have the content that its digest promises."""


def stage_bytes(workspace: Path, kind: str, data: bytes) -> Staged:
    layer = Layer(kind, hashlib.sha256(data).hexdigest(), len(data))
    write_atomically(workspace / layer.sha256, data)
    return Staged(layer, workspace / layer.sha256)


def stage_copy(workspace: Path, kind: str, original: Path, on_progress: OnProgress) -> Staged:
    """Clones the file, or else copies it. The layer has the digest of what was written."""
    is_blob = len(original.name) >= 64 and not original.suffix
    task = f"Copying {original.name[-64:][:12] if is_blob else original.name}"
    target = workspace / "copying"
    target.unlink(missing_ok=True)
    try:
        if clone(original, target):
            sha256 = read_digest(target, task, on_progress)
        else:
            require_space(workspace, original.stat().st_size, task)
            sha256 = _copy(original, target, task, on_progress)
        layer = Layer(kind, sha256, target.stat().st_size)
        return Staged(layer, target.replace(workspace / sha256))
    finally:
        target.unlink(missing_ok=True)


def stage_layer(workspace: Path, layer: Layer, original: Path, on_progress: OnProgress) -> Staged:
    """As `stage_copy`, for a file whose digest is known. Raises MismatchError if it has another."""
    if file_size(original) == layer.size:
        shown = on_progress if layer.kind in GGUF_KINDS else ignore_progress
        staged = stage_copy(workspace, layer.kind, original, shown)
        if staged.layer == layer:
            return staged
        (workspace / staged.layer.sha256).unlink()
    raise MismatchError(f"{original} does not match its digest. Pull or import its model again.")


def read_digest(file: Path, task: str, on_progress: OnProgress) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(file, task, on_progress):
        digest.update(chunk)
    return digest.hexdigest()


def clone(original: Path, target: Path) -> bool:
    """A copy that shares its blocks until one side is written: Btrfs, XFS, ZFS, APFS."""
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


def _copy(original: Path, target: Path, task: str, on_progress: OnProgress) -> str:
    digest = hashlib.sha256()
    with target.open("xb") as copy:
        for chunk in _chunks(original, task, on_progress):
            digest.update(chunk)
            copy.write(chunk)
        copy.flush()
        os.fsync(copy.fileno())
    return digest.hexdigest()


def _chunks(file: Path, task: str, on_progress: OnProgress) -> Iterator[bytes]:
    total = file.stat().st_size
    with file.open("rb") as opened:
        while chunk := opened.read(_CHUNK_BYTES):
            yield chunk
            on_progress(Progress(task, opened.tell(), total))
