"""Receives the blobs that a client uploads ahead of the `create` that names them."""

import errno
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import InputError, StokerError
from stoker.files import require_space
from stoker.models.blobs import Staged
from stoker.models.manifests import Layer

KEEP_UPLOAD_SECONDS = 3600
_PURPOSE = "The upload"


class UploadHolds:
    """A blob that no model names yet is kept while the empty file of its digest here is fresh.

    Uploads in progress lie beside these, and stay fresh by being written to.
    """

    def __init__(self, root: Path) -> None:
        self.folder = root / "uploads"

    def hold(self, sha256: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / sha256).touch()

    def release(self, sha256: str) -> None:
        (self.folder / sha256).unlink(missing_ok=True)

    def sweep(self) -> set[str]:
        """Removes what has gone stale, and returns the digests that are still held."""
        held = set()
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError, PermissionError):
                if time.time() - path.stat().st_mtime > KEEP_UPLOAD_SECONDS:
                    path.unlink()
                else:
                    held.add(path.name)
        return held


class Upload:
    """From `Store.upload`. Its methods block, and may be called from any one thread at a time.

    with store.upload(digest, size) as upload:
        upload.write(chunk) ...
        upload.finish()
    """

    def __init__(
        self, folder: Path, sha256: str, size: int | None, keep: Callable[[Staged], None]
    ) -> None:
        require_space(folder, size or 0, _PURPOSE)
        self._sha256, self._keep = sha256, keep
        self._hash = hashlib.sha256()
        descriptor, name = tempfile.mkstemp(dir=folder, prefix="part-")
        self._path = Path(name)
        self._file = os.fdopen(descriptor, "wb")

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, *_: object) -> None:
        """Discards whatever was not finished."""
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
            self._keep(Staged(Layer("", actual, size), self._path))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            step = "Send it again."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                step = "Free some space, or set STOKER_HOME to a folder on a larger disk."
            raise StokerError(
                f"{_PURPOSE} could not be written to {self._path.parent}: {error.strerror}. {step}"
            ) from error
