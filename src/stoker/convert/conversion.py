"""Converts a folder of safetensors, or quantises a GGUF. All is checked before any is written."""

import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from stoker.convert import architectures, behaviour, tokenizer_files
from stoker.convert.config import BertConfig, CheckpointConfig, parse_config
from stoker.convert.files import (
    INDEX,
    Checkpoint,
    read_checkpoint,
    read_json,
    read_optional_json,
    unsupported,
    weight_files,
)
from stoker.convert.tokenizer import spacing_notes, tokenizer_metadata
from stoker.convert.writer import (
    Floats,
    GgufFile,
    GgufSpec,
    TensorSpec,
    default_for,
    encoded_size,
    parse_quantization,
    prefixed,
)
from stoker.errors import InputError, StokerError
from stoker.files import require_space
from stoker.gguf.header import encoded_metadata, read_header
from stoker.gguf.model import model_facts
from stoker.notes import OnProgress, Progress

CONFIG = "config.json"
_SMALL_FILES = (
    CONFIG,
    behaviour.GENERATION,
    INDEX,
    tokenizer_files.TOKENIZER,
    tokenizer_files.SETTINGS,
    tokenizer_files.SPECIAL_TOKENS,
    tokenizer_files.ADDED_TOKENS,
    tokenizer_files.SENTENCEPIECE,
    tokenizer_files.WORD_LIST,
    tokenizer_files.TEMPLATE,
    tokenizer_files.TEMPLATE_JSON,
    f"{tokenizer_files.MORE_TEMPLATES}/*.jinja",
    behaviour.MODULES,
    behaviour.MODEL_SETTINGS,
    behaviour.INPUT_SETTINGS,
    "[0-9]_Pooling/config.json",
    architectures.PREPROCESSOR,
    architectures.PROCESSOR,
)
_FULL_PRECISION = (Type.F32, Type.F16, Type.BF16)
# The matrices that llama-quantize leaves alone: the engine indexes or convolves them.
_KEPT_EXACT = re.compile(
    r"(?<!weight)$|_norm\.|ffn_gate_inp|altup|laurel|per_layer_model_proj|^position_embd|"
    r"^token_types|conv|time_mix_(?!key|value|receptance|gate|output)|attn_rel_b|^(v|a|mm)\."
)


@dataclass(frozen=True)
class Converted:
    weights: Path
    projector: Path | None
    quantization: str


def wanted_files(names: Iterable[str], also: Sequence[str] = ()) -> list[str]:
    """Returns those of a repository's files that a conversion reads, the small ones first."""
    listed, patterns = sorted(names), (*_SMALL_FILES, *also)
    small = [name for name in listed if any(fnmatchcase(name, known) for known in patterns)]
    return small + weight_files(listed)


def inspect_config(config: Mapping[str, Any]) -> None:
    """Raises if config.json alone shows that the model cannot be converted."""
    parse_config(config)


def inspect_small_files(folder: Path) -> None:
    """Raises if the tokenizer or the settings show that. The weights need not be there yet."""
    document = _read_config(folder)
    config = parse_config(document)
    name, context = config.family.architecture, config.text.max_position_embeddings
    embeds = behaviour.declared_pooling(folder) or config.family.task != "generate"
    # Here it matters only whether there is a pooling type.
    metadata = prefixed(name, {"context_length": context, "pooling_type": embeds or None})
    _with_small_files(GgufSpec(name, metadata, []), folder, document, config)


def convert(
    folder: Path, output_folder: Path, quantization: str | None, on_progress: OnProgress
) -> Converted:
    """Writes the model, and a vision model's projector. None picks the quantisation."""
    chosen = parse_quantization(quantization) if quantization is not None else None
    try:
        model, projector = _specs(folder)
        chosen = chosen or default_for(model.architecture, model.embeds, model.parameters)
        weights_path = output_folder / f"model-{chosen}.gguf"
        projector_path = output_folder / "mmproj-F16.gguf"
        files = {weights_path: GgufFile(model, chosen)}
        if projector:
            files[projector_path] = GgufFile(projector, "F16")
        for note in (*model.notes, *(projector.notes if projector else ())):
            on_progress(Progress(note))
        task = f"Converting to {chosen}"
        _write_all(files, output_folder, task, task, on_progress)
    except OSError as error:
        raise StokerError(
            f"Converting {folder} failed at {error.filename or output_folder}: {error.strerror}. "
            "Check the disk and the permissions, then try again."
        ) from error
    return Converted(weights_path, projector_path if projector else None, chosen)


