"""The search against a simulated machine: a seeded clock, and rates with noise and drift."""

import asyncio
import math
from random import Random

import pytest

from stoker.bench.trials import TrialTimeoutError
from stoker.bench.tune.search import SetupChange, TrafficMix, mix_of, search
from stoker.errors import EngineError
from stoker.telemetry.timings import Reply

RATES = {"prefill": 60.0, "decode": 12.0, "repetition": 24.0, "concurrency": 25.0}
EQUALS = {f"equal {number}": 1 for number in range(14)}
HANGS, CRASHES = "hangs", "crashes"
TRIAL_SECONDS = 3
DEFAULT_MIX = TrafficMix()


class Simulated:
    """Each effect is a factor on every rate, factors by phase, or a fault."""

    def __init__(self, effects, seed=0, noise=0.05, drift=0.0, start=1.0, pinned=()):
        self.effects, self.noise, self.drift, self.start = effects, noise, drift, start
        self.pinned, self.random, self.clock, self.trials = pinned, Random(seed), 0.0, []

    def now(self):
        return self.clock

    def changes(self, setup):
        return [
            SetupChange(
                label, conflicts_with="mine" * (label in self.pinned), is_reset=label == "back"
            )
            for label in self.effects
        ]

    def expected_seconds(self, setup, work):
        return TRIAL_SECONDS

    def longest_seconds(self, work):
        return 5 * TRIAL_SECONDS

    async def measure(self, setup, work, seed, seconds):
        self.trials.append(setup)
        effects = [self.effects[change.label] for change in setup]
        if CRASHES in effects:
            raise EngineError("It crashed.")
        machine = self.start * math.exp(self.random.gauss(self.drift * self.clock, self.noise))
        factors = {
            phase: machine
            * math.prod(
                e.get(phase, 1) if isinstance(e, dict) else e for e in effects if e != HANGS
            )
            for phase in RATES
        }
        took = math.inf if HANGS in effects else TRIAL_SECONDS / factors["decode"]
        self.clock += min(took, seconds)
        if took > seconds:
            raise TrialTimeoutError("It hangs.")
        return {phase: rate * factors[phase] for phase, rate in RATES.items()}

    def search(self, budget=900, mix=DEFAULT_MIX):
        return asyncio.run(search(self, mix, budget, lambda step: None))

    def kept(self, **terms):
        return [step.change.label for step in self.search(**terms).kept]


def verdicts(findings):
    return {step.change.label: step.outcome.verdict for step in findings.steps}


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_a_bad_start_is_recovered(noise):
    effects = {"back": 1.9, **EQUALS}
    kept = [Simulated(effects, seed, noise, start=1 / 1.9).kept() for seed in range(100)]
    assert all(labels[0] == "back" for labels in kept)
    assert sum(len(labels) > 1 for labels in kept) <= 1


@pytest.mark.parametrize(
    ("noise", "drift"),
    [(0.01, 0), (0.05, 0.002), pytest.param(0.2, 0, marks=pytest.mark.full), (0.05, -0.002)],
)
def test_equal_candidates_change_nothing(noise, drift):
    """A statistical test must err now and then: here in under one run of a hundred."""
    changed = [seed for seed in range(300) if Simulated(EQUALS, seed, noise, drift).kept()]
    assert len(changed) < 3


def test_a_lucky_step_is_not_confirmed():
    class Lucky(Simulated):
        async def measure(self, setup, *terms):
            self.effects["luck"] = 1.3 if len(self.trials) < 6 else 1
            return await super().measure(setup, *terms)

    findings = Lucky({"luck": 1}, noise=0.001).search()
    assert verdicts(findings) == {"luck": "faster"}
    assert (findings.confirmation.verdict, findings.kept) == ("no-gain", ())


def test_small_gains_add_up_and_losses_and_trifles_stay_out():
    effects = {"a": 1.1, "loss": 0.8, "trifle": 1.01, "b": 1.08}
    findings = Simulated(effects, noise=0.005).search()
    assert [step.change.label for step in findings.kept] == ["a", "b"]
    assert findings.confirmation.gain.value == pytest.approx(1.1 * 1.08, rel=0.02)


def test_the_traffic_decides_a_trade():
    trade = {"trade": {"prefill": 1.5, "decode": 0.8}}
    reader, writer = TrafficMix(4000, 50), TrafficMix(20, 800)
    assert Simulated(trade, noise=0.01).kept(mix=reader) == ["trade"]
    assert Simulated(trade, noise=0.01).kept(mix=writer) == []


def test_faulty_candidates_are_dropped_and_the_rest_are_tried():
    findings = Simulated({"a": HANGS, "b": CRASHES, "c": 1.5}, noise=0.01).search()
    assert verdicts(findings) == {"a": "failed", "b": "failed", "c": "faster"}
    assert len(findings.kept) == 1


@pytest.mark.parametrize("budget", [1, 20, 47, 60, 100, 200])
def test_the_budget_is_kept(budget):
    for seed in range(20):
        harness = Simulated({"slow": 0.3, "hung": HANGS, "good": 1.5, **EQUALS}, seed)
        harness.search(budget)
        assert harness.clock <= budget


@pytest.mark.parametrize(("label", "budget"), [("good", 60), ("back", 25)])
def test_an_early_gain_is_kept_though_time_runs_out(label, budget):
    findings = Simulated({label: 1.5, **EQUALS}, noise=0.01).search(budget)
    assert [step.change.label for step in findings.kept] == [label]
    assert verdicts(findings)["equal 13"] == "out-of-time"


def test_a_start_too_slow_to_finish_a_trial_is_recovered():
    findings = Simulated({"back": 100}, start=0.01).search()
    assert len(findings.kept) == 1
    assert 3 < findings.evidence[0].gain.value < 100


def test_the_users_setting_is_questioned_but_kept():
    findings = Simulated({"other": 2}, noise=0.01, pinned=["other"]).search()
    assert (verdicts(findings), findings.kept) == ({"other": "faster"}, ())


def test_rivals_take_turns_to_go_first():
    harness = Simulated({"a": 2}, noise=0.001)
    harness.search()
    assert [len(setup) for setup in harness.trials[:6]] == [1, 0, 0, 1, 1, 0]


def test_the_mix_follows_the_traffic():
    alone = [Reply(100 + 10 * n, 900, 100, 1, 100, 5, 50) for n in range(8)]
    together = [Reply(500 + n / 10, 0, 1000, 9, 100, 5, None) for n in range(2)]
    assert mix_of(alone) == TrafficMix()
    assert mix_of([*alone, *together]) == TrafficMix(
        280, 100, 1000, 0.5, 0.2, clients=2, replies=10
    )
