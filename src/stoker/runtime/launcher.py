"""Has a model's launch planned against what is loaded now, and starts the engine."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from stoker.engine.log import EngineLog
from stoker.engine.process import EngineProcess
from stoker.facts.engine import Engine
from stoker.facts.launch import LaunchPlan, Wishes
from stoker.facts.memory import RAM
from stoker.facts.reports import Note
from stoker.plan.arguments import render
from stoker.plan.flags import read_flags
from stoker.plan.speculating import choices_of, draft_kinds, spoils, without_speculation
from stoker.runtime import control_tokens, failed_kernels
from stoker.runtime.batch_time import longest_batch
from stoker.runtime.instance import Instance
from stoker.runtime.launch import Launch
from stoker.runtime.order import Order
from stoker.runtime.profiles import plan_as_tuned
from stoker.runtime.recording.recorder import Recorder
from stoker.runtime.traffic import TrafficRecorder
from stoker.runtime.warm.warmth import Warmth
from stoker.runtime.watch.gpu import require_planned_gpu
from stoker.runtime.watch.occupancy import Occupancy
from stoker.runtime.workers import Workers
from stoker.settings import Settings

_METRICS_FLAG = "--metrics"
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
    wishes: Wishes
    warmth: Warmth
    recorder: Recorder = field(default_factory=Recorder)
    occupancy: Occupancy = field(default_factory=Occupancy)
    workers: Workers = field(default_factory=Workers)

    def prepare(self, order: Order, loaded: Sequence[Instance]) -> Launch:
        """Reads files, so it belongs off the event loop."""
        return Launch(order, self._plan(order, _held(loaded)), self.settings.max_loaded_models)

    def shrink(self, launch: Launch) -> Launch:
        """For the one retry after the engine ran out of memory."""
        return replace(launch, planned=self._plan(launch.order, {}, shrink=True))

    def start(self, launch: Launch) -> Instance:
        # A request may have waited, with its plan, since before the kernels failed.
        if cause := failed_kernels.recall(self.settings.paths, launch.model, launch.planned.engine):
            launch = replace(launch, planned=failed_kernels.without_kernels(launch.planned, cause))
        arrangement = self.warmth.arrange(launch, self.wishes.preset)
        launch = arrangement.launch
        plan = launch.planned.plan
        command = [*launch.planned.engine.command, *render(plan.options), *arrangement.arguments]
        if _METRICS_FLAG in read_flags(launch.planned.engine.help) and _METRICS_FLAG not in command:
            command.append(_METRICS_FLAG)
        log = EngineLog(self.settings.paths.logs)
        drafts = draft_kinds(choices_of(launch.planned))
        traffic = TrafficRecorder(self.settings, launch.model, drafts)
        process = EngineProcess(command, plan.env, log, self.settings.hang_timeout)
        self.workers.lend(launch.planned.workers, lambda: not process.has_exited)
        from stoker.runtime.watch.watch import Watch  # Only now, while the engine loads.

        count = partial(self.recorder.count_finding, launch.model)
        watch = Watch(self.settings, launch, log, self.occupancy, count)
        instance = Instance(launch, process, traffic, watch)
        speed = instance.speed
        process.watchdog.longest_batch = lambda: longest_batch(launch.planned, speed.prefill_rate)
        instance.conversations = arrangement.conversations(instance.call_directly)
        control_tokens.read_ahead(launch)
        return instance

    def _plan(self, order: Order, held: Mapping[str, int], shrink: bool = False) -> LaunchPlan:
        wishes = replace(self.wishes, least_context=order.least_context)
        plan = plan_as_tuned(
            order.model,
            wishes,
            self.engine,
            self.settings,
            held=held,
            shrink=shrink,
            workers=self.workers,
        )
        if self.settings.requires_gpu:
            require_planned_gpu(plan)
        return without_speculation(plan, _UNDRAFTED) if spoils(plan, order.probabilities) else plan


def _held(loaded: Sequence[Instance]) -> Mapping[str, int]:
    """What would become free without these. Mapped weights already count as available RAM."""
    held = Counter[str]()
    for instance in loaded:
        devices = instance.launch.planned.devices
        held.update({device.name: device.use.total for device in devices if device.name != RAM})
        held[RAM] += instance.process.private_bytes()
    return held
