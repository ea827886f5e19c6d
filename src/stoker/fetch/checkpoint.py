"""Tells from a checkpoint's config.json which converter takes it, and what GGUF it would become."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stoker.convert import inspect_config
from stoker.convert.files import NotBuiltInError
from stoker.convert.llama_cpp import is_installed
from stoker.convert.quantize import default_for
from stoker.errors import InputError
from stoker.files import read_text
from stoker.gguf.header import ModelKind, Scalar
from stoker.launch.architectures import MOST_LAYERS
from stoker.launch.sketch import Sketch
from stoker.notes import Note

Subject = TypeVar("Subject")

_MAY_LACK = "llama.cpp may lack this architecture. A pull finds that out before the weights."
# With the embeddings and odd-sized rows, which are stored wider than the type's name says.
_BITS_PER_WEIGHT = {"F16": 16.0, "Q8_0": 8.5, "Q4_K_M": 5.0, "Q4_K_S": 4.7, "Q4_0": 4.7}
# Each GGUF key, with the names that configs give it.
_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "context_length": ("max_position_embeddings", "n_positions", "seq_length"),
    "embedding_length": ("hidden_size", "n_embd", "d_model", "dim"),
    "feed_forward_length": ("intermediate_size", "n_inner", "hidden_dim"),
    "attention.head_count": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.sliding_window": ("sliding_window",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "vocab_size": ("vocab_size",),
}


def read_config(path: Path) -> dict[str, Any]:
    try:
        # Python's own parser, since transformers writes Infinity and NaN into some configs.
        config = json.loads(read_text(path))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object. Check the repository.")
    return config


def is_built_in(inspect: Callable[[Subject], None], subject: Subject) -> bool:
    """Returns whether stoker's converter takes the model. Raises if no other could be tried."""
    try:
        inspect(subject)
    except NotBuiltInError:
        if is_installed():
            return False
        raise
    return True


def notes_on(config: Mapping[str, Any]) -> list[Note]:
    """Returns what stands in a conversion's way, and raises for what the extra could not clear."""
    try:
        inspect_config(config)
    except NotBuiltInError as error:
        if not is_installed():
            return [Note("needs-convert-extra", str(error), "warning")]
        if not error.llama_cpp_runs_it:
            return [Note("may-not-convert", _MAY_LACK, "warning")]
    return []


def sketch_checkpoint(
    config: Mapping[str, Any], parameters: int, quantization: str | None, *, has_pooling: bool
) -> Sketch:
    """Sketches any architecture. A key that is missing or is no count is left out."""
    if isinstance(inner := config.get("text_config"), dict):
        config = {**config, **inner, "architectures": config.get("architectures")}
    counts = {
        key: config[name]
        for key, names in _KEYS.items()
        for name in reversed(names)
        if isinstance(config.get(name), int) and 0 < config[name] < 2**31
    }
    model_type = str(config.get("model_type") or "unknown")
    architecture = "bert" if "bert" in model_type else model_type.removesuffix("_text")
    kind = "embedding" if has_pooling else _kind(str(config.get("architectures")))
    quantization = quantization or default_for(architecture, kind != "generation", parameters)
    bits = _BITS_PER_WEIGHT[quantization]
    return Sketch(
        architecture,
        kind,
        {**counts, **_by_layer(config.get("layer_types"), counts)},
        counts.get("vocab_size", 0),
        config.get("tie_word_embeddings") is not False,
        quantization,
        int(parameters * bits / 8),
        bits,
    )


def _kind(classes: str) -> ModelKind:
    if "SequenceClassification" in classes:
        return "rerank"
    generates = any(task in classes for task in ("CausalLM", "Generation", "LMHead"))
    return "generation" if generates else "embedding"


def _by_layer(types: object, counts: Mapping[str, int]) -> dict[str, tuple[Scalar, ...]]:
    """Gives the layers with a window, and those without attention, their smaller caches."""
    if not isinstance(types, list):
        return {}
    heads = counts.get("attention.head_count_kv") or counts.get("attention.head_count", 0)
    kinds = [str(kind) for kind in types[:MOST_LAYERS]]
    return {
        "attention.head_count_kv": tuple(
            heads if "attention" in kind and "linear" not in kind else 0 for kind in kinds
        ),
        "attention.sliding_window_pattern": tuple("sliding" in kind for kind in kinds),
    }
