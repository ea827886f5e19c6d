"""Verifies models' files against their digests."""

import errno
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stoker.errors import StokerError
from stoker.files import file_signature, file_size
from stoker.models.in_place import cached_layers, named_digest
from stoker.models.layers import DamagedModelError
from stoker.models.manifests import GGUF_KINDS, Layer, Manifest, unusable
from stoker.models.names import Name, parse_name
from stoker.models.ollama import OllamaEntry
from stoker.models.staging import read_digest
from stoker.models.store import Store
from stoker.notes import OnProgress, ignore_progress


@dataclass(frozen=True)
class Verdict:
    name: str
    state: Literal["ok", "damaged", "unchecked"]
    detail: str = ""
    """The cause and the next step, as sentences."""


def verify(store: Store, name: str | None, on_progress: OnProgress) -> Iterator[Verdict]:
    """Checks one model, or all. A stored blob that fails is refused until it is replaced."""
    verifier = _Verifier(store, on_progress)
    for each in store.names() if name is None else [parse_name(name)]:
        try:
            yield verifier.check(each)
        except DamagedModelError as error:
            yield Verdict(str(each), "damaged", str(error))


class _Verifier:
    """Has a method for each place that a model can be in, which returns None if all is well."""

    def __init__(self, store: Store, on_progress: OnProgress) -> None:
        self._store = store
        self._on_progress = on_progress
        self._faults: dict[Path, str | None] = {}

    def check(self, name: Name) -> Verdict:
        if self._store.own.manifests.path(name).exists():
            verdict = self._own(self._store.own.manifests.readable(name))
        elif entry := self._store.ollama.entry(name):
            verdict = self._ollamas(entry)
        else:
            verdict = self._cached(name)
        # Whole files can still make a model that cannot be opened.
        return verdict or Verdict(self._store.find(str(name)).name, "ok")

    def _own(self, manifest: Manifest | None) -> Verdict | None:
        if manifest is None:
            return None
        blobs, name = self._store.own.blobs, manifest.name
        faults = [self._own_fault(layer) or blobs.fault(layer) for layer in manifest.layers]
        if fault := next(filter(None, faults), None):
            return _damaged(name, fault, _repair_step(manifest))
        if all(map(blobs.owns, manifest.layers)):
            return None
        detail = (
            f"{self._store.find(name).name} depends on a file outside the store. "
            f"`stoker cp {name} {name}` gives it a copy of its own."
        )
        return Verdict(name, "ok", detail)

    def _own_fault(self, layer: Layer) -> str | None:
        path = self._store.own.blobs.path(layer.sha256)
        if file_size(path) != layer.size:
            return None
        signature = file_signature(path)
        fault = self._fault(layer, path)
        self._store.own.record_check(layer, signature, is_damaged=fault is not None)
        return fault

    def _ollamas(self, entry: OllamaEntry) -> Verdict | None:
        name = str(entry.name)
        try:
            layers = entry.manifest().layers
        except (StokerError, OSError):
            return None
        if reason := unusable(layers):
            return Verdict(name, "unchecked", f"stoker does not use {name}: {reason}.")
        for layer in layers:
            path = entry.store.path(layer.sha256)
            if fault := entry.store.fault(layer) or self._fault(layer, path):
                step = f"Run `stoker pull {name}`, or remove it in Ollama and add it there again"
                return _damaged(name, fault, step)
        return None

    def _cached(self, name: Name) -> Verdict | None:
        model = self._store.find(str(name))
        if not all(map(named_digest, filter(None, (*model.weights, model.projector)))):
            detail = f"Hugging Face's cache has no digests for the files of {model.name}."
            return Verdict(model.name, "unchecked", detail)
        for layer, path in cached_layers(model):
            if fault := self._fault(layer, path):
                step = f"`stoker pull {model.name}` stores a whole copy"
                return _damaged(model.name, fault, step)
        return None

    def _fault(self, layer: Layer, path: Path) -> str | None:
        """Reads a file once, however many models have it."""
        if path not in self._faults:
            on_progress = self._on_progress if layer.kind in GGUF_KINDS else ignore_progress
            try:
                found = read_digest(path, f"Verifying {layer.sha256[:12]}", on_progress)
                fault = None if found == layer.sha256 else f"{path} does not match its digest"
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                fault = f"the disk cannot read {path}"
            self._faults[path] = fault
        return self._faults[path]


def _damaged(name: str, fault: str, step: str) -> Verdict:
    unload = f"If a server has it loaded, then run `stoker stop {name}`."
    return Verdict(name, "damaged", f"{name} is damaged: {fault}. {step}. {unload}")


def _repair_step(manifest: Manifest) -> str:
    if manifest.is_pulled:
        return f"`stoker pull {manifest.name}` repairs it"
    if manifest.source.revision:
        return f"Pull {manifest.source.location} again, which it is a copy of"
    return f"Import, create or copy it again from {manifest.source.location}"
