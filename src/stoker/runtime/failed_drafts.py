"""Remembers the speculation with which a model did not load, so that it is not tried every time."""

import contextlib
from pathlib import Path

from stoker.facts.launch import LaunchPlan
from stoker.facts.model import Model
from stoker.plan.arguments import render
from stoker.plan.speculating import after_failure, choices_of, drafting_options, is_drafting
from stoker.runtime import failures
from stoker.settings import Paths

# The cause may have been a passing one, such as another program on the GPU.
_SECONDS_REMEMBERED = 7 * 24 * 3600


def remember(paths: Paths, model: Model, failed: LaunchPlan, cause: str) -> None:
    failures.record(_path(paths, model, failed), cause)


def without_known_failures(paths: Paths, model: Model, launch: LaunchPlan) -> LaunchPlan:
    while is_drafting(launch) and (
        cause := failures.recall(_path(paths, model, launch), _SECONDS_REMEMBERED)
    ):
        launch = after_failure(launch, cause)
    return launch


def _path(paths: Paths, model: Model, launch: LaunchPlan) -> Path:
    key: list[object] = [launch.engine.identity, model.identity, render(drafting_options(launch))]
    if draft := choices_of(launch).value("--model-draft"):
        with contextlib.suppress(OSError):
            key.append(Path(draft).stat().st_mtime_ns)
    return failures.path_for(paths.cache / "failed-speculation", key)
