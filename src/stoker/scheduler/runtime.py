"""Drives the scheduler: turns its effects into processes and futures, and back into events."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from stoker.errors import InputError
from stoker.kvcache import callers
from stoker.kvcache.callers import Caller, label_of
from stoker.kvcache.snapshots import forget_conversation
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchPlan
from stoker.launch.sources import from_request
from stoker.models.model import Model
from stoker.scheduler.catalog import plain_name
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import Launch, LoadOptions, LoadRequest, Window
from stoker.scheduler.launcher import Launcher, PlanCache
from stoker.scheduler.lease import Lease
from stoker.scheduler.state import Demand, Effect, Grant, Load, Refuse, Scheduler, Stop
from stoker.scheduler.supervisor import Resident, describe_all, is_second
from stoker.telemetry.reports import ModelStatus
from stoker.telemetry.requests import RequestRecord, current_request

_UPKEEP_SECONDS = 1
_NO_OPTIONS = LoadOptions()


@dataclass(frozen=True)
class _Caller:
    launch: Launch
    answer: asyncio.Future[Instance]


class Runtime:
    def __init__(
        self, launcher: Launcher, *, is_pinned: bool = False, is_locked: bool = False
    ) -> None:
        """A pinned runtime's models never expire. A locked one lets requests choose only a size."""
        self._is_pinned, self._is_locked = is_pinned, is_locked
        self._launcher = launcher
        self.recorder = launcher.recorder
        self.config = launcher.config
        self._settings = launcher.settings
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(self._settings.max_queue)
        self._tickets = itertools.count(1)
        self._callers: dict[int, _Caller] = {}
        self._residents: dict[int, Resident] = {}
        self._lives: dict[int, asyncio.Task[None]] = {}
        self._plans = PlanCache(launcher)
        self._last_request: tuple[Model, LoadOptions, LoadRequest] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._upkeep: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def acquire(
        self,
        model: Model,
        options: LoadOptions = _NO_OPTIONS,
        *,
        caller: Caller,
        record: RequestRecord,
        slots: int = 1,
    ) -> AsyncIterator[Lease]:
        """Yields a lease on the model, which is not unloaded before the block ends."""
        with contextlib.closing(Lease(self, model, options, caller, record)) as lease:
            await lease.queue(slots, options.min_context)
            yield lease

    @contextlib.asynccontextmanager
    async def lease(
        self, model: Model, slots: int = 1, options: LoadOptions = _NO_OPTIONS
    ) -> AsyncIterator[Instance]:
        async with self.acquire(
            model, options, caller=callers.caller.get(), record=current_request(), slots=slots
        ) as lease:
            yield lease.instance

    async def launch_for(
        self, model: Model, options: LoadOptions, caller: Caller, slots: int
    ) -> Launch:
        if slots and self._launcher.cache_manager.meets_second_owner(caller.owner):
            # Engines that were launched for one owner have a prompt cache that serves anybody.
            for number in list(self._residents):
                self._retire(number)
        return await self._prepare(self._load_request(model, options))

    def using(self, instance: Instance, model: Model) -> AbstractContextManager[None]:
        for resident in self._residents.values():
            if resident.instance is instance:
                resident.model = model
        if instance.conversations and instance.conversations.transfers:
            instance.conversations.transfers.model = model
        return self._launcher.occupancy.occupied()

    def config_of(self, model: Model, options: LoadOptions = _NO_OPTIONS) -> ModelConfig:
        """Returns the resolved config for a request."""
        return self._load_request(model, options).config

    def overruled(self, model: Model, options: LoadOptions) -> list[str]:
        """Names the request's launch options that have no effect, since the server's win."""
        config = self.config_of(model, options)
        asked = {
            name: from_request({name: value}).choices for name, value in options.options.items()
        }
        names = [
            name
            for name, choices in asked.items()
            if name != "num_ctx" and any(config.get(c.setting) != c.value for c in choices)
        ]
        return [*names, "shift"] if options.shifts and not config.context_shift else names

    def window(self, model: Model, options: LoadOptions, instance: Instance) -> Window:
        """For a request that holds a lease on `instance`."""
        wanted = self._load_request(model, options)
        planned = (self._plans.last(wanted) or instance.launch).plan
        return wanted.window(planned, instance.abilities.context)

    async def preload(self, model: Model) -> None:
        """Returns as soon as the engine's process exists."""
        with self.ticket(self._plans.make_now(self._load_request(model, _NO_OPTIONS)), 0, None):
            await asyncio.sleep(0)

    async def plan(self, model: Model) -> LaunchPlan:
        """The one that the model was started with, or else would be now. Loads nothing."""
        if resident := self._resident(model):
            return (resident.instance or resident).launch.plan
        loaded = [r.instance for r in self._residents.values() if r.instance]
        launch = await self._plans.make(self._load_request(model, _NO_OPTIONS), loaded)
        return self._launcher.cache_manager.arrange(launch, is_dry_run=True).launch.plan

    def running(self, model: Model) -> Instance | None:
        """For a look at its state, which must not keep it loaded."""
        resident = self._resident(model)
        return resident.instance if resident else None

    def instances(self) -> dict[str, Instance]:
        """As `running`, by listed name. Of a model's two engines, the one that generates."""
        serving = sorted(self._residents.values(), key=is_second, reverse=True)
        return {
            r.launch.model.listed_name: r.instance
            for r in serving
            if r.instance and r.takes_requests
        }

    def state(self, model: Model) -> str:
        if resident := self._resident(model):
            return "loaded" if resident.instance else "loading"
        return "unloaded"

    def statuses(self) -> list[ModelStatus]:
        now, usage = self._loop.time(), self._scheduler.usage
        return describe_all([(r, usage(n)) for n, r in self._residents.items()], now)

    def loaded_as(self, name: str) -> list[Model]:
        """The models that `statuses` shows under a name, whatever that name stands for now."""
        models = (resident.model for resident in self._residents.values())
        return [model for model in models if plain_name(model.name) == plain_name(name)]

    async def unload(self, *identities: str) -> None:
        """Returns once the requests that are running have ended and the memory is free."""
        numbers = [n for n, r in self._residents.items() if r.launch.model.identity in identities]
        for number in numbers:
            self._retire(number)
        if numbers:
            await asyncio.wait([self._lives[number] for number in numbers])
            await self._launcher.cache_manager.vault.settle()

    async def forget(self, conversation: str, owner: str) -> int:
        """Returns how many snapshots of the owner's conversation were deleted."""
        for resident in self._residents.values():
            if resident.instance and resident.instance.conversations:
                resident.instance.conversations.forget(owner, label_of(conversation))
        paths = self._settings.paths
        deleted = await asyncio.to_thread(forget_conversation, paths, conversation, owner)
        await self._launcher.cache_manager.vault.settle()
        return deleted

    async def close(self, drain_seconds: float) -> None:
        """Refuses new work, lets running requests finish for a while, and stops every engine."""
        self._apply(self._scheduler.close())
        deadline = self._loop.time() + drain_seconds
        while self._callers and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._apply(self._scheduler.stop_all())
        await asyncio.gather(*self._lives.values())
        await self._launcher.cache_manager.vault.settle()

    @contextlib.contextmanager
    def ticket(
        self, launch: Launch, slots: int, keep_alive: float | None
    ) -> Iterator[asyncio.Future[Instance]]:
        ticket = next(self._tickets)
        caller = self._callers[ticket] = _Caller(launch, self._loop.create_future())
        seconds = self._usual_stay(launch) if keep_alive is None else keep_alive
        demand = Demand(
            launch.key,
            launch.needs,
            launch.capacity,
            math.inf if self._is_pinned else seconds,
            slots,
            sets_keep_alive=keep_alive is not None,
        )
        try:
            self._apply(self._scheduler.request(ticket, demand, self._loop.time()))
            yield caller.answer
        finally:
            # Also marks a refusal that nobody awaited as seen.
            caller.answer.cancel()
            del self._callers[ticket]
            self._apply(self._scheduler.leave(ticket, self._loop.time()))
            if self._upkeep is None:
                self._upkeep = self._loop.call_later(_UPKEEP_SECONDS, self._keep_up)

    def _usual_stay(self, launch: Launch) -> float:
        """A model that was told to stay still does when it is reloaded for a larger context."""
        stays = [
            self._scheduler.keep_alive(number)
            for number, resident in self._residents.items()
            if resident.is_retired
            and resident.launch.request.variant == launch.request.variant
            and resident.launch.plan.context < launch.plan.context
        ]
        return max([self._settings.keep_alive, *stays])

    def _load_request(self, model: Model, options: LoadOptions) -> LoadRequest:
        # One request asks several times on its way to the first token.
        if self._last_request is None or self._last_request[:2] != (model, options):
            request = LoadRequest.of(model, self._allowed(options), self.config)
            self._last_request = model, options, request
        return self._last_request[2]

    def _allowed(self, options: LoadOptions) -> LoadOptions:
        if not self._is_locked:
            return options
        context = {name: value for name, value in options.options.items() if name == "num_ctx"}
        return replace(options, options=context, shifts=False)

    def _resident(self, model: Model) -> Resident | None:
        try:
            wanted = self._load_request(model, _NO_OPTIONS)
        except InputError:  # A launch would report it. A listing must not fail.
            return None
        serving = self._serving(wanted)
        for resident in self._residents.values():
            launch = resident.launch
            if resident.takes_requests and (
                launch is serving or launch.request.base == wanted.base
            ):
                return resident
        return None

    def _serving(self, wanted: LoadRequest) -> Launch | None:
        """A launch that is loaded or waited for, and that is known to serve the request."""
        if (planned := self._plans.last(wanted)) is None:
            return None
        loaded = (r.launch for r in self._residents.values() if r.takes_requests)
        leaving = {r.launch.key for r in self._residents.values() if r.is_retired}
        waiting = (caller.launch for caller in self._callers.values() if not caller.answer.done())
        awaited = (launch for launch in waiting if launch.key not in leaving)
        context = wanted.needs_context(planned.plan)
        candidates = itertools.chain(loaded, awaited)
        return next((each for each in candidates if each.can_stand_in_for(planned, context)), None)

    async def _prepare(self, wanted: LoadRequest) -> Launch:
        """Returns a launch that serves already, or else a new one, for which others make way."""
        if serving := self._serving(wanted):
            return serving
        loaded = [r.instance for r in self._residents.values() if r.instance]
        launch = await self._plans.make(wanted, loaded)
        if serving := self._serving(wanted):
            return serving
        model = launch.model
        outdated = [old for old in self.loaded_as(model.name) if old.identity != model.identity]
        for number, resident in list(self._residents.items()):
            if launch.replaces(resident.launch) or resident.model in outdated:
                self._retire(number)
        return launch

    def _retire(self, number: int) -> None:
        if not self._residents[number].is_retired:
            self._residents[number].is_retired = True
            self._apply(self._scheduler.retire(number, self._loop.time()))

    def _apply(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Load(number, ticket):
                    self._residents[number] = Resident(self._callers[ticket].launch, self._launcher)
                    self._lives[number] = self._loop.create_task(self._live(number))
                case Stop(number, is_eviction):
                    self.recorder.of(self._residents[number].launch.model).evictions += is_eviction
                    self._residents[number].stop.set()
                # A cancelled caller's future is done; it gives the lease back as it leaves.
                case Grant(ticket, number) if not self._callers[ticket].answer.done():
                    instance = self._residents[number].instance
                    assert instance is not None
                    self._callers[ticket].answer.set_result(instance)
                case Refuse(ticket, error) if not self._callers[ticket].answer.done():
                    self._callers[ticket].answer.set_exception(error)
        self._arm_timer()

    def _keep_up(self) -> None:
        """Soon after requests, never on an idle server: engines' memory grows with use."""
        self._upkeep = None
        for number, resident in list(self._residents.items()):
            if (instance := resident.instance) and len(self._residents) > 1:
                needs = resident.launch.needs_when_holding(instance.process.resident_bytes())
                self._apply(self._scheduler.measured(number, needs, self._loop.time()))

    def _arm_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self._scheduler.next_expiry) < math.inf:
            self._timer = self._loop.call_at(
                due, lambda: self._apply(self._scheduler.tick(max(due, self._loop.time())))
            )

    async def _live(self, number: int) -> None:
        """Every way out reaches `ended`, which answers the waiters."""
        scheduler, now, resident = self._scheduler, self._loop.time, self._residents[number]
        began, model, failure = now(), resident.launch.model, None

        def on_loaded(instance: Instance) -> None:
            self.recorder.of(model).load_seconds.add(now() - began)
            self._apply(scheduler.loaded(number, instance.abilities.slots, now()))

        def on_crashed() -> None:
            self.recorder.of(model).crashes += 1
            self._apply(scheduler.crashed(number, now()))

        try:
            failure = await resident.live(on_loaded, on_crashed)
        finally:
            self.recorder.of(model).failed_loads += failure is not None
            self.recorder.of(model).unloads += resident.instance is not None
            del self._residents[number], self._lives[number]
            self._apply(scheduler.ended(number, failure, now()))
