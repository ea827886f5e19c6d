"""The bytes of KV cache and recurrent state that a launch allocates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker.launch.memory.hparams import Hparams
from stoker.launch.memory.layers import Cache, Layer, describe_layers

CELL_PADDING = 256
_BYTES_OF_32_ELEMENTS = {
    "f32": 128, "f16": 64, "bf16": 64,
    "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18,
}  # fmt: skip


@dataclass(frozen=True)
class Context:
    """The launch settings that decide how much a model remembers, and computes at once."""

    tokens: int
    slots: int = 1
    is_unified: bool = False
    ubatch: int = 512
    key_type: str = "f16"
    value_type: str = "f16"
    flash_attention: bool = True
    full_windows: bool = False
    rollback: int = 0
    """Earlier recurrent states that are kept to undo a rejected draft."""

    @property
    def streams(self) -> int:
        return 1 if self.is_unified else self.slots

    @property
    def cells(self) -> int:
        """In each stream."""
        return _pad(max(_pad(self.tokens) // self.streams, 1))


class Held(NamedTuple):
    kv: int
    recurrent: int


def cache_size(architecture: str, hparams: Mapping[str, object], context: Context) -> Held:
    """`hparams` are the GGUF keys without the architecture's prefix."""
    layers = describe_layers(Hparams(architecture, hparams))
    sizes = layer_sizes([layer for layer in layers if not layer.is_mtp], context)
    return Held(sum(size.kv for size in sizes), sum(size.recurrent for size in sizes))


def layer_sizes(layers: Sequence[Layer], context: Context) -> list[Held]:
    caches = {cache for layer in layers for cache in layer.caches}
    widest = max((cache.values for cache in caches), default=0)
    sizes = {cache: _bytes(cache, context, widest) for cache in caches}
    states = 4 * context.slots * (1 + context.rollback)
    return [Held(sum(sizes[c] for c in layer.caches), layer.state * states) for layer in layers]


def checkpoint_size(layers: Sequence[Layer], context: Context) -> int:
    """One slot's copy of what cannot be rewound: its windows and its recurrent state."""
    windows = (c for layer in layers for c in layer.caches if not context.full_windows)
    cached = sum(min(c.window, context.cells) * _cell(c.keys, c.values, context) for c in windows)
    return cached + 4 * sum(layer.state for layer in layers)


def _bytes(cache: Cache, context: Context, widest_values: int) -> int:
    streams = context.slots if cache.is_always_per_slot else context.streams
    cells = _pad(-(-context.cells // cache.tokens_per_cell))
    if cache.window and not context.full_windows:
        cells = _pad(min(cells, cache.window * (context.slots // streams) + context.ubatch))
    # Without flash attention values are stored transposed, every layer as wide as the widest.
    is_widened = cache.values and not (context.flash_attention or cache.is_index)
    values = widest_values if is_widened else cache.values
    return streams * cells * _cell(cache.keys, values, context)


def _cell(keys: int, values: int, context: Context) -> int:
    key, value = (_BYTES_OF_32_ELEMENTS.get(t, 64) for t in (context.key_type, context.value_type))
    return (keys * key + values * value) // 32


def _pad(cells: int) -> int:
    return cells + -cells % CELL_PADDING
