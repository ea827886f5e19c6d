"""Reads Ollama's stores, and never writes to them.

A name is a file `HOST/NAMESPACE/MODEL/TAG` under `manifests-v2/` (a link to a blob, or a copy of
it) or else under `manifests/`, in its owner's letter case. Layers are `blobs/sha256-HEX`.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import InputError, StokerError
from stoker.files import file_size, load_record, save_record, storable
from stoker.models.layers import BlobFolder, DamagedModelError, StoredModel, link
from stoker.models.manifests import (
    MAX_MANIFEST_BYTES,
    Layer,
    Manifest,
    parse_digest,
    parse_manifest,
    record_path,
)
from stoker.models.names import Name, canonical_host, parse_name

_LAYOUTS = ("manifests-v2", "manifests")
_FORMAT = 1


@dataclass(frozen=True)
class OllamaEntry:
    """A name in Ollama's store."""

    name: Name
    path: Path
    store: "OllamaStore"

    def manifest(self) -> Manifest:
        def listed(digest: str) -> bytes:
            return _read_manifest(self.store.path(parse_digest(digest)))

        data = _read_manifest(self.path)
        return parse_manifest(data, listed, str(self.name), storable(self.store.root))

    def open(self) -> StoredModel:
        try:
            return self.store.open(self.manifest(), self.path.lstat().st_mtime)
        except (StokerError, OSError) as error:
            raise DamagedModelError(
                f"Ollama's model {self.name} cannot be used: {str(error).rstrip('.')}. "
                f"`stoker rm {self.name}` hides it."
            ) from error

    def fingerprint(self) -> str:
        """Hashes the manifest's bytes, which works for a damaged one too."""
        try:
            return hashlib.sha256(_read_manifest(self.path)).hexdigest()
        except (StokerError, OSError):
            return ""


class OllamaStore(BlobFolder):
    origin = "ollama"

    def __init__(self, root: Path, links: Path) -> None:
        super().__init__(links)
        self.root = root.absolute()
        self._blobs = self.root / "blobs"

    def refusal(self) -> str | None:
        """Returns a message if the store cannot be listed because another user owns it."""
        for layout in _LAYOUTS:
            try:
                os.scandir(self.root / layout).close()
            except PermissionError:
                return (
                    f"Ollama's models in {self.root} cannot be read by this user. Join the group "
                    "that owns the folder, or set OLLAMA_MODELS to another."
                )
            except OSError:
                continue
        return None

    def path(self, sha256: str) -> Path:
        """Returns the blob's path. Stores from before 2024 have a colon in its name."""
        path = self._blobs / f"sha256-{sha256}"
        if file_size(path) is None and file_size(old := self._blobs / f"sha256:{sha256}"):
            return old
        return path

    def fault(self, layer: Layer) -> str | None:
        path = self.path(layer.sha256)
        size = file_size(path)
        if size == layer.size:
            return None if os.access(path, os.R_OK) else f"this user may not read {path}"
        if size is not None:
            return f"{path} has {size:,} bytes in place of {layer.size:,}"
        if os.path.lexists(f"{path}-partial"):
            return f"Ollama has not finished downloading {path}"
        return f"{path} is missing"

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]:
        paths = super().weight_paths(shards)
        for layer, path in zip(shards, paths, strict=True):
            if len(shards) > 1 and not path.exists():
                link(path, self.path(layer.sha256))
        return paths


@dataclass(frozen=True)
class _Hidden:
    fingerprint: str


class OllamaModels:
    """The models of all of Ollama's stores, except those that `stoker rm` has hidden."""

    def __init__(self, roots: Sequence[Path], own: Path) -> None:
        """`own` is the folder for stoker's records about these models."""
        self._stores = [OllamaStore(root, own / "links") for root in roots]
        self._hidden = own / "hidden"

    def entry(self, name: Name) -> OllamaEntry | None:
        return next(self.entries(name.host, name.namespace, name.model, name.tag), None)

    def entries(self, *wanted: str) -> Iterator[OllamaEntry]:
        """Yields the names that begin with these parts, in any case."""
        return (entry for entry in self._entries(*wanted) if not self._is_hidden(entry))

    def refusals(self) -> list[str]:
        return list(filter(None, (store.refusal() for store in self._stores)))

    def blob_paths(self, sha256: str) -> list[Path]:
        """Ollama gives a blob its name only once it is complete."""
        paths = (store.path(sha256) for store in self._stores)
        return [path for path in paths if file_size(path) is not None and os.access(path, os.R_OK)]

    def hide(self, entry: OllamaEntry) -> None:
        save_record(record_path(self._hidden, entry.name), _Hidden(entry.fingerprint()), _FORMAT)

    def hiding_record(self, name: Name) -> Path | None:
        entry = next(self._entries(name.host, name.namespace, name.model, name.tag), None)
        return record_path(self._hidden, entry.name) if entry and self._is_hidden(entry) else None

    def _entries(self, *wanted: str) -> Iterator[OllamaEntry]:
        """Yields each name once: from the first store that has it, and its newer layout."""
        seen = set()
        for store, layout in itertools.product(self._stores, _LAYOUTS):
            for host, namespace, model, tag in _walk(f"{store.root}{os.sep}{layout}", wanted):
                path = store.root / f"{layout}/{host}/{namespace}/{model}/{tag}"
                with suppress(InputError):
                    name = parse_name(f"{host}/{namespace}/{model}:{tag}")
                    key = str(name).lower()
                    if key not in seen and not os.path.isdir(path):  # noqa: PTH112 - never raises
                        seen.add(key)
                        yield OllamaEntry(name, path, store)

    def _is_hidden(self, entry: OllamaEntry) -> bool:
        with suppress(StokerError, OSError):
            hidden = load_record(record_path(self._hidden, entry.name), _Hidden, _FORMAT)
            return hidden is not None and hidden.fingerprint == entry.fingerprint()
        return False


def _walk(folder: str, wanted: Sequence[str], depth: int = 0) -> Iterator[tuple[str, ...]]:
    """Yields the parts of names. It runs on every request, and strings cost less than paths."""
    try:
        children = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return
    if depth < len(wanted):
        fold = str.lower if depth else lambda host: canonical_host(host).lower()
        folded = fold(wanted[depth])
        children = [child for child in children if fold(child) == folded]
    for child in children:
        if depth == 3:
            yield (child,)
        else:
            below = _walk(f"{folder}{os.sep}{child}", wanted, depth + 1)
            yield from ((child, *rest) for rest in below)


def _read_manifest(path: Path) -> bytes:
    size = file_size(path)
    if size is None:
        raise StokerError(f"its manifest {path} leads to no file. Pull it again")
    with path.open("rb") as file:
        return file.read(min(size, MAX_MANIFEST_BYTES + 1))
