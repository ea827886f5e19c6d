"""Defines the manifest, which lists the blobs that a model is made of, in its two forms.

stoker stores a `Manifest` for each name. Registries and Ollama have an OCI document, which
`parse_manifest` reads and `registry_form` writes.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self, TypeVar

import msgspec

from stoker.errors import InputError, StokerError
from stoker.files import load_record, save_record
from stoker.models.names import Name, parse_name
from stoker.units import MIB, format_bytes

File = TypeVar("File")

WEIGHTS = "weights"
PROJECTOR = "projector"
ADAPTER = "adapter"
DRAFT = "draft"
TEMPLATE = "template"
SYSTEM = "system"
PARAMS = "params"
MESSAGES = "messages"
LICENSE = "license"
CONFIG = "config"
GGUF_KINDS = (WEIGHTS, PROJECTOR, ADAPTER, DRAFT)
TEXT_KINDS = (TEMPLATE, SYSTEM, LICENSE, PARAMS, MESSAGES, CONFIG)

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
MAX_MANIFEST_BYTES = 4 * MIB

_FORMAT = 1
_SUFFIX = ".json"
_OLLAMA = "application/vnd.ollama.image."
_MEDIA_TYPES = {kind: _OLLAMA + kind for kind in (*GGUF_KINDS, *TEXT_KINDS)} | {
    WEIGHTS: f"{_OLLAMA}model",
    CONFIG: "application/vnd.docker.container.image.v1+json",
}
_KINDS = {media: kind for kind, media in _MEDIA_TYPES.items()} | {f"{_OLLAMA}prompt": TEMPLATE}
_MLX_TENSOR = f"{_OLLAMA}tensor"
# The better first: Ollama's "ggml" files may need its patched engine, its "llamacpp" files do not.
# The entries of an OCI index name no runner.
_RUNNERS = ("llamacpp", "ggml", "")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


@dataclass(frozen=True)
class Layer:
    kind: str
    """Shards are several layers of weights, in order. An unknown kind is kept, but not used."""
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: int

    @property
    def digest(self) -> str:
        return f"sha256:{self.sha256}"


@dataclass(frozen=True)
class RegistryForm:
    """A manifest as registries and Ollama have it, kept to the byte so that its digest holds."""

    text: str
    sha256: str
    """Of `text`, or of the manifest list that it was chosen from: the ID that Ollama shows."""


@dataclass(frozen=True)
class Provenance:
    """Where a stored model came from."""

    location: str
    """A repository or a path."""
    revision: str | None = None
    recipes: tuple[str, ...] = ()
    """Each stands for a conversion's inputs and settings that give exactly these layers."""


@dataclass(frozen=True)
class Manifest:
    name: str
    """In the owner's spelling; the file's path has it in lower case."""
    layers: tuple[Layer, ...]
    """The config comes last. A layer that stoker does not know has its media type as its kind."""
    source: Provenance
    settings: dict[str, str] = field(default_factory=dict)
    """The owner's preset keys. They belong to the name, and outlast new layers."""
    created_keys: tuple[str, ...] = ()
    """Those of `settings` that came with a `create`, which the next `create` replaces."""
    parent: str = ""
    registry_form: RegistryForm | None = None

    @property
    def sha256(self) -> str:
        """The digest of its registry form, or "" where the first release stored it without one."""
        return self.registry_form.sha256 if self.registry_form else ""

    @property
    def is_pulled(self) -> bool:
        """Whether it was pulled under this name. Hugging Face sources are recorded untagged."""
        names = (self.name.lower(), self.name.lower().rpartition(":")[0])
        return self.source.revision is not None and self.source.location.lower() in names

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind == kind]

    def configured(self, changes: Mapping[str, str], *, reset: bool) -> Self:
        """Applies `changes`, where an empty value removes its key. `reset` drops all others."""
        created = [key for key in self.created_keys if key not in changes]
        return self._with({**({} if reset else self.settings), **changes}, created)

    def succeeding(self, old: "Manifest | None", created: Mapping[str, str] | None) -> Self:
        """Takes over the old manifest's settings. `created` holds those of a `create`, if any."""
        settings, keys = (old.settings, old.created_keys) if old else ({}, ())
        if created is None:
            return self._with(settings, keys)
        kept = {key: value for key, value in settings.items() if key not in keys}
        return self._with({**kept, **created}, created)

    def _with(self, settings: Mapping[str, str], created: Collection[str]) -> Self:
        kept = {key: value for key, value in sorted(settings.items()) if value}
        return replace(self, settings=kept, created_keys=tuple(k for k in kept if k in created))


