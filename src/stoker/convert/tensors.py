"""Describes a GGUF file before it is written, and takes its tensors from a checkpoint."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker.convert.files import Floats, StoredTensor, unsupported
from stoker.errors import InputError

Value = bool | int | float | str | list[str] | list[int] | list[float]
Metadata = dict[str, Value]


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


class Module(NamedTuple):
    """A weight and its optional bias, with their names in transformers and in llama.cpp."""

    source: str
    target: str
    shape: tuple[int, ...]
    bias: Literal["none", "optional", "required"] = "none"
    exact: bool = False


def layers(count: int, source: str, target: str, modules: list[Module]) -> Iterator[Module]:
    for layer in range(count):
        for module in modules:
            yield module._replace(
                source=f"{source}.{layer}.{module.source}",
                target=f"{target}.{layer}.{module.target}",
            )


class Checkpoint:
    """Hands out each stored tensor once, so that none is dropped unnoticed."""

    # Buffers that transformers computes again, and BERT's pre-training heads.
    _UNUSED = re.compile(r"\.inv_freq$|\.position_ids$|^cls\.(predictions|seq_relationship)\.")
    # Wrapping a model in a task's class puts these before its names.
    _WRAPPERS = re.compile(r"^(model\.text_model|model|bert)\.")

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._left = {
            self._plain_name(name): tensor
            for name, tensor in stored.items()
            if not self._UNUSED.search(name)
        }

    def _plain_name(self, name: str) -> str:
        name = self._WRAPPERS.sub("", name)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._left

    def discard(self, module: str) -> None:
        self._left.pop(f"{module}.weight", None)
        self._left.pop(f"{module}.bias", None)

    def take(self, modules: Iterable[Module]) -> list[TensorSpec]:
        tensors = []
        for module in modules:
            tensors.append(self._take(module, "weight", module.shape))
            present = f"{module.source}.bias" in self._left
            if module.bias == "required" or (module.bias == "optional" and present):
                tensors.append(self._take(module, "bias", module.shape[:1]))
        return tensors

    def _take(self, module: Module, part: str, shape: tuple[int, ...]) -> TensorSpec:
        name = f"{module.source}.{part}"
        stored = self._left.pop(name, None)
        if stored is None:
            if f"{module.source}.qweight" in self._left:
                raise unsupported("a checkpoint that is already quantised")
            raise InputError(
                f"The checkpoint has no tensor {name}, which its config.json calls for. "
                "Download the whole model again."
            )
        stored.check_readable()
        if stored.shape != shape:
            raise InputError(
                f"{name} has the shape {list(stored.shape)}, and config.json calls for "
                f"{list(shape)}. Check that both come from the same model."
            )
        return TensorSpec(f"{module.target}.{part}", shape, stored.read, shape[-1], module.exact)

    def check_all_taken(self) -> None:
        if self._left:
            name = next(iter(self._left.values())).name
            raise unsupported(f"a model with the extra tensor {name[:80]!r}")


def prefixed(prefix: str, values: Mapping[str, Value | None]) -> Metadata:
    return {f"{prefix}.{key}": value for key, value in values.items() if value is not None}
