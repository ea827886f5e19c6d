"""The values worth trying for each knob of a planned launch, the likeliest gain first."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from stoker.bench.probes import Phase, Work
from stoker.bench.tune.contest import LEAST_WORK
from stoker.bench.tune.mix import Mix
from stoker.facts.launch import LaunchPlan, Option
from stoker.facts.memory import RAM
from stoker.plan import knobs
from stoker.plan.auto.reading import embeds
from stoker.plan.knobs import Knob
from stoker.plan.speculating import choices_of, draft_kinds, has_drafter

_WRITING: tuple[Phase, ...] = ("decode", "repetition", "concurrency")
_READING: tuple[Phase, ...] = ("prefill",)
_BATCHED: tuple[Phase, ...] = ("prefill", "repetition", "concurrency")
_ALL = (*_READING, *_WRITING)
# The share of these phases' time that a knob's first candidate may be hoped to save. They are
# guesses, and decide only the order.
_HOPES: dict[Knob, tuple[float, tuple[Phase, ...]]] = {
    knobs.PLACEMENT: (0.3, _ALL),
    knobs.THREADS: (0.2, ("decode",)),
    knobs.PREFILL_THREADS: (0.15, _BATCHED),
    knobs.OFFLOADING: (0.15, _READING),
    knobs.DRAFT_LENGTH: (0.15, _WRITING),
    knobs.NGRAM_LENGTH: (0.2, ("repetition",)),
    knobs.MICRO_BATCH: (0.1, _READING),
    knobs.FLASH_ATTENTION: (0.08, _ALL),
    knobs.SPECULATION: (0.05, _WRITING),
    knobs.REPACKING: (0.03, _ALL),
    knobs.BATCH: (0.01, _READING),
}
_NEED_WEIGHTS_IN_RAM = (knobs.THREADS, knobs.PREFILL_THREADS, knobs.REPACKING, knobs.OFFLOADING)
_DEFAULTS = {knobs.FLASH_ATTENTION: "auto", knobs.SPECULATION: "none", knobs.DRAFT_LENGTH: "3"}
_SWITCHES = {knobs.REPACKING: "--no-repack", knobs.OFFLOADING: "--no-op-offload"}
_TOKENS_TO_SEE_DRAFTS = 48
_DEEPEST_ATTENTION = 1024


@dataclass(frozen=True)
class Candidate:
    knob: Knob
    option: Option
    work: Work


def candidates(
    launch: LaunchPlan, cpus: tuple[int, int], mix: Mix, shares: Mapping[Phase, float]
) -> list[Candidate]:
    """`cpus` are the physical and the logical ones, and `shares` each phase's part of the time."""
    choices, ranked = choices_of(launch), []
    for knob, (hope, phases) in _HOPES.items():
        if knob.flag not in choices.flags:
            continue
        promise = hope * sum(shares.get(phase, 0) for phase in phases)
        present = option_in(launch, knob)
        options = dict.fromkeys(_option(knob, value) for value in _values(knob, launch, cpus))
        for index, option in enumerate(o for o in options if o != present and promise):
            work = _work(knob, option, present, mix)
            ranked.append((promise / (index + 1), Candidate(knob, option, work)))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: -pair[0])]


def option_in(launch: LaunchPlan, knob: Knob) -> Option:
    """The knob's value in effect, in one spelling, even if no flag gives it."""
    choices = choices_of(launch)
    if knob in _SWITCHES:
        return _option(knob, choices.is_on(knob.flag, True))
    if knob is knobs.PLACEMENT:
        return _option(knob, ",".join(_cards_used(launch)) or "none")
    default = choices.value("--threads") if knob is knobs.PREFILL_THREADS else _DEFAULTS.get(knob)
    return _option(knob, ",".join(choices.values(knob.flag)) or default or "")


def _option(knob: Knob, value: object) -> Option:
    if knob in _SWITCHES:
        return Option(knob.flag if value else _SWITCHES[knob], (), "tuned")
    return Option(knob.flag, (str(value),), "tuned")


def _values(knob: Knob, launch: LaunchPlan, cpus: tuple[int, int]) -> Iterable[object]:
    choices, (cores, logical) = choices_of(launch), cpus
    has_gpu, kinds = bool(_cards_used(launch)), draft_kinds(choices)
    fewer = [count for count in (cores * 3 // 4, cores // 2, cores - 1) if count]
    if knob in _NEED_WEIGHTS_IN_RAM and not _computes_on_cpu(launch):
        return ()
    if knob in (knobs.MICRO_BATCH, knobs.BATCH) and embeds(choices):
        return ()
    if knob is knobs.FLASH_ATTENTION and not (has_gpu or launch.engine.kernels.are_stock):
        return ("auto",)  # stoker's kernels gain most at depths that a trial does not reach.
    flash = choices.flags.get("--flash-attn")
    values: dict[Knob, Iterable[object]] = {
        knobs.THREADS: (cores, *fewer, logical),
        knobs.PREFILL_THREADS: (cores, logical, *fewer[:2]),
        knobs.PLACEMENT: _card_sets(launch),
        knobs.OFFLOADING: (True, False) if has_gpu else (),
        knobs.REPACKING: (True, False),
        knobs.FLASH_ATTENTION: ("auto", "off") if flash and "auto" in flash.hint else (),
        knobs.MICRO_BATCH: (512, 1024, 2048, 256) if has_gpu else (512, 256, 128, 1024),
        knobs.BATCH: (2048, 4096 if has_gpu else 512),
        knobs.SPECULATION: ("draft-mtp,ngram-simple", "ngram-simple", "none"),
        knobs.NGRAM_LENGTH: (15, 31, 11, 7) if "ngram-simple" in kinds else (),
        knobs.DRAFT_LENGTH: (3, 2, 5, 8) if has_drafter(launch) else (),
    }
    return values[knob]


def _card_sets(launch: LaunchPlan) -> Iterator[str]:
    cards = [device.name for device in launch.devices if device.name != RAM]
    if len(cards) > 1:
        yield from cards
        yield ",".join(cards)
    if launch.engine.devices and (not cards or _computes_on_cpu(launch)):
        yield "none"


def _cards_used(launch: LaunchPlan) -> list[str]:
    """A GPU that shares the system's memory is not among a plan's devices."""
    choices = choices_of(launch)
    if choices.value("--device") == "none" or choices.value("--gpu-layers", "0") == "0":
        return []
    own = [device.name for device in launch.devices if device.name != RAM and device.use.weights]
    return own or choices.values("--device") or [device.id for device in launch.engine.devices]


def _computes_on_cpu(launch: LaunchPlan) -> bool:
    is_split = any(note.code == "partial-offload" for note in launch.plan.notes)
    return is_split or not _cards_used(launch)


def _work(knob: Knob, option: Option, present: Option, mix: Mix) -> Work:
    if knob in (knobs.MICRO_BATCH, knobs.BATCH):
        smaller, larger = sorted(int(each.values[0]) for each in (option, present))
        return replace(LEAST_WORK, prompt_tokens=min(larger, 2 * smaller))
    if knob is knobs.FLASH_ATTENTION:  # What it saves grows with the context.
        return replace(LEAST_WORK, prompt_tokens=min(round(mix.depth), _DEEPEST_ATTENTION))
    if knob in (knobs.SPECULATION, knobs.NGRAM_LENGTH, knobs.DRAFT_LENGTH):
        return replace(LEAST_WORK, reply_tokens=_TOKENS_TO_SEE_DRAFTS)
    return LEAST_WORK
