"""Finds models by name: in stoker's own store, else Ollama's, else Hugging Face's cache."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.files import locked
from stoker.gguf.model import model_facts
from stoker.models.in_place import HubCache, cached_layers, tuning_folder
from stoker.models.layers import DamagedModelError, StoredModel, encode_config
from stoker.models.manifests import (
    CONFIG,
    Layer,
    Manifest,
    Manifests,
    Provenance,
    parse_digest,
    registry_form,
)
from stoker.models.model import Model, ModelfileInstructions
from stoker.models.names import Name, parse_name, with_hub_hint
from stoker.models.ollama import OllamaModels
from stoker.models.own import OwnModels
from stoker.models.staging import Staged, Upload, Workspace, weights_of
from stoker.notes import Note, OnProgress, Progress, ignore_progress
from stoker.settings import Paths

__all__ = ["DamagedModelError", "Store"]

_SEE_LIST = "Run `stoker list` to see the models, or `stoker pull NAME` to add one."


class Export(NamedTuple):
    """A model as a registry takes it, which leaves out its settings."""

    manifest: bytes
    blobs: dict[Layer, Path]
    """Each blob once, the config last."""


class Store:
    def __init__(self, paths: Paths) -> None:
        self.paths = paths
        self.root = paths.data / "models"
        self.own = OwnModels(self.root)
        self.ollama = OllamaModels(paths.ollama_stores, self.root / "ollama")
        self.hub_cache = HubCache(*filter(None, (paths.hub_cache, paths.llama_cache)))
        self._foreign_settings = ForeignSettings(self.root)

    def find(self, name: str) -> Model:
        """Returns the model of that name. The name is untrusted, so it is never taken as a path."""
        found = self._find(name)
        return found.model if isinstance(found, StoredModel) else found

    def has(self, name: str) -> bool:
        """Returns whether the name exists, even if its model is damaged."""
        try:
            self._find(name)
        except StokerError as error:
            return not isinstance(error, NotFoundError)
        return True

    def is_safe_to_pull(self, name: str) -> bool:
        """Returns whether a pull would lose nothing: the name is free, or was itself pulled."""
        manifest = self.own.manifests.readable(parse_name(name))
        return manifest is None or manifest.is_pulled

    def names(self) -> list[Name]:
        """Returns every name, including those of damaged models."""
        names = [parse_name(model.name) for model in self.hub_cache.models()]
        names += [*(entry.name for entry in self.ollama.entries()), *self.own.manifests.names()]
        by_key = {str(name).lower(): name for name in names}
        return [by_key[key] for key in sorted(by_key)]

    def models(self) -> list[Model]:
        """Returns every usable model, the newest first."""
        usable = (found for found in self._open_all() if isinstance(found, Model))
        return sorted(usable, key=lambda model: -model.modified_at)

    def damage(self) -> list[Note]:
        """Returns a note for each name that `models` leaves out."""
        faults = [str(found) for found in self._open_all() if not isinstance(found, Model)]
        return [Note("damaged-model", text, "warning") for text in faults + self.ollama.refusals()]

    def source(self, model: Model) -> Provenance | None:
        is_own = model.origin == "store"
        manifest = self.own.manifests.readable(parse_name(model.name)) if is_own else None
        return manifest.source if manifest else None

    def export(self, name: str) -> Export:
        found = self._find(name)
        if not isinstance(found, StoredModel) or found.manifest.registry_form is None:
            raise InputError(f"{name} has no manifest yet. `stoker cp {name} NAME` gives it one.")
        blobs = {layer.sha256: (layer, path) for layer, path in _files(found)}
        return Export(found.manifest.registry_form.text.encode(), dict(blobs.values()))

    def has_blob(self, digest: str) -> bool:
        """Looks here and in Ollama's store, and keeps a found blob for a coming `create`."""
        sha256 = parse_digest(digest)
        return self.own.hold(sha256) or bool(self.ollama.blob_paths(sha256))

    def blob_paths(self, sha256: str) -> list[Path]:
        """Returns the blob's copies, here and in Ollama's stores, without pinning any."""
        own = [self.own.blobs.path(sha256)] if self.own.blobs.is_whole(sha256) else []
        return own + self.ollama.blob_paths(sha256)

    def upload(self, digest: str, size: int | None = None) -> Upload:
        """Begins an upload. `size`, if known, is checked against the disk's free space."""
        return Upload(self.own, parse_digest(digest), size)

    @contextmanager
    def workspace(
        self,
        key: str,
        on_progress: OnProgress,
        *,
        resumable: bool = False,
        while_waiting: Callable[[Path], None] | None = None,
    ) -> Iterator[Workspace]:
        """Opens a workspace. While another process has `key`, `while_waiting` gets its folder."""

        def say_so(_: Path) -> None:
            on_progress(Progress("Waiting for another stoker that has the same files"))

        with self.own.work_folder(key, resumable, while_waiting or say_so) as folder:
            yield Workspace(folder, on_progress, self.own, self.blob_paths)

    def take(self, workspace: Workspace, name: str) -> tuple[Manifest, list[Staged]]:
        """Borrows an existing model's layers for a new model, which may not keep them all."""
        found = self._find(name)
        if isinstance(found, Model):
            files = cached_layers(found)
            layers = tuple(layer for layer, _ in files)
            manifest = Manifest(found.name, layers, Provenance(found.name), dict(found.settings))
        else:
            files = _files(found)
            manifest = replace(found.manifest, settings=dict(found.model.settings))
        return manifest, [workspace.borrow(layer, path) for layer, path in files]

    def commit(
        self,
        workspace: Workspace,
        name: Name,
        files: Sequence[Staged],
        source: Provenance,
        *,
        pulled: Manifest | None = None,
        parent: str = "",
        settings: Mapping[str, str] | None = None,
    ) -> Model:
        """Gives `name` these layers, in place of any that it had, and leaves it its settings.

        `pulled` is the registry's manifest that lists `files`, whose digest the model then keeps.
        `settings` are those of a `create`, and replace those of the one before.
        """
        new = pulled or Manifest("", (), source, parent=parent)
        new, files = _completed(workspace, replace(new, name=str(name), source=source), files)
        # In Hugging Face's cache, a name without a tag stands for one with.
        cached = self.hub_cache.find(name) if name.is_on_hub else None
        record = self._foreign_settings.record
        inherited = record(name) or (record(parse_name(cached.name)) if cached else None)
        return self._write(name, files, lambda old: new.succeeding(old or inherited, settings))

    def copy(
        self, source: str, destination: str, on_progress: OnProgress = ignore_progress
    ) -> Model:
        """Stores a copy with the same ID and settings. It may have the source's own name."""
        name = parse_name(destination)
        with self.workspace(f"copy {str(name).lower()}", on_progress) as workspace:
            manifest, files = _completed(workspace, *self.take(workspace, source))
            return self._write(name, files, lambda _: replace(manifest, name=str(name)))

    def change_settings(self, name: str, changes: Mapping[str, str], *, reset: bool) -> Model:
        """Applies `changes`, where an empty value removes its key. `reset` drops all others."""
        model = self.find(name)
        parsed = parse_name(model.name)
        if model.origin != "store":
            self._foreign_settings.change(parsed, changes, reset=reset)
            return self.find(name)

        def revise(manifest: Manifest | None) -> Manifest:
            if manifest is None:
                raise self._not_found(parsed)
            return manifest.configured(changes, reset=reset)

        return self.own.write(parsed, (), revise)

    def remove(self, name: str) -> list[Note]:
        """Removes stoker's model and hides Ollama's. The notes say which files remain."""
        parsed = parse_name(name)
        notes, tuned = [], None
        with suppress(StokerError):  # A damaged model can be removed.
            tuned = tuning_folder(self.paths, self.find(name).identity)
        if entry := self.ollama.entry(parsed):
            self.ollama.hide(entry)
            text = (
                f"{entry.name} is now hidden from stoker. Its files remain in {entry.store.root}, "
                "which stoker never changes: `ollama rm`, with Ollama as the server, deletes them."
            )
            notes.append(Note("still-in-ollama-store", text))
        was_known = self.own.remove(parsed) or entry is not None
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
        self._foreign_settings.remove(parsed)
        if tuned and tuned.exists():
            in_use = (tuning_folder(self.paths, model.identity) for model in self.models())
            if tuned not in in_use:
                shutil.rmtree(tuned, ignore_errors=True)
        return notes

    def _write(
        self, name: Name, files: Sequence[Staged], revise: Callable[[Manifest | None], Manifest]
    ) -> Model:
        model = self.own.write(name, [(x.layer, x.file) for x in files], revise)
        self._foreign_settings.remove(name)
        return model

    def _find(self, name: str) -> StoredModel | Model:
        try:
            parsed = parse_name(name)
        except InputError as error:
            raise NotFoundError(with_hub_hint(str(error), name)) from None
        if stored := self.own.open(parsed):
            return stored
        if entry := self.ollama.entry(parsed):
            stored = entry.open()
            return replace(stored, model=self._foreign_settings.applied(stored.model))
        if not parsed.is_on_hub:
            raise self._not_found(parsed, with_hub_hint(_SEE_LIST, name))
        if model := self.hub_cache.find(parsed):
            return self._foreign_settings.applied(model)
        raise self._not_found(parsed, f"Run `stoker pull {parsed}` to download it.")

    def _open_all(self) -> Iterator[Model | DamagedModelError]:
        """Yields what `find` returns or raises for each name."""
        cached = {model.name.lower(): model for model in self.hub_cache.models()}
        entries = {str(entry.name).lower(): entry for entry in self.ollama.entries()}
        own = {str(name).lower(): name for name in self.own.manifests.names()}
        for key in cached | entries | own:
            try:
                if key in own:
                    if stored := self.own.open(own[key]):
                        yield stored.model
                else:
                    model = entries[key].open().model if key in entries else cached[key]
                    yield self._foreign_settings.applied(model)
            except DamagedModelError as error:
                yield error

    def _not_found(self, name: Name, step: str = _SEE_LIST) -> NotFoundError:
        siblings = self.ollama.entries(name.host, name.namespace, name.model)
        if record := self.ollama.hiding_record(name):
            step = f"`stoker rm` hid Ollama's model of that name: delete {record} to use it again."
        elif tags := sorted({*self.own.manifests.tags(name), *(x.name.tag for x in siblings)}):
            step = f"Its stored tags are: {', '.join(tags)}. {step}"
        return NotFoundError(f"Model '{name}' not found. {step}")


