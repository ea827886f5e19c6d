"""Engines: getting them, choosing one and asking what it can do."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.engine.advisor import advice
    from stoker.engine.registry import Engines

__all__ = ["Engines", "advice"]
_MODULES = {"Engines": "registry", "advice": "advisor"}


def __getattr__(name: str) -> object:
    # The embedded engine starts inside this package, and every import here delays a model's load.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
