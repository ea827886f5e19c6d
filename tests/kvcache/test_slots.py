"""The decisions, against a model of the engine's slots."""

import random

import pytest

from stoker.kvcache.callers import Caller
from stoker.kvcache.prompts import PromptDigest
from stoker.kvcache.slots import SHORT, Costs, Erase, Restore, Save, SlotRequest, SlotTable
from stoker.kvcache.snapshots import Snapshot, surplus

CPU = {"token_bytes": 200_000, "token_seconds": 0.016}
GPU = {"token_bytes": 130_000, "token_seconds": 0.0002}


def words(seed, tokens):
    return random.Random(seed).randbytes(2 * tokens).hex()


def snapshot(name, trace=None, scope="a", tokens=1, size=1, seconds=1, lifetime=None, used_at=0):
    return Snapshot(name, "m", "w", "k", scope, tokens, size, seconds, lifetime, trace, "", used_at)


class World:
    def __init__(self, slots=4, pool=8192, speed=CPU, isolates=False):
        self.table = SlotTable(slots, 8192, pool, Costs(**speed), isolates)
        self.snapshots = []
        self.owners = [set() for _ in range(slots)]
        """Whose tokens each slot really holds."""

    def admit(self, text, scope="a", works=lambda: True, may_be_saved=True, **traits):
        caller = Caller(scope, may_be_saved)
        admission = self.table.admit(
            SlotRequest(PromptDigest({"prompt": text}), scope, caller, **traits), self.snapshots
        )
        for step in admission.steps if admission else ():
            self.do(step, works())
        return admission

    def do(self, step, works=True):
        (self.table.done if works else self.table.failed)(step)
        if works and isinstance(step, Save):
            held, costs = step.content, self.table.costs
            assert self.owners[step.slot.number] <= {step.scope}
            size, seconds = costs.size(held.tokens), costs.token_seconds
            self.snapshots.append(snapshot("", held.trace, step.scope, held.tokens, size, seconds))
        elif works:
            self.owners[step.slot.number] = (
                set() if isinstance(step, Erase) else {step.snapshot.scope}
            )

    def finish(self, admission):
        self.owners[admission.slot.number] = {admission.request.scope}
        self.table.finish(admission, "", admission.request.prompt.tokens)

    def run(self, text, **traits):
        self.finish(admission := self.admit(text, **traits))
        return [type(step) for step in admission.steps]


def test_a_conversation_stays_in_its_slot_and_short_prompts_leave_it_there():
    world, first = World(), words(0, 2000)
    assert world.run(first) == []
    assert [world.run(words(seed, 50)) for seed in range(1, 9)] == [[]] * 8
    assert world.admit(first + words(9, 20)).slot.number == 0


def test_a_long_prompt_gets_the_pool_to_itself_and_the_other_comes_back():
    world, first = World(), words(0, 2000)
    world.run(first)
    assert world.run(words(1, 2000)) == [Save, Erase]
    assert world.run(first + words(2, 20)) == [Save, Erase, Restore]


@pytest.mark.parametrize("speed", [CPU, GPU])
def test_a_side_request_leaves_an_agents_conversation_in_its_slot(speed):
    world, agent = World(speed=speed), words(0, 6000)
    world.run(agent)
    assert world.run(words(1, 500)) == []
    admission = world.admit(agent + words(2, 20))
    assert admission.slot.tokens == 6000
    assert all(step.slot is not admission.slot for step in admission.steps)


def test_a_short_conversation_that_goes_on_gets_the_pool_to_itself():
    world = World()
    world.run(words(0, 6000))
    world.run(words(1, 500))
    assert world.run(words(1, 500) + words(2, 20)) == [Save, Erase]


def test_slots_with_contexts_of_their_own_are_left_alone():
    world = World(pool=0)
    assert [world.run(words(seed % 4, 2000)) for seed in range(8)] == [[]] * 8


def test_nobody_waits_to_save_what_is_computed_nearly_as_fast():
    world = World(speed=GPU)
    assert [world.run(words(seed, 400)) for seed in range(8)] == [[]] * 8
    assert [slot.tokens for slot in world.table.slots] == [400, 0, 0, 0]


def test_questions_under_one_system_prompt_are_not_each_saved():
    world = World()
    assert [world.run(words(0, 2000) + words(seed, 30)) for seed in range(1, 9)] == [[]] * 8


def test_what_cannot_be_saved_stays_in_its_slot():
    world, forbidden, failed = World(), words(0, 2000), words(1, 2000)
    world.run(forbidden, may_be_saved=False)
    assert world.run(failed) == []
    world.do(*world.table.saves(), works=False)
    assert world.table.saves() == []
    assert world.run(words(2, 2000)) == []
    assert [slot.tokens for slot in world.table.slots] == [2000, 2000, 2000, 0]


