"""Writes a blueprint as a GGUF file. Memory use does not depend on the size of the weights."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from stoker.convert.quantize import encode, encoded_size, file_type, tensor_types
from stoker.convert.tensors import Blueprint, Metadata, Tensor
from stoker.hardware import usable_cores

CHUNK_VALUES = 2**20
_MAX_THREADS = 32
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# Other integers are unsigned.
_SIGNED_KEYS = ("general.sampling.top_k",)


@dataclass(frozen=True)
class _Chunk:
    tensor: Tensor
    kind: gguf.GGMLQuantizationType
    first: int
    count: int

    def encode(self) -> NDArray[np.generic]:
        return encode(self.tensor.read(self.first, self.count), self.kind, self.tensor.name)


class GgufFile:
    def __init__(self, model: Blueprint, quantization: str) -> None:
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
        """Executor.map would queue every chunk, and a slow disk would then fill the memory."""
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
