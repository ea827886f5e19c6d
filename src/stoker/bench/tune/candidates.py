"""The values worth trying for each knob of a planned launch, the likeliest gain first."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stoker.bench.trials import Phase, TrialSize
from stoker.bench.tune.mix import TrafficMix
from stoker.bench.tune.search import LEAST_WORK
from stoker.engine.info import RAM
from stoker.launch import tuning
from stoker.launch.config import Choice, ModelConfig, Source, draft_kinds, has_drafter
from stoker.launch.flags import read_flags
from stoker.launch.plan import LaunchPlan
from stoker.launch.tuning import Knob
from stoker.launch.values import SWITCH

_DECODE: tuple[Phase, ...] = ("decode", "repetition", "concurrency")
_PREFILL: tuple[Phase, ...] = ("prefill",)
_BATCHED: tuple[Phase, ...] = ("prefill", "repetition", "concurrency")
_ALL = (*_PREFILL, *_DECODE)
# The share of these phases' time that a knob's first candidate may be hoped to save. They are
# guesses, and decide only the order.
_EXPECTED_SAVINGS: dict[Knob, tuple[float, tuple[Phase, ...]]] = {
    tuning.PLACEMENT: (0.3, _ALL),
    tuning.THREADS: (0.2, ("decode",)),
    tuning.PREFILL_THREADS: (0.15, _BATCHED),
    tuning.OFFLOADING: (0.15, _PREFILL),
    tuning.DRAFT_LENGTH: (0.15, _DECODE),
    tuning.NGRAM_LENGTH: (0.2, ("repetition",)),
    tuning.MICRO_BATCH: (0.1, _PREFILL),
    tuning.FLASH_ATTENTION: (0.08, _ALL),
    tuning.SPECULATION: (0.05, _DECODE),
    tuning.REPACKING: (0.03, _ALL),
    tuning.BATCH: (0.01, _PREFILL),
}
_NEED_WEIGHTS_IN_RAM = (tuning.THREADS, tuning.PREFILL_THREADS, tuning.REPACKING, tuning.OFFLOADING)
_TOKENS_TO_SEE_DRAFTS = 48
_DEEPEST_ATTENTION = 1024


@dataclass(frozen=True)
class KnobValue:
    knob: Knob
    choice: Choice[Any]
    work: TrialSize


def candidates(
    launch: LaunchPlan, cpus: tuple[int, int], mix: TrafficMix, shares: Mapping[Phase, float]
) -> list[KnobValue]:
    """Ranks the values by the time that each may save.

    `cpus` counts the physical and the logical ones, and `shares` is each phase's part of the time.
    """
    ranked = []
    for knob, (saving, phases) in _EXPECTED_SAVINGS.items():
        if not launch.config.supports(knob.setting):
            continue
        expected = saving * sum(shares.get(phase, 0) for phase in phases)
        present = choice_in(launch, knob)
        choices = dict.fromkeys(_tuned(knob, value) for value in _values(knob, launch, cpus))
        for index, choice in enumerate(c for c in choices if c != present and expected):
            work = _work(knob, choice, present, mix)
            ranked.append((expected / (index + 1), KnobValue(knob, choice, work)))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: -pair[0])]


def choice_in(launch: LaunchPlan, knob: Knob) -> Choice[Any]:
    """Returns the knob's value in effect, even if no flag gives it."""
    config = launch.config
    if knob is tuning.PLACEMENT:
        return _tuned(knob, tuple(_gpus_used(launch)) or ("none",))
    if knob is tuning.SPECULATION:
        return _tuned(knob, config.draft_kinds or ("none",))
    if knob is tuning.PREFILL_THREADS and not config.has(knob.setting):
        return _tuned(knob, config.threads)
    return _tuned(knob, config.get(knob.setting))


def _tuned(knob: Knob, value: object) -> Choice[Any]:
    return Choice(
        knob.setting, value, Source.TUNED, flag="" if knob.setting.type is SWITCH else knob.flag
    )


def _values(knob: Knob, launch: LaunchPlan, cpus: tuple[int, int]) -> Iterable[object]:
    config, (cores, logical) = launch.config, cpus
    has_gpu, kinds = bool(_gpus_used(launch)), draft_kinds(config)
    fewer = [count for count in (cores * 3 // 4, cores // 2, cores - 1) if count]
    if knob in _NEED_WEIGHTS_IN_RAM and not _computes_on_cpu(launch):
        return ()
    if knob in (tuning.MICRO_BATCH, tuning.BATCH) and config.embeds:
        return ()
    if knob is tuning.FLASH_ATTENTION and not (has_gpu or launch.engine.kernels.are_stock):
        return ("auto",)  # stoker's kernels gain most at depths that a trial does not reach.
    flash = read_flags(launch.engine.help).get("--flash-attn")
    values: dict[Knob, Iterable[object]] = {
        tuning.THREADS: (cores, *fewer, logical),
        tuning.PREFILL_THREADS: (cores, logical, *fewer[:2]),
        tuning.PLACEMENT: _gpu_sets(launch),
        tuning.OFFLOADING: (True, False) if has_gpu else (),
        tuning.REPACKING: (True, False),
        tuning.FLASH_ATTENTION: ("auto", "off") if flash and "auto" in flash.hint else (),
        tuning.MICRO_BATCH: (512, 1024, 2048, 256) if has_gpu else (512, 256, 128, 1024),
        tuning.BATCH: (2048, 4096 if has_gpu else 512),
        tuning.SPECULATION: (("draft-mtp", "ngram-simple"), ("ngram-simple",), ("none",)),
        tuning.NGRAM_LENGTH: (15, 31, 11, 7) if "ngram-simple" in kinds else (),
        tuning.DRAFT_LENGTH: (3, 2, 5, 8) if has_drafter(config) else (),
    }
    return values[knob]


def _gpu_sets(launch: LaunchPlan) -> Iterator[tuple[str, ...]]:
    gpus = [device.name for device in launch.devices if device.name != RAM]
    if len(gpus) > 1:
        yield from zip(gpus)
        yield tuple(gpus)
    if launch.engine.devices and (not gpus or _computes_on_cpu(launch)):
        yield ("none",)


def _gpus_used(launch: LaunchPlan) -> list[str]:
    """Returns the GPUs with weights. One that shares the system's memory is no planned device."""
    config = launch.config
    if config.devices == ("none",) or not (
        config.has(ModelConfig.gpu_layers) and config.gpu_layers
    ):
        return []
    own = [device.name for device in launch.devices if device.name != RAM and device.use.weights]
    return own or list(config.devices) or [device.id for device in launch.engine.devices]


def _computes_on_cpu(launch: LaunchPlan) -> bool:
    is_split = any(note.code == "partial-offload" for note in launch.notes)
    return is_split or not _gpus_used(launch)


def _work(knob: Knob, choice: Choice[Any], present: Choice[Any], mix: TrafficMix) -> TrialSize:
    """Returns the smallest trial in which the change of value shows."""
    if knob in (tuning.MICRO_BATCH, tuning.BATCH):
        smaller, larger = sorted((choice.value, present.value))
        return replace(LEAST_WORK, prompt_tokens=min(larger, 2 * smaller))
    if knob is tuning.FLASH_ATTENTION:  # What it saves grows with the context.
        return replace(LEAST_WORK, prompt_tokens=min(round(mix.depth), _DEEPEST_ATTENTION))
    if knob in (tuning.SPECULATION, tuning.NGRAM_LENGTH, tuning.DRAFT_LENGTH):
        return replace(LEAST_WORK, reply_tokens=_TOKENS_TO_SEE_DRAFTS)
    return LEAST_WORK
