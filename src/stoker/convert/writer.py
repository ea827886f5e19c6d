"""Writes a GGUF file from its description, and quantises the tensors on the way."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import math
import os
import struct
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType, quants
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from stoker.errors import InputError, StokerError
from stoker.hardware import usable_cores

Floats = NDArray[np.float32]
Value = bool | int | float | str | list[str] | list[int] | list[float]
Metadata = dict[str, Value]

_MAIN_TYPES = {
    "F16": Type.F16,
    "Q8_0": Type.Q8_0,
    "Q4_0": Type.Q4_0,
    "Q4_K_M": Type.Q4_K,
    "Q4_K_S": Type.Q4_K,
}
QUANTIZATIONS = tuple(_MAIN_TYPES)
_ALIASES = {"Q4_K": "Q4_K_M"}

# For rows that are not a multiple of the K types' 256 values.
_SMALL_BLOCK_TYPES = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_SMALL_MODEL_PARAMETERS = 1_000_000_000
_F16_MAX = float(np.finfo(np.float16).max)

CHUNK_VALUES = 2**20
_MAX_THREADS = 32
_SIGNED_KEYS = ("general.sampling.top_k",)
_NUMBERS = {
    ValueType.BOOL: struct.Struct("?"),
    ValueType.INT32: struct.Struct("<i"),
    ValueType.UINT32: struct.Struct("<I"),
    ValueType.FLOAT32: struct.Struct("<f"),
}


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of the output, whose values are read only when it is written."""

    name: str
    shape: tuple[int, ...]
    """Outermost dimension first, as in numpy."""
    read: Callable[[int, int], Floats]
    """Takes the first value's index and a count, both multiples of `stride`."""
    stride: int
    exact: bool = False
    """The engine needs this matrix in F32. Vectors always are."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GgufSpec:
    """The metadata and tensors of one output file."""

    architecture: str
    metadata: Metadata
    tensors: list[TensorSpec]
    notes: tuple[str, ...] = ()
    """What the user must know, since the model will differ from what its files say."""

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def embeds(self) -> bool:
        """Whether it pools its tokens, as an embedder or a reranker does."""
        return f"{self.architecture}.pooling_type" in self.metadata


def prefixed(prefix: str, values: Mapping[str, Value | None]) -> Metadata:
    return {f"{prefix}.{key}": value for key, value in values.items() if value is not None}


def parse_quantization(name: str) -> str:
    meant = _ALIASES.get(name.upper(), name.upper())
    if meant not in QUANTIZATIONS:
        raise InputError(
            f"stoker cannot quantise to {name[:40]!r}. Choose one of {', '.join(QUANTIZATIONS)}, "
            "or pull a GGUF that has it."
        )
    return meant


def default_for(architecture: str, embeds: bool, parameters: int) -> str:
    """Keeps small models and embedders above four bits.

    Small models lose the most quality and save the least memory, and embedders feed stored indexes.
    """
    if architecture == "bert":
        return "F16"
    if embeds or parameters < _SMALL_MODEL_PARAMETERS or _ggml_quantizer() is None:
        return "Q8_0"
    return "Q4_K_M"


def encoded_size(values: int, kind: Type) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes


class GgufFile:
    """Writes a `GgufSpec`. Memory use does not depend on the size of the weights."""

    def __init__(
        self, model: GgufSpec, quantization: str, entries: Mapping[str, bytes] | None = None
    ) -> None:
        """`entries` is metadata as another GGUF holds it, which then replaces the model's."""
        self._tensors = list(zip(model.tensors, _tensor_types(model, quantization), strict=True))
        metadata: Metadata = {
            "general.file_type": int(LlamaFileType[f"MOSTLY_{quantization}"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        if entries is None:
            general: Metadata = {
                "general.architecture": model.architecture,
                "general.type": "mmproj" if model.architecture == "clip" else "model",
                "general.size_label": gguf.size_label(model.parameters, 0, 0, 0),
            }
            entries, metadata = {}, general | metadata | model.metadata
        entries = {**entries, **{key: _entry(key, value) for key, value in metadata.items()}}
        self.header = _header(entries.values(), self._tensors)
        self.tensor_bytes = sum(encoded_size(tensor.size, kind) for tensor, kind in self._tensors)

    def write(self, path: Path, on_written: Callable[[int], None]) -> None:
        threads = min(usable_cores(), _MAX_THREADS)
        with path.open("wb") as file, ThreadPoolExecutor(threads) as pool:
            file.write(self.header)
            # Only a few chunks are encoded early. Executor.map would fill the memory.
            chunks = self._submit_chunks(pool)
            pending = deque(islice(chunks, 2 * threads))
            while pending:
                pending.extend(islice(chunks, 1))
                begins_tensor, future = pending.popleft()
                if begins_tensor:
                    file.write(_padding(file.tell()))
                on_written(file.write(future.result().data))
            file.write(_padding(file.tell()))
            file.flush()
            os.fsync(file.fileno())

    def _submit_chunks(
        self, pool: ThreadPoolExecutor
    ) -> Iterator[tuple[bool, Future[NDArray[np.generic]]]]:
        """Starts to encode each chunk when it is drawn, and says whether it is a tensor's first."""
        for tensor, kind in self._tensors:
            step = max(1, CHUNK_VALUES // tensor.stride) * tensor.stride
            for first in range(0, tensor.size, step):
                count = min(step, tensor.size - first)
                yield first == 0, pool.submit(_encode, tensor, kind, first, count)


def _header(entries: Collection[bytes], tensors: Sequence[tuple[TensorSpec, Type]]) -> bytes:
    parts, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(entries)), *entries], 0
    for tensor, kind in tensors:
        count = len(tensor.shape)
        place = struct.pack(f"<I{count}QIQ", count, *reversed(tensor.shape), kind, offset)
        parts.append(_string(tensor.name) + place)
        offset += encoded_size(tensor.size, kind)
        offset += len(_padding(offset))
    return b"".join(parts)


def _entry(key: str, value: Value) -> bytes:
    """Encodes a key with its value. An integer is unsigned, unless it is in an array."""
    items: Sequence[Any] = value if isinstance(value, list) else [value]
    kind = ValueType.get_type(items[0])
    if isinstance(value, list):
        start = struct.pack("<IIQ", ValueType.ARRAY, kind, len(items))
    else:
        if kind == ValueType.INT32 and key not in _SIGNED_KEYS:
            kind = ValueType.UINT32
        start = struct.pack("<I", kind)
    encode = _string if kind == ValueType.STRING else _NUMBERS[kind].pack
    return b"".join([_string(key), start, *map(encode, items)])


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _padding(position: int) -> bytes:
    return bytes(-position % gguf.GGUF_DEFAULT_ALIGNMENT)


def _tensor_types(model: GgufSpec, quantization: str) -> list[Type]:
    """Chooses each tensor's type as llama-quantize does."""
    names = {tensor.name for tensor in model.tensors}
    head = "output.weight" if "output.weight" in names else "token_embd.weight"
    types = []
    for tensor in model.tensors:
        if tensor.exact or len(tensor.shape) == 1:
            types.append(Type.F32)
        elif tensor.name == head and quantization.startswith("Q4"):
            types.append(_fitting_type(Type.Q6_K, tensor))
        elif quantization.startswith("Q4_K"):
            types.append(_fitting_type(_mix(model, tensor, quantization), tensor))
        else:
            types.append(_fitting_type(_MAIN_TYPES[quantization], tensor))
    if _ggml_quantizer() is None:
        return _without_k_types(types, quantization)
    return types


def _mix(model: GgufSpec, tensor: TensorSpec, quantization: str) -> Type:
    """Gives more bits to the value and down projections of some layers."""
    parts = tensor.name.split(".")
    if parts[0] != "blk" or parts[-2] not in ("attn_v", "ffn_down"):
        return Type.Q4_K
    layer, count = int(parts[1]), model.metadata[f"{model.architecture}.block_count"]
    assert isinstance(count, int)
    if quantization == "Q4_K_S":
        if layer < (4 if parts[-2] == "attn_v" else count // 8):
            return Type.Q5_K
    elif layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2:
        return Type.Q6_K
    # In the 80-layer (70B) models many heads share each value matrix, so a bit more costs little.
    shared = tensor.shape[0] < tensor.shape[1] or model.architecture == "qwen2"
    if parts[-2] == "attn_v" and count == 80 and shared and model.architecture != "qwen3":
        return Type.Q5_K
    return Type.Q4_K


def _fitting_type(wanted: Type, tensor: TensorSpec) -> Type:
    for candidate in (wanted, _SMALL_BLOCK_TYPES.get(wanted, wanted)):
        if tensor.shape[-1] % GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate
    return Type.F16


def _without_k_types(types: list[Type], quantization: str) -> list[Type]:
    """numpy encodes the other types. Q4_0 needs a K type only for its output matrix."""
    if quantization.startswith("Q4_K") and any(kind in _SMALL_BLOCK_TYPES for kind in types):
        raise StokerError(
            f"{quantization} needs ggml's quantiser, which the xllamacpp wheel for this platform "
            "does not export. Choose Q4_0, Q8_0 or F16, or pull a GGUF."
        )
    return [_SMALL_BLOCK_TYPES.get(kind, kind) for kind in types]


def _encode(tensor: TensorSpec, kind: Type, first: int, count: int) -> NDArray[np.generic]:
    """Reads and encodes whole rows of the tensor."""
    values, name = tensor.read(first, count), tensor.name
    largest = max(float(values.max()), -float(values.min()))
    if not np.isfinite(largest):
        raise InputError(f"{name} holds NaN or infinite weights. Download the model again.")
    if kind == Type.F32:
        return values
    if kind == Type.F16:
        if largest > _F16_MAX:
            raise InputError(f"{name} holds weights too large for F16. Use a BF16 GGUF instead.")
        return values.astype(np.float16)
    quantizer = _ggml_quantizer()
    if quantizer is None:
        return quants.quantize(values, kind)
    # Without an importance matrix each block is encoded alone, so all rows can go as one.
    encoded = np.empty(encoded_size(values.size, kind), np.uint8)
    quantizer(kind, values.ctypes.data, encoded.ctypes.data, 0, 1, values.size, None)
    return encoded


@functools.cache
def _ggml_quantizer() -> Callable[..., int] | None:
    """Loads ggml_quantize_chunk from the embedded engine. ctypes releases the GIL for it."""
    package = importlib.util.find_spec("xllamacpp")
    folders = package.submodule_search_locations if package else None
    library = importlib.machinery.PathFinder.find_spec("xllamacpp", list(folders or ()))
    if library is None or library.origin is None:
        return None
    try:
        function = ctypes.CDLL(library.origin).ggml_quantize_chunk
    except (OSError, AttributeError):
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    function.restype = ctypes.c_size_t
    return function
