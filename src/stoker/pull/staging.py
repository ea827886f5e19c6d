"""Bringing a file next to the store, without a second copy where the file system allows."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from stoker.errors import InputError, StokerError
from stoker.facts.reports import OnProgress, Progress
from stoker.facts.units import MIB
from stoker.files import require_space
from stoker.store import Store
from stoker.store.blobs import Staged
from stoker.store.duplicates import clone
from stoker.store.in_place import file_signature
from stoker.store.manifests import PROJECTOR, WEIGHTS, Layer
from stoker.store.oci import parse_digest

Item = TypeVar("Item")

_CHUNK_BYTES = 4 * MIB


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
    *,
    links: bool = True,
) -> Staged:
    """Someone else's file: cloned, else hard-linked if `links`, else copied. It stays as it is."""
    before = file_signature(original)
    blob = _as_blob(store, original)
    layer = Layer(kind, sha256 or blob or _digest(original, on_progress), original.stat().st_size)
    # The user's own file is a safer home than a blob that Ollama may delete.
    staged = store.reuse(workspace, layer) if blob or store.blobs.owns(layer) else None
    staged = staged or _duplicate(layer, original, workspace, links, on_progress)
    if file_signature(original) != before:
        raise StokerError(f"{original} changed while it was read. Try again when it is complete.")
    return staged


def _as_blob(store: Store, file: Path) -> str | None:
    """Its digest, if it is a blob of stoker's or Ollama's, as `show --modelfile` names them."""
    with suppress(InputError):
        sha256 = parse_digest(file.resolve().name)
        if any(path.resolve() == file.resolve() for path in store.blob_paths(sha256)):
            return sha256
    return None


def _duplicate(
    layer: Layer, original: Path, workspace: Path, links: bool, on_progress: OnProgress
) -> Staged:
    target = workspace / layer.sha256
    target.unlink(missing_ok=True)
    if clone(original, target):
        return Staged(layer, target)
    if links:
        with suppress(OSError):
            target.hardlink_to(original.resolve())
            return Staged(layer, target, original)
    require_space(workspace, layer.size, f"Copying {original.name}")
    with target.open("xb") as copy:
        copy.writelines(_chunks(original, f"Copying {original.name}", on_progress))
        copy.flush()
        os.fsync(copy.fileno())
    return Staged(layer, target)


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
