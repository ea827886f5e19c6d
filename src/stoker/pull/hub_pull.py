"""One pull, from a repository's listing to a stored name."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.download import bytes_kept
from stoker.errors import InputError, NotFoundError, StokerError
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress, ignore_progress
from stoker.facts.units import MIB
from stoker.files import read_text, require_space
from stoker.pull.conversion import Conversion, check_quantization, has_safetensors
from stoker.pull.hub import Listing, RemoteFile, Repository
from stoker.pull.staging import stage_foreign, stage_own, with_kinds
from stoker.store import Store
from stoker.store.blobs import Staged
from stoker.store.duplicates import MismatchError, stage_layer
from stoker.store.in_place import check_model, identity_of
from stoker.store.manifests import Layer, Source
from stoker.store.names import HUB_HOST, Name
from stoker.store.variants import Variant, choose_variant, find_variants

_CONFIG = "config.json"
_SMALLEST_WITH_PROGRESS = MIB
# A little over each type's own width: embeddings and odd-sized rows are stored wider.
_BITS_PER_WEIGHT = {"F16": 16.1, "Q8_0": 8.6, "Q4_K_M": 5.5, "Q4_K_S": 5.3, "Q4_0": 5.0}


@dataclass(frozen=True)
class HubPull:
    store: Store
    name: Name
    repository: Repository
    listing: Listing
    on_progress: OnProgress

    def run(self) -> Model:
        variants = find_variants(self.listing.files)
        if variant := choose_variant(variants, self.name.chosen_tag):
            return self._pull_gguf(variant)
        if variants:
            raise NotFoundError(
                f"{self._location} has no {self.name.tag}. Choose one of: "
                f"{', '.join(sorted(variant.tag for variant in variants))}."
            )
        if not has_safetensors(self.listing.files) or _CONFIG not in self.listing.files:
            raise NotFoundError(
                f"{self._location} has no GGUF model, and no safetensors with a {_CONFIG}. Look "
                f"for a GGUF of it: https://huggingface.co/models?library=gguf&search="
                f"{self.name.model}"
            )
        return self._pull_safetensors()

    @property
    def _location(self) -> str:
        return f"{HUB_HOST}/{self.repository.name}"

    def _pull_gguf(self, variant: Variant) -> Model:
        if variant.missing:
            raise StokerError(
                f"Missing shard: {self._location} does not have {variant.missing[0]}. Choose "
                "another quantisation, or try again once its upload is complete."
            )
        parts = [
            (kind, self.listing.files[path])
            for kind, path in with_kinds(variant.weights, variant.projector)
        ]
        with self._workspace([file for _, file in parts]) as (workspace, folder):
            stored = [self._reuse(workspace, kind, file) for kind, file in parts]
            absent = [file for (_, file), found in zip(parts, stored, strict=True) if not found]
            self._require_space(folder, absent)
            files = [
                found or self._stage(folder, kind, file)
                for (kind, file), found in zip(parts, stored, strict=True)
            ]
            paths = list(map(self.store.blobs.location, files))
            check_model(paths[: len(variant.weights)], paths[-1] if variant.projector else None)
            return self.store.commit(self.name, files, Source(self._location, self.listing.commit))

    def _reuse(self, workspace: Path, kind: str, file: RemoteFile) -> Staged | None:
        """The store's blob, or a copy of Ollama's or of the cache's, unless that is damaged."""
        cached = self._cached(file)
        if file.sha256 is None or file.size is None:
            if cached is None:
                return None
            return stage_foreign(self.store, workspace, kind, cached, self.on_progress)
        layer = Layer(kind, file.sha256, file.size)
        staged = self.store.reuse(workspace, layer, self.on_progress)
        if cached and not staged:
            with suppress(MismatchError):
                return stage_layer(workspace, layer, cached, self.on_progress)
        return staged

    def _stage(self, folder: Path, kind: str, file: RemoteFile) -> Staged:
        path = self._download(folder, file)
        if file.sha256 is None:
            return stage_own(kind, path, self.on_progress)
        return Staged(Layer(kind, file.sha256, path.stat().st_size), path)

    def _pull_safetensors(self) -> Model:
        from stoker.convert import wanted_files

        quantization = check_quantization(self.name.chosen_tag, self._location)
        files = [self.listing.files[path] for path in wanted_files(list(self.listing.files))]
        commit = self.listing.commit
        conversion = Conversion(
            self.store, self.name, self._location, commit, self._fingerprint(files), quantization
        )
        with self._workspace(files) as (workspace, folder):
            if model := conversion.reuse(workspace):
                return model
            _inspect(self._fetch(folder, self.listing.files[_CONFIG]))
            absent = [file for file in files if not self._cached(file)]
            self._require_space(folder, absent, self._converted_size(files, quantization))
            for file in files:
                if file.path != _CONFIG:
                    self._fetch(folder, file)
            return conversion.run(folder, workspace, self.on_progress)

    def _converted_size(self, files: Sequence[RemoteFile], quantization: str | None) -> int:
        parameters = self.listing.parameters or sum(file.size or 0 for file in files) // 2
        bits = _BITS_PER_WEIGHT.get(quantization or "Q8_0", _BITS_PER_WEIGHT["F16"])
        return int(parameters * bits / 8)

    def _fingerprint(self, files: Sequence[RemoteFile]) -> str:
        """Survives a commit that changes other files only."""
        return identity_of(f"{file.path} {file.blob or self.listing.commit}" for file in files)

    @contextmanager
    def _workspace(self, files: Sequence[RemoteFile]) -> Iterator[tuple[Path, Path]]:
        """The workspace, and the folder in it that mirrors the repository."""
        key = f"pull {self._fingerprint(files)}"
        with self.store.workspace(key, self.on_progress, resumable=True) as workspace:
            folder = workspace / "source" / self.name.model.lower()
            try:
                yield workspace, folder
            except InputError as error:
                # The repository's files are at fault, so keeping them for a retry is of no use.
                shutil.rmtree(workspace, ignore_errors=True)
                raise StokerError(str(error).replace(str(folder), self._location)) from error

    def _cached(self, file: RemoteFile) -> Path | None:
        return self.store.hub_cache.file(
            self.repository.name, self.listing.commit, file.path, file.blob, file.size
        )

    def _require_space(self, folder: Path, absent: Sequence[RemoteFile], extra: int = 0) -> None:
        to_come = sum(max((f.size or 0) - bytes_kept(folder / f.path), 0) for f in absent)
        require_space(self.store.root, to_come + extra, f"Pulling {self.name}")

    def _fetch(self, folder: Path, file: RemoteFile) -> Path:
        """Puts the file in `folder`: a link to the cache's copy, else a download."""
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if cached := self._cached(file):
            path.unlink(missing_ok=True)
            for link in (path.symlink_to, path.hardlink_to):
                with suppress(OSError):
                    link(cached.resolve())
                    return path
        return self._download(folder, file)

    def _download(self, folder: Path, file: RemoteFile) -> Path:
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        is_small = file.size is not None and file.size < _SMALLEST_WITH_PROGRESS
        is_shown = not is_small or file.path.lower().endswith(".gguf")
        on_progress = self.on_progress if is_shown else ignore_progress
        self.repository.download(self.listing.commit, file, path, on_progress)
        return path


def _inspect(config_path: Path) -> None:
    from stoker.convert import inspect_config

    try:
        # Python's own parser, since transformers writes Infinity and NaN into some configs.
        config = json.loads(read_text(config_path))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{config_path} is not a JSON object. Look for a GGUF of the model.")
    inspect_config(config)
