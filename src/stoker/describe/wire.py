"""The objects of /api/tags, /api/ps and /api/show."""

from datetime import datetime
from typing import Any

import msgspec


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
