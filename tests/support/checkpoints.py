"""Small safetensors checkpoints whose weights depend only on their names."""

import hashlib
import json
import math

import numpy as np

from tests.support.vocabularies import llama3_tokenizer, mistral_tokenizer, qwen_tokenizer

_COMMON = {
    "vocab_size": 448,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
# Between them: each source type, shards, tied and separate heads, each rope scaling, and rows
# that fit the K types, only the 32-value types, and neither.
CASES = {
    "qwen2": {
        "tokenizer": qwen_tokenizer,
        "dtype": "BF16",
        "config": {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "num_hidden_layers": 9,
            "intermediate_size": 96,
            "tie_word_embeddings": True,
            "rope_theta": 1000000.0,
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        "generation": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
    },
    "qwen3": {
        "tokenizer": qwen_tokenizer,
        "dtype": "BF16",
        "shards": 3,
        "config": {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "head_dim": 128,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
        },
    },
    "llama3": {
        "tokenizer": llama3_tokenizer,
        "dtype": "F16",
        "config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "intermediate_size": 72,
            "attention_bias": True,
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    },
    "mistral": {
        "tokenizer": mistral_tokenizer,
        "dtype": "F32",
        "config": {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "hidden_size": 96,
            "head_dim": 32,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 20000},
        },
    },
}


def checkpoint_files(case, **config_changes):
    """File names and their JSON values or bytes. Tensors are under `weights`, still as arrays."""
    recipe = CASES[case]
    config = _COMMON | recipe["config"] | config_changes
    files = {"config.json": config, **recipe["tokenizer"]()}
    if "generation" in recipe:
        files["generation_config.json"] = recipe["generation"]
    weights = {name: _values(name, shape) for name, shape in _shapes(config).items()}
    return json_copy(files) | {"weights": weights}


def json_copy(files):
    return {k: v if isinstance(v, bytes) else json.loads(json.dumps(v)) for k, v in files.items()}


def write_checkpoint(folder, files, dtype="BF16", shards=1):
    files = dict(files)
    weights = files.pop("weights")
    if shards == 1:
        files["model.safetensors"] = safetensors_bytes(weights, dtype)
    else:
        names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        places = {tensor: names[index % shards] for index, tensor in enumerate(weights)}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
        for name in names:
            part = {tensor: weights[tensor] for tensor in weights if places[tensor] == name}
            files[name] = safetensors_bytes(part, dtype)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder


def write_case(folder, case):
    recipe = CASES[case]
    return write_checkpoint(
        folder, checkpoint_files(case), recipe["dtype"], recipe.get("shards", 1)
    )


def safetensors_bytes(weights, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in weights.items():
        if dtype == "BF16":
            stored = (values.view("<u4") >> 16).astype("<u2")
        else:
            stored = values.astype({"F32": "<f4", "F16": "<f2"}.get(dtype, "i1"))
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored.tobytes()
    return with_header(header, data)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def _values(name, shape):
    """From a hash, since numpy does not promise the same random numbers in every version."""
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2")
    values = noise.reshape(shape).astype(np.float32) / 2**18
    return values + 1 if "norm" in name else values


def _shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, queries),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    for name, rows in {"q": queries, "k": keys, "v": keys}.items():
        layer[f"self_attn.{name}_proj.weight"] = (rows, width)
        if config["model_type"] == "qwen2" or config.get("attention_bias"):
            layer[f"self_attn.{name}_proj.bias"] = (rows,)
    if config.get("attention_bias"):
        layer["self_attn.o_proj.bias"] = (width,)
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes
