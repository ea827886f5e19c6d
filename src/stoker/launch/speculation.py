"""Speculative decoding: the drafts that the planner chooses, and a plan with fewer of them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from stoker.engine.info import RAM
from stoker.launch.candidates import Candidate
from stoker.launch.config import (
    NGRAM_LENGTHS,
    Choice,
    ModelConfig,
    Source,
    draft_kinds,
    has_drafter,
)
from stoker.launch.plan import LaunchFacts, LaunchPlan
from stoker.launch.preset import rules
from stoker.launch.preset import speculation as preset
from stoker.launch.preset.gpus import offload_threshold
from stoker.launch.preset.inputs import Inputs, Obstacle
from stoker.notes import Note

_C = ModelConfig
Probabilities = Literal["none", "logits", "sampled"]
"""What a reply reports of each token: nothing, the model's own, or those left after sampling."""

HEAD_LEFT_OUT = Note(
    "spec-head-unused",
    "The model's MTP head is idle: its memory is better spent on the model. SPEC=mtp insists.",
)
# Unlike ngram-mod, this kind keeps no table: a restored conversation drafts as a resident one does,
# and one caller's text never shows in the speed of another's.
NGRAMS = "ngram-simple"
# Tokens that must match, and tokens drafted. A CPU pays for each token of a wrong draft. Stock
# kernels need a batch of 16, a draft and the token before it, to be quick; stoker's need no more
# than 6, so a wrong draft wastes little.
_WITH_KERNELS, _ON_A_CPU, _ON_A_GPU, _CAUTIOUS = (5, 5), (6, 15), (4, 11), (10, 11)
_MODES_OPEN_TO_NGRAMS = ("", "auto", "mtp")
_FLAWED_HEADS = ("qwen4exp",)
# Older engines give every drafted token a probability of 1, and no --help says when that ended.
# An engine that lists this kind of draft is known to be past it.
_REPORTS_DRAFTED_LOGITS = "draft-lilicorr"
_DESCRIBE_DRAFTING = ("spec-draft", "spec-draft-unplaced", "spec-ngram", "spec-ngram-hybrid")


def with_named_draft(
    config: ModelConfig, notes: tuple[Note, ...], inputs: Inputs, facts: LaunchFacts
) -> tuple[ModelConfig, tuple[Note, ...]]:
    """Turns drafting on for a named draft model, which the engine would load and leave idle."""
    if not _may_choose(config, facts):
        return config, notes
    if config.speculation == "off":
        return config.without(_C.draft_model), notes
    others = tuple(note for note in notes if note.code != "draft-unused")
    if facts.draft.header and config.draft_model:
        found = preset.drafter_of(inputs, facts.draft.header, config.draft_model)
        if isinstance(found, Obstacle):  # The engine tells the other kinds of head by itself.
            return config, notes
    elif preset.has_separate_draft(inputs) and not config.speculation:
        found = preset.find_drafter(inputs)
        if isinstance(found, Obstacle):
            return config, (*others, found.note("spec", "MODEL_DRAFT is not used"))
        config = config.put(inputs.honour(_C.draft_model, found.path, key=_C.draft_name))
    else:
        return config, notes
    length = rules.run([preset.draft_length], inputs)
    config = config.choose(_C.draft_kinds, (found.kind,), "the draft model drafts")
    return config.add(*length.choices), (*others, *length.notes)


def can_use_head(candidate: Candidate, inputs: Inputs, facts: LaunchFacts) -> bool:
    config = candidate.config
    return (
        not config.speculation
        and _may_choose(config, facts)
        and not (facts.draft.header or config.workers)
        and preset.find_drafter(inputs) == preset.Drafter(preset.MTP)
        and min(_batch_limits(candidate, inputs)) > _C.draft_length.default
        and facts.header.architecture not in _FLAWED_HEADS
        and not 0 < inputs.facts.engine_build < preset.OLDEST_AUTOMATIC_BUILD
    )


def with_head(config: ModelConfig, inputs: Inputs) -> ModelConfig:
    config = config.choose(_C.draft_kinds, (preset.MTP,), "the model's own head drafts")
    return config.add(*rules.run([preset.draft_length], inputs).choices)


def head_pays(headed: Candidate, plain: Candidate) -> bool:
    """A head may take some of an automatic context, but no slots, and nothing from a GPU."""
    return (
        headed.fits
        and headed.is_reduced <= plain.is_reduced
        and headed.placement.layers >= plain.placement.layers
        and headed.placement.cpu_experts <= plain.placement.cpu_experts
        and 2 * headed.params.ctx_size >= plain.params.ctx_size
    )


