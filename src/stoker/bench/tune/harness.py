"""Real trials for the search, sized to the model's speed and to the budget."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stoker import hardware
from stoker.bench.trials import Sample, TrialTimeoutError, Work, run_trial, sanity_fault
from stoker.bench.tune.candidates import candidates
from stoker.bench.tune.mix import Rates, TrafficMix
from stoker.bench.tune.search import LEAST_WORK, Move, Setup
from stoker.bench.tune.setups import SetupPlanner
from stoker.errors import EngineError
from stoker.launch.plan import LaunchPlan

_MOST_WORK = Work(prompt_tokens=8192, reply_tokens=128)
_TRIALS_IN_BUDGET = 150
_LONGEST_WORK_SECONDS = 4
_SLOWEST_OF_USE = 4
_SECONDS_OF_GRACE = 5


@dataclass(frozen=True)
class Pace:
    """What one trial showed of how long others will take."""

    sample: Sample
    fixed_seconds: float
    """Loading, stopping and the fixed prompts."""

    def seconds(self, work: Work) -> float:
        return self.fixed_seconds + _seconds_of(work, self.sample.rates)


class EngineHarness:
    def __init__(
        self, setups: SetupPlanner, mix: TrafficMix, logs: Path, usual: Pace, budget: float
    ) -> None:
        self._setups, self._mix, self._logs, self._usual = setups, mix, logs, usual
        self._work = _sized(usual, mix, setups.usual, budget)
        self._paces: dict[Setup, Pace] = {}
        self._stopped: set[Setup] = set()
        cores = hardware.usable_cores()
        self._cpus = cores, _logical_cpus(cores)

    def now(self) -> float:
        return time.monotonic()

    def moves(self, setup: Setup) -> Iterator[Move]:
        shares = self._mix.seconds_by_phase(self._pace(setup).sample.rates)
        found = candidates(self._setups.launch(setup), self._cpus, self._mix, shares)
        return self._setups.moves(setup, found)

    def expected_seconds(self, setup: Setup, work: Work) -> float:
        if setup in self._stopped:
            return self.longest_seconds(work)
        return self._pace(setup).seconds(self._at_least(work))

    def longest_seconds(self, work: Work) -> float:
        return _SLOWEST_OF_USE * self._usual.seconds(self._at_least(work)) + _SECONDS_OF_GRACE

    async def measure(self, setup: Setup, work: Work, seed: int, seconds: float) -> Rates:
        launch = self._setups.launch(setup)
        try:
            pace = await _timed(launch, self._at_least(work), self._logs, seconds, seed)
        except TrialTimeoutError:
            self._stopped.add(setup)
            raise
        self._stopped.discard(setup)
        if setup and (fault := sanity_fault(pace.sample, self._usual.sample)):
            raise EngineError(f"Its output is not sane: {fault}.")
        self._paces[setup] = pace
        return pace.sample.rates

    def _pace(self, setup: Setup) -> Pace:
        """One that has not run yet is taken to be as fast as the one that it comes from."""
        known = (self._paces.get(setup[:length]) for length in range(len(setup), 0, -1))
        return next(filter(None, known), None) or self._paces.get(setup, self._usual)

    def _at_least(self, work: Work) -> Work:
        return replace(
            self._work,
            prompt_tokens=max(self._work.prompt_tokens, work.prompt_tokens),
            reply_tokens=max(self._work.reply_tokens, work.reply_tokens),
        )


async def first_pace(launch: LaunchPlan, mix: TrafficMix, logs: Path, seconds: float) -> Pace:
    """This trial also brings the file into memory, and gives the output that counts as sane."""
    return await _timed(
        launch, replace(LEAST_WORK, clients=_clients(mix, launch)), logs, seconds, 0
    )


async def _timed(launch: LaunchPlan, work: Work, logs: Path, seconds: float, seed: int) -> Pace:
    began = time.monotonic()
    sample = await run_trial(launch, work, logs, seconds=seconds, seed=seed)
    return Pace(sample, max(time.monotonic() - began - _seconds_of(work, sample.rates), 0))


def _seconds_of(work: Work, rates: Rates) -> float:
    tokens = {"prefill": work.prompt_tokens, "concurrency": work.clients * work.reply_tokens}
    return sum(tokens.get(phase, work.reply_tokens) / rate for phase, rate in rates.items())


def _sized(usual: Pace, mix: TrafficMix, launch: LaunchPlan, budget: float) -> Work:
    """Half of the time reads and half writes. A long load deserves a longer look."""
    seconds = max(min(budget / _TRIALS_IN_BUDGET, _LONGEST_WORK_SECONDS), usual.fixed_seconds / 2)
    rates, clients = usual.sample.rates, _clients(mix, launch)
    per_token = _seconds_of(Work(0, 1, clients), rates)
    prompt = min(seconds / 2 * rates["prefill"], mix.depth, _MOST_WORK.prompt_tokens)
    reply = min(seconds / 2 / per_token, _MOST_WORK.reply_tokens) if per_token else 0
    return Work(
        max(round(prompt), LEAST_WORK.prompt_tokens),
        max(round(reply), LEAST_WORK.reply_tokens),
        clients,
    )


def _clients(mix: TrafficMix, launch: LaunchPlan) -> int:
    return min(mix.clients, launch.slots)


def _logical_cpus(cores: int) -> int:
    """Those of the usable cores, so none beyond an affinity mask or a container's quota."""
    import psutil

    is_whole_machine = cores == psutil.cpu_count(logical=False)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(allowed or cores, cores) if is_whole_machine else cores
