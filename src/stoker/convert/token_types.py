"""Gives a cross-encoder the two token types that llama.cpp lacks: see `stoker.facts.rerank`."""

from dataclasses import replace
from typing import cast

import numpy as np
from gguf import TokenType

from stoker.convert.safetensors import Floats
from stoker.convert.tensors import Blueprint, Metadata, Tensor
from stoker.facts.rerank import query_word


def with_query_tokens(model: Blueprint) -> Blueprint:
    """The engine adds the first type to every token, so the document's type is moved there."""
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


def _with_shifted_copy(words: Tensor, shift: Floats) -> Tensor:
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
