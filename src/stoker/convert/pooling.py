"""How sentence-transformers turns a model's token vectors into one vector."""

from enum import IntEnum
from pathlib import Path
from typing import Any

import msgspec

from stoker.convert.documents import inside, read_json, unsupported

MODULES = "modules.json"


class Pooling(IntEnum):
    """llama.cpp's numbering."""

    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4


_MODES = {
    "mean": Pooling.MEAN,
    "mean_tokens": Pooling.MEAN,
    "cls": Pooling.CLS,
    "cls_token": Pooling.CLS,
    "lasttoken": Pooling.LAST,
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def declared_pooling(folder: Path) -> Pooling | None:
    settings = _pooling_settings(folder)
    return None if settings is None else _mode(settings)


def leaves_prompt_out(folder: Path) -> bool:
    """Whether a prompt's tokens are read but not pooled, which the engine cannot do."""
    settings = _pooling_settings(folder) or {}
    return settings.get("include_prompt") is False and _mode(settings) != Pooling.LAST


def _pooling_settings(folder: Path) -> dict[str, Any] | None:
    listing = folder / MODULES
    if not listing.exists():
        return None
    settings = None
    for module in read_json(listing, list[_Module]):
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            settings = read_json(inside(listing, module.path) / "config.json", dict[str, Any])
        elif kind not in ("Transformer", "Normalize"):
            raise unsupported(f"a sentence-transformers model with a {kind[:40]!r} module")
    return settings


def _mode(settings: dict[str, Any]) -> Pooling:
    """Newer versions name the mode; older ones have a switch for each."""
    switches = [
        key.removeprefix("pooling_mode_")
        for key, on in settings.items()
        if key.startswith("pooling_mode_") and on
    ]
    mode = str(settings.get("pooling_mode") or " + ".join(switches))
    if mode not in _MODES:
        raise unsupported(f"the pooling {mode[:80]!r}")
    return _MODES[mode]
