"""A model of 200 kB with random weights, on which the engine's arithmetic costs next to nothing.

It reads any text, a token for each byte, writes only lower-case letters, and never ends a reply.
"""

import string
from pathlib import Path

import gguf
import numpy as np

_WIDTH = 64
_CONTEXT = 32768
_CONTROLS = ("<unk>", "<s>", "</s>")
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
)
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_LETTER_LOGIT = 30


def write_tiny_model(path: Path, seed: int = 0, *, embeds: bool = False, experts: int = 0) -> Path:
    """Models with another `seed` have other weights, and so engines of their own."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(2)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    if embeds:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    tokens = [*_CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    kinds = [gguf.TokenType.CONTROL] * len(_CONTROLS) + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([*kinds, gguf.TokenType.NORMAL])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_chat_template(_TEMPLATE)
    _add_weights(writer, len(tokens), seed, experts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_weights(writer: gguf.GGUFWriter, tokens: int, seed: int, experts: int) -> None:
    random = np.random.default_rng(seed)
    inputs, outputs = random.normal(0, 0.1, (2, tokens, _WIDTH))
    # Every token has the first feature, and only the letters answer to it.
    inputs[:, 0] = 1
    outputs[[len(_CONTROLS) + ord(letter) for letter in string.ascii_lowercase], 0] = _LETTER_LOGIT
    writer.add_tensor("token_embd.weight", inputs.astype(np.float16))
    writer.add_tensor("output.weight", outputs.astype(np.float16))
    for name in ("output", *(f"blk.{n}.{part}" for n in (0, 1) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(_WIDTH, np.float32))
    for name in (f"blk.{n}.{matrix}" for n in (0, 1) for matrix in _MATRICES):
        suffix, stack = ("_exps", [experts]) if experts and "ffn" in name else ("", [])
        values = random.normal(0, 0.01, (*stack, _WIDTH, _WIDTH))
        writer.add_tensor(f"{name}{suffix}.weight", values.astype(np.float16))
    for n in (0, 1) if experts else ():
        router = random.normal(0, 1, (experts, _WIDTH))
        writer.add_tensor(f"blk.{n}.ffn_gate_inp.weight", router.astype(np.float32))
