"""Random-weight models whose state cannot be rewound, with a token for each byte."""

import gguf
import numpy as np

_WIDTH, _HEAD, _LAYERS = 64, 32, 6
_TOKENS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HPARAMS = {
    "context_length": 32768,
    "embedding_length": _WIDTH,
    "feed_forward_length": _WIDTH,
    "block_count": _LAYERS,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": _HEAD,
    "attention.value_length": _HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
_OWN_HPARAMS = {
    "gemma3": {"attention.sliding_window": 256},
    "qwen35": {
        "full_attention_interval": _LAYERS,
        "rope.dimension_sections": [6, 5, 5, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 2 * _WIDTH,
        "ssm.state_size": _WIDTH,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 1,
    },
}


def write_tiny_model(architecture, path):
    """Writes a `gemma3` (sliding-window) or a `qwen35` (hybrid) of about a megabyte."""
    writer, chance = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for name, value in (_HPARAMS | _OWN_HPARAMS[architecture]).items():
        adders[type(value)](f"{architecture}.{name}", value)
    tokens = [*_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, 3, 3, *[6] * 256])
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_TEMPLATE)
    shapes = {"token_embd.weight": (len(tokens), _WIDTH), "output_norm.weight": (_WIDTH,)}
    for layer in range(_LAYERS):
        shapes |= {f"blk.{layer}.{name}": s for name, s in _block(architecture, layer).items()}
    for name, shape in shapes.items():
        values = chance.normal(0, 0.1, shape) + name.endswith("norm.weight") - name.endswith("_a")
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _block(architecture, layer):
    is_hybrid = architecture == "qwen35"
    norms = ["attn", "post_attention", *(() if is_hybrid else ("ffn", "post_ffw"))]
    shapes = {f"{name}_norm.weight": (_WIDTH,) for name in norms}
    shapes |= {f"ffn_{name}.weight": (_WIDTH, _WIDTH) for name in ("gate", "up", "down")}
    if is_hybrid and layer < _LAYERS - 1:
        return shapes | {
            "attn_qkv.weight": (4 * _WIDTH, _WIDTH),
            "attn_gate.weight": (2 * _WIDTH, _WIDTH),
            "ssm_conv1d.weight": (4 * _WIDTH, 4),
            "ssm_dt.bias": (2,),
            "ssm_a": (2,),
            "ssm_beta.weight": (2, _WIDTH),
            "ssm_alpha.weight": (2, _WIDTH),
            "ssm_norm.weight": (_WIDTH,),
            "ssm_out.weight": (_WIDTH, 2 * _WIDTH),
        }
    return shapes | {
        "attn_q.weight": ((1 + is_hybrid) * _WIDTH, _WIDTH),
        "attn_k.weight": (_HEAD, _WIDTH),
        "attn_v.weight": (_HEAD, _WIDTH),
        "attn_output.weight": (_WIDTH, _WIDTH),
        "attn_q_norm.weight": (_HEAD,),
        "attn_k_norm.weight": (_HEAD,),
    }
