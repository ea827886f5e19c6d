"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stoker.convert.config import DecoderConfig, Family
from stoker.convert.pooling import Pooling, declared_pooling
from stoker.convert.rope import rope_metadata, rope_tensors
from stoker.convert.safetensors import Floats
from stoker.convert.tensors import Blueprint, Checkpoint, Module, Tensor, layers, prefixed


def decoder_blueprint(
    folder: Path, family: Family, config: DecoderConfig, checkpoint: Checkpoint
) -> Blueprint:
    pooling = declared_pooling(folder) or (Pooling.LAST if family.task == "embed" else None)
    if pooling:
        checkpoint.discard("lm_head")
    # Without an output matrix the engine uses the token embeddings.
    has_head = checkpoint.has("lm_head") or (config.tie_word_embeddings is False and not pooling)
    tensors = checkpoint.take(_modules(family.architecture, config, has_head))
    if family.architecture == "llama":
        tensors = [_interleave_rotary_pairs(tensor, config.head_size) for tensor in tensors]
    metadata = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.causal": False if config.is_causal is False else None,
        "pooling_type": pooling,
    }
    window = (
        f"The context is limited to the model's sliding window, {config.context_length} tokens: "
        "beyond it, the engine's attention would differ from the model's."
    )
    return Blueprint(
        family.architecture,
        prefixed(family.architecture, metadata) | rope_metadata(family.architecture, config),
        rope_tensors(family.architecture, config) + tensors,
        (window,) if config.context_length < config.max_position_embeddings else (),
    )


def _modules(architecture: str, config: DecoderConfig, has_head: bool) -> Iterator[Module]:
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
    layer = [
        Module("input_layernorm", "attn_norm", (width,)),
        Module("self_attn.q_proj", "attn_q", (queries, width), "optional"),
        Module("self_attn.k_proj", "attn_k", (keys, width), "optional"),
        Module("self_attn.v_proj", "attn_v", (keys, width), "optional"),
        Module("post_attention_layernorm", "ffn_norm", (width,)),
    ]
    # The engine has a place for these biases in Llama alone.
    layer += [
        Module(source, target, shape, "optional" if architecture == "llama" else "none")
        for source, target, shape in (
            ("self_attn.o_proj", "attn_output", (width, queries)),
            ("mlp.gate_proj", "ffn_gate", (inner, width)),
            ("mlp.up_proj", "ffn_up", (inner, width)),
            ("mlp.down_proj", "ffn_down", (width, inner)),
        )
    ]
    if architecture == "qwen3":
        layer.append(Module("self_attn.q_norm", "attn_q_norm", (config.head_size,)))
        layer.append(Module("self_attn.k_norm", "attn_k_norm", (config.head_size,)))
    yield Module("embed_tokens", "token_embd", (config.vocab_size, width))
    yield from layers(config.num_hidden_layers, "layers", "blk", layer)
    yield Module("norm", "output_norm", (width,))
    if has_head:
        yield Module("lm_head", "output", (config.vocab_size, width))


def _interleave_rotary_pairs(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half; llama.cpp's Llama, with row i + 1."""
    if tensor.name.split(".")[-2] not in ("attn_q", "attn_k"):
        return tensor
    row = tensor.size // tensor.shape[0]

    def read(first: int, count: int) -> Floats:
        halves = tensor.read(first, count).reshape(-1, 2, head_size // 2, row)
        return halves.swapaxes(1, 2).ravel()

    return replace(tensor, read=read, stride=head_size * row)
