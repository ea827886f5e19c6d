"""Runs the search's trials on real engines, sized to the model's speed and to the budget."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stoker import hardware
from stoker.bench.trials import (
    Rates,
    TrialResult,
    TrialSize,
    TrialTimeoutError,
    run_trial,
    sanity_fault,
)
from stoker.bench.tune.candidates import candidates
from stoker.bench.tune.mix import TrafficMix
from stoker.bench.tune.search import LEAST_WORK, Setup, SetupChange
from stoker.bench.tune.setups import SetupPlanner
from stoker.errors import EngineError
from stoker.launch.plan import LaunchPlan

_MOST_WORK = TrialSize(prompt_tokens=8192, reply_tokens=128)
_TRIALS_IN_BUDGET = 150
_LONGEST_WORK_SECONDS = 4
_TIMEOUT_FACTOR = 4
_TIMEOUT_EXTRA_SECONDS = 5


@dataclass(frozen=True)
class TrialTiming:
    """A finished trial, from which the duration of others is predicted."""

    sample: TrialResult
    fixed_seconds: float
    """The time for loading, stopping and the fixed prompts, whatever the size of the work."""

    def seconds(self, work: TrialSize) -> float:
        return self.fixed_seconds + _seconds_of(work, self.sample.rates)


class EngineHarness:
    def __init__(
        self, setups: SetupPlanner, mix: TrafficMix, logs: Path, default: TrialTiming, budget: float
    ) -> None:
        self._setups, self._mix, self._logs, self._default = setups, mix, logs, default
        self._work = _sized(default, mix, setups.default, budget)
        self._timings: dict[Setup, TrialTiming] = {}
        self._stopped: set[Setup] = set()
        cores = hardware.usable_cores()
        self._cpus = cores, _logical_cpus(cores)

    def now(self) -> float:
        return time.monotonic()

    def changes(self, setup: Setup) -> Iterator[SetupChange]:
        shares = self._mix.seconds_by_phase(self._timing(setup).sample.rates)
        found = candidates(self._setups.launch(setup), self._cpus, self._mix, shares)
        return self._setups.changes(setup, found)

    def expected_seconds(self, setup: Setup, work: TrialSize) -> float:
        if setup in self._stopped:
            return self.longest_seconds(work)
        return self._timing(setup).seconds(self._at_least(work))

    def longest_seconds(self, work: TrialSize) -> float:
        return (
            _TIMEOUT_FACTOR * self._default.seconds(self._at_least(work)) + _TIMEOUT_EXTRA_SECONDS
        )

    async def measure(self, setup: Setup, work: TrialSize, seed: int, seconds: float) -> Rates:
        launch = self._setups.launch(setup)
        try:
            timing = await _timed(launch, self._at_least(work), self._logs, seconds, seed)
        except TrialTimeoutError:
            self._stopped.add(setup)
            raise
        self._stopped.discard(setup)
        if setup and (fault := sanity_fault(timing.sample, self._default.sample)):
            raise EngineError(f"Its output is not sane: {fault}.")
        self._timings[setup] = timing
        return timing.sample.rates

    def _timing(self, setup: Setup) -> TrialTiming:
        """Returns the last trial of the setup, or else of the nearest one that it comes from."""
        known = (self._timings.get(setup[:length]) for length in range(len(setup), 0, -1))
        return next(filter(None, known), None) or self._timings.get(setup, self._default)

    def _at_least(self, work: TrialSize) -> TrialSize:
        return replace(
            self._work,
            prompt_tokens=max(self._work.prompt_tokens, work.prompt_tokens),
            reply_tokens=max(self._work.reply_tokens, work.reply_tokens),
        )


async def first_trial(
    launch: LaunchPlan, mix: TrafficMix, logs: Path, seconds: float
) -> TrialTiming:
    """Runs the trial that brings the weights into memory and gives the reference output."""
    return await _timed(
        launch, replace(LEAST_WORK, clients=_clients(mix, launch)), logs, seconds, 0
    )


async def _timed(
    launch: LaunchPlan, work: TrialSize, logs: Path, seconds: float, seed: int
) -> TrialTiming:
    began = time.monotonic()
    sample = await run_trial(launch, work, logs, seconds=seconds, seed=seed)
    return TrialTiming(sample, max(time.monotonic() - began - _seconds_of(work, sample.rates), 0))


def _seconds_of(work: TrialSize, rates: Rates) -> float:
    tokens = {"prefill": work.prompt_tokens, "concurrency": work.clients * work.reply_tokens}
    return sum(tokens.get(phase, work.reply_tokens) / rate for phase, rate in rates.items())


def _sized(default: TrialTiming, mix: TrafficMix, launch: LaunchPlan, budget: float) -> TrialSize:
    """Returns work that is half prefill and half decode, and longer where loading is slow."""
    seconds = max(min(budget / _TRIALS_IN_BUDGET, _LONGEST_WORK_SECONDS), default.fixed_seconds / 2)
    rates, clients = default.sample.rates, _clients(mix, launch)
    per_token = _seconds_of(TrialSize(0, 1, clients), rates)
    prompt = min(seconds / 2 * rates["prefill"], mix.depth, _MOST_WORK.prompt_tokens)
    reply = min(seconds / 2 / per_token, _MOST_WORK.reply_tokens) if per_token else 0
    return TrialSize(
        max(round(prompt), LEAST_WORK.prompt_tokens),
        max(round(reply), LEAST_WORK.reply_tokens),
        clients,
    )


def _clients(mix: TrafficMix, launch: LaunchPlan) -> int:
    return min(mix.clients, launch.slots)


def _logical_cpus(cores: int) -> int:
    """Returns the usable cores' logical CPUs: none beyond an affinity mask or a quota."""
    import psutil

    is_whole_machine = cores == psutil.cpu_count(logical=False)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(allowed or cores, cores) if is_whole_machine else cores
