"""The history of speed, on an engine whose passes cost what a CPU's do."""

import math
from random import Random

import pytest

from stoker.doctor.speed import samples_of, slowness, with_sample
from stoker.engine.protocol import Timings
from stoker.telemetry.timings import KEPT_SPANS, Span, TimedReply

OLD, NEW = {"engine": "old", "--threads": "8"}, {"engine": "new", "--threads": "8"}


class Model:
    def __init__(self, seed=0, noise=0.0):
        self.random, self.noise = Random(seed), noise
        self.history, self.now, self.notes = [], 0.0, []

    def answer(self, count=1, setup=OLD, slow=1, **work):
        for _ in range(count):
            replies = self.replies(slow * math.exp(self.random.gauss(0, self.noise)), **work)
            spans = [Span(reply.prefill.began, reply.ended) for reply in replies]
            for sample in samples_of(replies[0], replies, spans, setup):
                self.history = with_sample(self.history, sample)
            self.notes += filter(None, [slowness(self.history, setup)])
        return slowness(self.history, setup)

    def replies(
        self, slow, passes=60, drafted=0, accepted=0, depth=100, clients=1, read=20, slow_reading=1
    ):
        width = clients * (1 + drafted / passes)
        one_pass = slow * (0.03 + 0.02 * width) * (1 + depth / 2000)
        timings = {
            "cache_n": depth,
            "prompt_n": read,
            "prompt_ms": 20 * read * slow_reading * (1 + depth / 2000),
            "predicted_n": 1 + passes + accepted,
            "predicted_ms": 1000 * passes * one_pass,
            "draft_n": drafted,
            "draft_n_accepted": accepted,
        }
        self.now += passes * one_pass + 10
        return [TimedReply(self.now, Timings.of(timings), False, True) for _ in range(clients)]


def test_a_slower_engine_is_named_after_three_replies():
    model = Model()
    model.answer(3)
    assert model.answer(2, NEW, slow=2) is None
    note = model.answer(1, NEW, slow=2)
    assert (note.code, note.severity) == ("slower-than-before", "warning")
    assert "writes 2.0 times slower" in note.text
    assert "9.5 tokens a second, against 19.0" in note.text
    assert "What changed: engine from old to new. `stoker engine rollback`" in note.text


def test_one_middling_reply_does_not_excuse_a_slower_engine():
    model = Model()
    model.answer(3)
    model.answer(1, NEW, slow=1.45)
    assert model.answer(2, NEW, slow=1.55)


def test_slow_replies_do_not_become_the_norm_and_going_back_ends_the_warning():
    model = Model()
    model.answer(10)
    assert model.answer(100, NEW, slow=3)
    assert model.answer(5, NEW, slow=3, depth=30_000, drafted=300), "unlike work proves nothing"
    assert model.answer(1) is None
    assert model.answer(1, NEW, slow=3)


def test_a_lasting_speed_is_accepted_in_the_end():
    model = Model()
    model.answer(10)
    assert model.answer(250, NEW, slow=3) is None
    assert len(model.history) == 200


def test_without_a_change_only_a_deep_and_lasting_drop_counts():
    model = Model()
    model.answer(10)
    assert model.answer(20, slow=1.8) is None
    model.answer(1)
    assert model.answer(5, slow=5) is None
    assert "are the same" in model.answer(1, slow=5).text
    assert model.answer(1) is None


def test_slower_reading_is_caught_too():
    model = Model()
    model.answer(5, read=500)
    assert "reads 3.0 times slower" in model.answer(3, NEW, read=500, slow_reading=3).text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"drafted": 600, "accepted": 580}, {}),
        ({}, {"drafted": 600, "accepted": 0}),
        ({}, {"depth": 30_000}),
        ({}, {"clients": 8}),
        ({}, {"passes": 3, "slow": 10}),
        ({"read": 2000}, {"read": 30, "slow_reading": 10}),
    ],
)
def test_harder_work_is_no_slowdown(before, after):
    model = Model()
    model.answer(20, **before)
    model.answer(20, NEW, **after)
    assert not model.notes


@pytest.mark.parametrize("work", [{"drafted": 180, "accepted": 120}, {"clients": 4}])
def test_a_drop_is_seen_under_speculation_and_under_load(work):
    model = Model()
    model.answer(10, **work)
    assert model.answer(3, NEW, slow=2, **work)


@pytest.mark.parametrize("seed", range(3))
def test_mixed_work_on_a_noisy_machine_is_quiet_until_the_engine_is_slow(seed):
    model = Model(seed, noise=0.25)

    def mixed(count, setup, slow=1):
        for _ in range(count):
            drafted = model.random.choice([0, 0, 11, 22, 200])
            depth, clients = model.random.randrange(6000), model.random.choice([1, 1, 1, 3])
            stall = 4 if model.random.random() < 0.1 else 1
            work = {"drafted": drafted, "accepted": drafted // 2, "depth": depth}
            model.answer(1, setup, slow * stall, clients=clients, **work)

    mixed(150, OLD)
    mixed(150, {**OLD, "kernel": "newer"})
    assert not model.notes
    mixed(10, NEW, slow=4)
    assert model.notes


def test_a_reply_that_shared_the_machine_with_unknown_work_is_left_out():
    (reply,) = Model().replies(1)
    own = Span(reply.prefill.began, reply.ended)
    assert samples_of(reply, [reply], [own], OLD)
    assert samples_of(reply, [reply], [own, Span(reply.ended - 1)], OLD) is None
    forgotten = [Span(reply.ended - 0.01, reply.ended - 0.01)] * KEPT_SPANS
    assert samples_of(reply, [reply], forgotten, OLD) is None