class ForeignSettings:
    """Keeps the settings of models in Ollama's store or Hugging Face's cache.

    They are kept apart from the model, so that its name goes on following the other program's
    pulls. Each record is a manifest without layers.
    """

    def __init__(self, root: Path) -> None:
        self._records = Manifests(root / "settings")
        self._lock = root / "locks" / "settings"

    def record(self, name: Name) -> Manifest | None:
        return self._records.readable(name)

    def applied(self, model: Model) -> Model:
        try:
            record = self._records.read(parse_name(model.name))
        except (StokerError, OSError) as error:
            raise DamagedModelError(f"The model {model.name} cannot be used: {error}") from error
        return replace(model, settings=record.settings) if record else model

    def change(self, name: Name, changes: Mapping[str, str], *, reset: bool) -> None:
        with locked(self._lock):
            record = self._records.read(name) or Manifest(str(name), (), Provenance(""))
            self._records.write(name, record.configured(changes, reset=reset))

    def remove(self, name: Name) -> None:
        if (path := self._records.path(name)).exists():
            with locked(self._lock):
                path.unlink(missing_ok=True)
                self._records.tidy()


def _files(found: StoredModel) -> list[tuple[Layer, Path]]:
    """Returns every layer with its blob. It checks them all, since `find` rechecks only GGUFs."""
    try:
        found.blobs.check(found.manifest.layers)
    except StokerError as error:
        raise DamagedModelError(f"The model {found.model.name} cannot be used: {error}.") from error
    return [(layer, found.blobs.path(layer.sha256)) for layer in found.manifest.layers]


def _completed(
    workspace: Workspace, manifest: Manifest, files: Sequence[Staged]
) -> tuple[Manifest, list[Staged]]:
    """Copies borrowed files, and adds the config and the registry form that give a model its ID."""
    files = workspace.copied(files)
    if manifest.registry_form:
        return manifest, files
    if all(file.layer.kind != CONFIG for file in files):
        config = encode_config(model_facts(weights_of(files)), ModelfileInstructions())
        files.append(workspace.stage_bytes(CONFIG, config))
    layers = tuple(file.layer for file in files)
    form = registry_form(layers, manifest.parent)
    return replace(manifest, layers=layers, registry_form=form), files
