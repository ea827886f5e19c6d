"""Stages files as layers, and converts safetensors once for the same inputs.

The converter is imported where it is used: it brings numpy, which a server should not carry.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stoker import __version__
from stoker.errors import InputError, StokerError
from stoker.models.blobs import Staged, read_digest, stage_copy, stage_layer
from stoker.models.in_place import file_signature, identity_of
from stoker.models.manifests import PROJECTOR, WEIGHTS, Layer, Source
from stoker.models.model import Model
from stoker.models.names import Name
from stoker.models.oci import parse_digest
from stoker.models.store import Store
from stoker.notes import OnProgress

Item = TypeVar("Item")


def with_kinds(weights: tuple[Item, ...], projector: Item | None) -> list[tuple[str, Item]]:
    """Returns a model's files in the order of its layers, each with its layer's kind."""
    return [(WEIGHTS, shard) for shard in weights] + ([(PROJECTOR, projector)] if projector else [])


def stage_own(kind: str, file: Path, on_progress: OnProgress) -> Staged:
    """Stages a file that stoker made in its workspace."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
    return Staged(_hashed(kind, file, on_progress), file)


def stage_foreign(
    store: Store, workspace: Path, kind: str, original: Path, on_progress: OnProgress
) -> Staged:
    """Stages a copy of someone else's file, unless the store has it intact."""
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


def has_safetensors(files: Iterable[str]) -> bool:
    return any("/" not in file and file.endswith(".safetensors") for file in files)


def check_quantization(quantization: str | None, origin: object) -> str | None:
    """Returns the converter's spelling of the quantisation. None stands for its default."""
    if quantization is None:
        return None
    from stoker.convert import QUANTIZATIONS

    if quantization.upper() not in QUANTIZATIONS:
        raise InputError(
            f"{origin} holds safetensors, which stoker converts to {', '.join(QUANTIZATIONS)}, "
            f"not to {quantization}. Choose one of those, or pull a GGUF of the model."
        )
    return quantization.upper()


@dataclass(frozen=True)
class Conversion:
    store: Store
    name: Name
    location: str
    revision: str | None
    inputs: str
    """A hash that changes whenever the source's files do."""
    quantization: str | None

    def reuse(self, workspace: Path) -> Model | None:
        """Gives the name to an earlier result of the same conversion, if one is stored."""
        for earlier in self.store.made_by(self._recipe(self.quantization)):
            files = list(filter(None, (self.store.reuse(workspace, x) for x in earlier.layers)))
            if len(files) == len(earlier.layers):
                source = Source(self.location, self.revision, earlier.source.recipes)
                return self.store.commit(self.name, files, source)
        return None

    def run(self, folder: Path, workspace: Path, on_progress: OnProgress) -> Model:
        from stoker.convert.llama_cpp import convert_any

        output = workspace / "converted"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        try:
            result = convert_any(folder, output, self.quantization, self.store.paths, on_progress)
            files = [
                stage_own(kind, file, on_progress)
                for kind, file in with_kinds((result.weights,), result.projector)
            ]
            recipes = {self._recipe(self.quantization), self._recipe(result.quantization)}
            source = Source(self.location, self.revision, tuple(sorted(recipes)))
            return self.store.commit(self.name, files, source)
        finally:
            shutil.rmtree(output, ignore_errors=True)

    def _recipe(self, quantization: str | None) -> str:
        """Hashes the inputs with stoker's version, since a later converter may do better."""
        return identity_of([self.inputs, quantization or "default", __version__])[:32]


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
    """Returns the digest of a file that is a blob, as `show --modelfile` names them."""
    with suppress(InputError):
        sha256 = parse_digest(file.resolve().name)
        if any(path.resolve() == file.resolve() for path in store.blob_paths(sha256)):
            return sha256
    return None


def _hashed(kind: str, file: Path, on_progress: OnProgress) -> Layer:
    return Layer(kind, read_digest(file, f"Hashing {file.name}", on_progress), file.stat().st_size)
