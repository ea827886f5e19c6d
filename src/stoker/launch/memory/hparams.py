"""A model's hyper-parameters as whole numbers, whatever its file holds in their place."""

from collections.abc import Mapping

# Twice llama.cpp's own limit, so a file that claims more never loads.
MOST_LAYERS = 1024
_LARGEST = 2**32 - 1


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, int) and 0 <= value <= _LARGEST else None


class Hparams:
    def __init__(self, architecture: str, values: Mapping[str, object]) -> None:
        self.architecture = architecture
        self._values = values
        self.blocks = min(self.number("block_count"), MOST_LAYERS)
        self.trunk = max(self.blocks - self.number("nextn_predict_layers"), 0)
        """The blocks before those that predict further tokens (MTP)."""
        self.width = self.number("embedding_length")
        self.heads = self.each("attention.head_count")
        self.kv_heads = self.each("attention.head_count_kv") or self.heads or [0] * self.blocks
        head = self.width // self.heads[0] if self.heads and self.heads[0] else 0
        self.key_length = self.number("attention.key_length", head)
        self.value_length = self.number("attention.value_length", head)

    def number(self, key: str, default: int = 0) -> int:
        number = _whole(self._values.get(key))
        return default if number is None else number

    def items(self, key: str) -> list[int]:
        """Empty unless the key holds an array."""
        value = self._values.get(key)
        return [_whole(item) or 0 for item in value] if isinstance(value, tuple | list) else []

    def each(self, key: str) -> list[int]:
        """One number for each block, from an array or a single one; empty without the key."""
        if items := self.items(key):
            return (items + [0] * self.blocks)[: self.blocks]
        number = _whole(self._values.get(key))
        return [] if number is None else [number] * self.blocks

    def largest(self, key: str) -> int:
        return max(self.items(key), default=self.number(key))

    def text(self, key: str) -> str:
        value = self._values.get(key)
        return value if isinstance(value, str) else ""
