"""What the preset planner is told. Throughout, 0, "" and None mean unknown."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.facts.engine import Device

Preset = Mapping[str, str]
"""Keys in capitals, such as `CTX`, with their values as written."""


@dataclass(frozen=True)
class Shape:
    """The few header facts that the planner's rules use."""

    architecture: str = ""
    block_count: int = 0
    context_length: int = 0
    expert_count: int = 0
    embedding_length: int = 0
    heads: int = 0
    key_length: int = 0
    value_length: int = 0
    kv_heads: int = 0
    kv_heads_by_layer: tuple[int, ...] = ()
    is_hybrid: bool = False
    full_attention_interval: int = 0
    ssm_conv: int = 0
    ssm_inner: int = 0
    ssm_state: int = 0
    ssm_groups: int = 0
    has_mtp_head: bool = False
    """Whether the file holds the head's tensors, not only the key that announces them."""


@dataclass(frozen=True)
class Draft:
    """What a preset's MODEL_DRAFT led to."""

    path: str = ""
    shape: Shape | None = None
    error: str = ""
    is_main_model: bool = False


@dataclass(frozen=True)
class PlannerFacts:
    model: str
    """The path of the first shard."""
    shape: Shape | None = None
    model_bytes: int = 0
    projector: str = ""
    projector_bytes: int = 0
    draft: Draft = Draft()

    help: str = ""
    engine_build: int = 0
    """Only a number that can be trusted: source builds report anything."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What the engine inherits: LLAMA_ARG_*, GGML_* and CUDA_SCALE_LAUNCH_QUEUES count."""

    ram_mib: int = 0
    ram_free_mib: int = 0
    has_unified_memory: bool = False
    gpus: int = 0
    """NVIDIA cards that are visible."""
    vram_mib: int = 0
    """The total memory of those cards."""
    devices: tuple[Device, ...] = ()
    threads: int = 0
    """The usable cores, where a container leaves fewer than the engine would take."""

    api_key: str = ""
    slot_folder: str = ""
    speculation_failure: str = ""
    """Why an earlier launch of this configuration with SPEC=auto failed."""
