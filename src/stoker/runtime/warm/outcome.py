"""What a reply says of the slot that wrote it."""

from typing import Any

from stoker.runtime.continuation import delta_of, is_last
from stoker.runtime.instance import Json


class Outcome:
    def __init__(self) -> None:
        self.timings: Json = {}
        self.is_final = False
        self._written: list[str] | None = None

    @property
    def reply(self) -> str | None:
        """None until the engine has sent something."""
        return None if self._written is None else "".join(self._written)

    @property
    def tokens(self) -> int:
        return sum(self.timings.get(name, 0) for name in ("cache_n", "prompt_n", "predicted_n"))

    def add(self, chunks: list[Any]) -> None:
        self._written = self._written or []
        # The whole reply to several prompts is a list.
        for chunk in (chunk for chunk in chunks if isinstance(chunk, dict)):
            self._written.append(delta_of(chunk).get("content") or "")
            self.timings = chunk.get("timings") or self.timings
            self.is_final = "timings" in chunk and is_last(chunk)
