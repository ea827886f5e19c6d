"""Compares an engine with the one in use, before it takes that one's place."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from stoker.bench.probes import Sample, Work, sanity_fault
from stoker.bench.trials import TrialTimeoutError, paired_rounds, run_trial
from stoker.bench.upgrade_verdict import Pair, is_settled, speed_fault
from stoker.errors import StokerError
from stoker.facts.engine import Engine
from stoker.facts.model import Model
from stoker.facts.reports import OnProgress, Progress
from stoker.launch.config import Source
from stoker.launch.plan import LaunchPlan
from stoker.launch.preset.keys import from_keys
from stoker.launch.sources import for_server, resolve
from stoker.runtime.planning import plan_model
from stoker.settings import Settings

# Drafts would measure how much the text repeats, and a small context loads quickly.
_CONFIG = from_keys({"SPEC": "off", "CTX": "1024", "PARALLEL": "1"}, Source.PRESET)
_WORK_ON_CPU, _WORK_ON_GPU = Work(128, 24), Work(512, 96)
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7
_SECONDS_FOR_ROUNDS = 90
_LONGEST_TRIAL_SECONDS = 180
_TIMES_AS_LONG = 6
# A GPU's driver may compile the kernels at an engine's first start.
_PATIENCE_SECONDS, _PATIENCE_SECONDS_ON_GPU = 30, 120


class NoBaselineError(StokerError):
    """The engine in use cannot run the model, so that says nothing about the other."""


@dataclass
class Comparison:
    model: Model
    current: Engine
    candidate: Engine
    pairs: list[Pair] = field(default_factory=list)
    fault: str = ""
    """Why the candidate is not fit to take over; it completes "On MODEL, ENGINE ..."."""


def compare_engines(
    current: Engine,
    candidate: Engine,
    models: Sequence[Model],
    settings: Settings,
    on_progress: OnProgress,
) -> Comparison:
    """On the first of `models` that the current engine can run."""
    reasons = []
    for model in models:
        on_progress(Progress(f"Comparing {candidate.name} with {current.name} on {model.name}"))
        try:
            return asyncio.run(_Contest(Comparison(model, current, candidate), settings).run())
        except NoBaselineError as error:
            reasons.append(f"{current.name} cannot run {model.name}. {error}")
    raise NoBaselineError("\n".join(reasons) or "There is no model to run.")


class _Contest:
    def __init__(self, comparison: Comparison, settings: Settings) -> None:
        self._comparison = comparison
        self._settings = settings
        self._work = _WORK_ON_GPU if comparison.current.devices else _WORK_ON_CPU
        self._current_seconds = 0.0

    async def run(self) -> Comparison:
        comparison = self._comparison
        try:
            comparison.fault = await self._first_fault()
        except NoBaselineError:
            raise
        except TrialTimeoutError as error:
            comparison.fault = (
                f"hangs or is far slower. {error} "
                f"{comparison.current.name} took {self._current_seconds:.1f} s."
            )
        except StokerError as error:
            comparison.fault = f"fails. {error}"
        return comparison

    async def _first_fault(self) -> str:
        pairs, deadline = self._comparison.pairs, time.monotonic() + _SECONDS_FOR_ROUNDS
        sides = self._run_current, self._run_candidate
        rounds = paired_rounds(*sides, lambda run, number: run(number), _MOST_ROUNDS)
        async with aclosing(rounds):
            async for current, candidate in rounds:
                pairs.append(Pair(current.rates, candidate.rates))
                if fault := sanity_fault(candidate, current):
                    return f"gives wrong output: {fault}."
                is_late = len(pairs) >= _FEWEST_ROUNDS and time.monotonic() > deadline
                if is_late or is_settled(pairs):
                    break
        return speed_fault(pairs, self._comparison.current.name)

    async def _run_current(self, seed: int) -> Sample:
        began = time.monotonic()
        try:
            sample = await self._trial(self._comparison.current, _LONGEST_TRIAL_SECONDS, seed)
        except StokerError as error:
            raise NoBaselineError(str(error)) from error
        self._current_seconds = max(self._current_seconds, time.monotonic() - began)
        return sample

    async def _run_candidate(self, seed: int) -> Sample:
        engine, seconds = self._comparison.candidate, _TIMES_AS_LONG * self._current_seconds
        patience = _PATIENCE_SECONDS_ON_GPU if engine.devices else _PATIENCE_SECONDS
        most = _LONGEST_TRIAL_SECONDS + self._current_seconds
        return await self._trial(engine, min(max(seconds, patience), most), seed)

    async def _trial(self, engine: Engine, seconds: float, seed: int) -> Sample:
        logs = self._settings.paths.logs
        return await run_trial(self._plan(engine), self._work, logs, seconds=seconds, seed=seed)

    def _plan(self, engine: Engine) -> LaunchPlan:
        model = replace(self._comparison.model, projector=None, draft=None)
        launch = plan_model(
            model,
            resolve(for_server(self._settings, engine, _CONFIG), model),
            engine,
            self._settings,
        )
        if launch.engine.identity != engine.identity:
            raise NoBaselineError("The model needs Ollama's engine, whichever is in use.")
        return launch