def with_kinds(weights: Sequence[File], projector: File | None) -> list[tuple[str, File]]:
    """Returns a model's files in the order of its layers, each with its layer's kind."""
    return [(WEIGHTS, shard) for shard in weights] + ([(PROJECTOR, projector)] if projector else [])


@functools.lru_cache(maxsize=256)  # Building a path costs more than reading its record.
def record_path(root: Path, name: Name) -> Path:
    # Windows allows no colon in a file name, and no name holds a plus.
    parts = (name.host.replace(":", "+"), name.namespace, name.model, name.tag + _SUFFIX)
    return root / "/".join(parts).lower()


class Manifests:
    """The store's folder of manifests. Readers need no lock; writers hold the store's."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, name: Name) -> Path:
        return record_path(self._root, name)

    def names(self) -> list[Name]:
        paths = sorted(path.parts[-4:] for path in self._root.glob(f"*/*/*/[!.]*{_SUFFIX}"))
        return [
            Name(host.replace("+", ":"), namespace, model, file.removesuffix(_SUFFIX))
            for host, namespace, model, file in paths
        ]

    def read(self, name: Name) -> Manifest | None:
        return load_record(self.path(name), Manifest, _FORMAT)

    def readable(self, name: Name) -> Manifest | None:
        try:
            return self.read(name)
        except (StokerError, OSError):
            return None

    def mentioned(self, name: Name) -> set[str]:
        """Returns the digests in a manifest's text, even if it is damaged or too new to parse."""
        try:
            text = self.path(name).read_text("latin-1").replace("\0", "")
        except OSError:
            return set()
        return set(re.findall(r"[0-9a-f]{64}", text))

    def tags(self, name: Name) -> list[str]:
        return [path.stem for path in self.path(name).parent.glob(f"[!.]*{_SUFFIX}")]

    def write(self, name: Name, manifest: Manifest) -> None:
        save_record(self.path(name), manifest, _FORMAT)

    def tidy(self) -> None:
        """Removes what a killed writer left, and the folders of removed names."""
        for temporary in self._root.glob("*/*/*/.*.tmp"):
            temporary.unlink()
        for folder, _, files in os.walk(self._root, topdown=False):
            if not files:
                with suppress(OSError):
                    Path(folder).rmdir()


class _Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str = ""
    digest: str = ""
    size: int = 0
    origin: str = msgspec.field(default="", name="from")


class _Document(msgspec.Struct, rename="camel", omit_defaults=True):
    """A manifest, a list of them, or an entry of a list, which is whole or only a digest."""

    schema_version: int = 0
    media_type: str = ""
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None
    manifests: "list[_Document] | None" = None
    digest: str = ""
    runner: str = ""


def parse_digest(digest: str) -> str:
    """Returns the hexadecimal part of `sha256:HEX`, which is then safe as a file's name."""
    if match := _DIGEST.fullmatch(digest):
        return match[1].lower()
    raise InputError("invalid digest format")


