"""Opens GGUF models where they lie: as a file, in a folder, or in Hugging Face's cache.

A folder or a repository may hold several quantisations. `find_variants` tells them apart by the
names of their files.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from stoker.errors import InputError
from stoker.files import file_signature, identity_of
from stoker.gguf.model import find_shards, is_projector, model_facts, parse_shard_name, shard_name
from stoker.models.manifests import Layer, with_kinds
from stoker.models.model import Model
from stoker.models.names import Name, file_tag, parse_name
from stoker.settings import Paths

_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:[IT]?Q[1-8](?:_(?:[0-9]|K|X{0,2}[SL]|M|NL))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_DYNAMIC = "UD-"
_DRAFT_HEADS = ("mtp-", "dflash-", "eagle3-", "dspark-")
# Elsewhere in a name, "MTP" mostly marks a whole model that has kept its head.
_LIKELY_DRAFT = re.compile(r"(^|/)mtp/|(^|[-_./])(dflash|eagle3|dspark)", re.IGNORECASE)
_DEFAULT_BITS = 4
_PREFERRED_MIXES = ("_K_M", "_K_XL", "_K_L", "_K", "_K_S", "_XS", "_NL", "_0", "F16")
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
_MAX_FOLDER_ENTRIES = 20_000
_REPOSITORY_PREFIX = "models--"


def open_file(path: Path | str, projector: Path | str | None = None) -> Model:
    """Opens the model that `path` is the GGUF file or any shard of, and checks every file."""
    # Links are not followed: a shard's own name is what leads the engine to the next.
    weights = find_shards(Path(path).expanduser().absolute())
    projector = Path(projector).expanduser().absolute() if projector else None
    check_model(weights, projector)
    return _describe(weights[0].name, weights, projector, "file")


def open_folder(folder: Path, quantization: str | None, projector: Path | None = None) -> Model:
    """Opens a folder's only GGUF model, or the one of that quantisation, with its projector."""
    variants = find_variants(list_files(folder))
    if not variants:
        raise InputError(
            f"{folder} holds no GGUF model and no safetensors. Give a GGUF file, or the folder "
            "that has the model's files."
        )
    variant = choose_variant(variants, quantization)
    if variant is None or (quantization is None and len(variants) > 1):
        found = ", ".join(sorted(variant.tag for variant in variants))
        lack = f"no {quantization}" if quantization else "several models"
        raise InputError(f"{folder} holds {lack}: it has {found}. Give the path of one file.")
    present = next(shard for shard in variant.weights if shard not in variant.missing)
    beside = folder / variant.projector if variant.projector else None
    return open_file(folder / present, projector or beside)


def check_model(weights: Sequence[Path], projector: Path | None) -> None:
    if is_projector(model_facts(weights)):
        raise InputError(
            f"{weights[0]} is a projector (mmproj), not a model. Give the language model's GGUF "
            "file, and this one with --mmproj."
        )
    if projector and not is_projector(model_facts([projector])):
        raise InputError(
            f"{projector} is a model, not a projector. Give --mmproj the file whose name has "
            "mmproj in it."
        )


def list_files(folder: Path) -> list[str]:
    """Lists relative POSIX paths, without hidden entries and broken links."""
    found: list[str] = []
    entries = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        entries += len(folders) + len(files)
        if entries > _MAX_FOLDER_ENTRIES:
            raise InputError(
                f"{folder} has over {_MAX_FOLDER_ENTRIES:,} entries. Give the folder of one model."
            )
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(found)


def has_safetensors(files: Iterable[str]) -> bool:
    return any("/" not in file and file.endswith(".safetensors") for file in files)


def tuning_folder(paths: Paths, model_identity: str) -> Path:
    """Returns where tuned profiles and traffic are kept. Names for the same files share it."""
    return paths.data / "tuning" / model_identity[:32]


def _describe(
    name: str,
    weights: tuple[Path, ...],
    projector: Path | None,
    origin: Literal["hf-cache", "file"],
) -> Model:
    files = (*weights, projector) if projector else weights
    digests = [named_digest(file) if origin == "hf-cache" else "" for file in files]
    statuses = [file.stat() for file in files]
    return Model(
        name=name,
        weights=weights,
        projector=projector,
        origin=origin,
        identity=identity_of(digests if all(digests) else map(file_signature, files)),
        size=sum(status.st_size for status in statuses),
        modified_at=max(status.st_mtime for status in statuses),
    )


