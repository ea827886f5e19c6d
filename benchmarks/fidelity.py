"""The kernels' predictions of a real text are compared with those of the stock engine.

python -m benchmarks.fidelity MODEL.gguf [TEXT] [--engine libllama.so]... [--tokens 1024]

Each engine reads the same text in one context: first in whole batches, then a quarter as much in
batches of 2 to 16, then an eighth as much token by token. The baseline is the embedded engine
without the kernels. Another build of llama.cpp shows how much divergence is ordinary: `--engine`
takes the library that `cmake -B build && cmake --build build --target llama` makes.

Two engines either agree in every bit or diverge by an amount that is typical of the model, since
each layer's quantisation magnifies any difference in rounding. A row with no divergence is
therefore no yardstick. The standard errors treat the tokens as independent.
"""

import argparse
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import xllamacpp
from numpy.typing import NDArray

from stoker.engine.loader import install_kernels
from stoker.hardware import cpu, usable_cores
from stoker.kernels.libraries import best_for

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

# Python's manual comes with Python, and these chapters of it are mostly prose.
MANUAL = "\n".join(topics[name] for name in ("objects", "execmodel", "types"))
_WHOLE_BATCH = 512


class _Parameters(ctypes.Structure):
    """A context's parameters begin with n_ctx. A model's pass through here unread."""

    _fields_ = (("n_ctx", c_int32), ("rest", c_int32 * 255))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        *((name, c_void_p) for name in ("embd", "pos", "n_seq_id", "seq_id")),
        ("logits", c_char_p),
    )


_Log = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SILENCE = _Log(lambda *_: None)
_SIGNATURES = {
    "llama_log_set": (None, _Log, c_void_p),
    "llama_model_default_params": (_Parameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Parameters),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_context_default_params": (_Parameters,),
    "llama_init_from_model": (c_void_p, c_void_p, _Parameters),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (POINTER(c_float), c_void_p),
    "llama_free": (None, c_void_p),
    "llama_model_free": (None, c_void_p),
}


@dataclass(frozen=True)
class Comparison:
    """Each array has one value for each token, in nats."""

    engine: str
    batches: str
    stock_surprise: Doubles
    surprise: Doubles
    divergence: Doubles

    @property
    def perplexity_change(self) -> float:
        return float(np.expm1(np.mean(self.surprise - self.stock_surprise)))

    def __str__(self) -> str:
        return (
            f"| {self.engine} | {self.batches} | {len(self.surprise)} "
            f"| {np.exp(self.stock_surprise.mean()):.3f} | {np.exp(self.surprise.mean()):.3f} "
            f"| {self.perplexity_change:+.2%} ± {_error(self.surprise - self.stock_surprise):.2%} "
            f"| {self.divergence.mean():.5f} ± {_error(self.divergence):.5f} |"
        )


def _error(values: Doubles) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def _load(path: str) -> ctypes.CDLL:
    llama = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(llama, name)
        function.restype, function.argtypes = result, arguments
    llama.llama_log_set(_SILENCE, None)
    llama.llama_backend_init()
    return llama


def _use_kernels(llama: ctypes.CDLL) -> ctypes.CDLL:
    instructions = best_for(cpu.describe()[1])
    if instructions is None:
        raise SystemExit("stoker has no kernels for this CPU.")
    kernels = ctypes.CDLL(str(instructions.library))
    kernels.stoker_kernels_operations.restype = ctypes.c_uint64
    if refusal := install_kernels(kernels, llama):
        raise SystemExit(f"The kernels were not installed: {refusal}")
    return kernels


def _batches(total: int, sizes: Sequence[int]) -> Iterator[int]:
    for size in itertools.cycle(sizes):
        if total <= 0:
            return
        yield min(size, total)
        total -= size


def _predict(
    llama: ctypes.CDLL, path: Path, text: bytes, batches: Sequence[int]
) -> Iterator[tuple[Floats, int]]:
    """It yields the log-probabilities after each token, and the token that came next."""
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    if not model:
        raise SystemExit(f"{path} could not be loaded.")
    vocabulary = llama.llama_model_get_vocab(model)
    tokens = (c_int32 * (len(text) + 2))()
    count = llama.llama_tokenize(vocabulary, text, len(text), tokens, len(tokens), True, False)
    if count <= sum(batches):
        raise SystemExit(f"The text has {count} tokens, and {sum(batches) + 1} are needed.")
    parameters = llama.llama_context_default_params()
    parameters.n_ctx = sum(batches)
    if not (context := llama.llama_init_from_model(model, parameters)):
        raise SystemExit(f"There is no room for a context of {sum(batches)} tokens.")
    llama.llama_set_n_threads(context, usable_cores(), usable_cores())
    for end, size in zip(itertools.accumulate(batches), batches, strict=True):
        read = (c_int32 * size)(*tokens[end - size : end])
        if status := llama.llama_decode(context, _Batch(size, read, logits=b"\1" * size)):
            raise SystemExit(f"llama_decode failed with {status}.")
        shape = (size, llama.llama_vocab_n_tokens(vocabulary))
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), shape)
        for row, following in zip(logits, tokens[end - size + 1 : end + 1], strict=True):
            shifted = row - row.max()
            yield shifted - np.log(np.exp(shifted).sum()), following
    llama.llama_free(context)
    llama.llama_model_free(model)


def compare(
    model: Path, text: str, engines: Sequence[Path], whole: int, few: int, single: int
) -> list[Comparison]:
    """The kernels stay in this process's engine, so a process can call this only once."""
    parts = {
        str(_WHOLE_BATCH): list(_batches(whole, [_WHOLE_BATCH])),
        "2 to 16": list(_batches(few, range(2, 17))),
        "1": [1] * single,
    }
    batches = [size for sizes in parts.values() for size in sizes]
    labels = np.repeat(list(parts), [sum(sizes) for sizes in parts.values()])
    chosen = {label: labels == label for label in parts} | {"all": np.full(len(labels), True)}
    others = {str(path): _load(str(path.resolve())) for path in engines}
    embedded = _load(xllamacpp.xllamacpp.__file__)
    stock = [logs for logs, _ in _predict(embedded, model, text.encode(), batches)]
    kernels = _use_kernels(embedded)
    comparisons = []
    for name, llama in ({"kernels": embedded} | others).items():
        pairs = zip(stock, _predict(llama, model, text.encode(), batches), strict=True)
        scores = np.array(
            [(-p[token], -q[token], (np.exp(p) * (p - q)).sum()) for p, (q, token) in pairs],
            np.float64,
        )
        comparisons += [Comparison(name, label, *scores[rows].T) for label, rows in chosen.items()]
    if not kernels.stoker_kernels_operations():
        raise SystemExit("The kernels computed nothing of this model.")
    return comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("text", type=Path, nargs="?", help="by default, part of Python's manual")
    parser.add_argument("--engine", type=Path, action="append", default=[], help="a libllama.so")
    parser.add_argument("--tokens", type=int, default=1024, help="those read in whole batches")
    options = parser.parse_args()
    if options.tokens < 16:
        parser.error("--tokens must be at least 16")
    text = options.text.read_text() if options.text else MANUAL
    counts = options.tokens, options.tokens // 4, options.tokens // 8
    comparisons = compare(options.model, text, options.engine, *counts)
    print("| Engine | Batch | Tokens | Stock's perplexity | Perplexity | Change | KL divergence |")
    print("|---|---|---|---|---|---|---|", *comparisons, sep="\n")


if __name__ == "__main__":
    main()
