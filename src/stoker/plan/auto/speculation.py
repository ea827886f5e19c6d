"""Drafts that the model verifies several at a time: from the context, a head, or a small model."""

from collections.abc import Iterator
from dataclasses import replace

from stoker.facts.launch import LaunchFacts, Option, Plan
from stoker.facts.memory import RAM
from stoker.facts.preset import Preset
from stoker.facts.reports import Note
from stoker.plan.auto.reading import embeds
from stoker.plan.auto.trials import Trial
from stoker.plan.choices import Choices
from stoker.plan.flags import read_flags
from stoker.plan.preset import drafts, shape_of
from stoker.plan.preset.environment import offload_threshold
from stoker.plan.preset.inputs import SWITCHED_OFF, Inputs, Obstacle, warning
from stoker.plan.preset.speculation import OLDEST_AUTOMATIC_BUILD
from stoker.plan.preset.words import Words

HEAD_LEFT_OUT = Note(
    "spec-head-unused",
    "The model's MTP head is idle: its memory is better spent on the model. SPEC=mtp insists.",
)

# Unlike ngram-mod, this kind keeps no table: a restored conversation drafts as a resident one does,
# and one caller's text never shows in the speed of another's.
_NGRAMS = "ngram-simple"
_MATCH_FLAG, _LENGTH_FLAG = "--spec-ngram-simple-size-n", "--spec-ngram-simple-size-m"
# Tokens that must match, and tokens drafted. A CPU pays for each token of a wrong draft. Stock
# kernels need a batch of 16, a draft and the token before it, to be quick; stoker's need no more
# than 6, so a wrong draft wastes little.
_WITH_KERNELS, _ON_A_CPU, _ON_A_GPU, _CAUTIOUS = (5, 5), (6, 15), (4, 11), (10, 11)
_HEAD_LENGTH = 3
_MODES_OPEN_TO_NGRAMS = ("", "auto", "mtp")
_FLAWED_HEADS = ("qwen4exp",)


def with_named_draft(plan: Plan, preset: Preset, facts: LaunchFacts) -> Plan:
    """Naming a draft model is enough to use it. The engine would load it and draft nothing."""
    inputs, choices = _inputs(preset, facts), _choices(plan, facts)
    if not _is_open(choices, facts):
        return plan
    if inputs.keyword("SPEC") in SWITCHED_OFF:
        return replace(plan, options=choices.without("--model-draft").options)
    notes = tuple(note for note in plan.notes if note.code != "draft-unused")
    if facts.draft and (path := choices.value("--model-draft")):
        found = drafts.drafter_of(inputs, shape_of(facts.draft), path)
        if isinstance(found, Obstacle):  # The engine tells the other kinds of head by itself.
            return plan
    elif drafts.has_separate_draft(inputs) and not inputs.keyword("SPEC"):
        found = drafts.find_drafter(inputs)
        if isinstance(found, Obstacle):
            unused = warning(f"spec-{found.code}", f"MODEL_DRAFT is not used: {found.text}.")
            return replace(plan, notes=(*notes, unused))
        choices = choices.put(inputs.option("-md", "MODEL_DRAFT", found.path))
    else:
        return plan
    choices = choices.choose("--spec-type", found.spec_type, "the draft model drafts")
    return _with_draft_length(Plan(choices.options, plan.env, notes), preset, facts)


def can_use_head(trial: Trial, preset: Preset, facts: LaunchFacts) -> bool:
    inputs = _inputs(preset, facts)
    return (
        not inputs.keyword("SPEC")
        and _is_open(trial.choices, facts)
        and not (facts.draft or facts.projector or trial.choices.get("--rpc"))
        and drafts.find_drafter(inputs) == drafts.Drafter(drafts.MTP)
        and min(_batch_limits(trial, inputs)) > _HEAD_LENGTH
        and facts.header.architecture not in _FLAWED_HEADS
        and not 0 < facts.planner.engine_build < OLDEST_AUTOMATIC_BUILD
    )


def with_head(plan: Plan, preset: Preset, facts: LaunchFacts) -> Plan:
    choices = _choices(plan, facts).choose("--spec-type", drafts.MTP, "the model's own head drafts")
    return _with_draft_length(replace(plan, options=choices.options), preset, facts)


