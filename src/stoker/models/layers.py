"""Makes a `Model` of a manifest's layers: its GGUF files, and the texts of its Modelfile."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from stoker.errors import InputError, StokerError
from stoker.files import MAX_TEXT_BYTES, identity_of
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import shard_name
from stoker.models.manifests import (
    ADAPTER,
    CONFIG,
    DRAFT,
    GGUF_KINDS,
    LICENSE,
    MESSAGES,
    PARAMS,
    PROJECTOR,
    SYSTEM,
    TEMPLATE,
    TEXT_KINDS,
    WEIGHTS,
    Layer,
    Manifest,
    unusable,
)
from stoker.models.model import Model, ModelfileInstructions, read_options
from stoker.units import format_bytes

Decoded = TypeVar("Decoded")

_MAX_REMEMBERED = 256


class DamagedModelError(StokerError):
    """The name is stored, but its manifest or one of its files cannot be used."""


@dataclass(frozen=True)
class StoredModel:
    """A model with the manifest and the blobs that it was assembled from."""

    model: Model
    manifest: Manifest
    blobs: "BlobFolder"


class BlobFolder(ABC):
    """A folder of blobs that are named by their digests: stoker's, or one of Ollama's."""

    origin: ClassVar[Literal["store", "ollama"]]

    def __init__(self, links: Path) -> None:
        """`links` is a folder of stoker's, where shards get the names that an engine needs."""
        self._links = links
        self._assembled: dict[str, StoredModel] = {}

    @abstractmethod
    def path(self, sha256: str) -> Path: ...

    @abstractmethod
    def fault(self, layer: Layer) -> str | None:
        """Returns why the blob cannot be trusted, as far as that shows without reading it."""

    def open(self, manifest: Manifest, modified_at: float) -> StoredModel:
        """Returns the manifest's model, or raises StokerError if it cannot be used.

        Every request comes here. The model follows from the manifest alone, so it is assembled only
        when that has changed. The GGUF files can change by themselves, and are always checked.
        """
        ggufs = [layer for kind in GGUF_KINDS for layer in manifest.of_kind(kind)]
        known = self._assembled.get(manifest.name)
        if known and _is_current(known, manifest, modified_at):
            self.check(ggufs)
            return known
        instructions = self.instructions(manifest.layers)
        weights = self.weight_paths(manifest.of_kind(WEIGHTS))
        if len(weights) > 1 and not all(map(Path.exists, weights)):
            raise StokerError("the links to its shards are missing. Pull or import it again")

        def paths(kind: str) -> tuple[Path, ...]:
            return tuple(self.path(layer.sha256) for layer in manifest.of_kind(kind))

        model = Model(
            name=manifest.name,
            weights=weights,
            projector=next(iter(paths(PROJECTOR)), None),
            origin=self.origin,
            identity=identity_of(layer.sha256 for layer in ggufs),
            size=sum(layer.size for layer in manifest.layers),
            modified_at=modified_at,
            settings=manifest.settings,
            instructions=instructions,
            adapters=paths(ADAPTER),
            draft=next(iter(paths(DRAFT)), None),
            manifest_digest=manifest.sha256,
            parent=manifest.parent,
        )
        if len(self._assembled) >= _MAX_REMEMBERED:
            self._assembled.clear()
        self._assembled[manifest.name] = stored = StoredModel(model, manifest, self)
        return stored

    def instructions(self, layers: Sequence[Layer]) -> ModelfileInstructions:
        """Checks that the layers are all here and make a model, and reads the text layers."""
        reason = unusable(layers)
        # A cloud model's config says more than the lack of weights does.
        self.check([layer for layer in layers if not reason or "/" not in layer.kind])
        instructions = read_instructions(layers, lambda layer: self.path(layer.sha256))
        if reason:
            raise StokerError(reason)
        return instructions

    def check(self, layers: Sequence[Layer]) -> None:
        if fault := next(filter(None, map(self.fault, layers)), None):
            raise StokerError(f"{fault}. Pull or import it again")

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]:
        """Returns the one blob, or else the links that name the shards as the engine expects."""
        if len(shards) == 1:
            return (self.path(shards[0].sha256),)
        folder = self._links / links_key(shards)
        return tuple(folder / shard_name("model", n + 1, len(shards)) for n in range(len(shards)))


def links_key(shards: Sequence[Layer]) -> str:
    return identity_of(layer.sha256 for layer in shards)[:32]


def link(path: Path, target: Path) -> None:
    """Links `path` to `target`, which is absolute or relative to the folder of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(target)
    except FileExistsError:
        pass  # Another reader of Ollama's shards has just made the same link.
    except OSError:
        path.hardlink_to(path.parent / target)  # Windows has symbolic links in developer mode only.


def _is_current(known: StoredModel, manifest: Manifest, modified_at: float) -> bool:
    """Looks at the paths too, since a shard's link can go, and Ollama renames its old blobs."""
    model = known.model
    files = filter(None, (*model.weights, model.projector, *model.adapters, model.draft))
    is_same = known.manifest == manifest and model.modified_at == modified_at
    return is_same and all(map(Path.exists, files))


