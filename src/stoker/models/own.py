"""Reads and writes stoker's own store.

A name appears when its manifest does, and that is written last, so readers need no lock. Writers do
their long work in a workspace, and hold the lock only to move files and to sweep.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import locked
from stoker.models.blobs import Blobs, Staged, links_key
from stoker.models.in_place import file_signature, identity_of
from stoker.models.layers import DamagedModelError, ModelAssembler, StoredModel
from stoker.models.manifests import GGUF_KINDS, WEIGHTS, Layer, Manifest, Manifests
from stoker.models.model import Model
from stoker.models.names import Name
from stoker.models.uploads import Upload, UploadHolds
from stoker.notes import OnProgress, Progress

KEEP_UNFINISHED_SECONDS = 7 * 24 * 3600
_RESUMABLE = "resumable-"
_PINS = "pins"
_POLL_SECONDS = 0.1

Watch = Callable[[Path], None]
"""Called again and again with a folder that another process holds."""


class OwnModels:
    def __init__(self, root: Path, assembler: ModelAssembler) -> None:
        self.manifests = Manifests(root / "manifests")
        self.blobs = Blobs(root)
        self._root = root
        self._workspaces = Workspaces(root)
        self._holds = UploadHolds(root)
        self._assembler = assembler

    def open(self, name: Name) -> StoredModel | None:
        manifest = None
        try:
            manifest = self.manifests.read(name)
            return self._assemble(name, manifest) if manifest else None
        except (StokerError, OSError) as error:
            if manifest and manifest != self.manifests.readable(name):
                return self.open(name)  # Replaced or removed while it was being read.
            raise DamagedModelError(
                f"The model {name} cannot be used: {str(error).rstrip('.')}. "
                f"`stoker rm {name}` removes it."
            ) from error

    @contextmanager
    def workspace(
        self, key: str, on_progress: OnProgress, *, resumable: bool, while_waiting: Watch | None
    ) -> Iterator[Path]:
        with self._workspaces.open(
            key, on_progress, resumable=resumable, while_waiting=while_waiting
        ) as folder:
            with self._lock():
                self._workspaces.sweep()
            yield folder

    def pin(self, workspace: Path, layer: Layer) -> bool:
        """Keeps the blob from `remove` while the workspace lives. False if it is not here."""
        with self._lock():
            if self.blobs.fault(layer):
                return False
            self._workspaces.pin(workspace, layer.sha256)
        return True

    def hold(self, sha256: str) -> bool:
        """Keeps the blob for as long as a client may take to use it. False if it is not here."""
        with self._lock():
            if not self.blobs.is_whole(sha256):
                return False
            self._holds.hold(sha256)
        return True

    def record_check(self, layer: Layer, signature: str, *, is_damaged: bool) -> None:
        """Records a verification, unless the blob has changed since it had `signature`."""
        if is_damaged != self.blobs.is_marked(layer):
            with suppress(OSError), self._lock():  # A store that is read-only can be verified too.
                if file_signature(self.blobs.path(layer)) == signature:
                    self.blobs.mark(layer, is_damaged=is_damaged)

    def upload(self, sha256: str, size: int | None) -> Upload:
        with self._lock():
            self._sweep(set())
        return Upload(self._holds.folder, sha256, size, self._keep_upload)

    def write(
        self, name: Name, files: Sequence[Staged], revise: Callable[[Manifest | None], Manifest]
    ) -> Model:
        """Commits the files. Under the lock, `revise` makes the new manifest from the old."""
        with self._lock():
            manifest = revise(old := self.manifests.readable(name))
            if old:  # As in Ollama, a name keeps its first spelling.
                manifest = replace(manifest, name=old.name)
            released = self._releasable(name)
            try:
                for file in files:
                    self.blobs.add(file)
                self._check(name, manifest)
                self.blobs.link_shards(manifest.of_kind(WEIGHTS))
                self.manifests.write(name, manifest)
                for layer in manifest.layers:
                    self._holds.release(layer.sha256)
            finally:
                self._sweep(released)
            return self._assemble(name, manifest).model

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

    def _check(self, name: Name, manifest: Manifest) -> None:
        try:
            self._assembler.instructions(manifest.layers, self.blobs)
        except StokerError as error:
            raise StokerError(f"{name} cannot be stored: {str(error).rstrip('.')}.") from error

    def _keep_upload(self, staged: Staged) -> None:
        with self._lock():
            self._holds.hold(staged.layer.sha256)
            self.blobs.add(staged)

    def _assemble(self, name: Name, manifest: Manifest) -> StoredModel:
        modified_at = self.manifests.path(name).stat().st_mtime
        return self._assembler.assemble(manifest, self.blobs, "store", modified_at)

    def _lock(self) -> AbstractContextManager[object]:
        return locked(self._root / "locks" / "store")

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
        awaited = self._workspaces.sweep() | self._holds.sweep()
        used = awaited.union(*map(self.manifests.mentioned, names))
        self.blobs.delete(candidates - used, {links_key(m.of_kind(WEIGHTS)) for m in readable})
        self.manifests.tidy()


class Workspaces:
    """Folders for long work, on the store's file system. Each is locked while it is in use."""

    def __init__(self, root: Path) -> None:
        self._work = root / "work"
        self._locks = root / "locks"

    @contextmanager
    def open(
        self, key: str, on_progress: OnProgress, *, resumable: bool, while_waiting: Watch | None
    ) -> Iterator[Path]:
        """Opens the folder of `key`, one process at a time. A resumable one outlives a failure."""
        folder = self._work / f"{_RESUMABLE if resumable else ''}{identity_of([key])[:24]}"
        with ExitStack() as stack:
            while (lock := self._try_lock(folder)) is None:
                if while_waiting:
                    while_waiting(folder)
                else:
                    on_progress(Progress("Waiting for another stoker that has the same files"))
                time.sleep(_POLL_SECONDS)
            stack.enter_context(lock)
            shutil.rmtree(folder / _PINS if resumable else folder, ignore_errors=True)
            (folder / _PINS).mkdir(parents=True, exist_ok=True)
            if not resumable:
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            shutil.rmtree(folder, ignore_errors=True)

    def pin(self, folder: Path, digest: str) -> None:
        (folder / _PINS / digest).touch()

    def sweep(self) -> set[str]:
        """Removes abandoned folders, and returns the digests that live ones have pinned."""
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

    def _try_lock(self, folder: Path) -> AbstractContextManager[object] | None:
        """Returns None while a live process holds the folder."""
        try:
            return locked(self._locks / folder.name, timeout=0)
        except TimeoutError:
            return None


def _is_stale(folder: Path) -> bool:
    last_written = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    return time.time() - last_written > KEEP_UNFINISHED_SECONDS
