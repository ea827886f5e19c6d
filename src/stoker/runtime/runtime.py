"""Drives the scheduler: turns its effects into processes and futures, and back into events."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass

from stoker.errors import EngineError, StokerError
from stoker.facts.model import Model
from stoker.runtime.instance import Instance, Launch
from stoker.runtime.launcher import Launcher
from stoker.runtime.scheduler import Demand, Effect, Grant, Load, Refuse, Scheduler, Stop

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class _Caller:
    launch: Launch
    answer: asyncio.Future[Instance]


@dataclass
class _Resident:
    launch: Launch
    task: asyncio.Task[None]
    stop: asyncio.Event
    instance: Instance | None = None
    """Set while it can take requests."""


class Runtime:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._settings = launcher.settings
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(self._settings.max_queue)
        self._tickets = itertools.count(1)
        self._callers: dict[int, _Caller] = {}
        self._residents: dict[int, _Resident] = {}
        self._preparing: dict[str, asyncio.Future[Launch]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def lease(self, model: Model, slots: int = 1) -> AsyncIterator[Instance]:
        """An instance of the model, which is not unloaded before the block ends."""
        with self._ticket(await self._prepare(model), slots) as answer:
            instance = await answer
            yield instance
            instance.process.log.trim()

    async def preload(self, model: Model) -> None:
        """Returns as soon as the engine's process exists."""
        with self._ticket(self._launcher.prepare(model), slots=0):
            await asyncio.sleep(0)

    def running(self, model: Model) -> Instance | None:
        """For a look at its state, which must not keep it loaded."""
        resident = self._resident(model)
        return resident.instance if resident else None

    def status(self, model: Model) -> str:
        resident = self._resident(model)
        if resident is None:
            return "unloaded"
        return "loaded" if resident.instance else "loading"

    async def close(self, drain_seconds: float) -> None:
        """Refuses new work, lets running requests finish for a while, and stops every engine."""
        self._apply(self._scheduler.close())
        deadline = self._loop.time() + drain_seconds
        while self._callers and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._apply(self._scheduler.stop_all())
        await asyncio.gather(*(resident.task for resident in self._residents.values()))

    @contextlib.contextmanager
    def _ticket(self, launch: Launch, slots: int) -> Iterator[asyncio.Future[Instance]]:
        ticket = next(self._tickets)
        caller = self._callers[ticket] = _Caller(launch, self._loop.create_future())
        key, keep_alive = launch.model.identity, self._settings.keep_alive
        demand = Demand(key, launch.needs, launch.capacity, keep_alive, slots)
        try:
            self._apply(self._scheduler.request(ticket, demand, self._loop.time()))
            yield caller.answer
        finally:
            # Also marks a refusal that nobody awaited as seen.
            caller.answer.cancel()
            del self._callers[ticket]
            self._apply(self._scheduler.leave(ticket, self._loop.time()))

    def _resident(self, model: Model) -> _Resident | None:
        live = (resident for resident in self._residents.values() if not resident.stop.is_set())
        return next((r for r in live if r.launch.model.identity == model.identity), None)

    async def _prepare(self, model: Model) -> Launch:
        if resident := self._resident(model):
            return resident.launch
        key = model.identity
        if key not in self._preparing:
            self._preparing[key] = self._loop.run_in_executor(None, self._launcher.prepare, model)
            self._preparing[key].add_done_callback(lambda _: self._preparing.pop(key))
        return await asyncio.shield(self._preparing[key])

    def _apply(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Load(number, ticket):
                    task = self._loop.create_task(self._live(number))
                    launch = self._callers[ticket].launch
                    self._residents[number] = _Resident(launch, task, asyncio.Event())
                case Stop(number):
                    self._residents[number].stop.set()
                # A cancelled caller's future is done; it gives the lease back as it leaves.
                case Grant(ticket, number) if not self._callers[ticket].answer.done():
                    instance = self._residents[number].instance
                    assert instance is not None
                    self._callers[ticket].answer.set_result(instance)
                case Refuse(ticket, error) if not self._callers[ticket].answer.done():
                    self._callers[ticket].answer.set_exception(error)
        self._arm_timer()

    def _arm_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self._scheduler.next_expiry) < math.inf:
            self._timer = self._loop.call_at(
                due, lambda: self._apply(self._scheduler.tick(max(due, self._loop.time())))
            )

    async def _live(self, number: int) -> None:
        """An instance's whole life. Every way out reaches `ended`, which answers its waiters."""
        resident = self._residents[number]
        name = resident.launch.model.name
        failure = None
        try:
            await self._run(number, resident)
        except (StokerError, OSError) as error:
            failure = EngineError(f"Cannot load {name}. {error}")
        except Exception as error:
            log.exception("Loading %s failed", name)
            failure = EngineError(f"Cannot load {name}: {error!r}. Please report this as a bug.")
        finally:
            del self._residents[number]
            self._apply(self._scheduler.ended(number, failure, self._loop.time()))

    async def _run(self, number: int, resident: _Resident) -> None:
        instance = self._launcher.start(resident.launch)
        serving = self._loop.create_task(self._serve(number, resident, instance))
        stopping = self._loop.create_task(resident.stop.wait())
        try:
            await asyncio.wait((serving, stopping), return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            elif resident.instance:
                log.info("Unloading %s", resident.launch.model.name)
        finally:
            serving.cancel()
            stopping.cancel()
            await instance.process.stop()

    async def _serve(self, number: int, resident: _Resident, instance: Instance) -> None:
        name, began = resident.launch.model.name, self._loop.time()
        log.info("Loading %s (log: %s)", name, instance.process.log.path)
        for note in resident.launch.plan.notes:
            log.log(logging.WARNING if note.severity == "warning" else logging.INFO, note.text)
        await instance.wait_until_ready(self._settings.load_timeout)
        now, abilities = self._loop.time(), instance.abilities
        resident.instance = instance
        self._apply(self._scheduler.loaded(number, abilities.slots, now))
        log.info("Loaded %s in %.1f s, with a context of %d", name, now - began, abilities.context)
        await instance.process.wait_for_exit()
        log.error("%s stopped. %s", name, instance.process.describe_exit())
        resident.stop.set()
        self._apply(self._scheduler.crashed(number, self._loop.time()))