def choose_ngrams(chosen: Candidate, inputs: Inputs, facts: LaunchFacts) -> Candidate:
    """N-grams take no memory to speak of, so they are chosen when everything else is."""
    config = chosen.config
    drafter = config.choice(_C.draft_kinds)
    if (
        config.speculation not in _MODES_OPEN_TO_NGRAMS
        or not (drafter.source is Source.AUTO if drafter else _may_choose(config, facts))
        or (config.draft_model and not drafter)
        or not config.supports(_C.ngram_length)
    ):
        return chosen
    caution = _cost_of_a_miss(chosen)
    on_a_cpu = _ON_A_CPU if facts.engine.kernels.are_stock else _WITH_KERNELS
    match, length = _CAUTIOUS if caution else _ON_A_GPU if chosen.placement.gpus else on_a_cpu
    length = max(length, config.ngram_match if config.has(_C.ngram_match) else match)
    length = min(length, *(size - 1 for size in _batch_limits(chosen, inputs)))
    if length < match:  # The engine drafts no less than it matches.
        return chosen
    reason = "drafts what repeats the context; SPEC=off stops it"
    reason = f"{drafter.reason}, and n-grams do" if drafter else reason
    config = config.choose(_C.draft_kinds, (*config.draft_kinds, NGRAMS), reason)
    config = config.choose(_C.ngram_match, match, caution or "tokens that must match")
    return replace(chosen, config=config.choose(_C.ngram_length, length, "tokens drafted at once"))


def _batch_limits(candidate: Candidate, inputs: Inputs) -> Iterator[int]:
    """Yields the limits on one slot's draft. The engine aborts unless all fit one batch."""
    yield min(candidate.config.batch, candidate.params.ctx_size) // candidate.params.slots
    if _is_split(candidate):  # A larger batch would have the weights in RAM copied to the GPU.
        yield offload_threshold(inputs) - 1


def _cost_of_a_miss(candidate: Candidate) -> str:
    if any(use.recurrent for use in candidate.uses.values()):
        return "long matches only: a wrong draft means restoring the recurrent state"
    is_in_ram = not candidate.placement.gpus or _is_split(candidate)
    if any(candidate.estimate.weights.experts) and is_in_ram:
        return "long matches only: each drafted token reads other experts from RAM"
    return ""


def _is_split(candidate: Candidate) -> bool:
    placement, estimate = candidate.placement, candidate.estimate
    return bool(placement.gpus) and bool(
        placement.layers < estimate.layers
        or placement.cpu_experts
        or placement.cpu_feed_forward
        or estimate.weights.overridden[RAM]
    )


def _may_choose(config: ModelConfig, facts: LaunchFacts) -> bool:
    return (
        facts.header.kind == "generation"
        and not config.embeds
        and not config.has(_C.draft_kinds, _C.default_drafts, _C.draft_repository)
        and config.split_mode != "tensor"
    )


def is_about_drafts(choice: Choice[Any]) -> bool:
    names = choice.setting.flag.spellings
    return any(name.startswith("--spec-") or "-draft" in name for name in names)


def breaks_probabilities(plan: LaunchPlan, wanted: Probabilities) -> bool:
    """Whether drafts would spoil them. No engine reports a drafted token's after sampling."""
    is_reported = wanted == "logits" and _REPORTS_DRAFTED_LOGITS in plan.engine.help
    return wanted != "none" and not is_reported and bool(draft_kinds(plan.config))


def without_speculation(plan: LaunchPlan, note: Note, *kept: Choice[Any]) -> LaunchPlan:
    outdated = (*_DESCRIBE_DRAFTING, note.code)
    return replace(
        plan,
        config=plan.config.only(lambda choice: not is_about_drafts(choice)).add(*kept),
        notes=(*(old for old in plan.notes if old.code not in outdated), note),
        devices=tuple(replace(device, use=replace(device.use, draft=0)) for device in plan.devices),
    )


def after_failure(plan: LaunchPlan, cause: str) -> LaunchPlan:
    """Takes one step back: n-grams stay if there is a head or a draft model to take the blame."""
    config, kinds = plan.config, draft_kinds(plan.config)
    ngrams = tuple(kind for kind in kinds if kind in NGRAM_LENGTHS)
    kept: list[Choice[Any]] = []
    if ngrams and has_drafter(config):
        kept = [Choice(_C.draft_kinds, ngrams, Source.AUTO, "what is left after a failure")]
        kept += [c for c in config.choices if c.setting.flags.startswith("--spec-ngram-")]
    left = "Speculation uses n-grams only" if kept else "Speculation is off"
    text = f"{left}, because the model failed to load with {','.join(kinds)}. {cause}"
    return without_speculation(plan, Note("speculation-failed", text, "warning"), *kept)
