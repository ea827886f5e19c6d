"""Translates between stoker's layers and the manifests of registries and Ollama, without I/O."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stoker.errors import InputError, StokerError
from stoker.models import manifests as kinds
from stoker.models.manifests import CONFIG, WEIGHTS, Layer, RegistryForm
from stoker.models.names import parse_name
from stoker.units import MIB, format_bytes

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
MANIFEST_LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
MAX_MANIFEST_BYTES = 4 * MIB

_OLLAMA = "application/vnd.ollama.image."
_MEDIA_TYPES = {
    WEIGHTS: f"{_OLLAMA}model",
    kinds.PROJECTOR: f"{_OLLAMA}projector",
    kinds.ADAPTER: f"{_OLLAMA}adapter",
    kinds.DRAFT: f"{_OLLAMA}draft",
    kinds.TEMPLATE: f"{_OLLAMA}template",
    kinds.SYSTEM: f"{_OLLAMA}system",
    kinds.PARAMS: f"{_OLLAMA}params",
    kinds.MESSAGES: f"{_OLLAMA}messages",
    kinds.LICENSE: f"{_OLLAMA}license",
    CONFIG: "application/vnd.docker.container.image.v1+json",
}
_KINDS = {media: kind for kind, media in _MEDIA_TYPES.items()} | {
    f"{_OLLAMA}prompt": kinds.TEMPLATE
}
_MLX_TENSOR = f"{_OLLAMA}tensor"
# The better first: Ollama's "ggml" files may need its patched engine, its "llamacpp" files do not.
# The entries of an OCI index name no runner.
_RUNNERS = ("llamacpp", "ggml", "")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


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


@dataclass(frozen=True)
class RegistryManifest:
    layers: tuple[Layer, ...]
    """The config comes last. A layer that stoker does not know has its media type as its kind."""
    form: RegistryForm
    parent: str


@dataclass(frozen=True)
class ExportedBlob:
    digest: str
    """`sha256:HEX`."""
    size: int
    path: Path


@dataclass(frozen=True)
class Export:
    manifest: bytes
    """Of `MANIFEST_TYPE`."""
    blobs: tuple[ExportedBlob, ...]
    """Each once, the config last."""


def parse_digest(digest: str) -> str:
    """Returns the hexadecimal part of `sha256:HEX`, which is then safe as a file's name."""
    if match := _DIGEST.fullmatch(digest):
        return match[1].lower()
    raise InputError("invalid digest format")


def parse_manifest(data: bytes, fetch: Callable[[str], bytes]) -> RegistryManifest:
    """Parses a manifest, or the best entry of a list, which `fetch` gets by its digest.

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
    return RegistryManifest(tuple(layers), form, _parent(next(origins, "")))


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
