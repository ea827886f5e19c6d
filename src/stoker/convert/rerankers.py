"""Decoders that were trained to rerank, such as Qwen3-Reranker. Their config is a chat model's."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker.errors import InputError

_CARD = "README.md"
_CARD_BYTES = 2**16
_NAME = re.compile(r"rerank", re.IGNORECASE)
_TASK = re.compile(r"^pipeline_tag:\W*text-ranking\b", re.MULTILINE)
_TITLE = re.compile(r"^# .*", re.MULTILINE)


def refuse_reranker(folder: Path, config: Mapping[str, Any]) -> None:
    """Raises if a checkpoint that would become a chat model is named as a reranker."""
    if sign := next(_signs(folder, config), None):
        raise InputError(
            f"stoker cannot convert a decoder that reranks, which {sign} says this is: it would "
            "become a chat model without its scores. Use a GGUF of it instead, such as `stoker "
            "pull hf.co/ggml-org/Qwen3-Reranker-0.6B-Q8_0-GGUF`. If it is a chat model, change "
            f"{sign}."
        )


def _signs(folder: Path, config: Mapping[str, Any]) -> Iterator[str]:
    # Hugging Face's cache has a model in models--ORG--NAME/snapshots/COMMIT.
    named = folder.parent.parent if folder.parent.name == "snapshots" else folder
    if _NAME.search(named.name):
        yield "its name"
    if _NAME.search(Path(str(config.get("_name_or_path"))).name):
        yield "`_name_or_path` in config.json"
    if (folder / _CARD).is_file():
        with (folder / _CARD).open("rb") as file:
            card = file.read(_CARD_BYTES).decode(errors="replace")
        title = _TITLE.search(card)
        if _TASK.search(card) or (title and _NAME.search(title[0])):
            yield f"its {_CARD}"
