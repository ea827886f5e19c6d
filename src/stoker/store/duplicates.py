"""Layers from bytes in memory, and from files that another program owns."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import MAX_TEXT_BYTES, write_atomically
from stoker.store.blobs import Staged
from stoker.store.in_place import file_size
from stoker.store.manifests import GGUF_KINDS, Layer

_LINUX_FICLONE = 0x40049409


def stage_bytes(workspace: Path, kind: str, data: bytes) -> Staged:
    layer = Layer(kind, hashlib.sha256(data).hexdigest(), len(data))
    write_atomically(workspace / layer.sha256, data)
    return Staged(layer, workspace / layer.sha256)


def borrow(workspace: Path, layer: Layer, original: Path) -> Staged:
    """Small layers are copied. A GGUF is cloned if that is free, else used where it is.

    A hard link would change the owner's file (its link count), and keep it from freeing the space.
    """
    if file_size(original) != layer.size:
        raise StokerError(f"{original} does not have the size of {layer.digest}.")
    if layer.kind not in GGUF_KINDS and layer.size <= MAX_TEXT_BYTES:
        staged = stage_bytes(workspace, layer.kind, original.read_bytes())
        if staged.layer != layer:
            raise StokerError(f"{original} does not match its digest. Pull the model again.")
        return staged
    target = workspace / layer.sha256
    target.unlink(missing_ok=True)
    if clone(original, target):
        return Staged(layer, target)
    return Staged(layer, None, borrowed=original.absolute())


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

        return not ctypes.CDLL(None).clonefile(bytes(original), bytes(target), 0)
    return False
