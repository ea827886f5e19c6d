"""From a folder of safetensors to GGUF files: check everything, then write all or nothing."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.convert.bert import bert_blueprint
from stoker.convert.config import BertConfig, parse_config
from stoker.convert.decoder import decoder_blueprint
from stoker.convert.documents import read_json, read_optional_json, unsupported
from stoker.convert.embedder import embedder_notes
from stoker.convert.generation import GENERATION, Generation, generation_notes
from stoker.convert.projector import projector_blueprint
from stoker.convert.quantize import default_quantization, parse_quantization
from stoker.convert.rerankers import refuse_reranker
from stoker.convert.safetensors import read_checkpoint
from stoker.convert.tensors import Blueprint, Checkpoint
from stoker.convert.token_types import with_query_tokens
from stoker.convert.tokenizer import spacing_notes, tokenizer_metadata
from stoker.convert.tokenizer.files import read_tokenizer_files
from stoker.convert.writer import GgufFile
from stoker.errors import InputError, StokerError
from stoker.facts.reports import OnProgress, Progress
from stoker.files import require_space

CONFIG = "config.json"
# Room for the vocabulary, its merges and the rest of the header.
_HEADER_ALLOWANCE = 32 * 2**20


@dataclass(frozen=True)
class Converted:
    weights: Path
    projector: Path | None
    quantization: str


def convert(
    folder: Path, output_folder: Path, quantization: str | None, on_progress: OnProgress
) -> Converted:
    """Writes the model, and a vision model's projector. None picks the quantisation."""
    chosen = parse_quantization(quantization) if quantization is not None else None
    try:
        model, projector = _blueprints(folder)
        chosen = chosen or default_quantization(model)
        weights_path = output_folder / f"model-{chosen}.gguf"
        projector_path = output_folder / "mmproj-F16.gguf"
        files = {weights_path: GgufFile(model, chosen)}
        if projector:
            files[projector_path] = GgufFile(projector, "F16")
        for note in (*model.notes, *(projector.notes if projector else ())):
            on_progress(Progress(note))
        _write_all(files, output_folder, f"Converting to {chosen}", on_progress)
    except OSError as error:
        raise StokerError(
            f"Converting {folder} failed at {error.filename or output_folder}: {error.strerror}. "
            "Check the disk and the permissions, then try again."
        ) from error
    return Converted(weights_path, projector_path if projector else None, chosen)


def _blueprints(folder: Path) -> tuple[Blueprint, Blueprint | None]:
    document = _read_config(folder)
    config = parse_config(document)
    checkpoint = Checkpoint(read_checkpoint(folder))
    if isinstance(config.text, BertConfig):
        model = bert_blueprint(folder, config.family, config.text, checkpoint)
    else:
        model = decoder_blueprint(folder, config.family, config.text, checkpoint)
    projector = None
    if config.vision:
        projector = projector_blueprint(
            folder, config.vision, config.scale_factor, config.text.hidden_size, checkpoint
        )
    checkpoint.check_all_taken()
    generation = read_optional_json(folder / GENERATION, Generation)
    files = read_tokenizer_files(folder)
    tokenizer = tokenizer_metadata(files, config, generation)
    model = replace(model, metadata=generation.metadata() | model.metadata | tokenizer)
    if f"{model.architecture}.pooling_type" in model.metadata:
        notes = embedder_notes(folder, model)
    else:
        refuse_reranker(folder, document)
        notes = generation_notes(read_optional_json(folder / GENERATION, dict[str, Any]))
    model = replace(model, notes=(*model.notes, *notes, *spacing_notes(files, tokenizer)))
    return with_query_tokens(model) if config.family.task == "rerank" else model, projector


def _read_config(folder: Path) -> dict[str, Any]:
    if (folder / CONFIG).exists():
        return read_json(folder / CONFIG, dict[str, Any])
    if (folder / "adapter_config.json").exists():
        raise unsupported("a LoRA adapter that is not merged into its base model")
    raise InputError(
        f"{folder} has no {CONFIG}. Give the folder that holds a model's {CONFIG}, tokenizer "
        "and .safetensors files."
    )


def _write_all(
    files: dict[Path, GgufFile], output_folder: Path, task: str, on_progress: OnProgress
) -> None:
    total = sum(file.tensor_bytes for file in files.values())
    require_space(output_folder, total + _HEADER_ALLOWANCE, task)
    written = 0

    def advance(size: int) -> None:
        nonlocal written
        written += size
        on_progress(Progress(task, written, total))

    advance(0)
    with tempfile.TemporaryDirectory(dir=output_folder, prefix=".converting-") as staging:
        for path, file in files.items():
            file.write(Path(staging, path.name), advance)
        for path in files:
            Path(staging, path.name).replace(path)
