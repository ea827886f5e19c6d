"""Assembles a `Model` from a manifest, and encodes the text layers that hold its Modelfile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from stoker.errors import InputError, StokerError
from stoker.files import MAX_TEXT_BYTES
from stoker.gguf.header import ModelFacts
from stoker.models.in_place import identity_of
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
    WEIGHTS,
    Layer,
    Manifest,
)
from stoker.models.model import Model, ModelfileInstructions, Options, read_options
from stoker.models.oci import unusable
from stoker.units import format_bytes

Decoded = TypeVar("Decoded")

TEXT_KINDS = (TEMPLATE, SYSTEM, LICENSE, PARAMS, MESSAGES, CONFIG)

_MAX_REMEMBERED = 256


class DamagedModelError(StokerError):
    """The name is stored, but its manifest or one of its files cannot be used."""


class BlobFolder(Protocol):
    def path(self, layer: Layer) -> Path: ...

    def fault(self, layer: Layer) -> str | None: ...

    def weight_paths(self, shards: Sequence[Layer]) -> tuple[Path, ...]: ...


@dataclass(frozen=True)
class StoredModel:
    """A model with the manifest and the blobs that it was assembled from."""

    model: Model
    manifest: Manifest
    blobs: BlobFolder


class ModelAssembler:
    """Builds models from manifests. It runs for every request, so it caches the text layers."""

    def __init__(self) -> None:
        self._instructions: dict[tuple[Layer, ...], ModelfileInstructions] = {}

    def instructions(self, layers: tuple[Layer, ...], blobs: BlobFolder) -> ModelfileInstructions:
        if (known := self._instructions.get(layers)) is None:
            reason = unusable(layers)
            # A cloud model's config says more than the lack of weights does.
            check_blobs([x for x in layers if not reason or "/" not in x.kind], blobs)
            known = read_instructions(layers, blobs.path)
            if reason:
                raise StokerError(reason)
            if len(self._instructions) >= _MAX_REMEMBERED:
                self._instructions.clear()
            self._instructions[layers] = known
        return known

    def assemble(
        self,
        manifest: Manifest,
        blobs: BlobFolder,
        origin: Literal["store", "ollama"],
        modified_at: float,
    ) -> StoredModel:
        instructions = self.instructions(manifest.layers, blobs)
        files = [layer for kind in GGUF_KINDS for layer in manifest.of_kind(kind)]
        check_blobs(files, blobs)
        weights = blobs.weight_paths(manifest.of_kind(WEIGHTS))
        if len(weights) > 1 and not all(map(Path.exists, weights)):
            raise StokerError("the links to its shards are missing. Pull or import it again")
        model = Model(
            name=manifest.name,
            weights=weights,
            projector=next(map(blobs.path, manifest.of_kind(PROJECTOR)), None),
            origin=origin,
            identity=identity_of(layer.sha256 for layer in files),
            size=sum(layer.size for layer in manifest.layers),
            modified_at=modified_at,
            settings=manifest.settings,
            instructions=instructions,
            adapters=tuple(map(blobs.path, manifest.of_kind(ADAPTER))),
            draft=next(map(blobs.path, manifest.of_kind(DRAFT)), None),
            manifest_digest=manifest.registry_form.sha256 if manifest.registry_form else "",
            parent=manifest.parent,
        )
        return StoredModel(model, manifest, blobs)


class _Config(msgspec.Struct):
    renderer: str | None = None
    parser: str | None = None
    requires: str | None = None
    remote_host: str | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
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
    return ModelfileInstructions(
        template=texts.get(TEMPLATE, ""),
        system=texts.get(SYSTEM, ""),
        parameters=_parameters(texts),
        messages=_messages(texts),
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


def check_blobs(layers: Sequence[Layer], blobs: BlobFolder) -> None:
    if fault := next(filter(None, map(blobs.fault, layers)), None):
        raise StokerError(f"{fault}. Pull or import it again")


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


def _parameters(texts: Mapping[str, str]) -> Options:
    try:
        return read_options(_decode(PARAMS, texts, dict[str, Any]) or {})[0]
    except InputError as error:
        raise StokerError(f"its {PARAMS} layer is damaged ({error})") from None


def _messages(texts: Mapping[str, str]) -> tuple[Mapping[str, Any], ...]:
    _decode(MESSAGES, texts, list[_Message])
    return tuple(map(_message, _decode(MESSAGES, texts, list[dict[str, Any]]) or ()))


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in message.items() if value is not None}
    cleaned = {key: _with_lf(present[key]) for key in ("content", "thinking") if key in present}
    return {"role": "", "content": ""} | present | cleaned


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"
