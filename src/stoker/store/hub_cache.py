"""Hugging Face's cache, which is only ever read.

A repository is `models--ORG--REPO`. Its `snapshots/COMMIT/` hold links, under the files' own
names, to `blobs/HASH`; where links cannot be made, they hold the files themselves.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.errors import InputError
from stoker.facts.model import Model
from stoker.store.in_place import describe_files, list_files
from stoker.store.manifests import PROJECTOR, WEIGHTS, Layer
from stoker.store.names import Name, parse_name
from stoker.store.variants import Variant, choose_variant, find_variants

_PREFIX = "models--"


class HubCache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, name: Name) -> Model | None:
        for folder in self._folders(name.repository):
            snapshots = _snapshots(folder)
            # One listing over all snapshots, so that each tag means what `models` says it does.
            if variant := choose_variant(_whole_variants(snapshots), name.chosen_tag):
                return _model(folder, snapshots, variant)
        return None

    def models(self) -> list[Model]:
        found = []
        for folder in self._folders():
            snapshots = _snapshots(folder)
            found += [_model(folder, snapshots, v) for v in _whole_variants(snapshots)]
        return [model for model in found if model]

    def file(
        self, repository: str, commit: str, path: str, blob: str, size: int | None
    ) -> Path | None:
        """A cached copy of the file with that hash, from whichever revision brought it."""
        for folder in self._folders(repository):
            for copy in (folder / "blobs" / blob, folder / "snapshots" / commit / path):
                if copy.is_file() and copy.stat().st_size == size:
                    return copy
        return None

    def _folders(self, repository: str | None = None) -> Iterator[Path]:
        for folder in _children(self._root):
            if folder.name.startswith(_PREFIX) and (
                repository is None or _repository(folder).lower() == repository.lower()
            ):
                yield folder


def cached_layers(model: Model) -> list[tuple[Layer, Path]]:
    """The files of a model from here. One that the cache does not name by its digest is read."""
    layers = []
    for kind, path in _files(model):
        with path.open("rb") as file:
            [sha256] = _digests((path,)) or [hashlib.file_digest(file, "sha256").hexdigest()]
        layers.append((Layer(kind, sha256, path.stat().st_size), path))
    return layers


def named_layers(model: Model) -> list[tuple[Layer, Path]]:
    """As `cached_layers`, but empty unless the cache names every file by its digest."""
    return cached_layers(model) if _digests(tuple(path for _, path in _files(model))) else []


def _files(model: Model) -> list[tuple[str, Path]]:
    files = [(WEIGHTS, shard) for shard in model.weights]
    return files + ([(PROJECTOR, model.projector)] if model.projector else [])


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _repository(folder: Path) -> str:
    return folder.name.removeprefix(_PREFIX).replace("--", "/", 1)


def _snapshots(folder: Path) -> dict[Path, set[str]]:
    """The files of each snapshot: the main branch's first, then the newest."""
    main = ""
    with suppress(OSError):
        main = (folder / "refs/main").read_text(errors="replace").strip()
    with suppress(OSError, InputError):
        snapshots = _children(folder / "snapshots")
        snapshots.sort(key=lambda snapshot: (snapshot.name != main, -snapshot.stat().st_mtime))
        return {snapshot: set(list_files(snapshot)) for snapshot in snapshots}
    return {}


def _holder(snapshots: dict[Path, set[str]], files: tuple[str, ...]) -> Path | None:
    return next((folder for folder, held in snapshots.items() if held.issuperset(files)), None)


def _whole_variants(snapshots: dict[Path, set[str]]) -> list[Variant]:
    """Shards of different revisions are never mixed."""
    variants = find_variants(set().union(*snapshots.values()))
    return [variant for variant in variants if _holder(snapshots, variant.weights)]


def _model(folder: Path, snapshots: dict[Path, set[str]], variant: Variant) -> Model | None:
    """None when the folder's name is no model name, or its files have just been removed."""
    weights = _locate(snapshots, variant.weights)
    projectors = _locate(snapshots, (variant.projector,)) if variant.projector else ()
    try:
        name = parse_name(f"hf.co/{_repository(folder)}:{variant.tag}")
        digests = _digests((*weights, *projectors))
        return describe_files(str(name), weights, next(iter(projectors), None), "hf-cache", digests)
    except (OSError, InputError):
        return None


def _locate(snapshots: dict[Path, set[str]], files: tuple[str, ...]) -> tuple[Path, ...]:
    holder = _holder(snapshots, files)
    return tuple(holder / file for file in files) if holder else ()


def _digests(files: tuple[Path, ...]) -> list[str]:
    """A large file's blob is named by its SHA-256. Empty unless that holds for every file."""
    names = [file.readlink().name if file.is_symlink() else "" for file in files]
    return names if all(re.fullmatch(r"[0-9a-f]{64}", name) for name in names) else []
