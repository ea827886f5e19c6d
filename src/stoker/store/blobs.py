"""Files named by their SHA-256, and the links that give shards the names an engine needs."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.gguf import shard_name
from stoker.store.in_place import file_size, identity_of, storable
from stoker.store.manifests import WEIGHTS, Layer

_PREFIX = "sha256-"
_STAMP_FORMAT = 1


@dataclass(frozen=True)
class Staged:
    """A layer on its way in."""

    layer: Layer
    file: Path | None
    """To be moved into the store; None when the store has the blob, or borrows it."""
    original: Path | None = None
    """The user's file, when `file` is a hard link to it."""
    borrowed: Path | None = None
    """Another program's file, which the store points to in place of a copy."""


@dataclass(frozen=True)
class _Stamp:
    """Kept for a blob that is a hard link, which changes when its original is written to."""

    original: str
    inode: int
    modified_ns: int


class Blobs:
    """Anyone may read at any time. Whoever writes holds the store's lock."""

    def __init__(self, root: Path) -> None:
        self._blobs = root / "blobs"
        self._stamps = root / "stamps"
        self._links = root / "links"

    def path(self, layer: Layer) -> Path:
        return self.named(layer.sha256)

    def named(self, sha256: str) -> Path:
        return self._blobs / f"{_PREFIX}{sha256}"

    def is_whole(self, sha256: str) -> bool:
        size = file_size(self.named(sha256))
        return size is not None and self.fault(Layer("", sha256, size)) is None

    def location(self, staged: Staged) -> Path:
        """Where its content can be read before the commit."""
        return staged.file or staged.borrowed or self.path(staged.layer)

    def weights_of(self, files: Sequence[Staged]) -> list[Path]:
        return [self.location(file) for file in files if file.layer.kind == WEIGHTS]

    def owns(self, layer: Layer) -> bool:
        return self.fault(layer) is None and not self.path(layer).is_symlink()

    def fault(self, layer: Layer) -> str | None:
        """Why the blob cannot be trusted, as far as that shows without reading it."""
        path = self.path(layer)
        try:
            status = path.stat()
            stamp = load_record(self._stamps / path.name, _Stamp, _STAMP_FORMAT)
        except FileNotFoundError:
            return _lost_loan(path.readlink()) if path.is_symlink() else f"{path} is missing"
        except StokerError:
            return f"{self._stamps / path.name} is unreadable"
        # Another inode means that the store was copied, which ends the sharing.
        if stamp and stamp.inode == status.st_ino and stamp.modified_ns != status.st_mtime_ns:
            return f"it shares its data with {stamp.original}, which was modified after the import"
        if status.st_size != layer.size:
            return f"{path} has {status.st_size:,} bytes in place of {layer.size:,}"
        return None

    def add(self, staged: Staged) -> None:
        """A file of the store's own takes the place of a borrowed one."""
        path = self.path(staged.layer)
        if self.fault(staged.layer) is None and not (staged.file and path.is_symlink()):
            return
        if staged.file is None and staged.borrowed is None:
            raise StokerError(f"{path} changed while it was being reused. Try again.")
        stamp_path = self._stamps / path.name
        # The old blob goes first, so that no kill can leave it beside the new one's stamp.
        path.unlink(missing_ok=True)
        stamp_path.unlink(missing_ok=True)
        if staged.file and staged.original:
            status = staged.file.stat()
            stamp = _Stamp(storable(staged.original), status.st_ino, status.st_mtime_ns)
            save_record(stamp_path, stamp, _STAMP_FORMAT)
        self._blobs.mkdir(parents=True, exist_ok=True)
        if staged.file:
            staged.file.replace(path)
        elif staged.borrowed:
            link(path, staged.borrowed)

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

    def delete(self, digests: Collection[str], kept_links: Collection[str]) -> None:
        for folder in self._links.glob("*"):
            if folder.name not in kept_links:
                shutil.rmtree(folder, ignore_errors=True)
        for digest in digests:
            # Windows keeps a file that an engine has open; a later sweep takes it.
            with suppress(PermissionError):
                self.named(digest).unlink(missing_ok=True)
        for stamp in self._stamps.glob("*"):
            if not (self._blobs / stamp.name).exists():
                stamp.unlink()


def links_key(shards: Sequence[Layer]) -> str:
    return identity_of(layer.sha256 for layer in shards)[:32]


def shard_paths(root: Path, shards: Sequence[Layer]) -> tuple[Path, ...]:
    folder = root / links_key(shards)
    return tuple(folder / shard_name("model", n + 1, len(shards)) for n in range(len(shards)))


def link(path: Path, target: Path) -> None:
    """`target` is absolute, or relative to the folder of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(target)
    except FileExistsError:
        pass  # Another reader of Ollama's shards has just made the same link.
    except OSError:
        path.hardlink_to(path.parent / target)  # Windows has symbolic links in developer mode only.


def _lost_loan(target: Path) -> str:
    owner = "Ollama's store" if target.name.startswith("sha256") else "Hugging Face's cache"
    return f"it used {target} in place, and {owner} no longer has that file"
