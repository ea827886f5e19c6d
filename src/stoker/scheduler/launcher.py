"""Has a model's launch planned against what is loaded now, and starts the engine.

Whether a model got the GPU, and the refusal of one that did not when a GPU is required.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from stoker.engine.info import RAM, Engine
from stoker.engine.log import EngineLog, Placement
from stoker.engine.process import EngineProcess
from stoker.errors import StokerError
from stoker.kvcache.manager import CacheManager
from stoker.launch import failures
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchPlan
from stoker.launch.profiles import plan_as_tuned
from stoker.launch.speculation import breaks_probabilities, draft_kinds, without_speculation
from stoker.launch.workers import Workers
from stoker.notes import Note
from stoker.scheduler import control_tokens
from stoker.scheduler.instance import Instance, longest_batch
from stoker.scheduler.launch import Launch, LoadRequest
from stoker.settings import Settings
from stoker.telemetry.recorder import Recorder
from stoker.telemetry.timings import Occupancy, TrafficRecorder

CPU_FALLBACK = "cpu-fallback"


class GpuRequiredError(StokerError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"A GPU is required (--require-gpu, STOKER_REQUIRE_GPU). {cause}")


def planned_gpus(planned: LaunchPlan) -> list[str]:
    return [device.name for device in planned.devices if device.name != RAM and device.use.weights]


def fell_back(planned: LaunchPlan, placement: Placement) -> bool:
    """Only where the engine's log says where the weights went."""
    return bool(planned_gpus(planned)) and bool(placement.weights) and not placement.gpu_layers


def require_devices(engine: Engine, config: ModelConfig) -> None:
    if not (engine.devices or config.workers):
        raise GpuRequiredError(_no_devices(engine))


def require_planned_gpu(planned: LaunchPlan) -> None:
    if not planned_gpus(planned):
        causes = (note.text for note in planned.notes if note.code == CPU_FALLBACK)
        raise GpuRequiredError(next(causes, _no_devices(planned.engine)))


def _no_devices(engine: Engine) -> str:
    return f"The engine {engine.name} finds none. `stoker doctor` says why."


_PLANS_REMEMBERED = 64
_UNDRAFTED = Note(
    "speculation-paused",
    "Speculation is off until the model is next loaded: a request asked for token probabilities, "
    "which this engine does not give for drafted tokens.",
    "warning",
)


@dataclass(frozen=True)
class Launcher:
    settings: Settings
    engine: Engine
    config: ModelConfig
    """What the server asks of every model."""
    cache_manager: CacheManager
    recorder: Recorder = field(default_factory=Recorder)
    occupancy: Occupancy = field(default_factory=Occupancy)
    workers: Workers = field(default_factory=Workers)

    def prepare(self, request: LoadRequest, loaded: Sequence[Instance]) -> Launch:
        """Reads files, so it belongs off the event loop."""
        return Launch(request, self._plan(request, _held(loaded)), self.settings.max_loaded_models)

    def shrink(self, launch: Launch) -> Launch:
        """For the one retry after the engine ran out of memory."""
        return replace(launch, plan=self._plan(launch.request, {}, shrink=True))

    def start(self, launch: Launch) -> Instance:
        # A request may have waited, with its plan, since before the kernels failed.
        if cause := failures.kernel_failure(self.settings.paths, launch.model, launch.plan.engine):
            launch = replace(launch, plan=failures.without_kernels(launch.plan, cause))
        arrangement = self.cache_manager.arrange(launch)
        launch, plan = arrangement.launch, arrangement.launch.plan
        log = EngineLog(self.settings.paths.logs)
        drafts = draft_kinds(launch.plan.config)
        traffic = TrafficRecorder(self.settings, launch.model, drafts)
        process = EngineProcess(plan.command, plan.env, log, self.settings.hang_timeout)
        self.workers.lend(launch.plan.workers, lambda: not process.has_exited)
        from stoker.doctor.watch import Watch  # Only now, while the engine loads.

        count = partial(self.recorder.count_finding, launch.model)
        watch = Watch(self.settings, launch, log, self.occupancy, count)
        instance = Instance(launch, process, traffic, watch)
        speed = instance.speed
        process.watchdog.longest_batch = lambda: longest_batch(launch.plan, speed.prefill_rate)
        instance.conversations = arrangement.conversations(instance.client.call)
        control_tokens.read_ahead(launch)
        return instance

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

    def make_now(self, request: LoadRequest) -> Launch:
        return self._remember(self._launcher.prepare(request, ()))

    async def make(self, request: LoadRequest, loaded: Sequence[Instance]) -> Launch:
        """Plans off the event loop, and once for all who ask at the same time."""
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


def _key(request: LoadRequest) -> Hashable:
    """Only the plan of an automatic context knows how far that can grow."""
    return request.variant, bool(request.config.request_context), request.probabilities


def _held(loaded: Sequence[Instance]) -> Mapping[str, int]:
    """What would become free without these. Mapped weights already count as available RAM."""
    held = Counter[str]()
    for instance in loaded:
        devices = instance.launch.plan.devices
        held.update({device.name: device.use.total for device in devices if device.name != RAM})
        held[RAM] += instance.process.private_bytes()
    return held
