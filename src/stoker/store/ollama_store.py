"""One of Ollama's model folders, which is only ever read.

A name is a file `HOST/NAMESPACE/MODEL/TAG` under `manifests-v2/` (a link to a blob, or a copy of
it) or else under `manifests/`, in its owner's letter case. Layers are `blobs/sha256-HEX`.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import InputError, StokerError
from stoker.store.blobs import link, shard_paths
from stoker.store.in_place import file_size, storable
from stoker.store.manifests import Layer, Manifest, Source
from stoker.store.names import Name, canonical_host, parse_name
from stoker.store.oci import MAX_MANIFEST_BYTES, parse_digest, parse_manifest

_LAYOUTS = ("manifests-v2", "manifests")


@dataclass(frozen=True)
class Entry:
    """A name in Ollama's store."""

    name: Name
    path: Path
    store: "OllamaStore"

    def manifest(self) -> Manifest:
        found = parse_manifest(_read_manifest(self.path), self.store.manifest_blob)
        source = Source(storable(self.store.root))
        return Manifest(
            str(self.name), found.layers, source, parent=found.parent, registry_form=found.form
        )

    def fingerprint(self) -> str:
        """Changes when the manifest does, even one that is damaged."""
        try:
            return hashlib.sha256(_read_manifest(self.path)).hexdigest()
        except (StokerError, OSError):
            return ""


class OllamaStore:
    def __init__(self, root: Path, links: Path) -> None:
        """`links` is a folder of stoker's, where shards get the names that an engine needs."""
        self.root = root.absolute()
        self._blobs = self.root / "blobs"
        self._links = links

    def entries(self, wanted: Sequence[str] = ()) -> Iterator[Entry]:
        """Those that begin with these parts of a name, in any case. The newer layout is first."""
        for layout in _LAYOUTS:
            for parts in _walk(f"{self.root}{os.sep}{layout}", wanted):
                host, namespace, model, tag = parts
                path = self.root / "/".join((layout, *parts))
                with suppress(InputError):
                    name = parse_name(f"{host}/{namespace}/{model}:{tag}")
                    if not os.path.isdir(path):  # noqa: PTH112 - it never raises
                        yield Entry(name, path, self)

    def refusal(self) -> str | None:
        """Why none of its models can be listed, where it belongs to another user."""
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

    def blob(self, sha256: str) -> Path:
        """Where it is, or should be. Stores from before 2024 have a colon in the name."""
        path = self._blobs / f"sha256-{sha256}"
        if file_size(path) is None and file_size(old := self._blobs / f"sha256:{sha256}"):
            return old
        return path

    def path(self, layer: Layer) -> Path:
        return self.blob(layer.sha256)

    def fault(self, layer: Layer) -> str | None:
        path = self.path(layer)
        size = file_size(path)
        if size == layer.size:
            return None if os.access(path, os.R_OK) else f"this user may not read {path}"
        if size is not None:
            return f"{path} has {size:,} bytes in place of {layer.size:,}"
        if os.path.lexists(f"{path}-partial"):
            return f"Ollama has not finished downloading {path}"
        return f"{path} is missing"

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]:
        if len(shards) == 1:
            return (self.path(shards[0]),)
        paths = shard_paths(self._links, shards)
        for layer, path in zip(shards, paths, strict=True):
            if not path.exists():
                link(path, self.path(layer))
        return paths

    def manifest_blob(self, digest: str) -> bytes:
        return _read_manifest(self.blob(parse_digest(digest)))


def _walk(folder: str, wanted: Sequence[str], depth: int = 0) -> Iterator[tuple[str, ...]]:
    """Strings rather than paths, which cost several times as much, on every request."""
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
