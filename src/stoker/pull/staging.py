"""Bringing a file next to the store, as a layer."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from stoker.errors import InputError, StokerError
from stoker.facts.reports import OnProgress
from stoker.store import Store
from stoker.store.blobs import Staged
from stoker.store.duplicates import read_digest, stage_copy, stage_layer
from stoker.store.in_place import file_signature
from stoker.store.manifests import PROJECTOR, WEIGHTS, Layer
from stoker.store.oci import parse_digest

Item = TypeVar("Item")


def with_kinds(weights: tuple[Item, ...], projector: Item | None) -> list[tuple[str, Item]]:
    """A model's files in the order of its layers, each with its layer's kind."""
    return [(WEIGHTS, shard) for shard in weights] + ([(PROJECTOR, projector)] if projector else [])


def stage_own(kind: str, file: Path, on_progress: OnProgress) -> Staged:
    """A file that stoker made in its workspace."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
    return Staged(_hashed(kind, file, on_progress), file)


def stage_foreign(
    store: Store, workspace: Path, kind: str, original: Path, on_progress: OnProgress
) -> Staged:
    """Someone else's file, which stays as it is. It is copied unless the store has it whole."""
    before, size = file_signature(original), original.stat().st_size
    if sha256 := _as_blob(store, original):
        layer = Layer(kind, sha256, size)
        staged = store.reuse(workspace, layer, on_progress)
        return staged or stage_layer(workspace, layer, original, on_progress)
    # Only a blob of this size can have its content. Most files are thus read once, as they copy.
    is_known = store.blobs.has_size(size)
    staged = _stored(store, workspace, kind, original, on_progress) if is_known else None
    staged = staged or stage_copy(workspace, kind, original, on_progress)
    if file_signature(original) != before:
        raise StokerError(f"{original} changed while it was read. Try again when it is complete.")
    return staged


def _stored(
    store: Store, workspace: Path, kind: str, original: Path, on_progress: OnProgress
) -> Staged | None:
    """Reads the store's blob too, since a user who imports a file again may mean to repair it."""
    layer = _hashed(kind, original, on_progress)
    if not (store.own.pin(workspace, layer) and store.blobs.owns(layer)):
        return None
    found = read_digest(store.blobs.path(layer), f"Verifying {layer.sha256[:12]}", on_progress)
    return Staged(layer, None) if found == layer.sha256 else None


def _as_blob(store: Store, file: Path) -> str | None:
    """Its digest, if it is a blob of stoker's or Ollama's, as `show --modelfile` names them."""
    with suppress(InputError):
        sha256 = parse_digest(file.resolve().name)
        if any(path.resolve() == file.resolve() for path in store.blob_paths(sha256)):
            return sha256
    return None


def _hashed(kind: str, file: Path, on_progress: OnProgress) -> Layer:
    return Layer(kind, read_digest(file, f"Hashing {file.name}", on_progress), file.stat().st_size)