class _Config(msgspec.Struct):
    renderer: str | None = None
    parser: str | None = None
    requires: str | None = None
    remote_host: str | None = None


class _StoredFunction(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _StoredCall(msgspec.Struct):
    function: _StoredFunction
    id: str | None = None


class _StoredMessage(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_StoredCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def excess_text(layers: Sequence[Layer]) -> str | None:
    """Returns why the text layers are too large for memory, as a text that begins "its"."""
    texts = [layer for layer in layers if layer.kind in TEXT_KINDS]
    if sum(layer.size for layer in texts) <= MAX_TEXT_BYTES:
        return None
    largest = max(texts, key=lambda layer: layer.size).kind
    limit = format_bytes(MAX_TEXT_BYTES)
    return f"its {largest} layer is over the limit of {limit}, which all text layers share"


def read_instructions(
    layers: Sequence[Layer], path_of: Callable[[Layer], Path]
) -> ModelfileInstructions:
    """Reads the text layers. As in Ollama, the last of a kind counts, but licences add up."""
    if excess := excess_text(layers):
        raise StokerError(excess)
    read = [(x.kind, _text(x, path_of(x))) for x in layers if x.kind in TEXT_KINDS]
    texts = dict(read)
    config = _decode(CONFIG, texts, _Config) or _Config()
    if config.remote_host:
        raise StokerError(
            f"it runs on {config.remote_host[:200]!r}, and stoker runs models on this machine "
            "only. Pull a local model"
        )
    try:
        parameters, _ = read_options(_decode(PARAMS, texts, dict[str, Any]) or {})
    except InputError as error:
        raise StokerError(f"its {PARAMS} layer is damaged ({error})") from None
    _decode(MESSAGES, texts, list[_StoredMessage])  # Only a check: a message keeps all its keys.
    return ModelfileInstructions(
        template=texts.get(TEMPLATE, ""),
        system=texts.get(SYSTEM, ""),
        parameters=parameters,
        messages=tuple(map(_message, _decode(MESSAGES, texts, list[dict[str, Any]]) or ())),
        licenses=tuple(text for kind, text in read if kind == LICENSE),
        renderer=config.renderer or "",
        parser=config.parser or "",
        requires=config.requires or "",
    )


def encode_instructions(instructions: ModelfileInstructions) -> list[tuple[str, bytes]]:
    """Returns each layer's kind and content, in Ollama's order and without the config."""
    texts = [(TEMPLATE, instructions.template), (SYSTEM, instructions.system)]
    texts += [(LICENSE, text) for text in instructions.licenses]
    layers = [(kind, _with_lf(text).encode(errors="replace")) for kind, text in texts if text]
    if instructions.parameters:
        layers.append((PARAMS, _encode(dict(sorted(instructions.parameters.items())))))
    if instructions.messages:
        layers.append((MESSAGES, _encode(list(map(_message, instructions.messages)))))
    return layers


def encode_config(facts: ModelFacts, instructions: ModelfileInstructions) -> bytes:
    """Encodes the layer that Ollama lists a model from, with the platform that Ollama gives."""
    named = {
        "renderer": instructions.renderer,
        "parser": instructions.parser,
        "requires": instructions.requires,
    }
    return _encode(
        {
            "model_format": "gguf",
            "model_family": facts.architecture,
            "model_families": [facts.architecture],
            "model_type": parameter_size(facts.parameters),
            "file_type": facts.quantization,
            **{key: value for key, value in named.items() if value},
            "architecture": "amd64",
            "os": "linux",
        }
    )


def parameter_size(count: int) -> str:
    """Formats a count as Ollama does: 8.0B, 134.52M, 27K."""
    for unit, scale, decimals in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= scale:
            return f"{count / scale:.{decimals if count % scale else 0}f}{unit}"
    return str(count)


def _text(layer: Layer, path: Path) -> str:
    with path.open("rb") as file:
        return _with_lf(file.read(layer.size).decode("utf-8-sig", errors="replace"))


def _with_lf(text: str) -> str:
    """Ollama keeps the CRLF of a Modelfile from Windows, which models were not trained on."""
    return text.replace("\r\n", "\n")


def _decode(kind: str, texts: Mapping[str, str], shape: type[Decoded]) -> Decoded | None:
    try:
        decoded = msgspec.json.decode(texts.get(kind) or "null")
        return None if decoded is None else msgspec.convert(decoded, shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StokerError(f"its {kind} layer is damaged ({error})") from None


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in message.items() if value is not None}
    cleaned = {key: _with_lf(present[key]) for key in ("content", "thinking") if key in present}
    return {"role": "", "content": ""} | present | cleaned


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"