def quantize_gguf(
    shards: Sequence[Path], output: Path, quantization: str, on_progress: OnProgress
) -> None:
    """Writes all the shards into one quantised file, with their metadata byte for byte."""
    quantization, facts = parse_quantization(quantization), model_facts(shards)
    if not {kind.name for kind in _FULL_PRECISION}.issuperset(facts.tensor_types.values()):
        raise InputError(
            "quantization is only supported for F16, BF16 and F32 models, and this one is "
            f"{facts.quantization}. Start from a file in full precision, or leave it as it is."
        )
    blocks = facts.hparams.get("block_count")
    shape = prefixed(facts.architecture, {"block_count": blocks if isinstance(blocks, int) else 0})
    tensors = [tensor for shard in shards for tensor in _gguf_tensors(shard)]
    entries = {
        key: entry
        for key, entry in encoded_metadata(shards[0]).items()
        if not key.startswith(("split.", "general.alignment"))
    }
    file = GgufFile(GgufSpec(facts.architecture, shape, tensors), quantization, entries)
    task = f"quantizing {facts.quantization} model to {quantization}"
    try:
        _write_all({output: file}, output.parent, task, "Quantising", on_progress)
    except OSError as error:
        raise StokerError(
            f"Quantising failed at {error.filename or output}: {error.strerror}. Check the disk, "
            "then try again."
        ) from error


def _specs(folder: Path) -> tuple[GgufSpec, GgufSpec | None]:
    """Describes the model, and the projector if it has one."""
    document = _read_config(folder)
    config = parse_config(document)
    family, text, checkpoint = config.family, config.text, Checkpoint(read_checkpoint(folder))
    if isinstance(text, BertConfig):
        model = architectures.bert_spec(folder, family, text, checkpoint)
    else:
        model = architectures.decoder_spec(folder, family, text, checkpoint)
    projector = None
    if config.vision:
        projector = architectures.projector_spec(
            folder, config.vision, text.hidden_size, checkpoint
        )
    checkpoint.check_all_taken()
    model = _with_small_files(model, folder, document, config)
    return architectures.with_query_tokens(model) if family.task == "rerank" else model, projector


def _with_small_files(
    model: GgufSpec, folder: Path, document: Mapping[str, Any], config: CheckpointConfig
) -> GgufSpec:
    """Adds the tokenizer and the sampling defaults, and notes on what GGUF cannot hold."""
    generation = read_optional_json(folder / behaviour.GENERATION, behaviour.GenerationConfig)
    files = tokenizer_files.read_tokenizer_files(folder)
    tokenizer = tokenizer_metadata(files, config, generation)
    model = replace(model, metadata=generation.metadata() | model.metadata | tokenizer)
    if model.embeds:
        notes = behaviour.embedder_notes(folder, model)
    else:
        behaviour.refuse_reranker(folder, document)
        notes = behaviour.generation_notes(folder)
    return replace(model, notes=(*model.notes, *notes, *spacing_notes(files, tokenizer)))


def _read_config(folder: Path) -> dict[str, Any]:
    if (folder / CONFIG).exists():
        return read_json(folder / CONFIG, dict[str, Any])
    if (folder / "adapter_config.json").exists():
        raise unsupported("a LoRA adapter that is not merged into its base model")
    raise InputError(
        f"{folder} has no {CONFIG}. Give the folder that holds a model's {CONFIG}, tokenizer "
        "and .safetensors files."
    )


def _gguf_tensors(shard: Path) -> list[TensorSpec]:
    header = read_header(shard)
    if odd := [t.name for t in header.tensors if t.type not in _FULL_PRECISION or not t.elements]:
        raise InputError(f"The tensor {odd[0][:80]!r} cannot be quantised. Use the model as it is.")
    return [
        TensorSpec(
            tensor.name,
            tuple(reversed(tensor.shape)) or (1,),
            partial(_read_values, shard, header.data_offset + tensor.offset, Type(tensor.type)),
            stride=next(iter(tensor.shape), 1),
            exact=bool(_KEPT_EXACT.search(tensor.name)),
        )
        for tensor in header.tensors
    ]


def _read_values(shard: Path, start: int, kind: Type, first: int, count: int) -> Floats:
    offset = start + encoded_size(first, kind)
    data = np.fromfile(shard, np.uint8, encoded_size(count, kind), offset=offset)
    return np.ascontiguousarray(gguf.dequantize(data, kind), np.float32)


def _write_all(
    files: dict[Path, GgufFile], folder: Path, task: str, purpose: str, on_progress: OnProgress
) -> None:
    """Writes all the files or none. `task` names the progress, and `purpose` a lack of space."""
    total = sum(file.tensor_bytes for file in files.values())
    require_space(folder, total + sum(len(file.header) for file in files.values()), purpose)
    written = 0

    def advance(size: int) -> None:
        nonlocal written
        written += size
        on_progress(Progress(task, written, total))

    advance(0)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".converting-") as staging:
        for path, file in files.items():
            file.write(Path(staging, path.name), advance)
        for path in files:
            Path(staging, path.name).replace(path)
