"""Describes a model from the headers of its files, and finds the shards of a split one."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from stoker.errors import InputError
from stoker.gguf.header import (
    MAX_TENSORS,
    TENSOR_TYPES,
    Header,
    ModelFacts,
    ModelKind,
    Skipped,
    TensorInfo,
    read_header,
)

_PROJECTOR_ARCHITECTURE = "clip"
_RANK_POOLING = 4
_CLASSIFIER_TENSORS = frozenset({"cls.weight", "cls.output.weight"})
# These attend in both directions, yet generate text.
_DIFFUSION_ARCHITECTURES = frozenset({"dream", "llada", "llada-moe", "rnd1"})
# These are encoders even when their files have no key that says so.
_ENCODER_ARCHITECTURES = frozenset({"t5encoder", "gemma-embedding", "gemma-embedding2"})

_SHARD_NAME = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
_FILE_TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4_MOE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
    42: "F8_E4M3",
}


class Shard(NamedTuple):
    name: str
    header: Header
    size: int


def model_facts(weights: Sequence[Path]) -> ModelFacts:
    """Describes the model. Raises InputError unless `weights` are all its shards, intact."""
    shards = (Shard(str(path), read_header(path), path.stat().st_size) for path in weights)
    return describe_shards(shards, len(weights))


def describe_shards(shards: Iterable[Shard], total: int) -> ModelFacts:
    """Takes one shard at a time, so that the limit on tensors bounds the memory."""
    others = iter(shards)
    name, first, _ = leader = next(others)
    tensors: list[TensorInfo] = []
    sizes: dict[str, int] = {}
    for index, shard in enumerate(chain([leader], others)):
        _check_place(shard.name, shard.header, index, total)
        tensors += shard.header.tensors
        if len(tensors) > MAX_TENSORS:
            raise InputError(
                f"The shards of {name} are over the limit of {MAX_TENSORS:,} tensors. "
                "Download them again."
            )
        sizes |= _sizes(shard.header, shard.size)
    if first.integer("split.tensors.count", len(tensors)) != len(tensors):
        raise InputError(
            f"The shards of {name} do not belong together: they hold {len(tensors)} tensors "
            f"in place of {first.integer('split.tensors.count')}. Download them again."
        )
    architecture = first.text("general.architecture")
    _check_is_model(name, first, architecture, tensors)
    prefix = f"{architecture}."
    return ModelFacts(
        architecture=architecture,
        kind=_kind(first, architecture, tensors),
        context_length=max(first.integer(f"{prefix}context_length"), 0),
        parameters=sum(tensor.elements for tensor in tensors),
        quantization=_quantization(first, tensors),
        chat_template=first.text("tokenizer.chat_template") or None,
        hparams={
            key.removeprefix(prefix): value
            for key, value in first.metadata.items()
            if key.startswith(prefix) and not isinstance(value, Skipped)
        },
        tensors=sizes,
        tensor_types={t.name: TENSOR_TYPES[t.type].name for t in tensors if t.size is not None},
        vocabulary=_length(first, "tokenizer.ggml.tokens"),
        merges=_length(first, "tokenizer.ggml.merges"),
        has_tool_template="tokenizer.chat_template.tool_use" in first.metadata,
    )


def is_projector(facts: ModelFacts) -> bool:
    return facts.architecture == _PROJECTOR_ARCHITECTURE


class ShardName(NamedTuple):
    prefix: str
    number: int
    """From 1."""
    total: int


def shard_name(prefix: str, number: int, total: int) -> str:
    return f"{prefix}-{number:05}-of-{total:05}.gguf"


def parse_shard_name(name: str) -> ShardName | None:
    match = _SHARD_NAME.fullmatch(name)
    if match and 1 <= int(match[2]) <= int(match[3]):
        return ShardName(match[1], int(match[2]), int(match[3]))
    return None


def find_shards(path: Path) -> tuple[Path, ...]:
    """Returns all the shards of the model that `path` is one of, named as llama.cpp needs."""
    header = read_header(path)
    number, total = header.integer("split.no") + 1, header.integer("split.count")
    if total <= 1:
        return (path,)
    name = parse_shard_name(path.name)
    if name is None or (name.number, name.total) != (number, total):
        raise InputError(
            f"{path} is shard {number} of {total}, but its name does not say so. Name it like "
            f"{shard_name('model', number, total)}, with the other shards beside it."
        )
    shards = tuple(path.with_name(shard_name(name.prefix, n + 1, total)) for n in range(total))
    if missing := [shard for shard in shards if not shard.exists()]:
        others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise InputError(
            f"Missing shard: {missing[0]}{others}. The model has {total} shards; download all of "
            "them into one folder."
        )
    return shards


def _sizes(header: Header, file_size: int) -> dict[str, int]:
    """Returns each tensor's bytes. One of an unknown type is taken to reach to the next."""
    sizes = {}
    end = file_size - header.data_offset
    for tensor in sorted(header.tensors, key=lambda tensor: -tensor.offset):
        sizes[tensor.name] = end - tensor.offset if tensor.size is None else tensor.size
        end = tensor.offset
    return dict(reversed(sizes.items()))


def _length(header: Header, key: str) -> int:
    items = header.metadata.get(key)
    if isinstance(items, Skipped):
        return items.length
    return len(items) if isinstance(items, tuple) else 0


def _check_place(path: str, header: Header, index: int, total: int) -> None:
    claimed = header.integer("split.no"), max(header.integer("split.count"), 1)
    if claimed == (index, total):
        return
    if claimed[1] > total:
        raise InputError(
            f"Missing shard: {path} is shard {claimed[0] + 1} of {claimed[1]}, and the model was "
            f"given {total}. Download all of them into one folder."
        )
    raise InputError(
        f"{path} should be shard {index + 1} of {total}, but says that it is {claimed[0] + 1} of "
        f"{claimed[1]}. Download it again."
    )


def _check_is_model(
    path: str, header: Header, architecture: str, tensors: list[TensorInfo]
) -> None:
    if header.text("general.type") == "adapter":
        raise InputError(
            f"{path} is a LoRA adapter, not a model. Serve its base model with `--lora {path}`."
        )
    if not architecture or not tensors:
        lack = "holds no tensors" if architecture else "names no architecture"
        raise InputError(f"{path} is a GGUF file but not a model: it {lack}. Check the path.")


def _kind(header: Header, architecture: str, tensors: list[TensorInfo]) -> ModelKind:
    pooling = header.integer(f"{architecture}.pooling_type")
    if pooling == _RANK_POOLING or any(t.name in _CLASSIFIER_TENSORS for t in tensors):
        return "rerank"
    if architecture in _DIFFUSION_ARCHITECTURES:
        return "generation"
    is_encoder = (
        header.metadata.get(f"{architecture}.attention.causal") is False
        or architecture in _ENCODER_ARCHITECTURES
        or architecture.endswith("bert")
    )
    return "embedding" if pooling > 0 or is_encoder else "generation"


def _quantization(header: Header, tensors: list[TensorInfo]) -> str:
    if name := _FILE_TYPES.get(header.integer("general.file_type", -1)):
        return name
    elements: Counter[int] = Counter()
    for tensor in tensors:
        elements[tensor.type] += tensor.elements
    commonest = TENSOR_TYPES.get(elements.most_common(1)[0][0])
    return commonest.name if commonest else "unknown"
