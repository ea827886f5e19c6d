"""Runs a model on stock kernels after its engine has died with stoker's."""

import contextlib
from dataclasses import replace
from pathlib import Path

from stoker.engine.environment import KERNEL_LIBRARY
from stoker.facts.engine import Engine, Kernels
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.kernels.libraries import library_of
from stoker.launch.plan import LaunchPlan
from stoker.runtime import failures
from stoker.settings import Paths

# A signal does not say whose code was at fault, and stock kernels are much slower.
_SECONDS_REMEMBERED = 24 * 3600
_FAILED = Kernels(reason="stoker's failed on this model")


def remember(paths: Paths, model: Model, engine: Engine, cause: str) -> None:
    failures.record(_path(paths, model, engine), cause)


def recall(paths: Paths, model: Model, engine: Engine) -> str | None:
    if engine.kernels.are_stock:
        return None
    return failures.recall(_path(paths, model, engine), _SECONDS_REMEMBERED)


def as_stock(engine: Engine) -> Engine:
    return replace(engine, kernels=_FAILED)


def warning(cause: str) -> Note:
    text = f"It runs on stock kernels, which are slower, because it failed on stoker's. {cause}"
    return Note("kernels-failed", text, "warning")


def without_kernels(launch: LaunchPlan, cause: str) -> LaunchPlan:
    env = {name: value for name, value in launch.env.items() if name != KERNEL_LIBRARY}
    return replace(launch, env=env, engine=as_stock(launch.engine)).noting(warning(cause))


def _path(paths: Paths, model: Model, engine: Engine) -> Path:
    key: list[object] = [engine.identity, model.identity]
    with contextlib.suppress(OSError):
        key.append(library_of(engine.kernels.name).stat().st_mtime_ns)
    return failures.path_for(paths.cache / "failed-kernels", key)
