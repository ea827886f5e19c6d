"""What is tried next when a launch fails to load. Each step gives something up, so they end."""

import asyncio
import logging
import re
from dataclasses import replace

from stoker.engine.info import Engine
from stoker.engine.kernels import read_report
from stoker.engine.process import FaultError, OutOfMemoryError, StalledError
from stoker.errors import EngineError, StokerError
from stoker.launch import failures
from stoker.launch.plan import LaunchPlan
from stoker.launch.speculation import after_failure, has_drafter
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import PLACEHOLDER_TEMPLATE, Launch
from stoker.scheduler.launcher import Launcher

log = logging.getLogger("stoker")

_BAD_JINJA = "chat template parsing error"
_DRAFTER_REFUSED = re.compile(r"failed to initialize speculative decoding context.{0,400}")


class Retries:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._has_shrunk = False
        self._suspects: list[tuple[LaunchPlan, str]] = []
        self._faulted: tuple[Engine, str] | None = None

    async def after(self, launch: Launch, error: EngineError) -> Launch:
        """Raises `error` when nothing is left to try."""
        if isinstance(error, StalledError):
            raise error
        if isinstance(error, FaultError):
            self._faulted = None  # If it dies on stock kernels too, stoker's are not to blame.
            if not launch.plan.engine.kernels.are_stock:
                log.info("%s did not load. Trying with stock kernels", launch.model.name)
                self._faulted = launch.plan.engine, str(error)
                stock = failures.without_kernels(launch.plan, str(error))
                return replace(launch, plan=stock)
        lacks_memory = isinstance(error, OutOfMemoryError)
        if _BAD_JINJA in str(error):
            is_replaced = PLACEHOLDER_TEMPLATE in launch.plan.config.choices
            if launch.model.instructions.template and not is_replaced:
                return launch.without_jinja()
            raise error
        if lacks_memory and not self._has_shrunk and (smaller := await self._shrunk(launch, error)):
            return smaller
        if not (has_drafter(launch.plan.config) if lacks_memory else launch.drafts):
            raise await asyncio.to_thread(_explained, error)
        log.info("%s did not load. Trying with less speculation", launch.model.name)
        self._suspects.append((launch.plan, str(error)))
        return replace(launch, plan=after_failure(launch.plan, str(error)))

    def accept(self, loaded: Instance) -> None:
        """Only a launch that loads without it shows that speculation, or a kernel, was to blame.

        An engine that cannot use a draft model only logs so, holds it in memory, and drafts
        nothing at all. That is raised as a failure, and so are kernels that it did not take.
        """
        launch, said = loaded.launch, loaded.process.log.startup()
        paths = self._launcher.settings.paths
        was_asked = not launch.plan.engine.kernels.are_stock
        if was_asked and (kernels := read_report(said)) and kernels.are_stock:
            raise FaultError(f"The engine did not take them: {kernels.reason}.")
        if has_drafter(launch.plan.config) and (refusal := _DRAFTER_REFUSED.search(said)):
            raise EngineError(f"The engine {refusal[0].strip()}.")
        for planned, cause in self._suspects:
            failures.remember_drafts(paths, launch.model, planned, cause)
        if self._faulted:
            failures.remember_kernels(paths, launch.model, *self._faulted)

    async def _shrunk(self, launch: Launch, error: EngineError) -> Launch | None:
        log.warning("%s ran out of memory. %s", launch.model.name, error)
        self._has_shrunk = True
        try:
            return await asyncio.to_thread(self._launcher.shrink, launch)
        except StokerError:
            return None


def _explained(error: EngineError) -> EngineError:
    from stoker.doctor.live import version_mismatch  # A server starts without the rules.

    cause = version_mismatch(str(error))
    return EngineError(f"{cause}\n{error}") if cause else error