@dataclass(frozen=True)
class Variant:
    """One quantisation of a model: its shards and its projector."""

    tag: str
    """Unique among its siblings: the quantisation where that is enough, else the file's name."""
    quantization: str
    weights: tuple[str, ...]
    projector: str | None
    missing: tuple[str, ...]
    """The shards in `weights` that are not there."""


def find_variants(files: Iterable[str]) -> list[Variant]:
    """Returns the variants among relative POSIX paths, the default first."""
    ggufs = {file for file in files if file.lower().endswith(".gguf") and not _is_hidden(file)}
    projectors = sorted(file for file in ggufs if "mmproj" in PurePosixPath(file).name.lower())
    models = {_shards(file) for file in ggufs.difference(projectors) if not _is_accessory(file)}
    models = {shards for shards in models if not _LIKELY_DRAFT.search(shards[0])} or models
    variants = [
        Variant(
            tag=file_tag(weights[0]),
            quantization=_quantization(weights[0]),
            weights=weights,
            projector=_projector(weights[0], projectors),
            missing=tuple(shard for shard in weights if shard not in ggufs),
        )
        for weights in models
    ]
    variants.sort(key=_preference)
    taken = {""}
    for index, variant in enumerate(variants):
        if variant.quantization not in taken:
            taken.add(variant.quantization)
            variants[index] = replace(variant, tag=variant.quantization)
    return variants


def choose_variant(variants: Sequence[Variant], tag: str | None) -> Variant | None:
    """Matches the tag to a quantisation, a file name or a word of one, in any case."""
    if tag is None:
        return next(iter(variants), None)
    wanted = _canonical(tag)
    word = re.compile(rf"(^|[-./]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    for matches in (
        lambda v: v.quantization == wanted,
        lambda v: v.quantization == _DYNAMIC + wanted,
        lambda v: any(file_tag(shard).lower() == tag.lower() for shard in v.weights),
        lambda v: word.search(v.weights[0]),
    ):
        if found := next(filter(matches, variants), None):
            return found
    return None


def _is_hidden(file: str) -> bool:
    """Recognises dot files, such as the `._` twins that macOS leaves on other file systems."""
    return any(part.startswith(".") for part in file.split("/"))


