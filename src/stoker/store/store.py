"""stoker's own models.

A name appears when its manifest does, and that is written last, so readers need no lock.
Writers do their long work in a workspace, and hold the lock only to move files and to sweep.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.facts.model import Model
from stoker.facts.reports import Note, OnProgress
from stoker.settings import Paths
from stoker.store.blobs import Blobs, Staged, links_key
from stoker.store.hub_cache import HubCache
from stoker.store.in_place import identity_of
from stoker.store.manifests import PROJECTOR, WEIGHTS, Layer, Manifest, Manifests, Source
from stoker.store.names import Name, parse_name
from stoker.store.workspaces import Workspaces, locked

_SEE_LIST = "Run `stoker list` to see the models, or `stoker pull hf.co/ORG/REPO` to add one."


class DamagedModelError(StokerError):
    """The name is stored, but its manifest or one of its files cannot be used."""


class Store:
    def __init__(self, paths: Paths) -> None:
        self.root = paths.data / "models"
        self._manifests = Manifests(self.root / "manifests")
        self._workspaces = Workspaces(self.root)
        self.blobs = Blobs(self.root)
        self.hub_cache = HubCache(paths.hub_cache)

    def find(self, name: str) -> Model:
        """A stored model or a GGUF in Hugging Face's cache. Never a path: `name` is untrusted."""
        try:
            parsed = parse_name(name)
        except InputError as error:
            raise NotFoundError(str(error)) from None
        model = self._stored(parsed) or (self.hub_cache.find(parsed) if parsed.is_on_hub else None)
        if model is None:
            step = f"Run `stoker pull {parsed}` to download it." if parsed.is_on_hub else _SEE_LIST
            raise self._not_found(parsed, step)
        return model

    def models(self) -> list[Model]:
        """Every usable model, the newest first."""
        found = {model.name.lower(): model for model in self.hub_cache.models()}
        for name in self._manifests.names():
            found.pop(str(name).lower(), None)
            with suppress(DamagedModelError):
                if model := self._stored(name):
                    found[model.name.lower()] = model
        return sorted(found.values(), key=lambda model: -model.modified_at)

    def damage(self) -> list[Note]:
        """A note for each name that `models` leaves out."""
        notes = []
        for name in self._manifests.names():
            try:
                self._stored(name)
            except DamagedModelError as error:
                notes.append(Note("damaged-model", str(error), "warning"))
        return notes

    def source(self, model: Model) -> Source | None:
        manifest = self._readable(parse_name(model.name)) if model.origin == "store" else None
        return manifest.source if manifest else None

    def made_by(self, recipe: str) -> list[Manifest]:
        manifests = filter(None, map(self._readable, self._manifests.names()))
        return [manifest for manifest in manifests if recipe in manifest.source.recipes]

    @contextmanager
    def workspace(
        self, key: str, on_progress: OnProgress, *, resumable: bool = False
    ) -> Iterator[Path]:
        """A folder for files on their way to `commit`. Processes with one `key` take turns."""
        with self._workspaces.open(key, on_progress, resumable=resumable) as folder:
            with self._lock():
                self._workspaces.sweep()
            yield folder

    def reuse(self, workspace: Path, layer: Layer) -> Staged | None:
        """The stored blob, if there is one; it is safe from `remove` while the workspace lives."""
        with self._lock():
            if self.blobs.fault(layer):
                return None
            self._workspaces.pin(workspace, layer.sha256)
        return Staged(layer, None)

    def commit(self, name: Name, files: Sequence[Staged], source: Source) -> Model:
        """Gives `name` these layers, in place of any that it had."""
        layers = tuple(file.layer for file in files)
        with self._lock():
            earlier = self._readable(name)
            manifest = Manifest(str(name), layers, source, earlier.settings if earlier else {})
            released = self._mentioned(name)
            for file in files:
                self.blobs.add(file)
            self.blobs.link_shards(manifest.of_kind(WEIGHTS))
            self._manifests.write(name, manifest)
            self._sweep(released)
            return self._model(name, manifest)

    def change_settings(self, name: str, changes: Mapping[str, str], *, reset: bool) -> Model:
        """An empty value removes its key. With `reset`, only `changes` remain."""
        parsed = parse_name(name)
        with self._lock():
            manifest = self._manifests.read(parsed)
            if manifest is None:
                raise self._not_found(parsed, _SEE_LIST)
            merged = {**({} if reset else manifest.settings), **changes}
            manifest = replace(manifest, settings={k: v for k, v in sorted(merged.items()) if v})
            self._manifests.write(parsed, manifest)
            return self._model(parsed, manifest)

    def remove(self, name: str) -> list[Note]:
        """Frees the blobs that no other name uses. A note says if the name still finds a model."""
        parsed = parse_name(name)
        path = self._manifests.path(parsed)
        is_cached = parsed.is_on_hub and self.hub_cache.find(parsed)
        in_cache = (
            f"{parsed} is in Hugging Face's cache, which stoker never changes. To delete the "
            f"repository's files there, run `hf cache rm model/{parsed.repository}`."
        )
        with self._lock():
            if not path.exists():
                raise StokerError(in_cache) if is_cached else self._not_found(parsed, _SEE_LIST)
            released = self._mentioned(parsed)
            path.unlink()
            self._sweep(released)
        return [Note("still-in-hub-cache", f"Another copy of {in_cache}")] if is_cached else []

    def _lock(self) -> AbstractContextManager[bool]:
        return locked(self.root / "locks" / "store")

    def _readable(self, name: Name) -> Manifest | None:
        try:
            return self._manifests.read(name)
        except (StokerError, OSError):
            return None

    def _stored(self, name: Name) -> Model | None:
        manifest = None
        try:
            manifest = self._manifests.read(name)
            return self._model(name, manifest) if manifest else None
        except (StokerError, OSError) as error:
            if manifest and manifest != self._readable(name):
                return self._stored(name)  # Replaced or removed while it was being read.
            raise DamagedModelError(
                f"The model {name} cannot be used: {str(error).rstrip('.')}. "
                f"`stoker rm {name}` removes it."
            ) from error

    def _model(self, name: Name, manifest: Manifest) -> Model:
        weights, projectors = manifest.of_kind(WEIGHTS), manifest.of_kind(PROJECTOR)
        paths = self.blobs.weight_paths(weights)
        fault = next(filter(None, map(self.blobs.fault, manifest.layers)), None)
        if fault or not paths or not all(map(Path.exists, paths)):
            raise StokerError(f"{fault or 'its weights are missing'}. Pull or import it again.")
        return Model(
            name=manifest.name,
            weights=paths,
            projector=self.blobs.path(projectors[0]) if projectors else None,
            origin="store",
            identity=identity_of(layer.sha256 for layer in (*weights, *projectors)),
            size=sum(layer.size for layer in manifest.layers),
            modified_at=self._manifests.path(name).stat().st_mtime,
            settings=manifest.settings,
        )

    def _mentioned(self, name: Name) -> set[str]:
        """The digests in a manifest's text, which a damaged or newer one may still show."""
        try:
            text = self._manifests.path(name).read_text("latin-1").replace("\0", "")
        except OSError:
            return set()
        return set(re.findall(r"[0-9a-f]{64}", text))

    def _sweep(self, released: set[str]) -> None:
        """Deletes unused blobs: all of them, or only `released` while a manifest is unreadable."""
        names = self._manifests.names()
        readable = [manifest for name in names if (manifest := self._readable(name))]
        candidates = self.blobs.digests() if len(readable) == len(names) else released
        used = self._workspaces.sweep().union(*map(self._mentioned, names))
        self.blobs.delete(candidates - used, {links_key(m.of_kind(WEIGHTS)) for m in readable})
        self._manifests.tidy()

    def _not_found(self, name: Name, step: str) -> NotFoundError:
        siblings = self._manifests.path(name).parent.glob("[!.]*.json")
        if tags := sorted(path.stem for path in siblings):
            step = f"Its stored tags are: {', '.join(tags)}. {step}"
        return NotFoundError(f"Model '{name}' not found. {step}")
