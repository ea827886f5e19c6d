"""Random requests, cancels, crashes and timers against a model of the world outside."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from stoker.errors import EngineError
from stoker.scheduler.state import Demand, Grant, Load, Refuse, Scheduler, Stop

CAPACITY = {"RAM": 10, "GPU": 8, "models": 3}
NEEDS = {
    "a": {"RAM": 6, "models": 1},
    "b": {"RAM": 4, "GPU": 5, "models": 1},
    "c": {"RAM": 1, "GPU": 8, "models": 1},
    "d": {"RAM": 10, "models": 1},
    "e": {"RAM": 1, "models": 1},
}
SLOTS = 2
MAX_QUEUE = 6
PICK = st.integers(0, 99)


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(MAX_QUEUE)
        self.now = 0.0
        self.tickets = itertools.count()
        self.waiting = {}
        self.leases = {}
        self.keys = {}
        self.states = {}

    def apply(self, effects):
        for effect in effects:
            match effect:
                case Load(instance, ticket):
                    key = self.waiting[ticket].key
                    assert key not in [self.keys[i] for i in self.in_state("loading", "ready")]
                    self.keys[instance], self.states[instance] = key, "loading"
                case Grant(ticket, instance):
                    demand = self.waiting.pop(ticket)
                    assert (self.states[instance], self.keys[instance]) == ("ready", demand.key)
                    self.leases[ticket] = (instance, demand)
                case Refuse(ticket):
                    del self.waiting[ticket]
                case Stop(instance):
                    assert self.states[instance] == "ready"
                    assert instance not in [held for held, _ in self.leases.values()]
                    self.states[instance] = "stopping"

    def in_state(self, *states):
        return [instance for instance, state in self.states.items() if state in states]

    def choose(self, items, pick):
        return list(items)[pick % len(items)]

    @rule(
        key=st.sampled_from(sorted(NEEDS)),
        keep_alive=st.sampled_from([0, 5, 300]),
        slots=st.integers(0, 3),
    )
    def request(self, key, keep_alive=300, slots=1):
        ticket = next(self.tickets)
        self.waiting[ticket] = Demand(key, NEEDS[key], CAPACITY, keep_alive, slots)
        self.apply(self.scheduler.request(ticket, self.waiting[ticket], self.now))

    @precondition(lambda self: self.waiting or self.leases)
    @rule(pick=PICK)
    def leave(self, pick):
        self.end(self.choose([*self.waiting, *self.leases], pick))

    def end(self, ticket):
        self.waiting.pop(ticket, None)
        self.leases.pop(ticket, None)
        self.apply(self.scheduler.leave(ticket, self.now))

    @precondition(lambda self: self.in_state("loading"))
    @rule(pick=PICK, fails=st.booleans())
    def finish_loading(self, pick, fails):
        instance = self.choose(self.in_state("loading"), pick)
        if fails:
            del self.states[instance]
            self.apply(self.scheduler.ended(instance, EngineError("failed"), self.now))
        else:
            self.states[instance] = "ready"
            self.apply(self.scheduler.loaded(instance, SLOTS, self.now))

    @precondition(lambda self: self.in_state("ready"))
    @rule(pick=PICK)
    def crash(self, pick):
        instance = self.choose(self.in_state("ready"), pick)
        self.states[instance] = "stopping"
        self.apply(self.scheduler.crashed(instance, self.now))

    @precondition(lambda self: self.in_state("stopping"))
    @rule(pick=PICK)
    def finish_stopping(self, pick):
        instance = self.choose(self.in_state("stopping"), pick)
        del self.states[instance]
        self.apply(self.scheduler.ended(instance, None, self.now))

    @rule(seconds=st.sampled_from([0.1, 1, 6, 400]))
    def wait(self, seconds):
        self.now += seconds
        if self.scheduler.next_expiry <= self.now:
            self.apply(self.scheduler.tick(self.now))

    @invariant()
    def nothing_is_overcommitted(self):
        held = sum((Counter(NEEDS[self.keys[i]]) for i in self.states), Counter())
        assert all(held[name] <= limit for name, limit in CAPACITY.items())
        for instance in self.states:
            taken = [min(d.slots, SLOTS) for i, d in self.leases.values() if i == instance]
            assert sum(taken) <= SLOTS
        assert len(self.waiting) <= MAX_QUEUE

    def settle(self):
        while self.in_state("loading"):
            self.finish_loading(0, fails=False)
        while self.in_state("stopping"):
            self.finish_stopping(0)

    def teardown(self):
        """Every waiter is served although the loaded models never run out of new requests."""
        owed = set(self.waiting)
        for _ in range(60):
            if not owed & set(self.waiting):
                break
            self.wait(1)
            self.settle()
            running = list(self.leases)
            for ticket in running:
                self.request(self.leases[ticket][1].key)
                self.end(ticket)
        assert not owed & set(self.waiting), "starved"
        for ticket in [*self.waiting, *self.leases]:
            self.end(ticket)
        self.settle()
        self.wait(400)
        self.settle()
        assert self.states == {}, "a lease leaked"


World.TestCase.settings = settings(max_examples=150, stateful_step_count=60)
TestWorld = World.TestCase
