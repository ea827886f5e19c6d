"""Reads and writes stoker's own store.

A name appears when its manifest does, and that is written last, so readers need no lock. Writers do
their long work in a folder of their own, and hold the lock only to move files and to sweep.

A sweep deletes every blob that no manifest names, unless it is awaited: pinned in a live work
folder, or held for an hour by an empty file of its digest in `uploads/`.
"""

import functools
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import file_signature, file_size, identity_of, load_record, locked
from stoker.models.layers import BlobFolder, DamagedModelError, StoredModel, link, links_key
from stoker.models.manifests import GGUF_KINDS, WEIGHTS, Layer, Manifest, Manifests
from stoker.models.model import Model
from stoker.models.names import Name

KEEP_UNFINISHED_SECONDS = 7 * 24 * 3600
KEEP_UPLOAD_SECONDS = 3600
_BLOB_PREFIX = "sha256-"
_STAMP_FORMAT = 1
_RESUMABLE = "resumable-"
_PINS = "pins"
_POLL_SECONDS = 0.1


class OwnModels:
    def __init__(self, root: Path) -> None:
        self.manifests = Manifests(root / "manifests")
        self.blobs = Blobs(root)
        self.uploads = root / "uploads"
        self._work = root / "work"
        self._locks = root / "locks"

    def open(self, name: Name) -> StoredModel | None:
        manifest = None
        try:
            manifest = self.manifests.read(name)
            return self._open(name, manifest) if manifest else None
        except (StokerError, OSError) as error:
            if manifest and manifest != self.manifests.readable(name):
                return self.open(name)  # Replaced or removed while it was being read.
            raise DamagedModelError(
                f"The model {name} cannot be used: {str(error).rstrip('.')}. "
                f"`stoker rm {name}` removes it."
            ) from error

    def write(
        self,
        name: Name,
        files: Sequence[tuple[Layer, Path]],
        revise: Callable[[Manifest | None], Manifest],
    ) -> Model:
        """Moves the files in. Under the lock, `revise` makes the new manifest from the old."""
        with self._lock():
            manifest = revise(old := self.manifests.readable(name))
            if old:  # As in Ollama, a name keeps its first spelling.
                manifest = replace(manifest, name=old.name)
            released = self._releasable(name)
            try:
                for layer, file in files:
                    self.blobs.add(layer, file)
                self._check(name, manifest)
                self.blobs.link_shards(manifest.of_kind(WEIGHTS))
                self.manifests.write(name, manifest)
                for layer in manifest.layers:
                    (self.uploads / layer.sha256).unlink(missing_ok=True)
            finally:
                self._sweep(released)
            return self._open(name, manifest).model

    def remove(self, name: Name) -> bool:
        """Removes the name and the blobs that only it uses. False if there is no such name."""
        path = self.manifests.path(name)
        with self._lock():
            if not path.exists():
                return False
            released = self._releasable(name)
            path.unlink()
            self._sweep(released)
        return True

    @contextmanager
    def work_folder(
        self, key: str, resumable: bool, while_waiting: Callable[[Path], None]
    ) -> Iterator[Path]:
        """Opens the folder of `key`, one process at a time. A resumable one outlives a failure."""
        folder = self._work / f"{_RESUMABLE if resumable else ''}{identity_of([key])[:24]}"
        while (lock := self._try_lock(folder)) is None:
            while_waiting(folder)
            time.sleep(_POLL_SECONDS)
        with lock, ExitStack() as stack:
            shutil.rmtree(folder / _PINS if resumable else folder, ignore_errors=True)
            (folder / _PINS).mkdir(parents=True, exist_ok=True)
            if not resumable:
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with self._lock():
                self._sweep_work()
            yield folder
            shutil.rmtree(folder, ignore_errors=True)

    def pin(self, work_folder: Path, layer: Layer) -> bool:
        """Keeps the blob for as long as the work folder is open. False if it is not here."""
        with self._lock():
            if self.blobs.fault(layer):
                return False
            (work_folder / _PINS / layer.sha256).touch()
        return True

    def hold(self, sha256: str) -> bool:
        """Keeps the blob for as long as a client may take to use it. False if it is not here."""
        with self._lock():
            if not self.blobs.is_whole(sha256):
                return False
            self.uploads.mkdir(exist_ok=True)
            (self.uploads / sha256).touch()
        return True

    def add_upload(self, layer: Layer, file: Path) -> None:
        with self._lock():
            (self.uploads / layer.sha256).touch()
            self.blobs.add(layer, file)

    def sweep(self) -> None:
        with self._lock():
            self._sweep(set())

    def record_check(self, layer: Layer, signature: str, *, is_damaged: bool) -> None:
        """Records a verification, unless the blob has changed since it had `signature`."""
        if is_damaged != self.blobs.is_marked(layer):
            with suppress(OSError), self._lock():  # A store that is read-only can be verified too.
                if file_signature(self.blobs.path(layer.sha256)) == signature:
                    self.blobs.mark(layer, is_damaged=is_damaged)

    def _open(self, name: Name, manifest: Manifest) -> StoredModel:
        return self.blobs.open(manifest, self.manifests.path(name).stat().st_mtime)

    def _check(self, name: Name, manifest: Manifest) -> None:
        try:
            self.blobs.instructions(manifest.layers)
        except StokerError as error:
            raise StokerError(f"{name} cannot be stored: {str(error).rstrip('.')}.") from error

    def _lock(self) -> AbstractContextManager[object]:
        return locked(self._locks / "store")

    def _try_lock(self, work_folder: Path) -> AbstractContextManager[object] | None:
        """Returns None while a live process holds the folder."""
        try:
            return locked(self._locks / work_folder.name, timeout=0)
        except TimeoutError:
            return None

    def _releasable(self, name: Name) -> set[str]:
        """Returns the name's large blobs. An unreadable manifest may well share its small ones."""
        manifest = self.manifests.readable(name)
        if manifest is None:
            return self.manifests.mentioned(name)
        return {layer.sha256 for layer in manifest.layers if layer.kind in GGUF_KINDS}

    def _sweep(self, released: set[str]) -> None:
        """Deletes unused blobs: all of them, or only `released` while a manifest is unreadable."""
        names = self.manifests.names()
        readable = [manifest for name in names if (manifest := self.manifests.readable(name))]
        candidates = self.blobs.digests() if len(readable) == len(names) else released
        awaited = self._sweep_work() | self._sweep_uploads()
        used = awaited.union(*map(self.manifests.mentioned, names))
        self.blobs.delete(candidates - used, {links_key(m.of_kind(WEIGHTS)) for m in readable})
        self.manifests.tidy()

    def _sweep_work(self) -> set[str]:
        """Removes abandoned work folders, and returns the digests that live ones have pinned."""
        pinned: set[str] = set()
        for folder in self._work.glob("*"):
            # A live process may remove its folder at any moment.
            lock = self._try_lock(folder)
            with lock or nullcontext(), suppress(FileNotFoundError, NotADirectoryError):
                if lock is None:
                    pinned.update(pin.name for pin in (folder / _PINS).iterdir())
                elif not folder.name.startswith(_RESUMABLE) or _is_stale(folder):
                    shutil.rmtree(folder, ignore_errors=True)
        return pinned

    def _sweep_uploads(self) -> set[str]:
        """Removes stale holds, and returns the rest. An upload stays fresh by being written to."""
        held = set()
        for path in self.uploads.glob("*"):
            with suppress(FileNotFoundError, PermissionError):
                if time.time() - path.stat().st_mtime > KEEP_UPLOAD_SECONDS:
                    path.unlink()
                else:
                    held.add(path.name)
        return held


