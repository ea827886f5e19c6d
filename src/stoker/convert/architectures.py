"""Maps each supported architecture's config and tensors to llama.cpp's names."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

import msgspec
import numpy as np
from gguf import TokenType

from stoker.convert.behaviour import Pooling, declared_pooling
from stoker.convert.config import BertConfig, Count, DecoderConfig, ModelFamily, VisionConfig
from stoker.convert.files import Checkpoint, Module, read_json, read_optional_json, unsupported
from stoker.convert.writer import Floats, GgufSpec, Metadata, TensorSpec, Value, prefixed
from stoker.models.compatibility import query_word

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"

_ALWAYS_TILED = "The engine resizes images and splits them into tiles, which this model turns off."
_Channel = Annotated[float, msgspec.Meta(ge=0, le=255)]


def decoder_spec(
    folder: Path, family: ModelFamily, config: DecoderConfig, checkpoint: Checkpoint
) -> GgufSpec:
    """Describes a Llama, Mistral, Qwen2 or Qwen3 model."""
    pooling = declared_pooling(folder) or (Pooling.LAST if family.task == "embed" else None)
    if pooling:
        checkpoint.discard("lm_head")
    # Without an output matrix the engine uses the token embeddings.
    has_head = checkpoint.has("lm_head") or (config.tie_word_embeddings is False and not pooling)
    tensors = checkpoint.take(_decoder_modules(family.architecture, config, has_head))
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
    return GgufSpec(
        family.architecture,
        prefixed(family.architecture, metadata) | _rope_metadata(family.architecture, config),
        _rope_tensors(family.architecture, config) + tensors,
        (window,) if config.context_length < config.max_position_embeddings else (),
    )


def bert_spec(
    folder: Path, family: ModelFamily, config: BertConfig, checkpoint: Checkpoint
) -> GgufSpec:
    """Describes a BERT embedder or cross-encoder."""
    tensors = checkpoint.take(_encoder_modules(config))
    if family.task == "rerank":
        pooling = Pooling.RANK
        tensors += checkpoint.take(_scoring_head(config.hidden_size))
    else:
        # sentence-transformers also takes the mean for a model that declares nothing.
        pooling = declared_pooling(folder) or Pooling.MEAN
        checkpoint.discard("pooler.dense")
    labels = list((config.id2label or {}).values()) if family.task == "rerank" else None
    metadata = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "attention.causal": False,
        "pooling_type": pooling,
        "classifier.output_labels": labels,
    }
    token_types = {"tokenizer.ggml.token_type_count": config.type_vocab_size}
    return GgufSpec("bert", prefixed("bert", metadata) | token_types, tensors)


class _Size(msgspec.Struct):
    longest_edge: Count | None = None


class _ImageProcessor(msgspec.Struct):
    image_mean: tuple[_Channel, _Channel, _Channel]
    image_std: tuple[_Channel, _Channel, _Channel]
    size: _Size = msgspec.field(default_factory=_Size)
    do_rescale: bool = True
    do_normalize: bool = True
    do_resize: bool = True
    do_image_splitting: bool = True


class _Processor(msgspec.Struct):
    image_processor: _ImageProcessor | None = None


def projector_spec(
    folder: Path, config: VisionConfig, text_width: int, checkpoint: Checkpoint
) -> GgufSpec:
    """Describes SmolVLM's image encoder and connector, which get a GGUF file of their own."""
    # transformers 5 nests these settings in the processor's file.
    nested = read_optional_json(folder / PROCESSOR, _Processor).image_processor
    images = nested or read_json(folder / PREPROCESSOR, _ImageProcessor)
    if not (images.do_rescale and images.do_normalize):
        raise unsupported("a vision model whose pixels are not rescaled and normalised")
    metadata: dict[str, Value] = {
        "has_vision_encoder": True,
        "projector_type": "idefics3",
        "use_gelu": True,
        "vision.projection_dim": text_width,
        "vision.image_size": config.image_size,
        "vision.preproc_image_size": images.size.longest_edge or config.image_size,
        "vision.patch_size": config.patch_size,
        "vision.embedding_length": config.hidden_size,
        "vision.feed_forward_length": config.intermediate_size,
        "vision.block_count": config.num_hidden_layers,
        "vision.attention.head_count": config.num_attention_heads,
        "vision.attention.layer_norm_epsilon": config.layer_norm_eps,
        "vision.image_mean": list(images.image_mean),
        "vision.image_std": list(images.image_std),
        "vision.projector.scale_factor": config.scale_factor,
    }
    tensors = checkpoint.take(_projector_modules(config, text_width))
    notes = () if images.do_resize and images.do_image_splitting else (_ALWAYS_TILED,)
    return GgufSpec("clip", prefixed("clip", metadata), tensors, notes)


