"""The planner's estimate of a conversation's state.

It ignores sliding windows, MLA and compute buffers. It only gates the keys of a preset: what
fits is decided by `plan.memory`.
"""

from typing import NamedTuple

from stoker.facts.preset import Shape
from stoker.facts.units import MIB
from stoker.plan.preset.inputs import Decisions, Inputs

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
_USABLE_VRAM_SHARE = 0.9


class StateSize(NamedTuple):
    """In bytes; both are 0 when unknown."""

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


def cache_types(inputs: Inputs) -> tuple[str, str]:
    """Of the keys and of the values, as the engine will take them."""
    return _cache_type(inputs, "K"), _cache_type(inputs, "V")


def _cache_type(inputs: Inputs, side: str) -> str:
    return (
        inputs.extra.value(f"-ct{side.lower()}")
        or inputs.key(f"KV_TYPE_{side}")
        or inputs.key("KV_TYPE")
        or inputs.variable(f"CACHE_TYPE_{side}")
        or "f16"
    ).lower()


def cache_type_options(inputs: Inputs) -> Decisions:
    for flag, own_key in (("-ctk", "KV_TYPE_K"), ("-ctv", "KV_TYPE_V")):
        if name := next(filter(inputs.key, (own_key, "KV_TYPE")), None):
            yield inputs.option(flag, name)


def state_of(inputs: Inputs) -> StateSize:
    return state_size(inputs.shape, *cache_types(inputs))


def fits_vram(needed_bytes: float, vram_mib: int) -> bool:
    return needed_bytes <= _USABLE_VRAM_SHARE * (vram_mib * MIB)
