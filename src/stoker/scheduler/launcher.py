"""Plans a model's launch against what is loaded now, and starts its engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from stoker.engine.info import RAM, Engine
from stoker.engine.log import EngineLog, LoggedPlacement
from stoker.engine.process import EngineProcess
from stoker.errors import StokerError
from stoker.kvcache.manager import CacheManager
from stoker.launch import failures
from stoker.launch.config import ModelConfig, draft_kinds
from stoker.launch.gather import plan_as_tuned
from stoker.launch.plan import LaunchPlan
from stoker.launch.speculation import breaks_probabilities, without_speculation
from stoker.launch.survey import Workers
from stoker.notes import Note
from stoker.scheduler import control_tokens
from stoker.scheduler.instance import Instance, Watcher
from stoker.scheduler.launch import Launch, LoadRequest
from stoker.settings import Settings
from stoker.telemetry.requests import Recorder
from stoker.telemetry.timings import Occupancy, TimingStore

CPU_FALLBACK = "cpu-fallback"
_PLANS_REMEMBERED = 64
_UNDRAFTED = Note(
    "speculation-paused",
    "Requests for token probabilities run without speculation, since this engine gives none for "
    "drafted tokens. Other requests keep it if a second engine fits in memory, or else get it back "
    "a minute after the last such request.",
    "warning",
)


WatcherFactory = Callable[
    [Settings, Launch, EngineLog, TimingStore, Callable[[str], None]], Watcher
]
"""The last argument is told the code of each warning that the watcher finds."""


class GpuRequiredError(StokerError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"A GPU is required (--require-gpu, STOKER_REQUIRE_GPU). {cause}")


@dataclass(frozen=True)
class Launcher:
    """Holds what all of a server's launches have in common."""

    settings: Settings
    engine: Engine
    config: ModelConfig
    """What the server asks of every model."""
    cache_manager: CacheManager
    watcher: WatcherFactory
    recorder: Recorder = field(default_factory=Recorder)
    occupancy: Occupancy = field(default_factory=Occupancy)
    workers: Workers = field(default_factory=Workers)

    def prepare(self, request: LoadRequest, loaded: Sequence[Instance]) -> Launch:
        """Plans a launch. It reads files, so it belongs off the event loop."""
        plan = self._plan(request, _held(loaded))
        return Launch(request, plan, self.settings.max_loaded_models, _UNDRAFTED in plan.notes)

    def shrink(self, launch: Launch) -> Launch:
        """Plans a smaller launch, for the one retry after the engine ran out of memory."""
        return replace(launch, plan=self._plan(launch.request, {}, shrink=True))

    def start(self, launch: Launch) -> Instance:
        # A request may have waited, with its plan, since before the kernels failed.
        if cause := failures.kernel_failure(self.settings.paths, launch.model, launch.plan.engine):
            launch = replace(launch, plan=failures.without_kernels(launch.plan, cause))
        cache = self.cache_manager.configure(launch.model, launch.plan)
        launch, model, plan = replace(launch, plan=cache.plan), launch.model, cache.plan
        log = EngineLog(self.settings.paths.logs)
        process = EngineProcess(plan.command, plan.env, log, self.settings.hang_timeout)
        self.workers.lend(plan.workers, lambda: not process.has_exited)
        timings = TimingStore(self.settings, model, draft_kinds(plan.config), self.occupancy)
        on_found = partial(self.recorder.count_finding, model)
        watch = self.watcher(self.settings, launch, log, timings, on_found)
        control_tokens.read_ahead(launch)
        return Instance(launch, process, cache, timings, watch)

    def _plan(
        self, request: LoadRequest, held: Mapping[str, int], shrink: bool = False
    ) -> LaunchPlan:
        plan = plan_as_tuned(
            request.model,
            request.config,
            self.engine,
            self.settings,
            held=held,
            shrink=shrink,
            workers=self.workers,
        )
        if self.settings.requires_gpu:
            require_planned_gpu(plan)
        if breaks_probabilities(plan, request.probabilities):
            return without_speculation(plan, _UNDRAFTED)
        return plan


class PlanCache:
    """The last plan of each recent variant, against which the loaded launches are compared."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._last: dict[Hashable, Launch] = {}
        self._making: dict[Hashable, asyncio.Future[Launch]] = {}

    def last(self, request: LoadRequest) -> Launch | None:
        return self._last.get(_key(request))

    def prepare_now(self, request: LoadRequest) -> Launch:
        return self._remember(self._launcher.prepare(request, ()))

    async def prepare(self, request: LoadRequest, loaded: Sequence[Instance]) -> Launch:
        """Runs `Launcher.prepare` off the event loop, once for all who ask at the same time."""
        key = (_key(request), request.config.request_context, request.config.min_context)
        if key not in self._making:
            loop = asyncio.get_running_loop()
            work = loop.run_in_executor(None, self._launcher.prepare, request, loaded)
            self._making[key] = work
            work.add_done_callback(lambda _: self._making.pop(key))
        return self._remember(await asyncio.shield(self._making[key]))

    def _remember(self, launch: Launch) -> Launch:
        self._last.pop(_key(launch.request), None)
        self._last[_key(launch.request)] = launch
        if len(self._last) > _PLANS_REMEMBERED:
            del self._last[next(iter(self._last))]
        return launch


def planned_gpus(plan: LaunchPlan) -> list[str]:
    return [device.name for device in plan.devices if device.name != RAM and device.use.weights]


def fell_back(plan: LaunchPlan, placement: LoggedPlacement) -> bool:
    """Whether the engine's log shows that a model planned for a GPU is on the CPU."""
    return bool(planned_gpus(plan)) and bool(placement.weights) and not placement.gpu_layers


def require_devices(engine: Engine, config: ModelConfig) -> None:
    if not (engine.devices or config.workers):
        raise GpuRequiredError(_no_devices(engine))


def require_planned_gpu(plan: LaunchPlan) -> None:
    if not planned_gpus(plan):
        causes = (note.text for note in plan.notes if note.code == CPU_FALLBACK)
        raise GpuRequiredError(next(causes, _no_devices(plan.engine)))


def _no_devices(engine: Engine) -> str:
    return f"The engine {engine.name} finds none. `stoker doctor` says why."


def _key(request: LoadRequest) -> Hashable:
    """Only the plan of an automatic context knows how far that can grow."""
    return request.variant, bool(request.config.request_context), request.probabilities


def _held(loaded: Sequence[Instance]) -> Mapping[str, int]:
    """Returns what unloading these would free. Mapped weights already count as available RAM."""
    held = Counter[str]()
    for instance in loaded:
        devices = instance.launch.plan.devices
        held.update({device.name: device.use.total for device in devices if device.name != RAM})
        held[RAM] += instance.process.private_bytes()
    return held
