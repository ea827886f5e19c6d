"""Quantises a GGUF of full-precision weights, and carries its metadata over byte for byte."""

import re
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from stoker.convert.conversion import GgufFile
from stoker.convert.files import Floats
from stoker.convert.quantize import encoded_size, file_type, parse_quantization
from stoker.convert.tensors import GgufSpec, TensorSpec
from stoker.errors import InputError, StokerError
from stoker.files import require_space
from stoker.gguf.header import encoded_metadata, read_header
from stoker.gguf.model import model_facts
from stoker.notes import OnProgress, Progress

_Type = gguf.GGMLQuantizationType
_FULL_PRECISION = (_Type.F32, _Type.F16, _Type.BF16)
# The matrices that llama-quantize leaves alone: the engine indexes or convolves them.
_KEPT_EXACT = re.compile(
    r"(?<!weight)$|_norm\.|ffn_gate_inp|altup|laurel|per_layer_model_proj|^position_embd|"
    r"^token_types|conv|time_mix_(?!key|value|receptance|gate|output)|attn_rel_b|^(v|a|mm)\."
)


def quantize_gguf(
    shards: Sequence[Path], output: Path, quantization: str, on_progress: OnProgress
) -> None:
    """Writes all the shards into one quantised file."""
    quantization, facts = parse_quantization(quantization), model_facts(shards)
    if not {kind.name for kind in _FULL_PRECISION}.issuperset(facts.tensor_types.values()):
        raise InputError(
            "quantization is only supported for F16, BF16 and F32 models, and this one is "
            f"{facts.quantization}. Start from a file in full precision, or leave it as it is."
        )
    blocks = facts.hparams.get("block_count")
    metadata = {f"{facts.architecture}.block_count": blocks if isinstance(blocks, int) else 0}
    tensors = [tensor for shard in shards for tensor in _tensors(shard)]
    file = _Requantized(
        GgufSpec(facts.architecture, {**metadata}, tensors), quantization, shards[0]
    )
    task, written = f"quantizing {facts.quantization} model to {quantization}", 0
    total = file.tensor_bytes
    require_space(output.parent, total + read_header(shards[0]).data_offset, "Quantising")

    def advance(size: int) -> None:
        nonlocal written
        written += size
        on_progress(Progress(task, written, total))

    try:
        file.write(output, advance)
    except OSError as error:
        raise StokerError(
            f"Quantising failed at {error.filename or output}: {error.strerror}. Check the disk, "
            "then try again."
        ) from error


class _Requantized(GgufFile):
    def __init__(self, model: GgufSpec, quantization: str, source: Path) -> None:
        super().__init__(model, quantization)
        numbers = {
            "general.file_type": file_type(quantization),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        self._pairs = {
            key: pair
            for key, pair in encoded_metadata(source).items()
            if not key.startswith(("split.", "general.alignment"))
        } | {
            key: _string(key) + struct.pack("<II", gguf.GGUFValueType.UINT32, number)
            for key, number in numbers.items()
        }

    def _write_header(self, path: Path) -> None:
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self._tensors), len(self._pairs))]
        parts += self._pairs.values()
        offset = 0
        for tensor, kind in self._tensors:
            count = len(tensor.shape)
            place = struct.pack(f"<I{count}QIQ", count, *reversed(tensor.shape), kind, offset)
            parts.append(_string(tensor.name) + place)
            offset += encoded_size(tensor.size, kind)
            offset += -offset % gguf.GGUF_DEFAULT_ALIGNMENT
        path.write_bytes(b"".join(parts))


def _tensors(shard: Path) -> list[TensorSpec]:
    header = read_header(shard)
    if odd := [t.name for t in header.tensors if t.type not in _FULL_PRECISION or not t.elements]:
        raise InputError(f"The tensor {odd[0][:80]!r} cannot be quantised. Use the model as it is.")
    return [
        TensorSpec(
            tensor.name,
            tuple(reversed(tensor.shape)) or (1,),
            partial(_read, shard, header.data_offset + tensor.offset, _Type(tensor.type)),
            stride=next(iter(tensor.shape), 1),
            exact=bool(_KEPT_EXACT.search(tensor.name)),
        )
        for tensor in header.tensors
    ]


def _read(shard: Path, start: int, kind: _Type, first: int, count: int) -> Floats:
    offset = start + encoded_size(first, kind)
    data = np.fromfile(shard, np.uint8, encoded_size(count, kind), offset=offset)
    return np.ascontiguousarray(gguf.dequantize(data, kind), np.float32)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
