"""Stores files by their SHA-256, and stages new ones by cloning or copying."""

import hashlib
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import load_record, require_space, write_atomically
from stoker.gguf.model import shard_name
from stoker.models.in_place import file_size, identity_of
from stoker.models.manifests import GGUF_KINDS, WEIGHTS, Layer
from stoker.notes import OnProgress, Progress, ignore_progress
from stoker.units import MIB

_PREFIX = "sha256-"
_STAMP_FORMAT = 1

_CHUNK_BYTES = 4 * MIB
_LINUX_FICLONE = 0x40049409


@dataclass(frozen=True)
class Staged:
    """A layer that is ready to be committed to the store."""

    layer: Layer
    file: Path | None
    """To be moved into the store; None when the store has the blob, or has yet to copy it."""
    foreign: Path | None = None
    """Someone else's file with this content, which `Store.copied` copies before the commit."""


@dataclass(frozen=True)
class _Stamp:
    """The first release hard-linked imported files. Such a blob changes when its original does."""

    original: str
    inode: int
    modified_ns: int


class Blobs:
    """The store's folder of blobs. Readers need no lock; writers hold the store's."""

    def __init__(self, root: Path) -> None:
        self._blobs = root / "blobs"
        self._stamps = root / "stamps"
        self._damaged = root / "damaged"
        self._links = root / "links"

    def path(self, layer: Layer) -> Path:
        return self.named(layer.sha256)

    def named(self, sha256: str) -> Path:
        return self._blobs / f"{_PREFIX}{sha256}"

    def is_whole(self, sha256: str) -> bool:
        size = file_size(self.named(sha256))
        return size is not None and self.fault(Layer("", sha256, size)) is None

    def location(self, staged: Staged) -> Path:
        """Returns where a staged layer can be read before its commit."""
        return staged.file or staged.foreign or self.path(staged.layer)

    def weights_of(self, files: Sequence[Staged]) -> list[Path]:
        return [self.location(file) for file in files if file.layer.kind == WEIGHTS]

    def owns(self, layer: Layer) -> bool:
        """Returns whether the blob is intact, and not a link to a file outside the store."""
        path = self.path(layer)
        if self.fault(layer) or path.is_symlink():
            return False
        stamp, status = self._stamp(path), path.stat()
        return not (stamp and stamp.inode == status.st_ino and status.st_nlink > 1)

    def fault(self, layer: Layer) -> str | None:
        """Returns why the blob cannot be trusted, as far as that shows without reading it."""
        path = self.path(layer)
        try:
            status, stamp = path.stat(), self._stamp(path)
        except FileNotFoundError:
            return (
                _missing_link_target(path.readlink()) if path.is_symlink() else f"{path} is missing"
            )
        except StokerError:
            return f"{self._stamps / path.name} is unreadable"
        # Another inode means that the store was copied, which ends the sharing.
        if stamp and stamp.inode == status.st_ino and stamp.modified_ns != status.st_mtime_ns:
            return f"it shares its data with {stamp.original}, which was modified after the import"
        if status.st_size != layer.size:
            return f"{path} has {status.st_size:,} bytes in place of {layer.size:,}"
        if self.is_marked(layer):
            return f"`stoker verify` found that {path} does not match its digest"
        return None

    def is_marked(self, layer: Layer) -> bool:
        return (self._damaged / self.path(layer).name).exists()

    def mark(self, layer: Layer, *, is_damaged: bool) -> None:
        """Records whether the blob is damaged. The blob stays, since it may be the only copy."""
        mark = self._damaged / self.path(layer).name
        if is_damaged:
            self._damaged.mkdir(exist_ok=True)
            mark.touch()
        else:
            mark.unlink(missing_ok=True)

    def add(self, staged: Staged) -> None:
        """Moves a staged file in. It was just hashed, so it replaces any blob of that digest."""
        path = self.path(staged.layer)
        # Two layers can have one file, which the first of them has moved.
        if staged.file is None or not staged.file.exists():
            if self.fault(staged.layer):
                raise StokerError(f"{path} changed while it was being reused. Try again.")
            return
        self._blobs.mkdir(parents=True, exist_ok=True)
        try:
            staged.file.replace(path)
        except PermissionError:  # Windows keeps a file that an engine has open.
            if not self.owns(staged.layer):
                raise
        (self._stamps / path.name).unlink(missing_ok=True)
        self.mark(staged.layer, is_damaged=False)

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]:
        if len(shards) == 1:
            return (self.path(shards[0]),)
        return shard_paths(self._links, shards)

    def link_shards(self, shards: Sequence[Layer]) -> None:
        for layer, path in zip(shards, self.weight_paths(shards), strict=True):
            blob = self.path(layer)
            if not (path.exists() and path.samefile(blob)):
                link(path, Path("..", "..", self._blobs.name, blob.name))

    def digests(self) -> set[str]:
        return {path.name.removeprefix(_PREFIX) for path in self._blobs.glob(f"{_PREFIX}*")}

    def has_size(self, size: int) -> bool:
        return any(file_size(self.named(digest)) == size for digest in self.digests())

    def delete(self, digests: Collection[str], kept_links: Collection[str]) -> None:
        for folder in self._links.glob("*"):
            if folder.name not in kept_links:
                shutil.rmtree(folder, ignore_errors=True)
        for digest in digests:
            # Windows keeps a file that an engine has open; a later sweep takes it.
            with suppress(PermissionError):
                self.named(digest).unlink(missing_ok=True)
        for record in (*self._stamps.glob("*"), *self._damaged.glob("*")):
            if not (self._blobs / record.name).exists():
                record.unlink()

    def _stamp(self, blob: Path) -> _Stamp | None:
        return load_record(self._stamps / blob.name, _Stamp, _STAMP_FORMAT)


def links_key(shards: Sequence[Layer]) -> str:
    return identity_of(layer.sha256 for layer in shards)[:32]


def shard_paths(root: Path, shards: Sequence[Layer]) -> tuple[Path, ...]:
    """Returns the paths of the links that give shards the names that the engine expects."""
    folder = root / links_key(shards)
    return tuple(folder / shard_name("model", n + 1, len(shards)) for n in range(len(shards)))


def link(path: Path, target: Path) -> None:
    """Links `path` to `target`, which is absolute or relative to the folder of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(target)
    except FileExistsError:
        pass  # Another reader of Ollama's shards has just made the same link.
    except OSError:
        path.hardlink_to(path.parent / target)  # Windows has symbolic links in developer mode only.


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
    """Copies a file whose digest is known. Raises MismatchError if it has another."""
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


def _missing_link_target(target: Path) -> str:
    owner = "Ollama's store" if target.name.startswith("sha256") else "Hugging Face's cache"
    return f"it used {target} in place, and {owner} no longer has that file"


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
