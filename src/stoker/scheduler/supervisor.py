"""Runs one model's engine, from its launch until its memory is free again."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace

from stoker.engine.info import RAM, Engine
from stoker.engine.kernels import read_report
from stoker.engine.process import FaultError, OutOfMemoryError, StalledError
from stoker.errors import EngineError, StokerError
from stoker.hardware import nvidia
from stoker.launch import failures
from stoker.launch.config import has_drafter
from stoker.launch.plan import LaunchPlan
from stoker.launch.speculation import after_failure
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import PLACEHOLDER_TEMPLATE, Launch
from stoker.scheduler.launcher import Launcher
from stoker.scheduler.state import InstanceUsage
from stoker.telemetry.reports import ModelStatus

log = logging.getLogger("stoker")

_BAD_JINJA = "chat template parsing error"
_DRAFTER_REFUSED = re.compile(r"failed to initialize speculative decoding context.{0,400}")
_RELEASED_SHARE = 0.75
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5


class Supervisor:
    """Loads a launch, retrying with less if it must, and keeps it until `stop` is set."""

    def __init__(self, launch: Launch, launcher: Launcher) -> None:
        self.launch = launch
        self.model = launch.model
        """Of the models that share it, the one that was asked for last."""
        self.instance: Instance | None = None
        """Set once it has loaded."""
        self.is_retired = False
        """It serves those who already wait for it, and no others."""
        self.stop = asyncio.Event()
        self._launcher = launcher
        self._retries = _Retries(launcher)
        self._last_tried: Instance | None = None

    @property
    def takes_requests(self) -> bool:
        return not (self.is_retired or self.stop.is_set())

    async def run(
        self, on_loaded: Callable[[Instance], None], on_crashed: Callable[[], None]
    ) -> StokerError | None:
        """Returns once the engine is gone, with the error if it never loaded."""
        name = self.launch.model.name
        try:
            launch = self.launch
            while True:
                try:
                    await self._attempt(launch, on_loaded, on_crashed)
                    return None
                except EngineError as error:
                    launch = await self._retries.after(launch, error)
        except (StokerError, OSError) as error:
            cause = str(error)
            if self._last_tried and isinstance(error, EngineError):
                cause = await self._last_tried.watch.explain_failure(error)
            return EngineError(f"Cannot load {name}. {cause}")
        except Exception as error:
            log.exception("Loading %s failed", name)
            return EngineError(f"Cannot load {name}: {error!r}. Please report this as a bug.")

    async def _attempt(
        self, launch: Launch, on_loaded: Callable[[Instance], None], on_crashed: Callable[[], None]
    ) -> None:
        instance = self._last_tried = self._launcher.start(launch)

        async def serve() -> None:
            await self._load(instance)
            on_loaded(instance)
            await instance.process.wait_for_exit()
            log.error("%s stopped. %s", launch.model.name, instance.process.describe_exit())
            self._blame_kernels(instance)
            self.stop.set()
            on_crashed()

        serving, stopping = asyncio.create_task(serve()), asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait((serving, stopping), return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            elif self.instance:
                log.info("Unloading %s", launch.model.name)
                if instance.allocator:
                    await instance.allocator.save_all()
        finally:
            if instance.allocator:
                instance.allocator.close()
            serving.cancel()
            stopping.cancel()
            async with gpu_memory_released(instance.cuda_bytes):
                await instance.process.stop()
            await instance.timings.close()
            await instance.watch.close()

    def _blame_kernels(self, dead: Instance) -> None:
        model, engine = dead.launch.model, dead.launch.plan.engine
        if dead.process.has_faulted and not engine.kernels.are_stock:
            log.warning("%s will run on stock kernels from its next load", model.name)
            cause = dead.process.describe_exit()
            failures.remember_kernels(self._launcher.settings.paths, model, engine, cause)

    async def _load(self, instance: Instance) -> None:
        name, began = instance.launch.model.name, time.monotonic()
        log.info("Loading %s (log: %s)", name, instance.process.log.path)
        with self._launcher.occupancy.occupied():
            await instance.wait_until_ready(self._launcher.settings.load_timeout)
        self._retries.accept(instance)
        await instance.watch.accept(instance.placement)
        self.instance = instance
        elapsed, context = time.monotonic() - began, instance.abilities.context
        log.info("Loaded %s in %.1f s, with a context of %d", name, elapsed, context)
        instance.watch.announce()


class _Retries:
    """Chooses what to try after a failed load. Each step gives something up, so they end."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._has_shrunk = False
        self._suspects: list[tuple[LaunchPlan, str]] = []
        self._faulted: tuple[Engine, str] | None = None

    async def after(self, launch: Launch, error: EngineError) -> Launch:
        """Returns the next launch to try, or raises `error` when there is none.

        A crash is retried on stock kernels, an unreadable template with a placeholder, a lack of
        memory with a smaller plan, and anything else with less speculation.
        """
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
            raise error
        log.info("%s did not load. Trying with less speculation", launch.model.name)
        self._suspects.append((launch.plan, str(error)))
        return replace(launch, plan=after_failure(launch.plan, str(error)))

    def accept(self, loaded: Instance) -> None:
        """Remembers the speculation or kernels whose removal made the load succeed.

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
        for plan, cause in self._suspects:
            failures.remember_drafts(paths, launch.model, plan, cause)
        if self._faulted:
            failures.remember_kernels(paths, launch.model, *self._faulted)

    async def _shrunk(self, launch: Launch, error: EngineError) -> Launch | None:
        log.warning("%s ran out of memory. %s", launch.model.name, error)
        self._has_shrunk = True
        try:
            return await asyncio.to_thread(self._launcher.shrink, launch)
        except StokerError:
            return None


def describe_all(
    supervisors: Iterable[tuple[Supervisor, InstanceUsage]], now: float
) -> list[ModelStatus]:
    """Returns the rows of `stoker ps`: what the engines reported, not what was planned.

    A model may have more engines, to embed or to report probabilities. They count in its one row.
    """
    rows: list[ModelStatus] = []
    for supervisor, usage in sorted(supervisors, key=lambda pair: precedence(pair[0])):
        row = _describe(supervisor, usage, now)
        same = [i for i, other in enumerate(rows) if (other.id, other.state) == (row.id, row.state)]
        if same and any(precedence(supervisor)):
            memory = Counter(rows[same[0]].memory) + Counter(row.memory)
            rows[same[0]] = replace(rows[same[0]], memory=dict(memory))
        else:
            rows.append(row)
    return rows


def precedence(supervisor: Supervisor) -> tuple[bool, bool]:
    """Orders a model's engines: its usual one, one without drafts, and one launched to embed."""
    plan = supervisor.launch.plan
    is_extra_embedder = plan.config.embedding and plan.facts.kind == "generation"
    return is_extra_embedder, supervisor.launch.pauses_drafts


