"""Describes a model as Ollama's /api/tags, /api/ps and /api/show do. It reads GGUF headers."""

import functools
import json
import math
import struct
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import InputError, StokerError
from stoker.gguf.header import (
    TENSOR_TYPES,
    Header,
    ModelFacts,
    Skipped,
    Value,
    read_header,
    read_skipped,
)
from stoker.gguf.model import model_facts
from stoker.launch.config import ModelConfig
from stoker.launch.sources import NO_CONFIG, resolve
from stoker.launch.template import template_in_use
from stoker.models.layers import parameter_size
from stoker.models.model import Model, Options
from stoker.templates.choice import capabilities
from stoker.templates.modelfile import render_modelfile, single_values, spelled
from stoker.templates.template import BARE_TEMPLATE

MAX_SHOWN = 2**25
"""The limit of `verbose`, in items of long arrays and bytes of long strings together."""
_SINGLE = struct.Struct("f")
_LARGEST_SINGLE = 3.4e38
_PROJECTOR_FAMILY = "clip"


class Details(msgspec.Struct, omit_defaults=True):
    parent_model: str
    format: str
    family: str
    families: list[str] | None
    parameter_size: str
    quantization_level: str
    context_length: int = 0
    embedding_length: int = 0


class Listed(msgspec.Struct, omit_defaults=True):
    name: str
    model: str
    modified_at: datetime
    size: int
    digest: str
    details: Details
    capabilities: tuple[str, ...] = ()


class Loaded(msgspec.Struct):
    name: str
    model: str
    size: int
    digest: str
    details: Details
    expires_at: datetime
    size_vram: int
    context_length: int = 0


class Tensor(msgspec.Struct):
    name: str
    type: str
    shape: tuple[int, ...]


class Shown(msgspec.Struct, omit_defaults=True, kw_only=True):
    license: str = ""
    modelfile: str = ""
    parameters: str = ""
    template: str = ""
    system: str = ""
    details: Details
    messages: tuple[dict[str, Any], ...] = ()
    model_info: dict[str, Any] | None
    projector_info: dict[str, Any] | None = None
    tensors: tuple[Tensor, ...] = ()
    capabilities: tuple[str, ...] = ()
    modified_at: datetime
    requires: str = ""


def listed(model: Model, go_template: bool | None, server: ModelConfig = NO_CONFIG) -> Listed:
    """A model that cannot be read is listed all the same, so that it can be removed."""
    details, abilities = unknown_details(), tuple[str, ...]()
    try:
        facts = cached_facts(model.identity, model.weights)
        details = _details(model, facts)
        details.context_length = facts.context_length
        width = facts.hparams.get("embedding_length")
        details.embedding_length = width if isinstance(width, int) else 0
        choice = template_in_use(model, facts, go_template, _config(server, model))
        abilities = capabilities(choice, facts, bool(model.projector))
    except (StokerError, OSError):
        pass
    modified_at = moment(model.modified_at)
    return Listed(model.name, model.name, modified_at, model.size, model.id, details, abilities)


def shown(
    model: Model,
    go_template: bool | None,
    server: ModelConfig = NO_CONFIG,
    *,
    verbose: bool = False,
) -> Shown:
    facts, given = cached_facts(model.identity, model.weights), model.instructions
    info = metadata_of(model.identity, model.weights, verbose)
    info.pop("general.name", None)
    info.pop("tokenizer.chat_template", None)
    projector = (model.projector,) if model.projector else ()
    choice = template_in_use(model, facts, go_template, _config(server, model))
    return Shown(
        license="\n".join(given.licenses),
        modelfile=render_modelfile(model),
        parameters=parameter_lines(given.parameters),
        template=choice.source or given.template or BARE_TEMPLATE,
        system=given.system,
        details=_details(model, facts),
        messages=tuple(
            {"role": message.get("role", ""), "content": message.get("content", "")}
            for message in given.messages
        ),
        model_info=info,
        projector_info=metadata_of(model.identity, projector, verbose) if projector else None,
        tensors=_tensors(model.identity, model.weights),
        capabilities=capabilities(choice, facts, bool(projector)),
        modified_at=moment(model.modified_at),
        requires=given.requires,
    )


def parameter_lines(parameters: Options) -> str:
    def literal(value: bool | float | str) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else spelled(value)

    return "\n".join(f"{name:<30} {literal(value)}" for name, value in single_values(parameters))


def unknown_details() -> Details:
    return Details("", "gguf", "", None, "", "")


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp).astimezone()


@functools.lru_cache(maxsize=1024)
def cached_facts(identity: str, weights: tuple[Path, ...]) -> ModelFacts:
    """`identity` is there to key the cache, since it changes with the files' contents."""
    return model_facts(weights)


def metadata_of(identity: str, shards: tuple[Path, ...], verbose: bool) -> dict[str, Any]:
    """Returns a GGUF's metadata as JSON. As in Ollama, an array is null unless `verbose`."""
    headers = _headers(identity, shards)
    skipped = (value for value in headers[0].metadata.values() if isinstance(value, Skipped))
    if verbose and sum(value.length for value in skipped) > MAX_SHOWN:
        raise InputError(
            f"{shards[0]} has over the limit of {MAX_SHOWN:,} values to show. Leave out `verbose`."
        )
    values = {
        key: _as_json(shards[0], value, verbose) for key, value in headers[0].metadata.items()
    }
    values["general.parameter_count"] = sum(t.elements for h in headers for t in h.tensors)
    return dict(sorted(values.items()))


def _tensors(identity: str, shards: tuple[Path, ...]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(t.name, TENSOR_TYPES[t.type].name if t.type in TENSOR_TYPES else "unknown", t.shape)
        for header in _headers(identity, shards)
        for t in header.tensors
    )


@functools.lru_cache(maxsize=64)
def _headers(identity: str, shards: tuple[Path, ...]) -> tuple[Header, ...]:
    return tuple(map(read_header, shards))


def _as_json(path: Path, value: Value, verbose: bool) -> object:
    if isinstance(value, Skipped | tuple) and not verbose:
        return None
    if isinstance(value, Skipped):
        value = read_skipped(path, value)
    return list(map(_shortest_float, value)) if isinstance(value, tuple) else _shortest_float(value)


def _shortest_float(value: object) -> object:
    """Gives a 32-bit float its fewest digits, and a whole one no point, as Go writes them."""
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    if value.is_integer() and abs(value) < 2**53:
        return int(value)
    roundings = (float(f"{value:.{n}g}") for n in range(1, 10) if abs(value) < _LARGEST_SINGLE)
    return next((r for r in roundings if _SINGLE.unpack(_SINGLE.pack(r))[0] == value), value)


def _config(server: ModelConfig, model: Model) -> ModelConfig:
    """A model whose stored settings no longer parse is described without them."""
    try:
        return resolve(server, model)
    except InputError:
        return resolve(server, replace(model, settings={}))


def _details(model: Model, facts: ModelFacts) -> Details:
    return Details(
        parent_model=model.parent,
        format="gguf",
        family=facts.architecture,
        families=[facts.architecture, *([_PROJECTOR_FAMILY] if model.projector else [])],
        parameter_size=parameter_size(facts.parameters),
        quantization_level=facts.quantization,
    )
