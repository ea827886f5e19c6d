"""Reads and checks a checkpoint's JSON and safetensors files, and hands out its tensors."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from stoker.convert.writer import Floats, TensorSpec
from stoker.errors import InputError
from stoker.files import read_text
from stoker.units import format_bytes

Document = TypeVar("Document")

_LFS_POINTER = b"version https://git-lfs"

_USE_A_GGUF = (
    'Use a GGUF of this model instead: look under "Quantizations" on its Hugging Face page, then '
    "run `stoker pull hf.co/ORG/REPO-GGUF`."
)
CHOOSE_ANOTHER = "Choose another model: `stoker recommend` shows some."

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 16 * 2**20
_SINGLE = "model.safetensors"
_SHARD = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})\.safetensors")
# Mistral's repositories hold the weights a second time in its own layout; adapters are LoRAs.
_OTHER_WEIGHTS = ("consolidated", "adapter_", ".")
# numpy has no bfloat16; it is the upper half of a float32.
_STORAGE: dict[str, np.dtype[np.generic]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class NotBuiltInError(InputError):
    """stoker's converter lacks something that llama.cpp's may have."""

    def __init__(self, what: str, *, llama_cpp_runs_it: bool = True) -> None:
        self.llama_cpp_runs_it = llama_cpp_runs_it
        advice = f"{_USE_A_GGUF} Or" if llama_cpp_runs_it else "llama.cpp may lack it too. To try,"
        super().__init__(
            f"stoker cannot convert {what}. {advice} install the `convert` extra, which adds "
            """llama.cpp's own converter: run `pip install ".[convert]"` in stoker's folder."""
        )


def unsupported(what: str, *, llama_cpp_runs_it: bool = True) -> InputError:
    advice = _USE_A_GGUF if llama_cpp_runs_it else CHOOSE_ANOTHER
    return InputError(f"stoker cannot convert {what}. {advice}")


def damaged(path: Path, fault: object) -> InputError:
    return InputError(f"{path} is damaged: {fault}. Download it again.")


def missing(path: Path) -> InputError:
    return InputError(f"{path} is missing. Download the whole model again.")


def check_downloaded(path: Path) -> None:
    """Names what a failed download leaves in a file's place."""
    if not path.is_file():
        raise missing(path)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
    if not start:
        raise damaged(path, "it is empty")
    if start.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise damaged(path, "it is a web page")


def read_json(path: Path, kind: type[Document]) -> Document:
    check_downloaded(path)
    text = read_text(path)
    try:
        return msgspec.json.decode(_standard_json(text), type=kind, strict=False)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def _standard_json(text: str) -> str | bytes:
    """transformers can write NaN and Infinity, which JSON lacks. They become null."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError:
        return msgspec.json.encode(json.loads(text))
    return text


def read_optional_json(path: Path, kind: type[Document]) -> Document:
    """Returns the document, or one with every default if the file does not exist."""
    return read_json(path, kind) if path.exists() else kind()


def inside(listing: Path, name: str) -> Path:
    """Resolves a path that `listing` names, which may not lead out of the listing's folder."""
    relative = PurePosixPath(name)
    unsafe = relative.is_absolute() or ".." in relative.parts or len(name.encode()) > 255
    if unsafe or not name.isprintable() or set(name) & {"\\", ":"}:
        raise damaged(listing, f"it names {name[:80]!r}, which is not a file of this model")
    return listing.parent / relative


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, first: int, count: int) -> Floats:
        """Reads `count` values from `first` on. Unlike mmap, this keeps no pages resident."""
        stored = np.empty(count, _STORAGE[self.dtype])
        with self.path.open("rb") as file:
            file.seek(self.offset + first * stored.itemsize)
            if file.readinto(stored.data) != stored.nbytes:
                raise damaged(self.path, "it was cut short while it was being read")
        if self.dtype == "BF16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)


def weight_files(names: Iterable[str]) -> list[str]:
    """Returns the files that hold the model's weights, chosen as transformers does."""
    candidates = sorted(
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(_OTHER_WEIGHTS)
    )
    if _SINGLE in candidates:
        return [_SINGLE]
    return [name for name in candidates if _SHARD.fullmatch(name)] or candidates


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        for tensor in read_tensors(path):
            if tensor.name in tensors:
                raise InputError(
                    f"{tensor.name[:80]!r} is in both {tensors[tensor.name].path.name} and "
                    f"{path.name}. Keep one model's files in {folder}."
                )
            tensors[tensor.name] = tensor
    return tensors


def read_tensors(path: Path) -> list[StoredTensor]:
    check_downloaded(path)
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if MAX_HEADER_BYTES < header_size < file_size:
            raise damaged(path, f"its header is over the limit of {format_bytes(MAX_HEADER_BYTES)}")
        if header_size > MAX_HEADER_BYTES:
            raise damaged(path, "it does not begin with a safetensors header")
        header = file.read(header_size)
    start = 8 + header_size
    if start > file_size:
        raise damaged(path, "it is truncated inside its header")
    tensors = []
    for name, entry in _entries(path, header).items():
        begin, end = entry.data_offsets
        storage = _STORAGE.get(entry.dtype)
        if storage is not None and end - begin != math.prod(entry.shape) * storage.itemsize:
            raise damaged(path, f"the size of {name[:80]!r} does not match its shape")
        if start + end > file_size:
            raise damaged(path, f"it is truncated at {format_bytes(file_size)}")
        tensors.append(StoredTensor(name, path, entry.dtype, entry.shape, start + begin))
    return tensors


def _shards(folder: Path) -> list[Path]:
    names = weight_files(path.name for path in folder.iterdir())
    if names != [_SINGLE] and (folder / INDEX).exists():
        listed = set(read_json(folder / INDEX, _Index).weight_map.values())
        return [inside(folder / INDEX, name) for name in sorted(listed)]
    if not names:
        raise unsupported(f"{folder}, which has no model.safetensors or shards of it")
    if shard := _SHARD.fullmatch(names[0]):
        stem, first, total = shard.groups()
        start = min(int(first), 1)
        numbers = (f"{number:0{len(first)}}" for number in range(start, int(total) + start))
        return [folder / f"{stem}-{number}-of-{total}.safetensors" for number in numbers]
    return [folder / name for name in names]


def _entries(path: Path, header: bytes) -> dict[str, _Entry]:
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in fields.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, f"its header is not valid ({error})") from error
    # Shared bytes would let a small file describe a model of any size.
    position = 0
    for begin, end in sorted(entry.data_offsets for entry in entries.values()):
        if begin < position:
            raise damaged(path, "its tensors overlap")
        position = end
    return entries


class Module(NamedTuple):
    """A weight and its optional bias, with their names in transformers and in llama.cpp."""

    source: str
    target: str
    shape: tuple[int, ...]
    bias: Literal["none", "optional", "required"] = "none"
    exact: bool = False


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
        if stored.dtype not in _STORAGE:
            raise unsupported(
                f"weights of type {stored.dtype[:20]!r}, such as {stored.name!r} "
                "(it reads F32, F16 and BF16)"
            )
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