def _is_accessory(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return name.startswith(_DRAFT_HEADS) or ("imatrix" in name and not _quantization(name))


def _shards(file: str) -> tuple[str, ...]:
    name = parse_shard_name(file)
    if name is None:
        return (file,)
    return tuple(shard_name(name.prefix, n + 1, name.total) for n in range(name.total))


def _canonical(quantization: str) -> str:
    return re.sub(r"^FP(16|32)$", r"F\1", quantization.upper())


def _quantization(file: str) -> str:
    """Returns the last quantisation in the path, so a file's name outranks its folder's."""
    found = _QUANTIZATION.findall(file.upper())
    return _canonical(found[-1]) if found else ""


def _preference(variant: Variant) -> tuple[object, ...]:
    """Prefers four bits, else the fewest above, else the most below; then the best mix."""
    digits = re.search(r"\d+", variant.quantization)
    bits = int(digits[0]) if digits else 0
    mixes = (
        rank for rank, mix in enumerate(_PREFERRED_MIXES) if variant.quantization.endswith(mix)
    )
    return (
        bool(variant.missing),
        (bits < _DEFAULT_BITS, abs(bits - _DEFAULT_BITS)),
        next(mixes, len(_PREFERRED_MIXES)),
        len(variant.quantization),
        len(variant.weights[0]),
        variant.weights,
    )


def _projector(model: str, projectors: Sequence[str]) -> str | None:
    """Picks from the model's folder or above: the nearest, then by name, then by precision."""
    path = PurePosixPath(model)

    def distance(projector: str) -> tuple[int, ...]:
        precisions = (*_PREFERRED_PROJECTORS, _quantization(projector))
        return (
            -projector.count("/"),
            -len(_words(projector) & _words(model)),
            len(_words(projector) - _words(model)),
            precisions.index(precisions[-1]),
        )

    above = (file for file in projectors if PurePosixPath(file).parent in path.parents)
    return min(above, key=distance, default=None)


def _words(file: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", _QUANTIZATION.sub("", PurePosixPath(file).stem.upper())))


class HubCache:
    """Reads Hugging Face's cache, and never writes to it.

    A repository is `models--ORG--REPO`. Its `snapshots/COMMIT/` hold links, under the files' own
    names, to `blobs/HASH`; where links cannot be made, they hold the files themselves.
    """

    def __init__(self, *roots: Path) -> None:
        self._roots = roots

    def find(self, name: Name) -> Model | None:
        for repository in map(_CachedRepository, self._folders(name.repository)):
            if variant := choose_variant(repository.variants, name.chosen_tag):
                return repository.open(variant)
        return None

    def models(self) -> list[Model]:
        found: dict[str, Model] = {}
        for repository in map(_CachedRepository, self._folders()):
            for model in filter(None, map(repository.open, repository.variants)):
                found.setdefault(model.name, model)
        return list(found.values())

    def file(
        self, repository: str, commit: str, path: str, blob: str, size: int | None
    ) -> Path | None:
        """Returns a cached copy of the file with that hash, from whichever revision brought it."""
        for folder in self._folders(repository):
            for copy in (folder / "blobs" / blob, folder / "snapshots" / commit / path):
                if copy.is_file() and copy.stat().st_size == size:
                    return copy
        return None

    def _folders(self, repository: str | None = None) -> Iterator[Path]:
        for folder in (child for root in self._roots for child in _children(root)):
            if folder.name.startswith(_REPOSITORY_PREFIX) and (
                repository is None or _repository(folder).lower() == repository.lower()
            ):
                yield folder


class _CachedRepository:
    """Lists all snapshots as one, so that a tag means the same in `find` and in `models`."""

    def __init__(self, folder: Path) -> None:
        self._name = _repository(folder)
        self._snapshots = _snapshots(folder)
        variants = find_variants(set().union(*self._snapshots.values()))
        self.variants = [variant for variant in variants if self._locate(*variant.weights)]

    def open(self, variant: Variant) -> Model | None:
        """Returns None if the folder's name is no model name, or its files were just removed."""
        weights = self._locate(*variant.weights)
        projector = self._locate(variant.projector)[0] if variant.projector else None
        try:
            name = parse_name(f"hf.co/{self._name}:{variant.tag}")
            return _describe(str(name), weights, projector, "hf-cache")
        except (OSError, InputError):
            return None

    def _locate(self, *files: str) -> tuple[Path, ...]:
        """Returns the files from the first snapshot that has them all, so revisions never mix."""
        for snapshot, held in self._snapshots.items():
            if held.issuperset(files):
                return tuple(snapshot / file for file in files)
        return ()


def cached_layers(model: Model) -> list[tuple[Layer, Path]]:
    """Returns the layers of a model in the cache, and hashes any file not named by its digest."""
    layers = []
    for kind, path in with_kinds(model.weights, model.projector):
        with path.open("rb") as file:
            sha256 = named_digest(path) or hashlib.file_digest(file, "sha256").hexdigest()
        layers.append((Layer(kind, sha256, path.stat().st_size), path))
    return layers


def named_digest(file: Path) -> str:
    """Returns the SHA-256 that names a cached file's blob, or "" if none does."""
    name = file.readlink().name if file.is_symlink() else ""
    return name if re.fullmatch(r"[0-9a-f]{64}", name) else ""


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _repository(folder: Path) -> str:
    return folder.name.removeprefix(_REPOSITORY_PREFIX).replace("--", "/", 1)


def _snapshots(folder: Path) -> dict[Path, set[str]]:
    """Returns the files of each snapshot: the main branch's first, then the newest."""
    main = ""
    with suppress(OSError):
        main = (folder / "refs/main").read_text(errors="replace").strip()
    with suppress(OSError, InputError):
        snapshots = _children(folder / "snapshots")
        snapshots.sort(key=lambda snapshot: (snapshot.name != main, -snapshot.stat().st_mtime))
        return {snapshot: set(list_files(snapshot)) for snapshot in snapshots}
    return {}
