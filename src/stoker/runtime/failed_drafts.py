"""Remembers the speculation with which a model did not load, so that it is not tried every time."""

import contextlib
import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import StokerError
from stoker.facts.launch import LaunchPlan
from stoker.facts.model import Model
from stoker.files import load_record, save_record
from stoker.plan.arguments import render
from stoker.plan.speculating import after_failure, choices_of, drafting_options, is_drafting
from stoker.settings import Paths

_FORMAT = 1
# The cause may have been a passing one, such as another program on the GPU.
_SECONDS_REMEMBERED = 7 * 24 * 3600


@dataclass(frozen=True)
class _Failure:
    cause: str
    at: float


def remember(paths: Paths, model: Model, failed: LaunchPlan, cause: str) -> None:
    with contextlib.suppress(OSError):
        save_record(_path(paths, model, failed), _Failure(cause, time.time()), _FORMAT)


def without_known_failures(paths: Paths, model: Model, launch: LaunchPlan) -> LaunchPlan:
    while is_drafting(launch) and (failure := _recall(path := _path(paths, model, launch))):
        launch = after_failure(launch, f"{failure.cause}\nDelete {path} to try it again.")
    return launch


def _recall(path: Path) -> _Failure | None:
    try:
        failure = load_record(path, _Failure, _FORMAT)
    except (StokerError, OSError):
        return None
    return failure if failure and 0 <= time.time() - failure.at < _SECONDS_REMEMBERED else None


def _path(paths: Paths, model: Model, launch: LaunchPlan) -> Path:
    key: list[object] = [launch.engine.identity, model.identity, render(drafting_options(launch))]
    if draft := choices_of(launch).value("--model-draft"):
        with contextlib.suppress(OSError):
            key.append(Path(draft).stat().st_mtime_ns)
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
    return paths.cache / "failed-speculation" / f"{name}.json"
