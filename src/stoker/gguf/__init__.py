"""Reading GGUF headers, in bounded time and memory and without the tensors."""

from stoker.gguf.header import Header, Skipped, Tensor, read_header
from stoker.gguf.model import is_projector, model_facts
from stoker.gguf.shards import find_shards, parse_shard_name, shard_name

__all__ = [
    "Header",
    "Skipped",
    "Tensor",
    "find_shards",
    "is_projector",
    "model_facts",
    "parse_shard_name",
    "read_header",
    "shard_name",
]
