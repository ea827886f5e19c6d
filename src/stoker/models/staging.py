"""Prepares new blobs for the store: in a workspace, or from a client's upload.

A staged file has been hashed and synced, and lies on the store's file system, so that a commit only
renames it. Other people's files are cloned or copied, and never moved or linked.
"""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from stoker.errors import InputError, StokerError
from stoker.files import clone, file_signature, file_size, require_space, write_atomically
from stoker.models.manifests import GGUF_KINDS, WEIGHTS, Layer, parse_digest
from stoker.models.own import OwnModels
from stoker.notes import OnProgress, Progress, ignore_progress
from stoker.units import MIB

_CHUNK_BYTES = 4 * MIB


class MismatchError(StokerError):
    """A file does not have the content that its digest promises."""


@dataclass(frozen=True)
class Staged:
    """A layer that is ready to be committed to the store."""

    layer: Layer
    file: Path
    """A file in a workspace, which the commit moves, or the store's own blob."""
    is_borrowed: bool = False
    """The file is someone else's instead, and `Workspace.copied` has yet to copy it."""


def weights_of(files: Sequence[Staged]) -> list[Path]:
    return [staged.file for staged in files if staged.layer.kind == WEIGHTS]


@dataclass(frozen=True)
class Workspace:
    """Stages layers in a locked folder. A blob of the store's that it stages cannot be swept."""

    folder: Path
    on_progress: OnProgress
    _own: OwnModels
    _blob_paths: Callable[[str], list[Path]]
    """Gives the copies of a blob, here and in Ollama's stores."""

    def stage_bytes(self, kind: str, data: bytes) -> Staged:
        layer = Layer(kind, hashlib.sha256(data).hexdigest(), len(data))
        write_atomically(self.folder / layer.sha256, data)
        return Staged(layer, self.folder / layer.sha256)

    def stage_own(self, kind: str, file: Path) -> Staged:
        """Stages a file that stoker made in this folder."""
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
        return Staged(self._hashed(kind, file), file)

    def stage_foreign(self, kind: str, original: Path) -> Staged:
        """Stages a copy of someone else's file, unless the store has it intact."""
        before, size = file_signature(original), original.stat().st_size
        if sha256 := self._as_blob(original):
            layer = Layer(kind, sha256, size)
            return self.reuse(layer) or self._copy_layer(layer, original)
        staged = self._stored(kind, original, size) or self._copy(kind, original, self.on_progress)
        if file_signature(original) != before:
            raise StokerError(
                f"{original} changed while it was read. Try again when it is complete."
            )
        return staged

    def reuse(self, layer: Layer, cached: Path | None = None) -> Staged | None:
        """Stages the store's blob, or else a copy of Ollama's or of `cached`, if one is whole."""
        if staged := self._pinned(layer):
            return staged
        for path in filter(None, (*self._blob_paths(layer.sha256), cached)):
            with suppress(MismatchError):
                return self._copy_layer(layer, path)
        return None

    def borrow(self, layer: Layer, file: Path) -> Staged:
        """Stages the store's blob, or else notes the file without copying it yet."""
        return self._pinned(layer) or Staged(layer, file, is_borrowed=True)

    def copied(self, files: Sequence[Staged]) -> list[Staged]:
        """Replaces each borrowed file with a copy."""
        return [self._copy_layer(x.layer, x.file) if x.is_borrowed else x for x in files]

    def _pinned(self, layer: Layer) -> Staged | None:
        is_own = self._own.pin(self.folder, layer) and self._own.blobs.owns(layer)
        return Staged(layer, self._own.blobs.path(layer.sha256)) if is_own else None

    def _stored(self, kind: str, original: Path, size: int) -> Staged | None:
        """Stages the store's blob with this file's content, if there is one."""
        blobs = self._own.blobs
        # Only a blob of this size can have its content. So most files are read only once.
        if all(file_size(blobs.path(digest)) != size for digest in blobs.digests()):
            return None
        if (staged := self._pinned(layer := self._hashed(kind, original))) is None:
            return None
        # The blob is read too, since a user who imports a file again may mean to repair it.
        found = read_digest(staged.file, f"Verifying {layer.sha256[:12]}", self.on_progress)
        return staged if found == layer.sha256 else None

    def _as_blob(self, file: Path) -> str | None:
        """Returns the digest of a file that is a blob, as `show --modelfile` names them."""
        with suppress(InputError):
            sha256 = parse_digest(file.resolve().name)
            if any(path.resolve() == file.resolve() for path in self._blob_paths(sha256)):
                return sha256
        return None

    def _hashed(self, kind: str, file: Path) -> Layer:
        sha256 = read_digest(file, f"Hashing {file.name}", self.on_progress)
        return Layer(kind, sha256, file.stat().st_size)

    def _copy_layer(self, layer: Layer, original: Path) -> Staged:
        """Copies a file whose digest is known. Raises MismatchError if it has another."""
        if file_size(original) == layer.size:
            shown = self.on_progress if layer.kind in GGUF_KINDS else ignore_progress
            staged = self._copy(layer.kind, original, shown)
            if staged.layer == layer:
                return staged
            staged.file.unlink()
        raise MismatchError(
            f"{original} does not match its digest. Pull or import its model again."
        )

    def _copy(self, kind: str, original: Path, on_progress: OnProgress) -> Staged:
        """Clones the file, or else copies it. The layer has the digest of what was written."""
        is_blob = len(original.name) >= 64 and not original.suffix
        task = f"Copying {original.name[-64:][:12] if is_blob else original.name}"
        target = self.folder / "copying"
        target.unlink(missing_ok=True)
        try:
            if clone(original, target):
                sha256 = read_digest(target, task, on_progress)
            else:
                require_space(self.folder, original.stat().st_size, task)
                with target.open("xb") as copy:
                    sha256 = read_digest(original, task, on_progress, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
            layer = Layer(kind, sha256, target.stat().st_size)
            return Staged(layer, target.replace(self.folder / sha256))
        finally:
            target.unlink(missing_ok=True)


def read_digest(
    file: Path, task: str, on_progress: OnProgress, copy: BinaryIO | None = None
) -> str:
    """Returns the file's SHA-256, and writes what it reads to `copy`."""
    digest, total = hashlib.sha256(), file.stat().st_size
    with file.open("rb") as opened:
        while chunk := opened.read(_CHUNK_BYTES):
            digest.update(chunk)
            if copy:
                copy.write(chunk)
            on_progress(Progress(task, opened.tell(), total))
    return digest.hexdigest()


class Upload:
    """Receives a blob ahead of the `create` that names it. Leaving `with` discards what is partial.

    Its methods block, and may be called from any one thread at a time.
    """

    def __init__(self, own: OwnModels, sha256: str, size: int | None) -> None:
        own.sweep()
        require_space(own.uploads, size or 0, "The upload")
        self._own, self._sha256 = own, sha256
        self._hash = hashlib.sha256()
        descriptor, name = tempfile.mkstemp(dir=own.uploads, prefix="part-")
        self._path = Path(name)
        self._file = os.fdopen(descriptor, "wb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)

    def write(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        with self._explained():
            self._file.write(chunk)

    def finish(self) -> None:
        """Raises InputError unless the bytes have the digest that was announced."""
        if (actual := self._hash.hexdigest()) != self._sha256:
            raise InputError(
                f'digest mismatch, expected "sha256:{self._sha256}", got "sha256:{actual}"'
            )
        with self._explained():
            size = self._file.tell()
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            self._own.add_upload(Layer("", actual, size), self._path)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            step = "Send it again."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                step = "Free some space, or set STOKER_HOME to a folder on a larger disk."
            raise StokerError(
                f"The upload could not be written to {self._path.parent}: {error.strerror}. {step}"
            ) from error
