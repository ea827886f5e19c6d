"""Compares an engine with the one in use, before it takes that one's place.

Both run the same trials on one of the user's models. The candidate is refused if it fails, hangs,
gives wrong output, or is slower by more than noise.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean, median_high
from typing import NamedTuple

from stoker.bench.compare import Thresholds, judge, paired_rounds
from stoker.bench.trials import (
    Phase,
    Rates,
    TrialResult,
    TrialSize,
    TrialTimeoutError,
    run_trial,
    sanity_fault,
)
from stoker.engine.info import Engine
from stoker.engine.log import launched_models
from stoker.errors import StokerError
from stoker.gguf.model import model_facts
from stoker.launch.config import Source
from stoker.launch.gather import plan_model
from stoker.launch.preset.keys import from_keys
from stoker.launch.sources import for_server, resolve
from stoker.models.in_place import open_file
from stoker.models.model import Model
from stoker.models.store import Store
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.units import GIB

_TYPICAL_TURN: Mapping[Phase, int] = {"prefill": 512, "decode": 128}
"""The tokens of a typical turn. Prefill counts only as a part of it, so faster decoding can make up
for slower prefill, but not the reverse."""
_FAR_SLOWER, _SLOWER, _AS_FAST = 0.4, 0.8, 0.92
_SLOWDOWN = Thresholds(least_mean=1 / _SLOWER)

# Drafts would measure how much the text repeats, and a small context loads quickly.
_CONFIG = from_keys({"SPEC": "off", "CTX": "1024", "PARALLEL": "1"}, Source.PRESET)
_WORK_ON_CPU, _WORK_ON_GPU = TrialSize(128, 24), TrialSize(512, 96)
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 7
_SECONDS_FOR_ROUNDS = 90
_LONGEST_TRIAL_SECONDS = 180
_TIMES_AS_LONG = 6
# A GPU's driver may compile the kernels at an engine's first start.
_PATIENCE_SECONDS, _PATIENCE_SECONDS_ON_GPU = 30, 120
_SMALL_ON_CPU, _SMALL_ON_GPU = 2 * GIB, 10 * GIB
_MOST_TRIED = 3


class NoBaselineError(StokerError):
    """The engine in use cannot run the model, so that says nothing about the other."""


class Pair(NamedTuple):
    """Both engines' rates in one round."""

    current: Rates
    candidate: Rates


@dataclass
class EngineComparison:
    model: Model
    current: Engine
    candidate: Engine
    pairs: list[Pair] = field(default_factory=list)
    fault: str = ""
    """Why the candidate is not fit to take over; it completes "On MODEL, ENGINE ..."."""


def models_to_try(settings: Settings, current: Engine) -> list[Model]:
    """Returns chat models first: small ones by how lately they were used, then by size."""
    used = launched_models(settings.paths.logs)
    models = {str(model.weights[0]): model for model in Store(settings.paths).models()}
    for path in set(used) - set(models):
        with contextlib.suppress(StokerError, OSError):
            models[path] = open_file(path)
    small = _SMALL_ON_GPU if current.devices else _SMALL_ON_CPU
    ranks = {}
    for path, model in models.items():
        recency = used.index(path) if path in used and model.size <= small else len(used)
        with contextlib.suppress(StokerError, OSError):
            ranks[path] = model_facts(model.weights).kind != "generation", recency, model.size
    return [models[path] for path in sorted(ranks, key=ranks.__getitem__)[:_MOST_TRIED]]


def compare_engines(
    current: Engine,
    candidate: Engine,
    models: Sequence[Model],
    settings: Settings,
    on_progress: OnProgress,
) -> EngineComparison:
    """Compares the engines on the first of `models` that the current one can run."""
    reasons = []
    for model in models:
        on_progress(Progress(f"Comparing {candidate.name} with {current.name} on {model.name}"))
        comparison = EngineComparison(model, current, candidate)
        try:
            comparison.fault = asyncio.run(_run_rounds(comparison, settings))
            return comparison
        except NoBaselineError as error:
            reasons.append(f"{current.name} cannot run {model.name}. {error}")
    raise NoBaselineError("\n".join(reasons) or "There is no model to run.")


