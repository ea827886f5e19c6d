"""Records reference.json from llama.cpp's converter, llama-quantize and transformers.

It needs torch, so it runs in an environment of its own: see benchmarks/README.md.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

from tests.support.checkpoints import CASES, write_case
from tests.support.models import safetensors_folder

# The converter knows a pre-tokenizer by the token ids that it gives, so not a generated one.
PRE_TOKENIZERS = {"qwen2": "qwen2", "qwen3": "qwen2", "llama3": "llama-bpe", "mistral": None}


def run_converter(source, folder, output, kind):
    from conversion.base import TextModel

    script = str(source / "convert_hf_to_gguf.py")
    arguments = [script, str(folder), "--outfile", str(output), "--outtype", kind]
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: PRE_TOKENIZERS[folder.name]),
    ):
        runpy.run_path(script, run_name="__main__")


def record_generated(source, quantize, folder):
    from tests.support.converted import TEXTS, metadata_summary, tensor_summary

    half, full = folder / "F16.gguf", folder / "F32.gguf"
    run_converter(source, folder, half, "f16")
    run_converter(source, folder, full, "f32")
    tensors = {"F16": tensor_summary(half)}
    for name in ("Q8_0", "Q4_0", "Q4_K_M", "Q4_K_S"):
        subprocess.run([quantize, full, folder / f"{name}.gguf", name], check=True)
        tensors[name] = tensor_summary(folder / f"{name}.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = [tokenizer.encode(text) for text in TEXTS]
    best = model(torch.tensor(tokens[:1])).logits[0, -1].log_softmax(0).topk(5)
    described = ("GGUF.", "general.name", "general.size_label")
    return {
        "metadata": {
            k: v for k, v in metadata_summary(half).items() if not k.startswith(described)
        },
        "tensors": tensors,
        "tokens": [spaced(ids) for ids in tokens],
        "logprobs": dict(zip(best.indices.tolist(), rounded(best.values), strict=True)),
    }


def record_real():
    from tests.support.converted import DOCUMENTS, QUERIES, TEXTS

    folders = {name: safetensors_folder(name) for name in ("chat", "vision", "embed", "rerank")}
    tokenizers = {n: transformers.AutoTokenizer.from_pretrained(f) for n, f in folders.items()}
    embedder = transformers.AutoModel.from_pretrained(folders["embed"])
    reranker = transformers.AutoModelForSequenceClassification.from_pretrained(folders["rerank"])

    def vector(text):
        mean = embedder(**tokenizers["embed"](text, return_tensors="pt"))[0][0].mean(0)
        return spaced(rounded(mean / mean.norm())[:16])

    def score(query, document):
        return reranker(**tokenizers["rerank"](query, document, return_tensors="pt")).logits[0, 0]

    return {
        "tokens": {n: [spaced(t.encode(text)) for text in TEXTS] for n, t in tokenizers.items()},
        "vector_starts": [vector(document) for document in DOCUMENTS],
        "scores": [spaced(rounded(score(query, d) for d in DOCUMENTS)) for query in QUERIES],
    }


def rounded(values):
    return [round(float(value), 4) for value in values]


def spaced(numbers):
    return " ".join(map(str, numbers))


def main(source, quantize):
    # The converter needs its own gguf package, so that must be the one imported first.
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from tests.support.converted import REFERENCE

    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        reference = {
            case: record_generated(source, quantize, write_case(Path(scratch, case), case))
            for case in CASES
        }
    REFERENCE.write_text(json.dumps(reference | {"real": record_real()}, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
