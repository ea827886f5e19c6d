"""Measured values in place of automatic ones, as long as they cost the launch nothing else."""

from dataclasses import replace

from stoker.facts.launch import Option, Wishes
from stoker.facts.reports import Note
from stoker.plan import knobs
from stoker.plan.arguments import render
from stoker.plan.auto.trials import Trial, Trials
from stoker.plan.choices import Choices
from stoker.plan.speculating import draft_kinds, longest_draft

_TAKE_NO_MEMORY = (knobs.THREADS, knobs.PREFILL_THREADS, knobs.OFFLOADING)
_KINDS_OF_DRAFT = {knobs.NGRAM_LENGTH: "ngram-simple", knobs.DRAFT_LENGTH: "draft-"}


def apply_tuned(trials: Trials, trial: Trial, wishes: Wishes, *, is_shrunk: bool) -> Trial:
    """The context is chosen before this, so that no tuned value can make it smaller."""
    for knob, option in knobs.by_knob(wishes.tuned, trial.choices.flags).items():
        if not _is_wanted(knob, option, trials, trial, wishes):
            continue
        choices = _with(knob, option, trial.choices)
        if knob in _TAKE_NO_MEMORY:
            trial = replace(trial, choices=choices)
            continue
        revised = None if is_shrunk else trials.best(replace(trial.plan, options=choices.options))
        if revised and _loses_nothing(revised, trial, trials):
            trial = replace(revised, plan=trial.plan)
        else:
            text = f"The tuned {' '.join(render([option]))} is left out: it does not fit this time."
            notes = (*trial.plan.notes, Note("tuned-value-unused", text))
            trial = replace(trial, plan=replace(trial.plan, notes=notes))
    return trial


def _is_wanted(
    knob: knobs.Knob, option: Option, trials: Trials, trial: Trial, wishes: Wishes
) -> bool:
    choices = trial.choices
    if option.flag not in choices.flags or not knob.may_be_tuned(choices, wishes.preset):
        return False
    kinds = draft_kinds(choices)
    if knob is knobs.PLACEMENT:
        known = {"none", *(card.id for card in trials.facts.machine.cards)}
        return known.issuperset(choices.put(option).values(knob.flag))
    if knob is knobs.SPECULATION:  # It may take a kind away, but not add one that was ruled out.
        return set(kinds).issuperset(draft_kinds(choices.put(option)))
    if knob in _KINDS_OF_DRAFT:
        return any(kind.startswith(_KINDS_OF_DRAFT[knob]) for kind in kinds)
    return True


def _with(knob: knobs.Knob, option: Option, choices: Choices) -> Choices:
    threads = choices.value("--threads")
    if knob is knobs.THREADS and option.values != (threads,):
        choices = choices.choose("--threads-batch", threads, "prefill is tuned apart")
    choices = choices.put(option)
    if knob is knobs.SPECULATION and not draft_kinds(choices):
        idle = [o for o in choices.options if o.source == "auto" and o.flag.startswith("--spec-")]
        choices = replace(choices, options=tuple(o for o in choices.options if o not in idle))
    return choices


def _loses_nothing(revised: Trial, trial: Trial, trials: Trials) -> bool:
    ours, theirs = revised.context, trial.context
    batch = min(revised.choices.number("--batch-size", ours.ubatch), ours.tokens)
    has_same_cards = revised.placement.gpus == trial.placement.gpus
    moves_weights = (
        revised.placement.layers < trial.placement.layers
        or revised.placement.cpu_experts > trial.placement.cpu_experts
    )
    return (
        revised.fits
        and (ours.tokens, ours.slots) == (theirs.tokens, theirs.slots)
        and revised.is_cramped <= trial.is_cramped
        and not (moves_weights and (has_same_cards or revised.is_spilled))
        # The tokens of a picture may have to fit one micro-batch, and all slots' drafts one batch.
        and not (trials.facts.projector and ours.ubatch < theirs.ubatch)
        and ours.slots * (longest_draft(revised.choices) + 1) <= batch
    )
