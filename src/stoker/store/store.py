"""Models by name: stoker's own, else Ollama's, else those in Hugging Face's cache."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.facts.instructions import Instructions
from stoker.facts.model import Model
from stoker.facts.reports import Note, OnProgress, ignore_progress
from stoker.gguf import model_facts
from stoker.settings import Paths
from stoker.store.assembly import Assembler, DamagedModelError, Stored, check_blobs
from stoker.store.blobs import Staged
from stoker.store.duplicates import borrow, stage_bytes
from stoker.store.hub_cache import HubCache, cached_layers
from stoker.store.instructions import encode_config
from stoker.store.manifests import CONFIG, Layer, Manifest, Source
from stoker.store.names import Name, parse_name
from stoker.store.oci import Export, ExportedBlob, RegistryManifest, parse_digest, registry_form
from stoker.store.ollama_models import OllamaModels
from stoker.store.own_models import OwnModels
from stoker.store.tuning import tuning_folder
from stoker.store.uploads import Upload
from stoker.store.workspaces import Watch

__all__ = ["DamagedModelError", "Store"]

_SEE_LIST = "Run `stoker list` to see the models, or `stoker pull NAME` to add one."


class Store:
    def __init__(self, paths: Paths) -> None:
        assembler = Assembler()
        self._paths = paths
        self.root = paths.data / "models"
        self._own = OwnModels(self.root, assembler)
        self._ollama = OllamaModels(paths.ollama_stores, self.root / "ollama", assembler)
        self.blobs = self._own.blobs
        self.hub_cache = HubCache(paths.hub_cache)

    def find(self, name: str) -> Model:
        """Never a path: `name` is untrusted."""
        found = self._find(name)
        return found.model if isinstance(found, Stored) else found

    def models(self) -> list[Model]:
        """Every usable model, the newest first."""
        usable = (found for found in self._survey() if isinstance(found, Model))
        return sorted(usable, key=lambda model: -model.modified_at)

    def damage(self) -> list[Note]:
        """A note for each name that `models` leaves out."""
        faults = [str(found) for found in self._survey() if not isinstance(found, Model)]
        return [Note("damaged-model", text, "warning") for text in faults + self._ollama.refusals()]

    def source(self, model: Model) -> Source | None:
        is_own = model.origin == "store"
        manifest = self._own.manifests.readable(parse_name(model.name)) if is_own else None
        return manifest.source if manifest else None

    def made_by(self, recipe: str) -> list[Manifest]:
        manifests = filter(None, map(self._own.manifests.readable, self._own.manifests.names()))
        return [manifest for manifest in manifests if recipe in manifest.source.recipes]

    def export(self, name: str) -> Export:
        """The model as a registry takes it, which leaves out its settings."""
        found = self._find(name)
        if not isinstance(found, Stored) or found.manifest.registry_form is None:
            raise InputError(f"{name} has no manifest yet. `stoker cp {name} NAME` gives it one.")
        layers = {layer.sha256: layer for layer in found.manifest.layers}.values()
        try:
            check_blobs(list(layers), found.blobs)
        except StokerError as error:
            raise DamagedModelError(f"The model {name} cannot be used: {error}.") from error
        blobs = (ExportedBlob(x.digest, x.size, found.blobs.path(x)) for x in layers)
        return Export(found.manifest.registry_form.text.encode(), tuple(blobs))

    def has_blob(self, digest: str) -> bool:
        """Here or in Ollama's store; it then stays for a `create`."""
        sha256 = parse_digest(digest)
        return self._own.hold(sha256) or bool(self._ollama.blob_paths(sha256))

    def upload(self, digest: str, size: int | None = None) -> Upload:
        """`size`, if the sender has told it, is checked against the disk's free space."""
        return self._own.upload(parse_digest(digest), size)

    def workspace(
        self,
        key: str,
        on_progress: OnProgress,
        *,
        resumable: bool = False,
        while_waiting: Watch | None = None,
    ) -> AbstractContextManager[Path]:
        """A folder for files on their way to `commit`. Processes with one `key` take turns."""
        return self._own.workspace(
            key, on_progress, resumable=resumable, while_waiting=while_waiting
        )

    def reuse(self, workspace: Path, layer: Layer) -> Staged | None:
        """The blob, if stoker or Ollama has it; safe from `remove` while the workspace lives."""
        if self._own.pin(workspace, layer):
            return Staged(layer, None)
        for path in self._ollama.blob_paths(layer.sha256):
            with suppress(StokerError):
                return borrow(workspace, layer, path)
        return None

    def blob_paths(self, sha256: str) -> list[Path]:
        """Its whole copies, here and in Ollama's stores. Only `reuse` keeps one from going."""
        own = [self.blobs.named(sha256)] if self.blobs.is_whole(sha256) else []
        return own + self._ollama.blob_paths(sha256)

    def take(self, workspace: Path, name: str) -> tuple[Manifest, list[Staged]]:
        """The layers of any model that `find` gives, staged for a model made from them."""
        found = self._find(name)
        if isinstance(found, Model):
            files = [borrow(workspace, layer, path) for layer, path in cached_layers(found)]
            return Manifest(found.name, _layers(files), Source(found.name)), files
        files = [
            self.reuse(workspace, layer) or self._refuse_lost(found, layer)
            for layer in found.manifest.layers
        ]
        return found.manifest, files

    def commit(
        self,
        name: Name,
        files: Sequence[Staged],
        source: Source,
        *,
        pulled: RegistryManifest | None = None,
        parent: str = "",
        settings: Mapping[str, str] | None = None,
    ) -> Model:
        """Gives `name` these layers, in place of any that it had, and leaves it its settings.

        `pulled` is the manifest that lists `files`, whose digest the model then keeps.
        `settings` are those of a `create`, and replace those of the one before.
        """
        new = Manifest(str(name), _layers(files), source, parent=parent)
        if pulled:
            new = replace(
                new, layers=pulled.layers, parent=pulled.parent, registry_form=pulled.form
            )
        with self._completed(new, files) as (new, files):
            return self._own.write(name, files, lambda old: new.succeeding(old, settings))

    def copy(self, source: str, destination: str) -> Model:
        """A second name for the same blobs, with the same ID and settings."""
        name = parse_name(destination)
        with (
            self.workspace("copy", ignore_progress) as workspace,
            self._completed(*self.take(workspace, source)) as (manifest, files),
        ):
            return self._own.write(name, files, lambda _: replace(manifest, name=str(name)))

    def change_settings(self, name: str, changes: Mapping[str, str], *, reset: bool) -> Model:
        """An empty value removes its key. With `reset`, only `changes` remain.

        Another program's model becomes one of stoker's first, under the same name.
        """
        model = self.find(name)
        if model.origin != "store":
            model = self.copy(name, model.name)
        parsed = parse_name(model.name)

        def revise(manifest: Manifest | None) -> Manifest:
            if manifest is None:
                raise self._not_found(parsed)
            return manifest.configured(changes, reset=reset)

        return self._own.write(parsed, (), revise)

    def remove(self, name: str) -> list[Note]:
        """Ollama's model of that name is hidden. A note says which other files remain."""
        parsed = parse_name(name)
        notes, tuned = [], None
        with suppress(StokerError):  # A damaged model can be removed.
            tuned = tuning_folder(self._paths, self.find(name).identity)
        if entry := self._ollama.entry(parsed):
            self._ollama.hide(entry)
            text = (
                f"{entry.name} is now hidden from stoker. Its files remain in {entry.store.root}, "
                "which stoker never changes: `ollama rm`, with Ollama as the server, deletes them."
            )
            notes.append(Note("still-in-ollama-store", text))
        was_known = self._own.remove(parsed) or entry is not None
        if parsed.is_on_hub and self.hub_cache.find(parsed):
            text = (
                f"{parsed} is in Hugging Face's cache, which stoker never changes. To delete the "
                f"repository's files there, run `hf cache rm model/{parsed.repository}`."
            )
            if not was_known:
                raise StokerError(text)
            notes.append(Note("still-in-hub-cache", f"Another copy of {text}"))
        elif not was_known:
            raise self._not_found(parsed)
        if tuned and tuned.exists():
            self._remove_unless_shared(tuned)
        return notes

    def _remove_unless_shared(self, tuned: Path) -> None:
        if all(tuning_folder(self._paths, model.identity) != tuned for model in self.models()):
            shutil.rmtree(tuned, ignore_errors=True)

    def _find(self, name: str) -> Stored | Model:
        try:
            parsed = parse_name(name)
        except InputError as error:
            raise NotFoundError(str(error)) from None
        if stored := self._own.open(parsed):
            return stored
        if entry := self._ollama.entry(parsed):
            return self._ollama.open(entry)
        if not parsed.is_on_hub:
            raise self._not_found(parsed)
        if model := self.hub_cache.find(parsed):
            return model
        raise self._not_found(parsed, f"Run `stoker pull {parsed}` to download it.")

    def _survey(self) -> Iterator[Model | DamagedModelError]:
        """What `find` gives or raises for each name."""
        cached = {model.name.lower(): model for model in self.hub_cache.models()}
        entries = {str(entry.name).lower(): entry for entry in self._ollama.entries()}
        own = {str(name).lower(): name for name in self._own.manifests.names()}
        for key in cached | entries | own:
            try:
                if key in own:
                    if stored := self._own.open(own[key]):
                        yield stored.model
                else:
                    yield self._ollama.open(entries[key]).model if key in entries else cached[key]
            except DamagedModelError as error:
                yield error

    @contextmanager
    def _completed(
        self, manifest: Manifest, files: Sequence[Staged]
    ) -> Iterator[tuple[Manifest, Sequence[Staged]]]:
        """With a registry's form, which gives a model its ID, and the config that this needs."""
        if manifest.registry_form:
            yield manifest, files
            return
        with self.workspace("config", ignore_progress) as workspace:
            if not manifest.of_kind(CONFIG):
                config = encode_config(model_facts(self.blobs.weights_of(files)), Instructions())
                files = [*files, stage_bytes(workspace, CONFIG, config)]
            form = registry_form(_layers(files), manifest.parent)
            yield replace(manifest, layers=_layers(files), registry_form=form), files

    def _refuse_lost(self, found: Stored, layer: Layer) -> Staged:
        fault = found.blobs.fault(layer) or f"{found.blobs.path(layer)} does not match its digest"
        raise DamagedModelError(
            f"The model {found.model.name} cannot be used: {fault}. Pull or import it again."
        )

    def _not_found(self, name: Name, step: str = _SEE_LIST) -> NotFoundError:
        if record := self._ollama.hiding_record(name):
            step = f"`stoker rm` hid Ollama's model of that name: delete {record} to use it again."
        elif tags := sorted({*self._own.manifests.tags(name), *self._ollama.tags(name)}):
            step = f"Its stored tags are: {', '.join(tags)}. {step}"
        return NotFoundError(f"Model '{name}' not found. {step}")


def _layers(files: Sequence[Staged]) -> tuple[Layer, ...]:
    return tuple(file.layer for file in files)
