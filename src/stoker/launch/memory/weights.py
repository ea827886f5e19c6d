"""A model's tensors, grouped as llama.cpp places them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.facts.engine import Engine
from stoker.facts.model import ModelFacts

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


@dataclass
class Weights:
    """Bytes. Each list has an item for each block, and a last one for the output layer."""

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
    """The bytes that the CPU copies, and those of them that it needs in both forms."""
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