def _describe(supervisor: Supervisor, usage: InstanceUsage, now: float) -> ModelStatus:
    model, instance = supervisor.model, supervisor.instance
    status = ModelStatus(
        name=model.name,
        id=model.id,
        state="stopping" if not supervisor.takes_requests else "loaded" if instance else "loading",
        slots_in_use=usage.slots,
        waiting=usage.waiting,
        expires_in=max(usage.expires_at - now, 0) if usage.expires_at < math.inf else None,
    )
    if instance is None:
        return status
    has_no_gpu = not (instance.launch.plan.engine.devices or instance.placement.buffers)
    return replace(
        status,
        memory={RAM: instance.process.resident_bytes()}
        if has_no_gpu
        else instance.placement.buffers,
        weights=instance.placement.weights,
        gpu_layers=instance.placement.gpu_layers,
        layers=instance.placement.layers,
        is_fully_offloaded=_is_fully_offloaded(instance),
        context=instance.abilities.context,
        slots=instance.abilities.slots,
        decode_rate=instance.timings.decode_rate,
        prefill_rate=instance.timings.prefill_rate,
        notes=instance.watch.notes,
    )


def _is_fully_offloaded(instance: Instance) -> bool:
    """The engine counts a layer as offloaded even if its experts stay on the CPU."""
    plan, placement = instance.launch.plan, instance.placement
    config = plan.config
    may_keep_some = (
        config.all_experts_on_cpu
        or config.cpu_experts
        or config.cpu_feed_forward
        or config.tensor_overrides
        or (config.engine_fits != "off" and plan.facts.hparams.get("expert_count"))
    )
    return 0 < placement.layers <= placement.gpu_layers and not may_keep_some


def _free_gpu_bytes() -> int:
    return sum(gpu.free_bytes for gpu in nvidia.query())


@contextlib.asynccontextmanager
async def gpu_memory_released(
    held: int, free_bytes: Callable[[], int] = _free_gpu_bytes
) -> AsyncIterator[None]:
    """Waits, after the block has stopped an engine, for the bytes that it held on NVIDIA GPUs.

    The driver frees them some time after the exit, and a plan made sooner would lack them.
    """
    before = await asyncio.to_thread(free_bytes) if held else 0
    yield
    if not before:
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while await asyncio.to_thread(free_bytes) - before < _RELEASED_SHARE * held:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
