"""Converts a folder of safetensors: checks everything, then writes all its GGUF files or none."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from stoker.convert import architectures, behaviour
from stoker.convert.architectures import (
    bert_spec,
    decoder_spec,
    projector_spec,
    with_query_tokens,
)
from stoker.convert.behaviour import (
    GENERATION,
    GenerationConfig,
    embedder_notes,
    generation_notes,
    refuse_reranker,
)
from stoker.convert.config import BertConfig, parse_config
from stoker.convert.files import (
    INDEX,
    read_checkpoint,
    read_json,
    read_optional_json,
    unsupported,
    weight_files,
)
from stoker.convert.quantize import (
    default_quantization,
    encode,
    encoded_size,
    file_type,
    parse_quantization,
    tensor_types,
)
from stoker.convert.tensors import Checkpoint, GgufSpec, Metadata, TensorSpec
from stoker.convert.tokenizer import files as tokenizer_files
from stoker.convert.tokenizer import spacing_notes, tokenizer_metadata
from stoker.convert.tokenizer.files import read_tokenizer_files
from stoker.errors import InputError, StokerError
from stoker.files import require_space
from stoker.hardware import usable_cores
from stoker.notes import OnProgress, Progress

CHUNK_VALUES = 2**20
_MAX_THREADS = 32
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# Other integers are unsigned.
_SIGNED_KEYS = ("general.sampling.top_k",)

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
# Room for the vocabulary, its merges and the rest of the header.
_HEADER_ALLOWANCE = 32 * 2**20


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
    generation = read_optional_json(folder / GENERATION, GenerationConfig)
    metadata = generation.metadata()
    metadata |= tokenizer_metadata(read_tokenizer_files(folder), config, generation)
    if behaviour.declared_pooling(folder) or config.family.task != "generate":
        metadata[f"{config.family.architecture}.context_length"] = (
            config.text.max_position_embeddings
        )
        embedder_notes(folder, GgufSpec(config.family.architecture, metadata, []))
    else:
        refuse_reranker(folder, document)
        generation_notes(read_optional_json(folder / GENERATION, dict[str, Any]))


def convert(
    folder: Path, output_folder: Path, quantization: str | None, on_progress: OnProgress
) -> Converted:
    """Writes the model, and a vision model's projector. None picks the quantisation."""
    chosen = parse_quantization(quantization) if quantization is not None else None
    try:
        model, projector = _specs(folder)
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


@dataclass(frozen=True)
class _Chunk:
    tensor: TensorSpec
    kind: gguf.GGMLQuantizationType
    first: int
    count: int

    def encode(self) -> NDArray[np.generic]:
        return encode(self.tensor.read(self.first, self.count), self.kind, self.tensor.name)


class GgufFile:
    """Writes a `GgufSpec`. Memory use does not depend on the size of the weights."""

    def __init__(self, model: GgufSpec, quantization: str) -> None:
        self._architecture = model.architecture
        self._tensors = list(zip(model.tensors, tensor_types(model, quantization), strict=True))
        self._metadata: Metadata = {
            "general.type": "mmproj" if model.architecture == "clip" else "model",
            "general.size_label": gguf.size_label(model.parameters, 0, 0, 0),
            "general.file_type": file_type(quantization),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **model.metadata,
        }

    @property
    def tensor_bytes(self) -> int:
        return sum(encoded_size(tensor.size, kind) for tensor, kind in self._tensors)

    def write(self, path: Path, on_written: Callable[[int], None]) -> None:
        self._write_header(path)
        threads = min(usable_cores(), _MAX_THREADS)
        with path.open("ab") as file, ThreadPoolExecutor(threads) as pool:
            for chunk, encoded in self._encoded_in_order(pool, ahead=2 * threads):
                if chunk.first == 0:
                    _align(file)
                file.write(encoded.data)
                on_written(encoded.nbytes)
            _align(file)
            file.flush()
            os.fsync(file.fileno())

    def _write_header(self, path: Path) -> None:
        with closing(gguf.GGUFWriter(path, self._architecture)) as writer:
            for key, value in self._metadata.items():
                kind = gguf.GGUFValueType.get_type(value)
                if kind == gguf.GGUFValueType.INT32 and key not in _SIGNED_KEYS:
                    kind = gguf.GGUFValueType.UINT32
                writer.add_key_value(key, value, kind)
            for tensor, encoding in self._tensors:
                size = encoded_size(tensor.size, encoding)
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size, encoding)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()

    def _chunks(self) -> Iterator[_Chunk]:
        for tensor, kind in self._tensors:
            step = max(1, CHUNK_VALUES // tensor.stride) * tensor.stride
            for first in range(0, tensor.size, step):
                yield _Chunk(tensor, kind, first, min(step, tensor.size - first))

    def _encoded_in_order(
        self, pool: ThreadPoolExecutor, ahead: int
    ) -> Iterator[tuple[_Chunk, NDArray[np.generic]]]:
        """Encodes at most `ahead` chunks early. Executor.map would fill the memory."""
        pending: deque[tuple[_Chunk, Future[NDArray[np.generic]]]] = deque()
        for chunk in self._chunks():
            pending.append((chunk, pool.submit(chunk.encode)))
            if len(pending) > ahead:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for chunk, future in pending:
            yield chunk, future.result()


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))


def _specs(folder: Path) -> tuple[GgufSpec, GgufSpec | None]:
    document = _read_config(folder)
    config = parse_config(document)
    checkpoint = Checkpoint(read_checkpoint(folder))
    if isinstance(config.text, BertConfig):
        model = bert_spec(folder, config.family, config.text, checkpoint)
    else:
        model = decoder_spec(folder, config.family, config.text, checkpoint)
    projector = None
    if config.vision:
        projector = projector_spec(
            folder, config.vision, config.scale_factor, config.text.hidden_size, checkpoint
        )
    checkpoint.check_all_taken()
    generation = read_optional_json(folder / GENERATION, GenerationConfig)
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
