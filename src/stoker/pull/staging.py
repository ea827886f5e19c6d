"""Bringing a file next to the store, without a second copy where the file system allows."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from stoker.errors import StokerError
from stoker.facts.reports import OnProgress, Progress
from stoker.facts.units import MIB
from stoker.files import require_space
from stoker.store import Store
from stoker.store.blobs import Staged
from stoker.store.in_place import file_signature
from stoker.store.manifests import PROJECTOR, WEIGHTS, Layer

Item = TypeVar("Item")

_CHUNK_BYTES = 4 * MIB
_LINUX_FICLONE = 0x40049409


def with_kinds(weights: tuple[Item, ...], projector: Item | None) -> list[tuple[str, Item]]:
    """A model's files in the order of its layers, each with its layer's kind."""
    return [(WEIGHTS, shard) for shard in weights] + ([(PROJECTOR, projector)] if projector else [])


def stage_own(kind: str, file: Path, on_progress: OnProgress) -> Staged:
    """A file that stoker made in its workspace."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
    return Staged(Layer(kind, _digest(file, on_progress), file.stat().st_size), file)


def stage_foreign(
    store: Store,
    workspace: Path,
    kind: str,
    original: Path,
    on_progress: OnProgress,
    sha256: str | None = None,
) -> Staged:
    """Someone else's file: cloned, else hard-linked, else copied, and itself left as it is."""
    before = file_signature(original)
    layer = Layer(kind, sha256 or _digest(original, on_progress), original.stat().st_size)
    staged = store.reuse(workspace, layer) or _duplicate(layer, original, workspace, on_progress)
    if file_signature(original) != before:
        raise StokerError(f"{original} changed while it was read. Try again when it is complete.")
    return staged


def _duplicate(layer: Layer, original: Path, workspace: Path, on_progress: OnProgress) -> Staged:
    target = workspace / layer.sha256
    target.unlink(missing_ok=True)
    if _clone(original, target):
        return Staged(layer, target)
    with suppress(OSError):
        target.hardlink_to(original.resolve())
        return Staged(layer, target, original)
    require_space(workspace, layer.size, f"Copying {original.name}")
    with target.open("xb") as copy:
        copy.writelines(_chunks(original, f"Copying {original.name}", on_progress))
        copy.flush()
        os.fsync(copy.fileno())
    return Staged(layer, target)


def _clone(original: Path, target: Path) -> bool:
    """A copy that shares its blocks until one side is written: Btrfs, XFS, ZFS, APFS."""
    if sys.platform == "linux":
        import fcntl

        with original.open("rb") as source, target.open("xb") as clone, suppress(OSError):
            fcntl.ioctl(clone, _LINUX_FICLONE, source.fileno())
            os.fsync(clone.fileno())
            return True
        target.unlink()
    elif sys.platform == "darwin":
        import ctypes

        return not ctypes.CDLL(None).clonefile(bytes(original), bytes(target), 0)
    return False


def _digest(file: Path, on_progress: OnProgress) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(file, f"Hashing {file.name}", on_progress):
        digest.update(chunk)
    return digest.hexdigest()


def _chunks(file: Path, task: str, on_progress: OnProgress) -> Iterator[bytes]:
    total = file.stat().st_size
    with file.open("rb") as opened:
        while chunk := opened.read(_CHUNK_BYTES):
            yield chunk
            on_progress(Progress(task, opened.tell(), total))
