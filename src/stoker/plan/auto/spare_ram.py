"""What is done with the RAM that a plan leaves: mapping, the prompt cache and checkpoints."""

from dataclasses import replace

from stoker.facts.memory import RAM
from stoker.facts.units import MIB
from stoker.plan.auto.trials import Trial, Trials, may_unmap

_ENGINE_CACHE_MIB = 8192
_ENGINE_CHECKPOINTS = 32
_FEWEST_CHECKPOINTS = 2
# For each of the prompt cache and the checkpoints, which grow with use; other models need RAM too.
_SHARE_OF_SPARE = 1 / 4
_SHARE_WHEN_MAPPED = 1 / 2


def bound_caches(trial: Trial) -> Trial:
    ram = trial.devices[0]
    allowance = int(max(ram.capacity - ram.use.total, 0) * _SHARE_OF_SPARE)
    size = min(allowance // MIB, _ENGINE_CACHE_MIB)
    choices = trial.choices.choose("--cache-ram", size, "MiB for idle prompts, within free RAM")
    each = trial.estimate.checkpoint * trial.context.slots
    if each * _ENGINE_CHECKPOINTS > allowance:
        count = max(allowance // each, _FEWEST_CHECKPOINTS)
        choices = choices.choose("--ctx-checkpoints", count, "for each slot, within free RAM")
    return replace(trial, choices=choices)


def choose_mapping(trials: Trials, trial: Trial) -> Trial:
    """Mapping is the engine's default, but holds repacked weights twice."""
    if not may_unmap(trial.choices):
        return trial
    mapped = _reloaded(trials, trial, is_mapped=True, repacks=trial.estimate.load.repacks)
    ram = mapped.devices[0]
    if ram.use.total <= ram.capacity * _SHARE_WHEN_MAPPED or mapped.uses[RAM] == trial.uses[RAM]:
        return mapped
    if not trial.fits:
        reason = "only weights that stay as in the file can be dropped and read again"
        choices = trial.choices.choose("--no-repack", None, reason)
        return replace(_reloaded(trials, trial, is_mapped=True, repacks=False), choices=choices)
    reason = "a mapped file would stay in RAM beside its repacked copy"
    choices = trial.choices.choose("--load-mode", "none", reason)
    if "--load-mode" not in choices.flags:
        choices = choices.choose("--no-mmap", None, reason)
    return replace(trial, choices=choices)


def _reloaded(trials: Trials, trial: Trial, *, is_mapped: bool, repacks: bool) -> Trial:
    estimate = trials.estimate(replace(trial.estimate.load, is_mapped=is_mapped, repacks=repacks))
    return replace(trial, estimate=estimate, uses=estimate.use(trial.placement))
