"""The sizes of a launch's buffers: KV cache, working memory and weights.

Those of working memory are estimates, fitted to what engines print. The rest follow llama.cpp.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.info import Engine
from stoker.gguf.header import ModelFacts
from stoker.launch.memory.layers import Cache, Hparams, Layer, describe_layers

CELL_PADDING = 256
_BYTES_OF_32_ELEMENTS = {
    "f32": 128, "f16": 64, "bf16": 64,
    "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18,
}  # fmt: skip
_FLOAT, _HALF = 4, 2
# Encoders that take pictures of any size reserve for about this many patches.
_ANY_SIZE_PATCHES = 8464
_AUDIO_FRAMES = 1500
_BLOCK = re.compile(r"(?:enc\.|dec\.)?blk\.([0-9]{1,9})\.")
# The patterns behind --n-cpu-moe and --n-cpu-ffn.
_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")
_FEED_FORWARD = re.compile(r"\.ffn_(up|down|gate)\.")
_INPUT = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
_TOKENS, _OUTPUT = "token_embd.weight", "output.weight"
# With these extensions, the CPU back end keeps a second copy of such matrices in its own order.
_REPACKED = {
    "AVX2": ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4"),
    "AVX512": ("Q2_K",),
    "AMX_INT8": ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
    "DOTPROD": ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4", "Q8_0", "Q1_0"),
}
# stoker's kernels read these in the file's own order. Only AMX takes them first.
_READ_IN_PLACE = frozenset({"Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"})
Override = tuple[re.Pattern[str], str]
"""Tensors whose name matches go to this device."""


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
        """The tokens that each stream of the KV cache holds."""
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
    """Returns one slot's copy of what cannot be rewound: its windows and recurrent state."""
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


def activations(model: Hparams, context: Context, *, is_gated: bool) -> int:
    """Returns one layer's intermediate results for a micro-batch. All layers reuse the space."""
    experts = model.largest("expert_used_count")
    dense = model.largest("feed_forward_length")
    hidden = max(
        dense,
        experts * (model.largest("expert_feed_forward_length") or dense),
        2 * model.number("ssm.inner_size"),
    )
    per_token = 3 * hidden + (5 + experts) * model.width if is_gated else hidden + 6 * model.width
    return _FLOAT * context.ubatch * per_token


def attention(model: Hparams, context: Context, cells: int) -> int:
    """Returns the mask, and without flash attention every head's scores as well."""
    if context.flash_attention:
        return _HALF * context.ubatch * cells
    return _FLOAT * context.ubatch * cells * (1 + max(model.heads, default=0))


def dequantised_cache(model: Hparams, context: Context) -> int:
    """A GPU's flash attention expands one layer of a quantised cache at a time."""
    if context.key_type == context.value_type == "f16":
        return 0
    width = max(model.kv_heads, default=0) * (model.key_length + model.value_length)
    return _HALF * context.cells * context.streams * width


def logits(vocabulary: int, tokens: int) -> int:
    return _FLOAT * vocabulary * tokens


def projector_size(projector: ModelFacts) -> int:
    """Returns its weights, which are never mapped, and the encoding of one picture or clip."""
    model = Hparams(projector.architecture, projector.hparams)
    patches = (model.number("vision.image_size") // (model.number("vision.patch_size") or 1)) ** 2
    if model.number("vision.spatial_merge_size") or "qwen" in model.text("projector_type"):
        patches = _ANY_SIZE_PATCHES
    working = (
        positions * model.number(f"{kind}.feed_forward_length")
        + positions * model.number(f"{kind}.embedding_length") * 3
        for kind, positions in (("vision", patches), ("audio", _AUDIO_FRAMES))
    )
    return sum(projector.tensors.values()) + _FLOAT * sum(working) + _tiles(model)


def _tiles(model: Hparams) -> int:
    """Some models enlarge every picture and cut it up. All tiles are held at once, in floats,
    beside the byte copies from resizing and cutting."""
    whole, tile = model.number("vision.preproc_image_size"), model.number("vision.image_size")
    return 3 * (whole**2 + tile**2) * (_FLOAT + 3) if whole > tile else 0


@dataclass
class Weights:
    """The bytes of weights. A list has an item for each block, and one for the output layer."""

    common: list[int]
    experts: list[int]
    feed_forward: list[int]
    input: int = 0
    """Always in RAM."""
    tied: int = 0
    """The part of the output layer that is the input's own table, which the CPU holds once."""
    overridden: Counter[str] = field(default_factory=Counter)


def group_weights(
    model: ModelFacts, blocks: int, used_blocks: int, overrides: Sequence[Override] = ()
) -> Weights:
    zeros = [0] * (blocks + 1)
    weights = Weights(zeros.copy(), zeros.copy(), zeros.copy())
    for name, size in model.tensors.items():
        block = _BLOCK.match(name)
        index = min(int(block[1]), blocks) if block else blocks
        if used_blocks <= index < blocks:
            continue
        if device := next((d for pattern, d in overrides if pattern.search(name)), None):
            weights.overridden[device] += size
        elif _INPUT.match(name):
            weights.input += size
        elif _EXPERTS.search(name):
            weights.experts[index] += size
        elif _FEED_FORWARD.search(name):
            weights.feed_forward[index] += size
        else:
            weights.common[index] += size
    if _is_tied(model):
        weights.tied = model.tensors[_TOKENS]
        weights.common[blocks] += weights.tied
    return weights


def repacked_size(model: ModelFacts, engine: Engine) -> tuple[int, int]:
    """Returns the bytes that the CPU copies, and those of them that it needs in both forms."""
    types = {
        name
        for extension in engine.simd
        for name in _REPACKED.get(extension, ())
        if engine.kernels.are_stock or extension == "AMX_INT8" or name not in _READ_IN_PLACE
    }
    sizes = {n: size for n, size in model.tensors.items() if model.tensor_types.get(n) in types}
    twice = sizes.get(_TOKENS, 0) if _is_tied(model) else 0
    return twice + sum(size for name, size in sizes.items() if not _INPUT.match(name)), twice


def _is_tied(model: ModelFacts) -> bool:
    return model.kind == "generation" and _TOKENS in model.tensors and _OUTPUT not in model.tensors
