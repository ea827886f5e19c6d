"""Remembers the speculation with which a model did not load, so that it is not tried every time."""

import contextlib
from pathlib import Path

from stoker.facts.model import Model
from stoker.launch.flags import words_of
from stoker.launch.plan import LaunchPlan
from stoker.launch.render import render
from stoker.launch.speculation import after_failure, draft_kinds, is_about_drafts
from stoker.runtime import failures
from stoker.settings import Paths

# The cause may have been a passing one, such as another program on the GPU.
_SECONDS_REMEMBERED = 7 * 24 * 3600


def remember(paths: Paths, model: Model, failed: LaunchPlan, cause: str) -> None:
    failures.record(_path(paths, model, failed), cause)


def without_known_failures(paths: Paths, model: Model, launch: LaunchPlan) -> LaunchPlan:
    while draft_kinds(launch.config) and (
        cause := failures.recall(_path(paths, model, launch), _SECONDS_REMEMBERED)
    ):
        launch = after_failure(launch, cause)
    return launch


def _path(paths: Paths, model: Model, launch: LaunchPlan) -> Path:
    drafting = words_of(option for option, _ in render(launch.config.only(is_about_drafts)))
    key: list[object] = [launch.engine.identity, model.identity, drafting]
    if draft := launch.config.draft_model:
        with contextlib.suppress(OSError):
            key.append(Path(draft).stat().st_mtime_ns)
    return failures.path_for(paths.cache / "failed-speculation", key)
