"""Drives the scheduler: turns its effects into engines and leases, and those back into events."""

import asyncio
import contextlib
import itertools
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from stoker.errors import InputError, StokerError
from stoker.kvcache.callers import Caller, label_of
from stoker.kvcache.snapshots import forget_conversation
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchPlan
from stoker.models.model import Model
from stoker.models.names import plain_name
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import Launch, LoadOptions, LoadRequest, ScalesKey, Window
from stoker.scheduler.launcher import Launcher, PlanCache
from stoker.scheduler.lease import Lease
from stoker.scheduler.state import Demand, Effect, Grant, Load, Refuse, Scheduler, Stop
from stoker.scheduler.supervisor import Supervisor, describe_all, precedence
from stoker.telemetry.reports import ModelStatus
from stoker.telemetry.requests import RequestRecord

_REMEASURE_SECONDS = 1
_RESOLVED_KEPT = 16
_PAUSE_SECONDS = 60
_TWIN_SECONDS = 300
_NO_OPTIONS = LoadOptions()


@dataclass(frozen=True)
class _Ticket:
    launch: Launch
    answer: asyncio.Future[Instance]


class Runtime:
    """A server's models. Requests call `acquire`; the rest is for listing and managing them."""

    def __init__(
        self, launcher: Launcher, *, is_pinned: bool = False, is_locked: bool = False
    ) -> None:
        """A pinned runtime's models never expire. A locked one lets requests choose only a size."""
        self._is_pinned, self._is_locked = is_pinned, is_locked
        self._launcher = launcher
        self.recorder = launcher.recorder
        self.config = launcher.config
        self.engine = launcher.engine
        self._settings = launcher.settings
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(self._settings.max_queue)
        self._numbers = itertools.count(1)
        self._tickets: dict[int, _Ticket] = {}
        self._supervisors: dict[int, Supervisor] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._plan_cache = PlanCache(launcher)
        self._resolved = deque[tuple[Model, LoadOptions, LoadRequest]](maxlen=_RESOLVED_KEPT)
        self._paused_until: dict[str, float] = {}
        """By a model's identity: until when more requests for probabilities are expected."""
        self.scales: dict[ScalesKey, object] = {}
        """The adapters' scales that were set. They hold until the model is unloaded on request."""
        self.on_change: Callable[[Model, StokerError | None], None] = lambda *_: None
        """Is called when a model's engine starts, is ready or ends, with a failed load's error."""
        self._timer: asyncio.TimerHandle | None = None
        self._remeasuring: asyncio.TimerHandle | None = None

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
        lease = Lease(self, model, options, caller, record)
        if pauses_drafts := options.probabilities != "none":
            self._paused_until[model.identity] = math.inf
        try:
            await lease.queue(slots)
            yield lease
        finally:
            lease.close()
            if pauses_drafts:
                pause = min(self._settings.keep_alive, _PAUSE_SECONDS)
                self._paused_until[model.identity] = self._loop.time() + pause

    def request_for(self, model: Model, options: LoadOptions = _NO_OPTIONS) -> LoadRequest:
        """Returns the model with its resolved config. The latest few are remembered."""
        for known_model, known_options, request in self._resolved:
            if known_options == options and known_model == model:
                return request
        request = LoadRequest.of(model, self._allowed(options), self.config)
        self._resolved.appendleft((model, options, request))
        return request

    def config_of(self, model: Model) -> ModelConfig:
        return self.request_for(model).config

    def window(self, wanted: LoadRequest, instance: Instance) -> Window:
        """Returns the context that a request has on `instance`."""
        own = (self._plan_cache.last(wanted) or instance.launch).plan
        return wanted.window(own, instance.abilities.context)

    @property
    def is_idle(self) -> bool:
        return not self._tickets

    async def preload(self, model: Model, options: LoadOptions = _NO_OPTIONS) -> None:
        """Starts a load, and returns as soon as the engine's process exists."""
        launch = self._plan_cache.prepare_now(self.request_for(model, options))
        with self.ticket(launch, 0, None):
            await asyncio.sleep(0)

    async def plan(self, model: Model) -> LaunchPlan:
        """Returns the plan that the model was started with, or would be now. Loads nothing."""
        if supervisor := self._supervisor_of(model):
            return (supervisor.instance or supervisor).launch.plan
        loaded = [s.instance for s in self._supervisors.values() if s.instance]
        launch = await self._plan_cache.prepare(self.request_for(model), loaded)
        return self._launcher.cache_manager.configure(model, launch.plan, is_dry_run=True).plan

    def running(self, model: Model) -> Instance | None:
        """Returns the model's instance, if it is loaded, without keeping it so."""
        supervisor = self._supervisor_of(model)
        return supervisor.instance if supervisor else None

    def instances(self) -> dict[str, Instance]:
        """Returns the instances by listed name; of a model's several, the usual one."""
        ordered = sorted(self._supervisors.values(), key=precedence, reverse=True)
        return {
            s.launch.model.listed_name: s.instance
            for s in ordered
            if s.instance and s.takes_requests
        }

    def state(self, model: Model) -> str:
        if supervisor := self._supervisor_of(model):
            return "loaded" if supervisor.instance else "loading"
        return "unloaded"

    def statuses(self) -> list[ModelStatus]:
        now, usage = self._loop.time(), self._scheduler.usage
        return describe_all([(s, usage(n)) for n, s in self._supervisors.items()], now)

    def loaded_as(self, name: str) -> list[Model]:
        """Returns the models that `statuses` shows under a name, whatever it names now."""
        models = (supervisor.model for supervisor in self._supervisors.values())
        return [model for model in models if plain_name(model.name) == plain_name(name)]

    async def unload(self, *models: Model) -> None:
        """Returns once the requests that are running have ended and the memory is free.

        An engine that runs the same files for another section of --models-preset stays.
        """
        wanted = {(model.identity, model.section) for model in models}
        self.scales = {key: each for key, each in self.scales.items() if key[:2] not in wanted}
        serving = list(map(self._supervisor_of, models))
        numbers = [
            number
            for number, s in self._supervisors.items()
            if s in serving or (s.launch.model.identity, s.launch.model.section) in wanted
        ]
        for number in numbers:
            self._retire(number)
        if numbers:
            await asyncio.wait([self._tasks[number] for number in numbers])
            await self._launcher.cache_manager.store.settle()

    async def forget(self, conversation: str, owner: str) -> int:
        """Returns how many snapshots of the owner's conversation were deleted."""
        for supervisor in self._supervisors.values():
            if supervisor.instance and supervisor.instance.allocator:
                supervisor.instance.allocator.forget(owner, label_of(conversation))
        paths = self._settings.paths
        deleted = await asyncio.to_thread(forget_conversation, paths, conversation, owner)
        await self._launcher.cache_manager.store.settle()
        return deleted

    async def close(self, drain_seconds: float) -> None:
        """Refuses new work, lets running requests finish for a while, and stops every engine."""
        self._apply(self._scheduler.close())
        deadline = self._loop.time() + drain_seconds
        while self._tickets and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._apply(self._scheduler.stop_all())
        await asyncio.gather(*self._tasks.values())
        await self._launcher.cache_manager.store.settle()

    # The three steps of `Lease.queue`.

    async def launch_for(self, wanted: LoadRequest, caller: Caller, slots: int) -> Launch:
        """Returns a launch that serves already, or else plans one, for which others make way."""
        if slots and self._launcher.cache_manager.requires_reload(caller.owner):
            for number in list(self._supervisors):
                self._retire(number)
        if found := self._stand_in(wanted):
            return found
        loaded = [s.instance for s in self._supervisors.values() if s.instance]
        launch = await self._plan_cache.prepare(wanted, loaded)
        if found := self._stand_in(wanted):
            return found
        model = launch.model
        outdated = [old for old in self.loaded_as(model.name) if old.identity != model.identity]
        for number, supervisor in list(self._supervisors.items()):
            may_stay = launch.is_twin_of(supervisor.launch) and self._has_room_for(launch)
            if (
                launch.replaces(supervisor.launch) and not may_stay
            ) or supervisor.model in outdated:
                self._retire(number)
        return launch

    @contextlib.contextmanager
    def ticket(
        self, launch: Launch, slots: int, keep_alive: float | None
    ) -> Iterator[asyncio.Future[Instance]]:
        """Joins the queue, and yields the future grant. Leaving the block gives it back."""
        ticket = next(self._numbers)
        answer: asyncio.Future[Instance] = self._loop.create_future()
        self._tickets[ticket] = _Ticket(launch, answer)
        seconds = self._default_keep_alive(launch) if keep_alive is None else keep_alive
        if is_spare := launch.pauses_drafts and any(map(launch.is_twin_of, self._launches())):
            seconds = min(seconds, _TWIN_SECONDS)
        demand = Demand(
            launch.key,
            launch.needs,
            launch.capacity,
            math.inf if self._is_pinned and not is_spare else seconds,
            slots,
            sets_keep_alive=keep_alive is not None or is_spare,
        )
        try:
            self._apply(self._scheduler.request(ticket, demand, self._loop.time()))
            yield answer
        finally:
            # Also marks a refusal that nobody awaited as seen.
            answer.cancel()
            del self._tickets[ticket]
            self._apply(self._scheduler.leave(ticket, self._loop.time()))
            if self._remeasuring is None:
                self._remeasuring = self._loop.call_later(_REMEASURE_SECONDS, self._remeasure)

    def using(self, instance: Instance, model: Model) -> AbstractContextManager[None]:
        """Counts the instance as at work, under the name that was asked for last."""
        for supervisor in self._supervisors.values():
            if supervisor.instance is instance:
                supervisor.model = model
        if instance.allocator and instance.allocator.transfers:
            instance.allocator.transfers.model = model
        return self._launcher.occupancy.occupied()

    def _launches(self) -> list[Launch]:
        return [s.launch for s in self._supervisors.values() if s.takes_requests]

    def _has_room_for(self, launch: Launch) -> bool:
        return self._scheduler.has_room(launch.needs, launch.capacity)

    def _default_keep_alive(self, launch: Launch) -> float:
        """A model that was told to stay still does when it is reloaded, larger or as its twin."""
        earlier = [
            self._scheduler.keep_alive(number)
            for number, supervisor in self._supervisors.items()
            if supervisor.is_retired
            and supervisor.launch.request.variant == launch.request.variant
            and (
                supervisor.launch.plan.padded_context < launch.plan.padded_context
                or launch.is_twin_of(supervisor.launch)
            )
        ]
        own = launch.request.config.keep_alive
        return max([self._settings.keep_alive if own is None else own, *earlier])

    def _allowed(self, options: LoadOptions) -> LoadOptions:
        if not self._is_locked:
            return options
        context = {name: value for name, value in options.options.items() if name == "num_ctx"}
        return replace(options, options=context, shifts=False)

    def _supervisor_of(self, model: Model) -> Supervisor | None:
        try:
            wanted = self.request_for(model)
        except InputError:  # A launch would report it. A listing must not fail.
            return None
        found = self._stand_in(wanted)
        for supervisor in sorted(self._supervisors.values(), key=precedence):
            launch = supervisor.launch
            if supervisor.takes_requests and (
                launch is found or launch.request.base == wanted.base
            ):
                return supervisor
        return None

    def _stand_in(self, wanted: LoadRequest) -> Launch | None:
        """Returns a launch, loaded or waited for, that can serve the request without planning.

        Two requests need not be equal to share an engine. The last plan made for this variant of
        the model shows what the request would get by itself, and any launch that gives all of
        that, with enough context, stands in for it. Launches that are still in the queue count,
        so that requests which arrive together cause one load, but not if a retiring instance has
        their key: those are about to be served by it, and would bring it back.

        A launch that has paused its drafts serves other requests only while two do not fit and
        probabilities are still asked for, so that mixed requests do not reload the model by turns.
        """
        if (own := self._plan_cache.last(wanted)) is None:
            return None
        loaded, context = self._launches(), wanted.needs_context(own.plan)
        leaving = {s.launch.key for s in self._supervisors.values() if s.is_retired}
        waiting = (t.launch for t in self._tickets.values() if not t.answer.done())
        awaited = [launch for launch in waiting if launch.key not in leaving]
        found = [each for each in loaded + awaited if each.can_stand_in_for(own, context)]
        best = min(found, key=own.is_twin_of, default=None)
        if best and own.is_twin_of(best):
            is_paused = self._loop.time() < self._paused_until.get(wanted.model.identity, 0)
            return best if is_paused and not self._has_room_for(own) else None
        return best

    def _retire(self, number: int) -> None:
        if not self._supervisors[number].is_retired:
            self._supervisors[number].is_retired = True
            self._apply(self._scheduler.retire(number, self._loop.time()))

    def _apply(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Load(number, ticket):
                    self._supervisors[number] = Supervisor(
                        self._tickets[ticket].launch, self._launcher
                    )
                    self._tasks[number] = self._loop.create_task(self._supervise(number))
                case Stop(number, is_eviction):
                    self.recorder.of(
                        self._supervisors[number].launch.model
                    ).evictions += is_eviction
                    self._supervisors[number].stop.set()
                # A cancelled caller's future is done; it gives the lease back as it leaves.
                case Grant(ticket, number) if not self._tickets[ticket].answer.done():
                    instance = self._supervisors[number].instance
                    assert instance is not None
                    self._tickets[ticket].answer.set_result(instance)
                case Refuse(ticket, error) if not self._tickets[ticket].answer.done():
                    self._tickets[ticket].answer.set_exception(error)
        self._arm_timer()

    def _remeasure(self) -> None:
        """Reports the engines' memory, which grows with use. It never wakes an idle server."""
        self._remeasuring = None
        for number, supervisor in list(self._supervisors.items()):
            if (instance := supervisor.instance) and len(self._supervisors) > 1:
                needs = supervisor.launch.needs_when_holding(instance.process.resident_bytes())
                self._apply(self._scheduler.measured(number, needs, self._loop.time()))

    def _arm_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self._scheduler.next_expiry) < math.inf:
            self._timer = self._loop.call_at(
                due, lambda: self._apply(self._scheduler.tick(max(due, self._loop.time())))
            )

    async def _supervise(self, number: int) -> None:
        """Runs a supervisor. Every way out reaches `ended`, which answers the waiters."""
        scheduler, now, supervisor = self._scheduler, self._loop.time, self._supervisors[number]
        began, model, failure = now(), supervisor.launch.model, None

        def on_loaded(instance: Instance) -> None:
            self.recorder.of(model).load_seconds.add(now() - began)
            self.on_change(model, None)
            self._apply(scheduler.loaded(number, instance.abilities.slots, now()))

        def on_crashed() -> None:
            self.recorder.of(model).crashes += 1
            self._apply(scheduler.crashed(number, now()))

        try:
            self.on_change(model, None)
            failure = await supervisor.run(on_loaded, on_crashed)
        finally:
            self.recorder.of(model).failed_loads += failure is not None
            self.recorder.of(model).unloads += supervisor.instance is not None
            del self._supervisors[number], self._tasks[number]
            self._apply(scheduler.ended(number, failure, now()))
            self.on_change(model, failure)
