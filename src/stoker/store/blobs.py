"""Files named by their SHA-256, and the links that give shards the names an engine needs."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.gguf import shard_name
from stoker.store.in_place import identity_of, storable
from stoker.store.manifests import Layer

_PREFIX = "sha256-"
_STAMP_FORMAT = 1


@dataclass(frozen=True)
class Staged:
    """A layer on its way in."""

    layer: Layer
    file: Path | None
    """To be moved into the store; None when the store has the blob."""
    original: Path | None = None
    """The user's file, when `file` is a hard link to it."""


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
        return self._blobs / f"{_PREFIX}{layer.sha256}"

    def fault(self, layer: Layer) -> str | None:
        """Why the blob cannot be trusted, as far as that shows without reading it."""
        path = self.path(layer)
        try:
            status = path.stat()
            stamp = load_record(self._stamps / path.name, _Stamp, _STAMP_FORMAT)
        except FileNotFoundError:
            return f"{path} is missing"
        except StokerError:
            return f"{self._stamps / path.name} is unreadable"
        # Another inode means that the store was copied, which ends the sharing.
        if stamp and stamp.inode == status.st_ino and stamp.modified_ns != status.st_mtime_ns:
            return f"it shares its data with {stamp.original}, which was modified after the import"
        if status.st_size != layer.size:
            return f"{path} has {status.st_size:,} bytes in place of {layer.size:,}"
        return None

    def add(self, staged: Staged) -> None:
        if self.fault(staged.layer) is None:
            return
        path = self.path(staged.layer)
        if staged.file is None:
            raise StokerError(f"{path} changed while it was being reused. Try again.")
        stamp_path = self._stamps / path.name
        # The old blob goes first, so that no kill can leave it beside the new one's stamp.
        path.unlink(missing_ok=True)
        stamp_path.unlink(missing_ok=True)
        if staged.original:
            status = staged.file.stat()
            stamp = _Stamp(storable(staged.original), status.st_ino, status.st_mtime_ns)
            save_record(stamp_path, stamp, _STAMP_FORMAT)
        self._blobs.mkdir(parents=True, exist_ok=True)
        staged.file.replace(path)

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]:
        if len(shards) == 1:
            return (self.path(shards[0]),)
        folder = self._links / links_key(shards)
        return tuple(folder / shard_name("model", n + 1, len(shards)) for n in range(len(shards)))

    def link_shards(self, shards: Sequence[Layer]) -> None:
        for layer, link in zip(shards, self.weight_paths(shards), strict=True):
            blob = self.path(layer)
            if link.exists() and link.samefile(blob):
                continue
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(Path("..", "..", self._blobs.name, blob.name))
            except OSError:
                link.hardlink_to(blob)  # Windows allows symbolic links only in developer mode.

    def digests(self) -> set[str]:
        return {path.name.removeprefix(_PREFIX) for path in self._blobs.glob(f"{_PREFIX}*")}

    def delete(self, digests: Collection[str], kept_links: Collection[str]) -> None:
        for folder in self._links.glob("*"):
            if folder.name not in kept_links:
                shutil.rmtree(folder, ignore_errors=True)
        for digest in digests:
            # Windows keeps a file that an engine has open; a later sweep takes it.
            with suppress(PermissionError):
                (self._blobs / f"{_PREFIX}{digest}").unlink(missing_ok=True)
        for stamp in self._stamps.glob("*"):
            if not (self._blobs / stamp.name).exists():
                stamp.unlink()


def links_key(shards: Sequence[Layer]) -> str:
    return identity_of(layer.sha256 for layer in shards)[:32]