def parse_manifest(
    data: bytes, fetch: Callable[[str], bytes], name: str = "", location: str = ""
) -> Manifest:
    """Parses a registry's manifest, or the best entry of a list, which `fetch` gets by its digest.

    Raises StokerError with a text that begins "its ...", to follow the model's name.
    """
    text, document = _decode(data)
    if document.manifests is not None:
        text, document = _choose(document.manifests, fetch)
    described = document.layers or []
    layers = [_layer(_KINDS.get(d.media_type, d.media_type), d) for d in described]
    if document.config and document.config.digest:
        layers.append(_layer(CONFIG, document.config))
    origins = (d.origin for d in described if d.media_type == _MEDIA_TYPES[WEIGHTS])
    form = RegistryForm(text, hashlib.sha256(data).hexdigest())
    parent = _parent(next(origins, ""))
    return Manifest(name, tuple(layers), Provenance(location), parent=parent, registry_form=form)


def unusable(layers: Sequence[Layer]) -> str | None:
    """Returns why llama.cpp cannot run these layers, as a text that begins "it", or None."""
    if any(layer.kind == WEIGHTS for layer in layers):
        return None
    if any(layer.kind.startswith(_MLX_TENSOR) for layer in layers):
        return "it has weights only for MLX, and stoker runs GGUF. Pull a GGUF tag of the model"
    return "it has no weights, as with a model that runs in Ollama's cloud. Pull a local model"


def registry_form(layers: Sequence[Layer], parent: str) -> RegistryForm:
    """Encodes a manifest. The same layers give the same bytes on any machine."""
    described = [
        _Descriptor(
            _MEDIA_TYPES.get(layer.kind, layer.kind),
            layer.digest,
            layer.size,
            parent if layer.kind == WEIGHTS else "",
        )
        for layer in layers
    ]
    [config] = (d for d in described if d.media_type == _MEDIA_TYPES[CONFIG])
    others = [d for d in described if d is not config]
    data = msgspec.json.encode(_Document(2, MANIFEST_TYPE, config, others))
    return RegistryForm(data.decode(), hashlib.sha256(data).hexdigest())


def _decode(data: bytes) -> tuple[str, _Document]:
    if len(data) > MAX_MANIFEST_BYTES:
        raise StokerError(f"its manifest is over the limit of {format_bytes(MAX_MANIFEST_BYTES)}")
    try:
        text = data.decode("utf-8-sig")
        return text, msgspec.json.decode(text, type=_Document)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StokerError(f"its manifest is damaged ({error})") from None


def _choose(entries: list[_Document], fetch: Callable[[str], bytes]) -> tuple[str, _Document]:
    """Picks the best entry that can be had: a store holds only those that its Ollama pulled."""
    runners = [entry.runner.strip().lower() for entry in entries]
    offered = ", ".join(repr(runner[:20]) for runner in sorted(set(runners))[:8]) or "nothing"
    failure = StokerError(
        f"its manifest list has builds for {offered}, and none for llama.cpp. Pull a GGUF tag of "
        "the model"
    )
    for runner in filter(runners.__contains__, _RUNNERS):
        entry = entries[runners.index(runner)]
        if entry.layers:
            return msgspec.json.encode(entry).decode(), entry
        sha256 = _sha256(entry.digest)
        try:
            data = fetch(f"sha256:{sha256}")
        except StokerError as error:
            failure = error
            continue
        if hashlib.sha256(data).hexdigest() != sha256:
            raise StokerError(f"its manifest sha256:{sha256} does not match that digest")
        return _decode(data)
    raise failure


def _layer(kind: str, described: _Descriptor) -> Layer:
    if described.size < 0:
        raise StokerError("its manifest is damaged (a layer has a negative size)")
    # A media type is never a bare word, so that none can pass for one of stoker's own kinds.
    if kind == described.media_type and "/" not in kind:
        raise StokerError(f"its manifest is damaged ({kind[:80]!r} is not a media type)")
    return Layer(kind, _sha256(described.digest), described.size)


def _sha256(digest: str) -> str:
    try:
        return parse_digest(digest)
    except InputError:
        raise StokerError(f"its manifest is damaged ({digest[:80]!r} is not a digest)") from None


def _parent(origin: str) -> str:
    """Ollama writes a base model's name with its tag here, or else the path of a file."""
    try:
        return origin if str(parse_name(origin)) == origin else ""
    except InputError:
        return ""
