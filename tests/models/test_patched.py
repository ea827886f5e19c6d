import struct

import pytest

from stoker.models.compatibility import patch_needed
from stoker.models.in_place import open_file
from tests.support.ggufs import ARRAY, gguf, model, write_files

EPSILON = {"attention.layer_norm_rms_epsilon": 1e-6}
SECTIONS = {"rope.dimension_sections": [24, 20, 20]}
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def file(architecture, keys=None, *tensors):
    named = {k if "ggml" in k else f"{architecture}.{k}": v for k, v in (keys or {}).items()}
    names = ("token_embd.weight", *tensors)
    return gguf({"general.architecture": architecture, **named}, [(name, 0) for name in names])


def _with_longer_first_tensor(data):
    return data.replace(struct.pack("<IQ", 1, 64), struct.pack("<IQ", 1, 65), 1)


GEMMA3 = file("gemma3", EPSILON | {"tokenizer.ggml.add_padding_token": False})
GEMMA3N = file("gemma3n", {}, "per_layer_token_embd.weight")
QWEN35 = file("qwen35moe", SECTIONS | {"feed_forward_length": 512}, "blk.0.ssm_dt.bias")
# What the message names, Ollama's file, and the one that llama.cpp's converter makes.
PAIRS = [
    ("gemma-3-4b", file("gemma3", EPSILON, "v.blk.0.attn_k.weight"), GEMMA3),
    ("layer_norm_rms_epsilon", file("gemma3"), GEMMA3),
    ("Gemma 3", file("gemma3", EPSILON | {"rope.local.freq_base": 1e4}), GEMMA3),
    ("more tokens", file("gemma3", EPSILON | {"tokenizer.ggml.tokens": ["a"] * 5000}), GEMMA3),
    (
        "EmbeddingGemma",
        file("gemma3", EPSILON, "dense.0.weight"),
        file("gemma-embedding", {}, "dense_2.weight"),
    ),
    ("Gemma 3n", _with_longer_first_tensor(GEMMA3N), GEMMA3N),
    (
        "Gemma 4",
        file("gemma4", {"tokenizer.ggml.model": "llama"}),
        file("gemma4", {"tokenizer.ggml.model": "gemma4"}),
    ),
    ("audio tensors", file("gemma4", {}, "a.blk.0.attn_k.weight"), file("gemma4")),
    ("gpt-oss", file("gptoss"), file("gpt-oss")),
    ("Qwen2.5-VL", file("qwen25vl"), file("qwen2vl")),
    ("Qwen3-VL", file("qwen3vl"), file("qwen3vl", SECTIONS)),
    ("Qwen3-VL", file("qwen3vlmoe"), file("qwen3vlmoe", SECTIONS)),
    (
        "Qwen3.5",
        file("qwen35", {}, "mtp.fc.weight"),
        file("qwen35", {}, "blk.9.nextn.enorm.weight"),
    ),
    ("Qwen3.5", file("qwen35moe", {"ssm.v_head_reordered": True}), QWEN35),
    (
        "Qwen3-Next",
        file("qwen3next", {}, "blk.0.ssm_dt"),
        file("qwen3next", {}, "blk.0.ssm_dt.bias"),
    ),
    (
        "Mistral",
        file("mistral3", {"rope.scaling.beta_fast": 32.0}),
        file("mistral3", {"rope.scaling.yarn_beta_fast": 32.0}),
    ),
    ("Llama 4", file("llama4", {}, "mm.linear_1.weight"), file("llama4")),
    ("LFM2", file("lfm2", {}, "output_norm.weight"), file("lfm2", {}, "token_embd_norm.weight")),
    ("Olmo 3", file("olmo3"), file("olmo2")),
    ("GLM-4.7", file("glm4moelite"), file("deepseek2")),
    ("GLM-OCR", file("glmocr"), file("glm4")),
    ("DeepSeek-OCR", file("deepseekocr"), file("deepseek2-ocr")),
    ("Omni", file("nemotron_h_omni"), file("nemotron_h")),
    (
        "Nemotron",
        file("nemotron_h_moe", {}, "blk.1.ffn_latent_in.weight"),
        file("nemotron_h_moe", {}, "blk.1.ffn_latent_down.weight"),
    ),
    (
        "Laguna",
        file("laguna", {}, "blk.0.attn_g.weight"),
        file("laguna", {}, "blk.0.attn_gate.weight"),
    ),
    (
        "character map",
        file("bert", {CHARACTER_MAP: ["A"] * 5000}),
        file("bert", {CHARACTER_MAP: struct.pack("<IIQ", ARRAY, 0, 5000) + bytes(5000)}),
    ),
    ("the same model", file("llama", {}, "v.patch_embd.weight"), file("llama")),
]


@pytest.mark.parametrize(("named", "ollamas", "stock"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_only_ollamas_form_needs_its_engine(tmp_path, named, ollamas, stock):
    first, second = write_files(tmp_path, {"ollama.gguf": ollamas, "stock.gguf": stock})
    reason = patch_needed(open_file(first))
    assert named in reason
    assert "stoker pull hf.co/" in reason
    assert patch_needed(open_file(second)) is None


def test_an_early_llava_projector_needs_it_too(tmp_path):
    keys = {"has_vision_encoder": True}
    files = {"m": model(), "old": file("clip", keys)}
    files["new"] = file("clip", keys | {"projector_type": "mlp"})
    weights, old, new = write_files(tmp_path, files)
    assert "its projector" in patch_needed(open_file(weights, old))
    assert patch_needed(open_file(weights, new)) is None
