"""Runs the rules in the order of the command line."""

from dataclasses import replace

from stoker.facts.launch import Option, Plan
from stoker.facts.preset import PlannerFacts, Preset
from stoker.facts.reports import Note
from stoker.plan.preset import cautions, environment
from stoker.plan.preset.checkpoints import checkpoint_count, checkpoint_step
from stoker.plan.preset.inputs import Decisions, Inputs, Variable
from stoker.plan.preset.loading import load_guard, respell_load_flags
from stoker.plan.preset.placement import fit_target, gpu_layers
from stoker.plan.preset.prompt_cache import prompt_cache, slot_files
from stoker.plan.preset.reasoning import preserved_reasoning, reasoning
from stoker.plan.preset.slots import accepts_side_slot, context, slots
from stoker.plan.preset.speculation import speculation
from stoker.plan.preset.state import cache_type_options
from stoker.plan.preset.tensor_mode import accepts_tensor_mode, tensor_mode
from stoker.plan.preset.threads import threads
from stoker.plan.preset.words import Words, split_words


def plan(preset: Preset, facts: PlannerFacts) -> Plan:
    """Never fails: a key that cannot be honoured gives the plan without it, and a note."""
    words = split_words(preset.get("EXTRA_ARGS", ""))
    words, load_notes = respell_load_flags(words, "--load-mode" in facts.help)
    inputs = Inputs(preset, facts, Words(words))
    inputs = replace(
        inputs, is_tensor_mode=accepts_tensor_mode(inputs), has_side_slot=accepts_side_slot(inputs)
    )
    decisions = [*load_notes, *(decision for rule in _RULES for decision in rule(inputs))]
    return Plan(
        options=tuple(d for d in decisions if isinstance(d, Option)),
        env=dict(d for d in decisions if isinstance(d, Variable)),
        notes=tuple(d for d in decisions if isinstance(d, Note)),
    )


def _model(inputs: Inputs) -> Decisions:
    yield Option("-m", (inputs.facts.model,), "stoker", "the model's weights")


def _batches_and_address(inputs: Inputs) -> Decisions:
    for flag, name in (("-b", "BATCH"), ("-ub", "UBATCH"), ("--host", "HOST"), ("--port", "PORT")):
        yield inputs.option(flag, name)


def _projector(inputs: Inputs) -> Decisions:
    if inputs.facts.projector:
        yield Option("--mmproj", (inputs.facts.projector,), "stoker", "the model's projector")


def _api_key(inputs: Inputs) -> Decisions:
    if inputs.facts.api_key:
        yield Option("--api-key", (inputs.facts.api_key,), "stoker", "callers must send it")


def _extra_arguments(inputs: Inputs) -> Decisions:
    yield from inputs.extra.options()


_RULES = (
    _model,
    context,
    threads,
    _batches_and_address,
    slots,
    gpu_layers,
    fit_target,
    tensor_mode,
    cache_type_options,
    _projector,
    reasoning,
    preserved_reasoning,
    _api_key,
    prompt_cache,
    slot_files,
    checkpoint_count,
    checkpoint_step,
    speculation,
    _extra_arguments,  # The last to give options: the engine obeys a flag's last occurrence.
    environment.visible_devices,
    environment.launch_queues,
    environment.graph_optimisation,
    environment.operation_offload,
    load_guard,
    cautions.lossy_cache,
    cautions.context_shift,
    cautions.cache_reuse,
    cautions.synthetic_drafts,
    cautions.experts_by_hand,
)