def head_pays(headed: Trial, plain: Trial) -> bool:
    """It may take some of an automatic context, but no slots, and nothing from a GPU."""
    return (
        headed.fits
        and headed.is_cramped <= plain.is_cramped
        and headed.placement.layers >= plain.placement.layers
        and headed.placement.cpu_experts <= plain.placement.cpu_experts
        and 2 * headed.context.tokens >= plain.context.tokens
    )


def choose_ngrams(trial: Trial, preset: Preset, facts: LaunchFacts) -> Trial:
    """They take no memory to speak of, so they are chosen when everything else is."""
    inputs, choices = _inputs(preset, facts), trial.choices
    drafter = choices.get("--spec-type")
    if (
        inputs.keyword("SPEC") not in _MODES_OPEN_TO_NGRAMS
        or not (drafter.source == "auto" if drafter else _is_open(choices, facts))
        or (choices.get("--model-draft") and not drafter)
        or _LENGTH_FLAG not in choices.flags
    ):
        return trial
    caution = _cost_of_a_miss(trial)
    on_a_cpu = _ON_A_CPU if facts.engine.kernels.are_stock else _WITH_KERNELS
    match, length = _CAUTIOUS if caution else _ON_A_GPU if trial.placement.gpus else on_a_cpu
    length = max(length, choices.number(_MATCH_FLAG, match))
    length = min(length, *(size - 1 for size in _batch_limits(trial, inputs)))
    if length < match:  # The engine drafts no less than it matches.
        return trial
    kinds, reason = _NGRAMS, "drafts what repeats the context; SPEC=off stops it"
    if drafter:
        kinds, reason = f"{drafter.values[0]},{_NGRAMS}", f"{drafter.reason}, and n-grams do"
    choices = choices.choose("--spec-type", kinds, reason)
    choices = choices.choose(_MATCH_FLAG, match, caution or "tokens that must match")
    return replace(trial, choices=choices.choose(_LENGTH_FLAG, length, "tokens drafted at once"))


def _batch_limits(trial: Trial, inputs: Inputs) -> Iterator[int]:
    """The engine aborts unless all slots' drafts fit one batch."""
    batch = min(trial.choices.number("--batch-size", trial.context.ubatch), trial.context.tokens)
    yield batch // trial.context.slots
    if _is_split(trial):  # A larger batch would have the weights in RAM copied to the GPU.
        yield offload_threshold(inputs) - 1


def _cost_of_a_miss(trial: Trial) -> str:
    placement, estimate = trial.placement, trial.estimate
    if any(use.recurrent for use in trial.uses.values()):
        return "long matches only: a wrong draft means restoring the recurrent state"
    if any(estimate.weights.experts) and (not placement.gpus or _is_split(trial)):
        return "long matches only: each drafted token reads other experts from RAM"
    return ""


def _is_split(trial: Trial) -> bool:
    placement = trial.placement
    return bool(placement.gpus) and bool(
        placement.layers < trial.estimate.layers
        or placement.cpu_experts
        or placement.cpu_feed_forward
        or trial.estimate.weights.overridden[RAM]
    )


def _is_open(choices: Choices, facts: LaunchFacts) -> bool:
    return (
        facts.header.kind == "generation"
        and not embeds(choices)
        and not any(map(choices.get, ("--spec-type", "--spec-default", "--hf-repo-draft")))
        and choices.value("--split-mode") != "tensor"
    )


def _with_draft_length(plan: Plan, preset: Preset, facts: LaunchFacts) -> Plan:
    decisions = list(drafts.draft_length(_inputs(preset, facts)))
    options = [*plan.options, *(d for d in decisions if isinstance(d, Option))]
    notes = (*plan.notes, *(d for d in decisions if isinstance(d, Note)))
    return Plan(Choices.settle(options, read_flags(facts.engine.help)).options, plan.env, notes)


def _inputs(preset: Preset, facts: LaunchFacts) -> Inputs:
    return Inputs(preset, facts.planner, Words([]))


def _choices(plan: Plan, facts: LaunchFacts) -> Choices:
    return Choices(plan.options, read_flags(facts.engine.help))
