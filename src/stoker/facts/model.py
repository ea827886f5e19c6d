from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stoker.facts.instructions import Instructions

ModelKind = Literal["generation", "embedding", "rerank"]
Scalar = str | int | float | bool


@dataclass(frozen=True)
class Model:
    """Where a model's files are."""

    name: str
    weights: tuple[Path, ...]
    """Every shard in order, named as the engine expects; it is given the first."""
    projector: Path | None
    origin: Literal["store", "ollama", "hf-cache", "file"]
    identity: str
    """Equal for equal files: a content digest where one is known, else of paths, sizes, times."""
    size: int
    modified_at: float
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """A stored model's own preset keys."""
    instructions: Instructions = field(default_factory=Instructions, hash=False)
    adapters: tuple[Path, ...] = ()
    draft: Path | None = None
    manifest_digest: str = ""
    """The SHA-256 of its manifest in a registry's form, where it has one."""
    parent: str = ""
    """The model that it was created from."""
    stored_name: str = field(default="", compare=False)
    """Set where `name` is a caller's spelling."""

    @property
    def listed_name(self) -> str:
        return self.stored_name or self.name

    @property
    def id(self) -> str:
        """What listings show. Unlike `identity`, it covers the instructions."""
        return self.manifest_digest or self.identity


@dataclass(frozen=True)
class ModelFacts:
    """What the GGUF headers say. A number that they lack is 0."""

    architecture: str
    kind: ModelKind
    context_length: int
    parameters: int
    quantization: str
    chat_template: str | None
    hparams: Mapping[str, Scalar | tuple[Scalar, ...]]
    """The keys under the architecture's prefix, without it: `attention.head_count_kv`."""
    tensors: Mapping[str, int] = field(default_factory=dict)
    """Each tensor's bytes, by name."""
    tensor_types: Mapping[str, str] = field(default_factory=dict)
    """Each tensor's type, such as `Q4_K`, by name."""
    vocabulary: int = 0
    merges: int = 0
    """The pairs of a BPE tokenizer."""
    has_tool_template: bool = False
    """The engine renders a chat that has tools with a second template."""
