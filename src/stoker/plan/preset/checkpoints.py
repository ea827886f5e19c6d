"""Checkpoints of recurrent state, without which a hybrid model rereads an edited prompt whole."""

import math

from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.facts.units import MIB, format_bytes
from stoker.plan.preset.inputs import Decisions, Inputs, integer, positive, warning
from stoker.plan.preset.slots import slot_count
from stoker.plan.preset.state import state_of

DEFAULT_CHECKPOINTS = 32
DEFAULT_STEP = 8192
_HYBRID_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")
# Builds before this one evict a hybrid model's checkpoints too early.
_EVICTION_FIXED_IN = 10864
_TIGHT_STEP = 2048
_UNKNOWN_CHECKPOINT_MIB = 200
_CROWDED_RAM_SHARE = 0.7


def is_hybrid(inputs: Inputs) -> bool:
    return inputs.shape.is_hybrid or inputs.shape.architecture in _HYBRID_ARCHITECTURES


def checkpoint_count(inputs: Inputs) -> Decisions:
    name, flag = "CTX_CHECKPOINTS", "--ctx-checkpoints"
    count = integer(inputs.key(name))
    if inputs.is_given(flag, name):
        return
    if not inputs.key(name):
        if is_hybrid(inputs) and _crowds_ram(inputs):
            yield warning(
                "hybrid-ram",
                f"This hybrid model nearly fills the RAM, and up to {DEFAULT_CHECKPOINTS} "
                f"checkpoints of {format_bytes(_checkpoint_mib(inputs) * MIB)} compete with its "
                "weights. Set CTX_CHECKPOINTS=8 if it slows down.",
            )
    elif count is None or count < 0:
        yield inputs.bad_value(name, "a number of checkpoints for each slot")
    elif not inputs.engine_has(flag):
        yield inputs.unsupported(name, flag)
    else:
        yield inputs.option(flag, name, count)


def checkpoint_step(inputs: Inputs) -> Decisions:
    name, flag = "CKPT_MIN_STEP", "--checkpoint-min-step"
    if inputs.is_given(flag, "CHECKPOINT_MIN_SPACING_NT"):
        return
    if not inputs.key(name):
        yield from _automatic_step(inputs, flag)
    elif not (step := positive(inputs.key(name))):
        yield inputs.bad_value(name, "a number of tokens above 0")
    elif not inputs.engine_has(flag):
        yield inputs.unsupported(name, flag)
    else:
        yield inputs.option(flag, name, step)


def _automatic_step(inputs: Inputs, flag: str) -> Decisions:
    build = inputs.facts.engine_build
    if not (is_hybrid(inputs) and 0 < build < _EVICTION_FIXED_IN):
        return
    cause = f"Build {build} drops a hybrid model's checkpoints too early, and rereads prompts"
    fix = f"Use build {_EVICTION_FIXED_IN} or later"
    if inputs.engine_has(flag) and _has_room_for_more(inputs):
        yield Option(flag, (str(_TIGHT_STEP),), "planner", "this build drops checkpoints early")
        yield Note("checkpoint-step-auto", f"{cause}, so they are set closer together. {fix}.")
    else:
        yield warning("hybrid-old-build", f"{cause}. {fix}.")


def _has_room_for_more(inputs: Inputs) -> bool:
    facts = inputs.facts
    asked = inputs.given("-ctxcp", "CTX_CHECKPOINTS") or inputs.key("CTX_CHECKPOINTS")
    count = integer(asked)
    count = DEFAULT_CHECKPOINTS if count is None or count < 0 else count
    if not (count and facts.ram_mib and facts.model_bytes) or _crowds_ram(inputs):
        return False
    return count * slot_count(inputs) * _checkpoint_mib(inputs) <= facts.ram_free_mib // 4


def _checkpoint_mib(inputs: Inputs) -> int:
    return math.ceil(state_of(inputs).recurrent / MIB) or _UNKNOWN_CHECKPOINT_MIB


def _crowds_ram(inputs: Inputs) -> bool:
    return 0 < _CROWDED_RAM_SHARE * inputs.facts.ram_mib * MIB < inputs.facts.model_bytes
