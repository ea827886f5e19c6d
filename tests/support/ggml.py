"""Single operations are computed by the embedded engine's ggml, with or without stoker's kernels.

Each tensor and each work buffer is an allocation of its own and of its exact size, so that
AddressSanitizer sees an overrun. Shapes are in numpy's order, which is the reverse of ggml's.
"""

import ctypes
import functools
import importlib.util
import os
import shutil
import tempfile
from ctypes import POINTER, c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from stoker.engine.loader import install_kernels
from stoker.hardware.cpu import describe
from stoker.kernels.libraries import FOLDER, INSTRUCTION_SETS

THREADS = (1, 2, 2, 3, 3, 16, 64)
# These bytes are NaN in f16 and in f32, and -1 as an index.
GARBAGE = 0xFF

# A source tree that was not compiled has no libraries, and neither has another system.
RUNNABLE = [
    each for each in INSTRUCTION_SETS if each.library.exists() and each.cpu_flags <= describe()[1]
]
_FOLDER = Path(os.environ.get("TESTED_KERNELS", FOLDER))
each_library = pytest.mark.parametrize(
    "library", [pytest.param(_FOLDER / each.library.name, id=each.name) for each in RUNNABLE]
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int * 16),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


class _Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", c_size_t),
        ("work_data", c_void_p),
        ("n_threads", c_int),
        ("threadpool", c_void_p),
        ("abort_callback", c_void_p),
        ("abort_callback_data", c_void_p),
        ("use_ref", c_bool),
    )


class _Context(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_TENSOR = POINTER(_Tensor)
_SIGNATURES = {
    "ggml_cpu_init": (None,),
    "ggml_init": (c_void_p, _Context),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor": (_TENSOR, c_void_p, c_int, c_int, POINTER(c_int64)),
    "ggml_mul_mat": (_TENSOR, c_void_p, _TENSOR, _TENSOR),
    "ggml_mul_mat_id": (_TENSOR, c_void_p, _TENSOR, _TENSOR, _TENSOR),
    "ggml_flash_attn_ext": (_TENSOR, c_void_p, *[_TENSOR] * 4, *[c_float] * 3),
    "ggml_flash_attn_ext_add_sinks": (None, _TENSOR, _TENSOR),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, _TENSOR),
    "ggml_graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "ggml_graph_compute": (c_int, c_void_p, POINTER(_Plan)),
}


@dataclass(frozen=True)
class Tensor:
    """`rows` holds the bytes of each row along its last axis."""

    kind: Type
    rows: np.ndarray

    @classmethod
    def of(cls, values, kind=Type.F32):
        stored = values.astype(np.int32) if kind == Type.I32 else quants.quantize(values, kind)
        return cls(kind, np.ascontiguousarray(stored).view(np.uint8))

    def values(self):
        rows = np.ascontiguousarray(self.rows)
        return quants.dequantize(rows, self.kind).astype(np.float64)

    def laid_out(self, order=None, gaps=None):
        """The copy has its axes in memory in `order`, and `gaps` blocks of garbage after each."""
        shape = self.rows.shape
        order = order or range(len(shape) - 1)
        gaps = gaps or [0] * len(shape)
        block = GGML_QUANT_SIZES[self.kind][1]
        strides = [1] * len(shape)
        stride = shape[-1] + gaps[-1] * block
        for axis in reversed(order):
            strides[axis] = stride
            stride = stride * shape[axis] + gaps[axis] * block
        size = 1 + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
        rows = np.ndarray(shape, np.uint8, np.full(size, GARBAGE, np.uint8), strides=strides)
        rows[...] = self.rows
        return Tensor(self.kind, rows)

    def scattered(self, random):
        """The copy has its axes in any order and any gaps between them."""
        axes = self.rows.ndim
        order = random.permutation(axes - 1).tolist()
        return self.laid_out(order, random.integers(0, 4, axes).tolist())


class Graph:
    """A graph's tensors are described to one copy of ggml."""

    def __init__(self, ggml):
        self.ggml = ggml
        self.context = ggml.ggml_init(_Context(1 << 18, None, True))

    def tensor(self, tensor):
        if tensor is None:
            return None
        values, size = GGML_QUANT_SIZES[tensor.kind]
        rows = tensor.rows
        counts = [rows.shape[-1] // size * values, *rows.shape[-2::-1]]
        made = self.ggml.ggml_new_tensor(
            self.context, tensor.kind, len(counts), (c_int64 * 4)(*counts)
        )
        described = made.contents
        for axis in range(1, 4):
            whole = described.nb[axis - 1] * described.ne[axis - 1] // (values if axis == 1 else 1)
            described.nb[axis] = rows.strides[-1 - axis] if axis < rows.ndim else whole
        described.data = rows.ctypes.data
        return made

    def node(self, name, *arguments):
        return getattr(self.ggml, name)(self.context, *arguments)

    def replace_source(self, node, index, tensor):
        node.contents.src[index] = ctypes.addressof(self.tensor(tensor).contents)


class Engine:
    """A private copy of the engine is loaded, since kernels cannot be taken out of one again."""

    def __init__(self, library=None):
        package = Path(importlib.util.find_spec("xllamacpp").origin).parent
        with tempfile.TemporaryDirectory() as folder:
            self.ggml = ctypes.CDLL(shutil.copy(next(package.glob("xllamacpp*.so")), folder))
        self.kernels = library and ctypes.CDLL(str(library))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.ggml, name)
            function.restype, function.argtypes = result, arguments
        self.ggml.ggml_cpu_init()
        if self.kernels:
            self.kernels.stoker_kernels_operations.restype = ctypes.c_uint64
            assert install_kernels(self.kernels, self.ggml) == ""

    def operations(self):
        return self.kernels.stoker_kernels_operations() if self.kernels else 0

    def compute(self, build, threads, reference=False):
        """It returns the values of the node that `build` makes, and whether the kernels took it."""
        graph = Graph(self.ggml)
        node = build(graph)
        result = np.full(node.contents.ne[::-1], np.nan, np.float32)
        node.contents.data = result.ctypes.data
        nodes = self.ggml.ggml_new_graph(graph.context)
        self.ggml.ggml_build_forward_expand(nodes, node)
        plan = self.ggml.ggml_graph_plan(nodes, threads, None)
        work = np.full(plan.work_size, GARBAGE, np.uint8)
        plan.work_data, plan.use_ref = work.ctypes.data, reference
        before = self.operations()
        assert self.ggml.ggml_graph_compute(nodes, plan) == 0
        self.ggml.ggml_free(graph.context)
        return result, self.operations() > before


engine = functools.cache(Engine)


def stock_reference(build):
    return engine().compute(build, 1, reference=True)[0]


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def assert_within(result, expected, tolerance):
    wrong = ~(np.abs(result - expected) <= tolerance)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        pytest.fail(
            f"{wrong.sum()} values of {wrong.shape} are wrong. The first, at {first}, is "
            f"{result[first]} and should be {expected[first]} "
            f"± {np.broadcast_to(tolerance, wrong.shape)[first]:.2g}."
        )


def assert_left_to_stock(library, build, threads):
    result, taken = engine(library).compute(build, threads)
    assert not taken, "The kernels took the node."
    np.testing.assert_array_equal(result, engine().compute(build, threads)[0])
