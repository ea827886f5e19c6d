"""Chooses each tensor's type as llama-quantize does, and encodes values in that type."""

import ctypes
import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from stoker.convert.files import Floats
from stoker.convert.tensors import GgufSpec, TensorSpec
from stoker.errors import InputError, StokerError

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


def parse_quantization(name: str) -> str:
    meant = _ALIASES.get(name.upper(), name.upper())
    if meant not in QUANTIZATIONS:
        raise InputError(
            f"stoker cannot quantise to {name[:40]!r}. Choose one of {', '.join(QUANTIZATIONS)}, "
            "or pull a GGUF that has it."
        )
    return meant


def default_quantization(model: GgufSpec) -> str:
    embeds = f"{model.architecture}.pooling_type" in model.metadata
    return default_for(model.architecture, embeds, model.parameters)


def default_for(architecture: str, embeds: bool, parameters: int) -> str:
    """Keeps small models and embedders above four bits.

    Small models lose the most quality and save the least memory, and embedders feed stored indexes.
    """
    if architecture == "bert":
        return "F16"
    if embeds or parameters < _SMALL_MODEL_PARAMETERS or _ggml_quantizer() is None:
        return "Q8_0"
    return "Q4_K_M"


def file_type(quantization: str) -> int:
    return int(LlamaFileType[f"MOSTLY_{quantization}"])


def tensor_types(model: GgufSpec, quantization: str) -> list[Type]:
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


def encoded_size(values: int, kind: Type) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes


def encode(values: Floats, kind: Type, name: str) -> NDArray[np.generic]:
    """Encodes whole rows of the tensor `name`, which are flat and contiguous."""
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