def is_settled(pairs: Sequence[Pair]) -> bool:
    """Returns whether more rounds are unlikely to change the verdict."""
    if len(pairs) < 2:
        return False
    scores = _ratios(pairs)
    is_far_slower = any(max(ratios) < _FAR_SLOWER for ratios in scores)
    return is_far_slower or all(geometric_mean(ratios) >= _AS_FAST for ratios in scores)


def speed_fault(pairs: Sequence[Pair], current: str) -> str:
    """Returns why the candidate is too slow to replace the engine `current`, or else ""."""
    scores = [(judge([1 / r for r in ratios], _SLOWDOWN)[0], ratios) for ratios in _ratios(pairs)]
    if any(slowdown == "significant" or max(ratios) < _SLOWER for slowdown, ratios in scores):
        return f"is clearly slower than {current}."
    # Other programs widen the interval until half the speed is no longer clearly slower.
    if any(slowdown == "inconclusive" and median_high(r) < _SLOWER for slowdown, r in scores):
        return (
            f"seems slower than {current}, but the rounds disagree. "
            "Try again while nothing else runs."
        )
    return ""


def _ratios(pairs: Sequence[Pair]) -> list[list[float]]:
    """Returns the candidate's relative speed in each round: in a whole turn, and in decode."""
    turns = [_turn_seconds(pair.current) / _turn_seconds(pair.candidate) for pair in pairs]
    if "decode" not in pairs[0].current:
        return [turns]
    return [turns, [pair.candidate["decode"] / pair.current["decode"] for pair in pairs]]


def _turn_seconds(rates: Rates) -> float:
    return sum(tokens / rates[phase] for phase, tokens in _TYPICAL_TURN.items() if phase in rates)


async def _run_rounds(comparison: EngineComparison, settings: Settings) -> str:
    """Fills the comparison's `pairs`, and returns the candidate's first fault, or else ""."""
    current, candidate, pairs = comparison.current, comparison.candidate, comparison.pairs
    model = replace(comparison.model, projector=None, draft=None)
    work = _WORK_ON_GPU if current.devices else _WORK_ON_CPU
    patience = _PATIENCE_SECONDS_ON_GPU if candidate.devices else _PATIENCE_SECONDS
    current_seconds, deadline = 0.0, time.monotonic() + _SECONDS_FOR_ROUNDS

    async def trial(engine: Engine, seconds: float, seed: int) -> TrialResult:
        config = resolve(for_server(settings, engine, _CONFIG), model)
        launch = plan_model(model, config, engine, settings)
        if launch.engine.identity != engine.identity:
            raise NoBaselineError("The model needs Ollama's engine, whichever is in use.")
        return await run_trial(launch, work, settings.paths.logs, seconds=seconds, seed=seed)

    async def run_current(seed: int) -> TrialResult:
        nonlocal current_seconds
        began = time.monotonic()
        try:
            result = await trial(current, _LONGEST_TRIAL_SECONDS, seed)
        except StokerError as error:
            raise NoBaselineError(str(error)) from error
        current_seconds = max(current_seconds, time.monotonic() - began)
        return result

    async def run_candidate(seed: int) -> TrialResult:
        seconds = max(_TIMES_AS_LONG * current_seconds, patience)
        return await trial(candidate, min(seconds, _LONGEST_TRIAL_SECONDS + current_seconds), seed)

    rounds = paired_rounds(
        (run_current, run_candidate), lambda run, seed: run(seed), range(_MOST_ROUNDS)
    )
    try:
        async for old, new in rounds:
            pairs.append(Pair(old.rates, new.rates))
            if fault := sanity_fault(new, old):
                return f"gives wrong output: {fault}."
            is_late = len(pairs) >= _FEWEST_ROUNDS and time.monotonic() > deadline
            if is_late or is_settled(pairs):
                break
    except NoBaselineError:
        raise
    except TrialTimeoutError as error:
        return f"hangs or is far slower. {error} {current.name} took {current_seconds:.1f} s."
    except StokerError as error:
        return f"fails. {error}"
    return speed_fault(pairs, current.name)
