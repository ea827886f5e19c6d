"""Who runs, who waits and what is unloaded: events in, effects out, with no I/O and no clock.

A ticket is one request. It waits in the queue, becomes a lease when it is granted, and ends with
`leave` in either state. Instance numbers are never reused, so a stale event matches nothing.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from stoker.errors import QueueFullError, StokerError, UnavailableError

Resources = Mapping[str, int]
"""Amounts by name: bytes of `RAM` or of a GPU, and a count of `models`."""

PATIENCE_SECONDS = 2.0
"""How long later requests for loaded models may overtake one that needs their room."""
FAILURE_MEMORY_SECONDS = 3.0


@dataclass(frozen=True)
class Demand:
    """What a ticket asks for."""

    key: Hashable
    """Requests with equal keys can share an instance."""
    needs: Resources
    capacity: Resources
    """What all instances together may hold. It covers `needs`."""
    keep_alive: float
    slots: int = 1
    """0 for work that the engine does beside its slots, such as tokenising."""
    sets_keep_alive: bool = False
    """Whether `keep_alive` also replaces that of an instance that is already there."""


@dataclass(frozen=True)
class Grant:
    ticket: int
    instance: int


@dataclass(frozen=True)
class Refuse:
    ticket: int
    error: StokerError


@dataclass(frozen=True)
class Load:
    """The driver answers with `loaded` or, once nothing of it is left, by `ended`."""

    instance: int
    ticket: int


@dataclass(frozen=True)
class Stop:
    """The driver answers with `ended` once its memory is free."""

    instance: int
    is_eviction: bool = False
    """It would have stayed, but another needs its room."""


Effect = Grant | Refuse | Load | Stop


@dataclass(frozen=True)
class InstanceUsage:
    slots: int
    waiting: int
    expires_at: float


@dataclass(frozen=True)
class _Waiter:
    demand: Demand
    arrived: float


@dataclass(eq=False)
class _Instance:
    number: int
    demand: Demand
    state: Literal["loading", "ready", "stopping"] = "loading"
    slots: int = 0
    leases: dict[int, int] = field(default_factory=dict)
    """Slots held, by ticket."""
    granted_at: float = 0.0
    idle_since: float = 0.0
    last_tickets: frozenset[int] | None = None
    """Once it is retired: the waiters that it still serves before it stops."""

    @property
    def is_idle(self) -> bool:
        return self.state == "ready" and not self.leases

    @property
    def expires_at(self) -> float:
        keep_alive = self.demand.keep_alive if self.last_tickets is None else 0
        return self.idle_since + keep_alive if self.is_idle else math.inf


@dataclass
class _Pass:
    """What the waiters ahead in the queue have laid claim to."""

    effects: list[Effect] = field(default_factory=list)
    awaited: set[_Instance] = field(default_factory=set)
    draining: set[_Instance] = field(default_factory=set)
    reserved: dict[Hashable, Resources] = field(default_factory=dict)


class Scheduler:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._queue: dict[int, _Waiter] = {}
        self._instances: dict[int, _Instance] = {}
        self._failures: dict[Hashable, tuple[float, StokerError]] = {}
        self._numbers = itertools.count(1)
        self._closed: StokerError | None = None

    @property
    def next_expiry(self) -> float:
        """The time at which `tick` is due."""
        return min((i.expires_at for i in self._instances.values()), default=math.inf)

    def usage(self, number: int) -> InstanceUsage:
        instance = self._instances[number]
        waiting = sum(w.demand.key == instance.demand.key for w in self._queue.values())
        return InstanceUsage(sum(instance.leases.values()), waiting, instance.expires_at)

    def keep_alive(self, number: int) -> float:
        return self._instances[number].demand.keep_alive

    def has_room(self, needs: Resources, capacity: Resources) -> bool:
        """Whether another instance could be loaded with none evicted."""
        held = (instance.demand.needs for instance in self._instances.values())
        return not _shortfall(Demand(None, needs, capacity, 0), held)

    def request(self, ticket: int, demand: Demand, now: float) -> list[Effect]:
        if self._closed:
            return [Refuse(ticket, self._closed)]
        self._failures = {key: f for key, f in self._failures.items() if now < f[0]}
        if demand.key in self._failures:
            return [Refuse(ticket, self._failures[demand.key][1])]
        self._queue[ticket] = _Waiter(demand, now)
        effects = self.tick(now)
        if ticket in self._queue and len(self._queue) > max(self._max_queue, 1):
            del self._queue[ticket]
            busy = f"The server is busy: {self._max_queue} requests are waiting. Try again shortly."
            effects.append(Refuse(ticket, QueueFullError(busy)))
        return effects

    def leave(self, ticket: int, now: float) -> list[Effect]:
        """A load goes on without its callers, or an impatient client would never get its model."""
        self._queue.pop(ticket, None)
        for instance in self._instances.values():
            if instance.leases.pop(ticket, None) is not None:
                instance.idle_since = now
        return self.tick(now)

    def loaded(self, number: int, slots: int, now: float) -> list[Effect]:
        instance = self._instances.get(number)
        if instance and instance.state == "loading":
            instance.state, instance.slots, instance.idle_since = "ready", slots, now
        return self.tick(now)

    def retire(self, number: int, now: float) -> list[Effect]:
        """The instance serves those who wait for it now, and then stops."""
        if instance := self._instances.get(number):
            instance.last_tickets = frozenset(self._queue)
        return self.tick(now)

    def measured(self, number: int, needs: Resources, now: float) -> list[Effect]:
        """An instance holds more than was planned, as its prompt cache fills. Others make way."""
        instance = self._instances.get(number)
        if instance is None or instance.state != "ready":
            return []
        instance.demand = replace(instance.demand, needs=needs)
        others = [other for other in self._instances.values() if other is not instance]
        victims = _choose_victims(
            _shortfall(instance.demand, [o.demand.needs for o in others]), others
        )
        return [_evict(victim) for victim in victims if victim.is_idle] + self.tick(now)

    def crashed(self, number: int, now: float) -> list[Effect]:
        """The instance takes no more requests, but holds its memory until `ended`."""
        if instance := self._instances.get(number):
            instance.state = "stopping"
        return self.tick(now)

    def ended(self, number: int, load_error: StokerError | None, now: float) -> list[Effect]:
        instance = self._instances.pop(number, None)
        effects: list[Effect] = []
        if instance and load_error:
            key = instance.demand.key
            self._failures[key] = (now + FAILURE_MEMORY_SECONDS, load_error)
            tickets = [t for t, waiter in self._queue.items() if waiter.demand.key == key]
            effects = self._refuse(tickets, load_error)
        return effects + self.tick(now)

    def close(self) -> list[Effect]:
        self._closed = UnavailableError("The server is shutting down. Try again shortly.")
        return self._refuse(list(self._queue), self._closed)

    def stop_all(self) -> list[Effect]:
        return [_stop(i) for i in self._instances.values() if i.state != "stopping"]

    def tick(self, now: float) -> list[Effect]:
        """Goes through the queue in order, and then stops the instances that have expired.

        A waiter whose instance exists gets its slots if they are free and nobody ahead waits for
        them. Any other has its model loaded if there is room, or else evicts idle instances. Once
        its patience has run out, the busy ones that it needs gone get no new requests either.
        """
        claims = _Pass()
        for ticket, waiter in list(self._queue.items()):
            instance = self._serving(waiter.demand.key, ticket)
            if instance:
                self._try_to_grant(ticket, instance, claims, now)
            elif waiter.demand.key not in claims.reserved:
                self._try_to_load(ticket, claims, now)
        expired = (i for i in self._instances.values() if i.expires_at <= now)
        return claims.effects + [_stop(instance) for instance in expired]

    def _refuse(self, tickets: list[int], error: StokerError) -> list[Effect]:
        for ticket in tickets:
            del self._queue[ticket]
        return [Refuse(ticket, error) for ticket in tickets]

    def _serving(self, key: Hashable, ticket: int) -> _Instance | None:
        for instance in self._instances.values():
            is_open = instance.last_tickets is None or ticket in instance.last_tickets
            if instance.demand.key == key and instance.state != "stopping" and is_open:
                return instance
        return None

    def _try_to_grant(self, ticket: int, instance: _Instance, claims: _Pass, now: float) -> None:
        if instance in claims.draining:
            return
        demand = self._queue[ticket].demand
        slots = min(demand.slots, instance.slots)
        has_room = instance not in claims.awaited and (
            sum(instance.leases.values()) + slots <= instance.slots
        )
        if instance.state == "loading" or (slots and not has_room):
            claims.awaited.add(instance)
            return
        del self._queue[ticket]
        instance.leases[ticket] = slots
        instance.granted_at = now
        if demand.sets_keep_alive:
            instance.demand = replace(instance.demand, keep_alive=demand.keep_alive)
        claims.effects.append(Grant(ticket, instance.number))

    def _try_to_load(self, ticket: int, claims: _Pass, now: float) -> None:
        waiter = self._queue[ticket]
        demand = waiter.demand
        held = [i.demand.needs for i in self._instances.values()]
        lacking = _shortfall(demand, [*held, *claims.reserved.values()])
        if not lacking:
            instance = _Instance(next(self._numbers), demand, granted_at=now)
            self._instances[instance.number] = instance
            claims.awaited.add(instance)
            claims.effects.append(Load(instance.number, ticket))
            return
        is_first_in_line = not any(lacking.keys() & r.keys() for r in claims.reserved.values())
        claims.reserved[demand.key] = demand.needs
        if not is_first_in_line:
            return
        victims = _choose_victims(lacking, self._instances.values())
        if now - waiter.arrived >= PATIENCE_SECONDS:
            claims.draining.update(victims)
        elif not all(victim.is_idle or victim.state == "stopping" for victim in victims):
            return
        claims.effects += [_evict(victim) for victim in victims if victim.is_idle]


def _stop(instance: _Instance) -> Stop:
    instance.state = "stopping"
    return Stop(instance.number)


def _evict(instance: _Instance) -> Stop:
    return replace(_stop(instance), is_eviction=instance.last_tickets is None)


def _shortfall(demand: Demand, held: Iterable[Resources]) -> Counter[str]:
    total = sum(map(Counter, held), Counter(demand.needs))
    return +Counter({name: total[name] - demand.capacity[name] for name in demand.needs})


def _choose_victims(lacking: Counter[str], instances: Iterable[_Instance]) -> list[_Instance]:
    """Returns the least recently used set that frees enough, and has none to spare."""

    def precedence(instance: _Instance) -> tuple[int, float]:
        if instance.state == "stopping":
            return 0, 0
        # A draining instance gets no new grants, so it stays the choice until it is idle.
        return (1, instance.idle_since) if instance.is_idle else (2, instance.granted_at)

    victims = sorted(instances, key=precedence)
    for candidate in reversed(victims.copy()):
        others = [victim for victim in victims if victim is not candidate]
        if not lacking - sum((Counter(v.demand.needs) for v in others), Counter[str]()):
            victims = others
    return victims