@pytest.mark.parametrize("tokens", [0, 2030], ids=["refused", "left"])
@pytest.mark.parametrize("may_be_saved", [False, True])
def test_a_slot_is_not_saved_after_a_request_that_got_no_reply(tokens, may_be_saved):
    world, system = World(slots=1, pool=0), words(0, 2000)
    world.run(system + words(1, 30), may_be_saved=may_be_saved)
    world.table.finish(world.admit(system + words(2, 30)), None, tokens)
    assert world.table.saves() == []
    assert world.run(words(3, 2000)) == []


@pytest.mark.parametrize(("may_be_saved", "isolates"), [(False, False), (True, True)])
def test_an_abandoned_request_that_runs_after_the_next_is_not_saved_as_it(may_be_saved, isolates):
    world = World(slots=1, isolates=isolates)
    world.table.finish(world.admit(words(0, 3000), may_be_saved=may_be_saved), None, 3000)
    world.run(words(1, 2000))
    (save,) = world.table.saves()
    confirmed = [save.is_confirmed_by(tokens) for tokens in (512, 1999, 2000, 3000)]
    assert confirmed == [False, True, True, False]


def test_no_slot_is_saved_while_the_engine_may_give_it_to_a_stray():
    world = World(slots=2, pool=0)
    ordinary = world.admit(words(0, 2000))
    world.admit(words(1, 2000), is_unpinned=True, may_be_saved=False)
    world.finish(ordinary)
    assert world.admit(words(2, 2000)).steps == ()


def test_a_prompt_is_saved_before_a_request_that_forbids_saving_and_reaches_other_slots():
    world, shared = World(), words(0, 500)
    world.run(shared + words(1, 20))
    admitted = [world.admit(shared + words(n, 20), may_be_saved=False) for n in range(1, 5)]
    assert [list(map(type, each.steps)) for each in admitted] == [[Save], *[[Restore]] * 3]


def test_a_restore_must_beat_computing():
    world, text = World(), words(0, 6000)
    world.run(text)
    world.do(*world.table.saves())
    for shared, steps in ((20, []), (60, []), (2000, [Restore])):
        restarted = World()
        restarted.snapshots = world.snapshots
        assert restarted.run(text[: 4 * shared] + words(1, 300)) == steps


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_slots_are_held_once_and_owners_stay_apart(seed):
    chance = random.Random(seed)
    slots, pool = chance.choice([(1, 0), (2, 0), (4, 4096), (4, 8192)])
    world = World(slots, pool, chance.choice([CPU, GPU]), isolates=True)
    table, texts = world.table, [words(n % 3, chance.choice([20, 300, 1500])) for n in range(6)]
    for _ in range(150):
        if table.running and chance.random() < 0.5:
            admission = chance.choice(table.running)
            if admission.request.is_unpinned:
                idle = [s for s in table.slots if s is admission.slot or not s.is_busy]
                world.owners[chance.choice(idle).number].add(admission.request.scope)
            if chance.random() < 0.2:  # Cancelled, before or after the engine began.
                world.owners[admission.slot.number].add(admission.request.scope)
                table.finish(admission, None, admission.request.prompt.tokens)
            else:
                world.finish(admission)
            continue
        number, scope = chance.randrange(6), chance.choice("ab")
        texts[number] += words(chance.random(), 10)
        busy = {admission.slot for admission in table.running}
        is_unpinned = chance.random() < 0.1
        admission = world.admit(
            texts[number], scope, lambda: chance.random() < 0.9, is_unpinned=is_unpinned
        )
        assert admission or busy
        if admission:
            assert busy.isdisjoint([admission.slot, *(step.slot for step in admission.steps)])
            assert all(s.snapshot.scope == scope for s in admission.steps if type(s) is Restore)
            assert all(s.content.tokens >= SHORT for s in admission.steps if type(s) is Save)
            assert world.owners[admission.slot.number] <= {scope} or not table.may_reuse(admission)


@pytest.mark.parametrize("seed", range(20))
def test_one_at_a_time_no_long_conversation_is_lost(seed):
    chance = random.Random(seed)
    world = World(*chance.choice([(1, 0), (2, 0), (4, 4096), (4, 8192)]))
    texts = {}
    for _ in range(60):
        if chance.random() < 0.3:
            world.run(words(chance.random(), 30))
        earlier = texts.get(number := chance.randrange(7), "")
        texts[number] = earlier + words(chance.random(), 150 if earlier else 600)
        admission = world.admit(texts[number])
        assert admission.slot.tokens >= len(earlier) // 4
        world.finish(admission)


@pytest.mark.parametrize("seed", range(20))
def test_eviction_keeps_the_most_recent_that_fit(seed):
    chance = random.Random(seed)
    stored = [
        snapshot(str(n), size=chance.randint(1, 9), lifetime=chance.choice([None, 5]), used_at=n)
        for n in range(20)
    ]
    going = surplus(stored, budget=30, lifetime=15, now=20)
    live = [s for s in stored if s.used_at >= (15 if s.lifetime else 5)]
    kept = [s for s in stored if s not in going]
    assert kept == live[-len(kept) :]
    assert sum(s.size for s in kept) <= 30
    assert kept == live or sum(s.size for s in live[-len(kept) - 1 :]) > 30
