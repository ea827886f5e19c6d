"""A model split over several files. llama.cpp finds the others by the first one's name."""

import re
from pathlib import Path
from typing import NamedTuple

from stoker.errors import InputError
from stoker.gguf.header import read_header

_SHARD_NAME = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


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
    """All the files of the model that `path` is one of, in order."""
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
