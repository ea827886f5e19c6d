"""granite-4.0-350m, the smallest model that calls tools by itself.

stoker does not convert Granite. This one is a Llama with four multipliers and with the two input
matrices of each MLP stored as one, so it is written here from the converter's parts.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from tests.support.models import TEST_CACHE, _converter_digest, filling_cache

REPOSITORY = "ibm-granite/granite-4.0-350m"
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_BF16_BYTES = 2


def granite_folder():
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "*.safetensors"]
    return Path(snapshot_download(REPOSITORY, cache_dir=TEST_CACHE / "hub", allow_patterns=wanted))


def granite_gguf():
    """Returns the model at Q8_0, which is kept until the converter or this file changes."""
    digest = hashlib.sha256(_converter_digest().encode() + Path(__file__).read_bytes())
    path = TEST_CACHE / "converted" / f"granite-{digest.hexdigest()[:16]}" / "granite.gguf"
    with filling_cache(path.parent.name):
        if not path.exists():
            from stoker.convert.writer import GgufFile

            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            GgufFile(_spec(granite_folder()), "Q8_0").write(partial, lambda size: None)
            partial.rename(path)
    return path


def _spec(folder):
    from stoker.convert.architectures import decoder_spec
    from stoker.convert.behaviour import GenerationConfig
    from stoker.convert.config import parse_config
    from stoker.convert.files import Checkpoint, read_checkpoint
    from stoker.convert.tokenizer import tokenizer_metadata
    from stoker.convert.tokenizer_files import read_tokenizer_files

    document = json.loads((folder / "config.json").read_text())
    config = parse_config(document | {"architectures": ["LlamaForCausalLM"], "layer_types": None})
    checkpoint = Checkpoint(dict(_with_llama_names(read_checkpoint(folder))))
    llama = decoder_spec(folder, config.family, config.text, checkpoint)
    checkpoint.check_all_taken()
    metadata = {key.replace("llama.", "granite."): value for key, value in llama.metadata.items()}
    metadata |= {f"granite.{key}": float(document[name]) for key, name in _MULTIPLIERS.items()}
    files = read_tokenizer_files(folder)
    # The pattern matches all of any text, so keeping its matches only isolates them.
    split = files.pipeline.pre_tokenizer.pretokenizers[0]
    split.behavior, split.invert = "Isolated", False
    metadata |= tokenizer_metadata(files, config, GenerationConfig())
    return replace(llama, architecture="granite", metadata=metadata)


def _with_llama_names(tensors):
    for name, tensor in tensors.items():
        if "shared_mlp.input_linear" in name:
            rows, columns = tensor.shape[0] // 2, tensor.shape[1]
            for place, half in enumerate(("mlp.gate_proj", "mlp.up_proj")):
                offset = tensor.offset + place * rows * columns * _BF16_BYTES
                part = replace(tensor, shape=(rows, columns), offset=offset)
                yield name.replace("shared_mlp.input_linear", half), part
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor
