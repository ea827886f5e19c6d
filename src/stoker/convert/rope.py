"""Rotary position embeddings and the ways of stretching them."""

import math

import numpy as np

from stoker.convert.config import DecoderConfig
from stoker.convert.documents import unsupported
from stoker.convert.tensors import Metadata, Tensor, Value, prefixed


def rope_metadata(architecture: str, config: DecoderConfig) -> Metadata:
    rope = config.rope
    values: dict[str, Value | None] = {
        "dimension_count": config.head_size,
        "freq_base": rope.rope_theta or config.rope_theta,
    }
    if rope.kind == "linear" and rope.factor:
        values |= {"scaling.type": "linear", "scaling.factor": rope.factor}
    if rope.kind == "yarn":
        original = config.original_context_length or config.max_position_embeddings
        factor = rope.factor or config.max_position_embeddings / original
        values |= {
            "scaling.type": "yarn",
            "scaling.factor": factor,
            "scaling.original_context_length": original,
            "scaling.yarn_beta_fast": rope.beta_fast,
            "scaling.yarn_beta_slow": rope.beta_slow,
        }
        attention = rope.attention_factor
        if not attention and rope.mscale and rope.mscale_all_dim:
            attention = _mscale(factor, rope.mscale) / _mscale(factor, rope.mscale_all_dim)
        if attention:
            # transformers' factor replaces YaRN's own; the engine's multiplies it.
            values["scaling.attn_factor"] = attention / _mscale(factor)
    return prefixed(f"{architecture}.rope", values)


def _mscale(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope_tensors(architecture: str, config: DecoderConfig) -> list[Tensor]:
    """Llama 3's scaling reaches the engine as a divisor for each frequency."""
    rope = config.rope
    if rope.kind != "llama3":
        return []
    if architecture != "llama":
        raise unsupported(f"a {architecture} model with Llama 3's rope scaling")
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    wavelengths = 2 * math.pi * (rope.rope_theta or config.rope_theta) ** exponents
    turns = (config.original_context_length or 8192) / wavelengths
    unscaled_share = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    stretched_share = (1 - unscaled_share) / (rope.factor or 8.0)
    divisors = (1 / (unscaled_share + stretched_share)).astype(np.float32)
    return [Tensor("rope_freqs.weight", divisors.shape, lambda *_: divisors, divisors.size)]
