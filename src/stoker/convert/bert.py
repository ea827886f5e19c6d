"""BERT embedders and cross-encoders."""

from collections.abc import Iterator
from pathlib import Path

from stoker.convert.config import BertConfig, Family
from stoker.convert.pooling import Pooling, declared_pooling
from stoker.convert.tensors import Blueprint, Checkpoint, Module, layers, prefixed


def bert_blueprint(
    folder: Path, family: Family, config: BertConfig, checkpoint: Checkpoint
) -> Blueprint:
    tensors = checkpoint.take(_encoder(config))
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
    return Blueprint("bert", prefixed("bert", metadata) | token_types, tensors)


def _encoder(config: BertConfig) -> Iterator[Module]:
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
    yield from layers(config.num_hidden_layers, "encoder.layer", "blk", layer)


def _scoring_head(width: int) -> list[Module]:
    """The classifier was trained on the pooler's output, which llama.cpp's converter drops."""
    return [
        Module("pooler.dense", "cls", (width, width), "required", exact=True),
        Module("classifier", "cls.output", (1, width), "required", exact=True),
    ]
