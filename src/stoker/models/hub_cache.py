"""Groups a repository's files into its quantisations, and reads them in Hugging Face's cache."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from stoker.errors import InputError
from stoker.gguf.model import parse_shard_name, shard_name
from stoker.models.in_place import describe_files, list_files
from stoker.models.manifests import PROJECTOR, WEIGHTS, Layer
from stoker.models.model import Model
from stoker.models.names import Name, file_tag, parse_name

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

_PREFIX = "models--"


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


class HubCache:
    """Reads Hugging Face's cache, and never writes to it.

    A repository is `models--ORG--REPO`. Its `snapshots/COMMIT/` hold links, under the files' own
    names, to `blobs/HASH`; where links cannot be made, they hold the files themselves.
    """

    def __init__(self, *roots: Path) -> None:
        self._roots = roots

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
        return list({model.name: model for model in reversed(found) if model}.values())[::-1]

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
            if folder.name.startswith(_PREFIX) and (
                repository is None or _repository(folder).lower() == repository.lower()
            ):
                yield folder


def cached_layers(model: Model) -> list[tuple[Layer, Path]]:
    """Returns a cached model's layers, and hashes any file not named by its digest."""
    layers = []
    for kind, path in _files(model):
        with path.open("rb") as file:
            [sha256] = _digests((path,)) or [hashlib.file_digest(file, "sha256").hexdigest()]
        layers.append((Layer(kind, sha256, path.stat().st_size), path))
    return layers


def named_layers(model: Model) -> list[tuple[Layer, Path]]:
    """Returns `cached_layers` if the cache names every file by its digest, else nothing."""
    return cached_layers(model) if _digests(tuple(path for _, path in _files(model))) else []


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


def _rank(quantization: str, endings: tuple[str, ...]) -> int:
    return next((i for i, end in enumerate(endings) if quantization.endswith(end)), len(endings))


def _preference(variant: Variant) -> tuple[object, ...]:
    """Prefers four bits, else the fewest above, else the most below; then the best mix."""
    digits = re.search(r"\d+", variant.quantization)
    bits = int(digits[0]) if digits else 0
    return (
        bool(variant.missing),
        (bits < _DEFAULT_BITS, abs(bits - _DEFAULT_BITS)),
        _rank(variant.quantization, _PREFERRED_MIXES),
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
    """Returns the files of each snapshot: the main branch's first, then the newest."""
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
    """Returns the variants whose shards are all in one snapshot, so revisions never mix."""
    variants = find_variants(set().union(*snapshots.values()))
    return [variant for variant in variants if _holder(snapshots, variant.weights)]


def _model(folder: Path, snapshots: dict[Path, set[str]], variant: Variant) -> Model | None:
    """Returns None if the folder's name is no model name, or its files were just removed."""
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
    """Returns the SHA-256 that names each file's blob, or nothing unless all have one."""
    names = [file.readlink().name if file.is_symlink() else "" for file in files]
    return names if all(re.fullmatch(r"[0-9a-f]{64}", name) for name in names) else []