def with_query_tokens(model: GgufSpec) -> GgufSpec:
    """Gives a cross-encoder the two token types that llama.cpp lacks.

    The engine adds the first type's embedding to every token, so the document's type is moved
    there, and the query gets a shifted copy of the vocabulary. `stoker.models.compatibility` marks
    queries to match.
    """
    tensors = {tensor.name: tensor for tensor in model.tensors}
    words, types = tensors["token_embd.weight"], tensors["token_types.weight"]
    if types.shape[0] < 2:
        return model
    query, document = types.read(0, 2 * types.stride).reshape(2, -1)
    tensors[words.name] = _with_shifted_copy(words, query - document)
    tensors[types.name] = replace(
        types, read=lambda _, count: np.tile(document, count // types.stride)
    )
    metadata = model.metadata | _doubled_vocabulary(model.metadata)
    return replace(model, metadata=metadata, tensors=list(tensors.values()))


def _layers(count: int, source: str, target: str, modules: list[Module]) -> Iterator[Module]:
    for layer in range(count):
        for module in modules:
            yield module._replace(
                source=f"{source}.{layer}.{module.source}",
                target=f"{target}.{layer}.{module.target}",
            )


def _decoder_modules(architecture: str, config: DecoderConfig, has_head: bool) -> Iterator[Module]:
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
    yield from _layers(config.num_hidden_layers, "layers", "blk", layer)
    yield Module("norm", "output_norm", (width,))
    if has_head:
        yield Module("lm_head", "output", (config.vocab_size, width))


def _rope_metadata(architecture: str, config: DecoderConfig) -> Metadata:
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


def _rope_tensors(architecture: str, config: DecoderConfig) -> list[TensorSpec]:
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
    return [TensorSpec("rope_freqs.weight", divisors.shape, lambda *_: divisors, divisors.size)]


def _mscale(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _interleave_rotary_pairs(tensor: TensorSpec, head_size: int) -> TensorSpec:
    """transformers rotates row i of a head with row i + half; llama.cpp's Llama, with row i + 1."""
    if tensor.name.split(".")[-2] not in ("attn_q", "attn_k"):
        return tensor
    row = tensor.size // tensor.shape[0]

    def read(first: int, count: int) -> Floats:
        halves = tensor.read(first, count).reshape(-1, 2, head_size // 2, row)
        return halves.swapaxes(1, 2).ravel()

    return replace(tensor, read=read, stride=head_size * row)


def _encoder_modules(config: BertConfig) -> Iterator[Module]:
    width, inner = config.hidden_size, config.intermediate_size
    positions, types = config.max_position_embeddings, config.type_vocab_size
    yield Module("embeddings.word_embeddings", "token_embd", (config.vocab_size, width))
    yield Module("embeddings.position_embeddings", "position_embd", (positions, width), exact=True)
    yield Module("embeddings.token_type_embeddings", "token_types", (types, width), exact=True)
    yield Module("embeddings.LayerNorm", "token_embd_norm", (width,), "required")
    layer = [
        Module("attention.self.query", "attn_q", (width, width), "required"),
        Module("attention.self.key", "attn_k", (width, width), "required"),
        Module("attention.self.value", "attn_v", (width, width), "required"),
        Module("attention.output.dense", "attn_output", (width, width), "required"),
        Module("attention.output.LayerNorm", "attn_output_norm", (width,), "required"),
        Module("intermediate.dense", "ffn_up", (inner, width), "required"),
        Module("output.dense", "ffn_down", (width, inner), "required"),
        Module("output.LayerNorm", "layer_output_norm", (width,), "required"),
    ]
    yield from _layers(config.num_hidden_layers, "encoder.layer", "blk", layer)


def _scoring_head(width: int) -> list[Module]:
    """The classifier was trained on the pooler's output, which llama.cpp's converter drops."""
    return [
        Module("pooler.dense", "cls", (width, width), "required", exact=True),
        Module("classifier", "cls.output", (1, width), "required", exact=True),
    ]


def _projector_modules(config: VisionConfig, text_width: int) -> Iterator[Module]:
    width, inner, patch = config.hidden_size, config.intermediate_size, config.patch_size
    patches = (config.image_size // patch) ** 2
    source, kernel = "vision_model.embeddings", (width, 3, patch, patch)
    yield Module(f"{source}.patch_embedding", "v.patch_embd", kernel, "required", exact=True)
    yield Module(f"{source}.position_embedding", "v.position_embd", (patches, width), exact=True)
    layer = [
        Module("layer_norm1", "ln1", (width,), "required"),
        Module("self_attn.q_proj", "attn_q", (width, width), "required"),
        Module("self_attn.k_proj", "attn_k", (width, width), "required"),
        Module("self_attn.v_proj", "attn_v", (width, width), "required"),
        Module("self_attn.out_proj", "attn_out", (width, width), "required"),
        Module("layer_norm2", "ln2", (width,), "required"),
        Module("mlp.fc1", "ffn_up", (inner, width), "required"),
        Module("mlp.fc2", "ffn_down", (width, inner), "required"),
    ]
    yield from _layers(config.num_hidden_layers, "vision_model.encoder.layers", "v.blk", layer)
    yield Module("vision_model.post_layernorm", "v.post_ln", (width,), "required")
    merged = width * config.scale_factor**2
    yield Module("connector.modality_projection.proj", "mm.model.fc", (text_width, merged))


def _with_shifted_copy(words: TensorSpec, shift: Floats) -> TensorSpec:
    def read(first: int, count: int) -> Floats:
        plain = min(count, max(0, words.size - first))
        copies = words.read(max(0, first - words.size), count - plain).reshape(-1, words.stride)
        return np.concatenate([words.read(first, plain), (copies + shift).ravel()])

    return replace(words, shape=(2 * words.shape[0], words.stride), read=read)


def _doubled_vocabulary(metadata: Metadata) -> Metadata:
    tokens = cast(list[str], metadata["tokenizer.ggml.tokens"])
    kinds = cast(list[int], metadata["tokenizer.ggml.token_type"])
    start = cast(int, metadata["tokenizer.ggml.bos_token_id"])
    separator = cast(int, metadata["tokenizer.ggml.seperator_token_id"])
    copies = [f"\u2581{query_word(token)}" for token in range(len(tokens))]
    pair = f"{query_word(start)} {{query}} {query_word(separator)} {{document}}{tokens[separator]}"
    return {
        "tokenizer.ggml.tokens": tokens + copies,
        "tokenizer.ggml.token_type": kinds + [int(TokenType.NORMAL)] * len(copies),
        "tokenizer.chat_templates": ["rerank"],
        "tokenizer.chat_template.rerank": pair,
    }
