"""Records of what a model's launch failed with. They expire, since the cause may pass.

Remembers the speculation with which a model did not load, so that it is not tried every time.

Runs a model on stock kernels after its engine has died with stoker's.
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
from stoker.launch.flags import words_of
from stoker.launch.plan import LaunchPlan
from stoker.launch.render import render
from stoker.launch.speculation import after_failure, draft_kinds, is_about_drafts
from stoker.models.model import Model
from stoker.notes import Note
from stoker.settings import Paths

_FORMAT = 1


@dataclass(frozen=True)
class _Failure:
    cause: str
    at: float


def path_for(folder: Path, key: list[object]) -> Path:
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.json"


def record(path: Path, cause: str) -> None:
    with contextlib.suppress(OSError):
        save_record(path, _Failure(cause, time.time()), _FORMAT)


def recall(path: Path, seconds: float) -> str | None:
    """The cause of a failure within the last `seconds`, and the way to try again."""
    try:
        failure = load_record(path, _Failure, _FORMAT)
    except (StokerError, OSError):
        return None
    if failure is None or not 0 <= time.time() - failure.at < seconds:
        return None
    return f"{failure.cause}\nDelete {path} to try it again."


# The cause may have been a passing one, such as another program on the GPU.
_DRAFT_SECONDS = 7 * 24 * 3600


def remember_drafts(paths: Paths, model: Model, failed: LaunchPlan, cause: str) -> None:
    record(_drafts_path(paths, model, failed), cause)


def without_known_failures(paths: Paths, model: Model, launch: LaunchPlan) -> LaunchPlan:
    while draft_kinds(launch.config) and (
        cause := recall(_drafts_path(paths, model, launch), _DRAFT_SECONDS)
    ):
        launch = after_failure(launch, cause)
    return launch


def _drafts_path(paths: Paths, model: Model, launch: LaunchPlan) -> Path:
    drafting = words_of(option for option, _ in render(launch.config.only(is_about_drafts)))
    key: list[object] = [launch.engine.identity, model.identity, drafting]
    if draft := launch.config.draft_model:
        with contextlib.suppress(OSError):
            key.append(Path(draft).stat().st_mtime_ns)
    return path_for(paths.cache / "failed-speculation", key)


# A signal does not say whose code was at fault, and stock kernels are much slower.
_KERNEL_SECONDS = 24 * 3600
_FAILED = Kernels(reason="stoker's failed on this model")


def remember_kernels(paths: Paths, model: Model, engine: Engine, cause: str) -> None:
    record(_kernels_path(paths, model, engine), cause)


def kernel_failure(paths: Paths, model: Model, engine: Engine) -> str | None:
    if engine.kernels.are_stock:
        return None
    return recall(_kernels_path(paths, model, engine), _KERNEL_SECONDS)


def as_stock(engine: Engine) -> Engine:
    return replace(engine, kernels=_FAILED)


def stock_kernels_note(cause: str) -> Note:
    text = f"It runs on stock kernels, which are slower, because it failed on stoker's. {cause}"
    return Note("kernels-failed", text, "warning")


def without_kernels(launch: LaunchPlan, cause: str) -> LaunchPlan:
    env = {name: value for name, value in launch.env.items() if name != KERNEL_LIBRARY}
    return replace(launch, env=env, engine=as_stock(launch.engine)).noting(
        stock_kernels_note(cause)
    )


def _kernels_path(paths: Paths, model: Model, engine: Engine) -> Path:
    key: list[object] = [engine.identity, model.identity]
    with contextlib.suppress(OSError):
        key.append(library_of(engine.kernels.name).stat().st_mtime_ns)
    return path_for(paths.cache / "failed-kernels", key)