@dataclass(frozen=True)
class _Stamp:
    """The first release hard-linked imported files. Such a blob changes when its original does."""

    original: str
    inode: int
    modified_ns: int


class Blobs(BlobFolder):
    """The store's folder of blobs. Readers need no lock; writers hold the store's.

    A blob may have a namesake in `stamps/`, and an empty one in `damaged/` if it failed `verify`.
    """

    origin = "store"

    def __init__(self, root: Path) -> None:
        super().__init__(root / "links")
        self._blobs = root / "blobs"
        self._stamps = root / "stamps"
        self._damaged = root / "damaged"

    def path(self, sha256: str) -> Path:
        return _file_of(self._blobs, sha256)

    def fault(self, layer: Layer) -> str | None:
        path, stamp_path = self.path(layer.sha256), _file_of(self._stamps, layer.sha256)
        try:
            status, stamp = path.stat(), load_record(stamp_path, _Stamp, _STAMP_FORMAT)
        except FileNotFoundError:
            return _why_missing(path)
        except StokerError:
            return f"{stamp_path} is unreadable"
        # Another inode means that the store was copied, which ends the sharing.
        if stamp and stamp.inode == status.st_ino and stamp.modified_ns != status.st_mtime_ns:
            return f"it shares its data with {stamp.original}, which was modified after the import"
        if status.st_size != layer.size:
            return f"{path} has {status.st_size:,} bytes in place of {layer.size:,}"
        if self.is_marked(layer):
            return f"`stoker verify` found that {path} does not match its digest"
        return None

    def is_whole(self, sha256: str) -> bool:
        size = file_size(self.path(sha256))
        return size is not None and self.fault(Layer("", sha256, size)) is None

    def owns(self, layer: Layer) -> bool:
        """Returns whether the blob is intact, and not a link to a file outside the store."""
        path = self.path(layer.sha256)
        if self.fault(layer) or path.is_symlink():
            return False
        stamp, status = load_record(self._stamps / path.name, _Stamp, _STAMP_FORMAT), path.stat()
        return not (stamp and stamp.inode == status.st_ino and status.st_nlink > 1)

    def is_marked(self, layer: Layer) -> bool:
        return _file_of(self._damaged, layer.sha256).exists()

    def mark(self, layer: Layer, *, is_damaged: bool) -> None:
        """Records whether the blob is damaged. The blob stays, since it may be the only copy."""
        mark = _file_of(self._damaged, layer.sha256)
        if is_damaged:
            self._damaged.mkdir(exist_ok=True)
            mark.touch()
        else:
            mark.unlink(missing_ok=True)

    def add(self, layer: Layer, file: Path) -> None:
        """Moves a file in. It was just hashed, so it replaces any blob of that digest."""
        path = self.path(layer.sha256)
        # Two layers can have one file, which the first of them has moved.
        if file == path or not file.exists():
            if self.fault(layer):
                raise StokerError(f"{path} changed while it was being reused. Try again.")
            return
        self._blobs.mkdir(parents=True, exist_ok=True)
        try:
            file.replace(path)
        except PermissionError:  # Windows keeps a file that an engine has open.
            if not self.owns(layer):
                raise
        (self._stamps / path.name).unlink(missing_ok=True)
        self.mark(layer, is_damaged=False)

    def link_shards(self, shards: Sequence[Layer]) -> None:
        for layer, path in zip(shards, self.weight_paths(shards), strict=True):
            blob = self.path(layer.sha256)
            if not (path.exists() and path.samefile(blob)):
                link(path, Path("..", "..", self._blobs.name, blob.name))

    def digests(self) -> set[str]:
        blobs = self._blobs.glob(f"{_BLOB_PREFIX}*")
        return {path.name.removeprefix(_BLOB_PREFIX) for path in blobs}

    def delete(self, digests: Collection[str], kept_links: Collection[str]) -> None:
        for folder in self._links.glob("*"):
            if folder.name not in kept_links:
                shutil.rmtree(folder, ignore_errors=True)
        for digest in digests:
            # Windows keeps a file that an engine has open; a later sweep takes it.
            with suppress(PermissionError):
                self.path(digest).unlink(missing_ok=True)
        for record in (*self._stamps.glob("*"), *self._damaged.glob("*")):
            if not (self._blobs / record.name).exists():
                record.unlink()


@functools.lru_cache(maxsize=1024)  # Building a path costs more than asking for its status.
def _file_of(folder: Path, sha256: str) -> Path:
    return folder / f"{_BLOB_PREFIX}{sha256}"


def _why_missing(blob: Path) -> str:
    if not blob.is_symlink():
        return f"{blob} is missing"
    target = blob.readlink()
    owner = "Ollama's store" if target.name.startswith("sha256") else "Hugging Face's cache"
    return f"it used {target} in place, and {owner} no longer has that file"


def _is_stale(folder: Path) -> bool:
    last_written = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    return time.time() - last_written > KEEP_UNFINISHED_SECONDS
