"""What the preset rules know of a model and a machine. Throughout, 0, "" and None mean unknown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.info import Device
from stoker.gguf.header import ModelFacts

_BYTES_PER_ELEMENT = {
    "f32": 4,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
_HALF_PRECISION_BYTES = 2
_RECURRENT_ELEMENT_BYTES = 4


@dataclass(frozen=True)
class Shape:
    """The few header facts that the rules use."""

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
class DraftFile:
    """What a preset's MODEL_DRAFT led to."""

    path: str = ""
    shape: Shape | None = None
    error: str = ""
    is_main_model: bool = False


@dataclass(frozen=True)
class Listener:
    """Where Loki has the engine listen. stoker's engines have none: they are private."""

    host: str
    port: str
    api_key: str = ""
    slot_folder: str = ""


@dataclass(frozen=True)
class PresetFacts:
    model: str
    """The path of the first shard."""
    shape: Shape | None = None
    model_bytes: int = 0
    projector: str = ""
    projector_bytes: int = 0
    draft: DraftFile = DraftFile()

    help: str = ""
    engine_build: int = 0
    """Only a number that can be trusted: source builds report anything."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The GGML_* and CUDA_* variables that the engine inherits."""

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

    listener: Listener | None = None
    is_external: bool = False
    """Whether the preset is for a remote API."""
    drafts_beside_projector: bool = False
    """Loki does not let SPEC=auto do so, though the engines that it accepts can."""
    speculation_failure: str = ""
    """Why an earlier launch of this configuration with SPEC=auto failed."""


def shape_of(facts: ModelFacts) -> Shape:
    def numbers(key: str) -> tuple[int, ...]:
        value = facts.hparams.get(key, ())
        items = value if isinstance(value, tuple) else (value,)
        return tuple(max(item, 0) for item in items if isinstance(item, int))

    def number(key: str) -> int:
        return max(numbers(key), default=0)

    kv_heads = numbers("attention.head_count_kv")
    return Shape(
        architecture=facts.architecture,
        block_count=number("block_count"),
        context_length=facts.context_length,
        expert_count=number("expert_count"),
        embedding_length=number("embedding_length"),
        heads=number("attention.head_count"),
        key_length=number("attention.key_length"),
        value_length=number("attention.value_length"),
        kv_heads=max(kv_heads, default=number("attention.head_count")),
        kv_heads_by_layer=kv_heads if len(kv_heads) > 1 else (),
        is_hybrid=any(key.startswith("ssm.") for key in facts.hparams),
        full_attention_interval=number("full_attention_interval"),
        ssm_conv=number("ssm.conv_kernel"),
        ssm_inner=number("ssm.inner_size"),
        ssm_state=number("ssm.state_size"),
        ssm_groups=number("ssm.group_count"),
        has_mtp_head=any(".nextn." in name for name in facts.tensors),
    )


class StateSize(NamedTuple):
    """Loki's rough size of a conversation's state, in bytes; both are 0 when unknown.

    It only decides whether a key is honoured. What fits is decided by `launch.memory`.
    """

    per_token: float
    recurrent: int

    def of(self, tokens: int) -> float:
        return self.per_token * tokens + self.recurrent


def state_size(shape: Shape, key_type: str, value_type: str) -> StateSize:
    head_length = shape.embedding_length // shape.heads if shape.heads else 0
    key_length, value_length = shape.key_length or head_length, shape.value_length or head_length
    if not (key_length and value_length and shape.block_count):
        return StateSize(0, 0)
    heads, recurrent_layers = _heads_and_recurrent_layers(shape)
    per_head = key_length * _element_bytes(key_type) + value_length * _element_bytes(value_type)
    channels = shape.ssm_inner + 2 * shape.ssm_groups * shape.ssm_state
    per_layer = max(shape.ssm_conv - 1, 0) * channels + shape.ssm_state * shape.ssm_inner
    return StateSize(heads * per_head, _RECURRENT_ELEMENT_BYTES * recurrent_layers * per_layer)


def _element_bytes(cache_type: str) -> float:
    return _BYTES_PER_ELEMENT.get(cache_type.lower(), _HALF_PRECISION_BYTES)


def _heads_and_recurrent_layers(shape: Shape) -> tuple[int, int]:
    if by_layer := shape.kv_heads_by_layer:
        return sum(by_layer), by_layer.count(0) if shape.is_hybrid else 0
    if shape.is_hybrid and shape.full_attention_interval > 0:
        attending = shape.block_count // shape.full_attention_interval
        return attending * shape.kv_heads, shape.block_count - attending
    is_all_recurrent = shape.is_hybrid and not shape.kv_heads
    return shape.block_count * shape.kv_heads, shape.block_count if is_all_recurrent else 0
