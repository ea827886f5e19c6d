"""From a manifest and its blobs to a `Model`, whichever store holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from stoker.errors import StokerError
from stoker.facts.instructions import Instructions
from stoker.facts.model import Model
from stoker.store.in_place import identity_of
from stoker.store.instructions import read_instructions
from stoker.store.manifests import ADAPTER, DRAFT, GGUF_KINDS, PROJECTOR, WEIGHTS, Layer, Manifest
from stoker.store.oci import unusable

_MAX_REMEMBERED = 256


class DamagedModelError(StokerError):
    """The name is stored, but its manifest or one of its files cannot be used."""


class BlobFolder(Protocol):
    def path(self, layer: Layer) -> Path: ...

    def fault(self, layer: Layer) -> str | None: ...

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]: ...


@dataclass(frozen=True)
class Stored:
    model: Model
    manifest: Manifest
    blobs: BlobFolder


class Assembler:
    """Every request comes through here, so small layers are read once: a digest fixes them."""

    def __init__(self) -> None:
        self._instructions: dict[tuple[Layer, ...], Instructions] = {}

    def instructions(self, layers: tuple[Layer, ...], blobs: BlobFolder) -> Instructions:
        if (known := self._instructions.get(layers)) is None:
            reason = unusable(layers)
            # A cloud model's config says more than the lack of weights does.
            check_blobs([x for x in layers if not reason or "/" not in x.kind], blobs)
            known = read_instructions(layers, blobs.path)
            if reason:
                raise StokerError(reason)
            if len(self._instructions) >= _MAX_REMEMBERED:
                self._instructions.clear()
            self._instructions[layers] = known
        return known

    def assemble(
        self,
        manifest: Manifest,
        blobs: BlobFolder,
        origin: Literal["store", "ollama"],
        modified_at: float,
    ) -> Stored:
        instructions = self.instructions(manifest.layers, blobs)
        files = [layer for kind in GGUF_KINDS for layer in manifest.of_kind(kind)]
        check_blobs(files, blobs)
        weights = blobs.weight_paths(manifest.of_kind(WEIGHTS))
        if len(weights) > 1 and not all(map(Path.exists, weights)):
            raise StokerError("the links to its shards are missing. Pull or import it again")
        model = Model(
            name=manifest.name,
            weights=weights,
            projector=next(map(blobs.path, manifest.of_kind(PROJECTOR)), None),
            origin=origin,
            identity=identity_of(layer.sha256 for layer in files),
            size=sum(layer.size for layer in manifest.layers),
            modified_at=modified_at,
            settings=manifest.settings,
            instructions=instructions,
            adapters=tuple(map(blobs.path, manifest.of_kind(ADAPTER))),
            draft=next(map(blobs.path, manifest.of_kind(DRAFT)), None),
            manifest_digest=manifest.registry_form.sha256 if manifest.registry_form else "",
            parent=manifest.parent,
        )
        return Stored(model, manifest, blobs)


def check_blobs(layers: Sequence[Layer], blobs: BlobFolder) -> None:
    if fault := next(filter(None, map(blobs.fault, layers)), None):
        raise StokerError(f"{fault}. Pull or import it again")
