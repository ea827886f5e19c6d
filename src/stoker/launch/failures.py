"""Remembers the drafts and the kernels with which a model failed, so that launches avoid them.

The records expire, since the cause may pass.
"""

import contextlib
import hashlib
import time
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.engine.environment import KERNEL_LIBRARY
from stoker.engine.info import Engine, Kernels
from stoker.errors import StokerError
from stoker.files import load_record, save_record
from stoker.kernels.libraries import library_of
from stoker.launch.config import draft_kinds
from stoker.launch.flags import words_of
from stoker.launch.plan import LaunchPlan, render
from stoker.launch.speculation import after_failure, is_about_drafts
from stoker.models.model import Model
from stoker.notes import Note
from stoker.settings import Paths

_FORMAT = 1
# The cause may have been a passing one, such as another program on the GPU.
_DRAFT_SECONDS = 7 * 24 * 3600
# A signal does not say whose code was at fault, and stock kernels are much slower.
_KERNEL_SECONDS = 24 * 3600
_FAILED = Kernels(reason="stoker's failed on this model")


@dataclass(frozen=True)
class _Failure:
    cause: str
    at: float


def remember_drafts(paths: Paths, model: Model, failed: LaunchPlan, cause: str) -> None:
    _record(_drafts_path(paths, model, failed), cause)


def without_known_failures(paths: Paths, model: Model, plan: LaunchPlan) -> LaunchPlan:
    while draft_kinds(plan.config) and (
        cause := _recall(_drafts_path(paths, model, plan), _DRAFT_SECONDS)
    ):
        plan = after_failure(plan, cause)
    return plan


def remember_kernels(paths: Paths, model: Model, engine: Engine, cause: str) -> None:
    _record(_kernels_path(paths, model, engine), cause)


def kernel_failure(paths: Paths, model: Model, engine: Engine) -> str | None:
    if engine.kernels.are_stock:
        return None
    return _recall(_kernels_path(paths, model, engine), _KERNEL_SECONDS)


def as_stock(engine: Engine) -> Engine:
    return replace(engine, kernels=_FAILED)


def stock_kernels_note(cause: str) -> Note:
    text = f"It runs on stock kernels, which are slower, because it failed on stoker's. {cause}"
    return Note("kernels-failed", text, "warning")


def without_kernels(plan: LaunchPlan, cause: str) -> LaunchPlan:
    env = {name: value for name, value in plan.env.items() if name != KERNEL_LIBRARY}
    return replace(plan, env=env, engine=as_stock(plan.engine)).noting(stock_kernels_note(cause))


def _drafts_path(paths: Paths, model: Model, plan: LaunchPlan) -> Path:
    drafting = words_of(option for option, _ in render(plan.config.only(is_about_drafts)))
    key: list[object] = [plan.engine.identity, model.identity, drafting]
    if draft := plan.config.draft_model:
        with contextlib.suppress(OSError):
            key.append(Path(draft).stat().st_mtime_ns)
    return _path_for(paths.cache / "failed-speculation", key)


def _kernels_path(paths: Paths, model: Model, engine: Engine) -> Path:
    key: list[object] = [engine.identity, model.identity]
    with contextlib.suppress(OSError):
        key.append(library_of(engine.kernels.name).stat().st_mtime_ns)
    return _path_for(paths.cache / "failed-kernels", key)


def _path_for(folder: Path, key: list[object]) -> Path:
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.json"


def _record(path: Path, cause: str) -> None:
    with contextlib.suppress(OSError):
        save_record(path, _Failure(cause, time.time()), _FORMAT)


def _recall(path: Path, seconds: float) -> str | None:
    """Returns the cause of a failure within the last `seconds`, and the way to try again."""
    try:
        failure = load_record(path, _Failure, _FORMAT)
    except (StokerError, OSError):
        return None
    if failure is None or not 0 <= time.time() - failure.at < seconds:
        return None
    return f"{failure.cause}\nDelete {path} to try it again."
