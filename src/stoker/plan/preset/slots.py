"""Context and slots. SIDE_SLOT adds a slot with a context of its own, for side jobs."""

from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.facts.units import MIB, format_bytes
from stoker.plan.preset.inputs import (
    SWITCHED_ON,
    Decisions,
    Inputs,
    Obstacle,
    first_obstacle,
    positive,
    warning,
)
from stoker.plan.preset.placement import weights_on_cpu
from stoker.plan.preset.state import fits_vram, state_of

_SLOT_FLAGS = (
    *("-c", "-np", "-kvu", "--kv-unified", "-no-kvu", "--no-kv-unified"),
    *("--kv-unified-per-slot", "--cache-idle-slots", "--no-cache-idle-slots"),
)
_SLOT_VARIABLES = (
    *("N_PARALLEL", "KV_UNIFIED", "KV_UNIFIED_PER_SLOT", "CACHE_IDLE_SLOTS", "CTX_SIZE"),
)


def accepts_side_slot(inputs: Inputs) -> bool:
    return inputs.keyword("SIDE_SLOT") in SWITCHED_ON and _obstacle(inputs) is None


def slot_count(inputs: Inputs) -> int:
    if inputs.has_side_slot:
        return 2
    return positive(inputs.extra.value("-np") or inputs.key("PARALLEL")) or 1


def context(inputs: Inputs) -> Decisions:
    if inputs.has_side_slot:
        doubled = str(2 * inputs.fixed_context)
        yield Option("-c", (doubled,), "planner", "a whole context for each of the two slots")
    else:
        yield inputs.option("-c", "CTX")


def slots(inputs: Inputs) -> Decisions:
    if inputs.has_side_slot:
        yield inputs.option("--parallel", "SIDE_SLOT", 2)
        yield Option("--no-kv-unified", (), "planner", "side jobs leave the main context alone")
        extra = format_bytes(state_of(inputs).of(inputs.fixed_context))
        text = f"There are two slots of {inputs.fixed_context} tokens; the second takes {extra}."
        yield Note("side-slot", text)
        return
    if not inputs.extra.has("-np"):
        yield inputs.option("--parallel", "PARALLEL")
    if inputs.keyword("SIDE_SLOT") in SWITCHED_ON and (obstacle := _obstacle(inputs)):
        yield warning(f"side-slot-{obstacle.code}", f"SIDE_SLOT is refused: {obstacle.text}.")


def _obstacle(inputs: Inputs) -> Obstacle | None:
    facts, state, on_cpu = inputs.facts, state_of(inputs), weights_on_cpu(inputs)
    flag = inputs.extra.last(*_SLOT_FLAGS)
    variable = next(filter(inputs.variable, _SLOT_VARIABLES), "")
    needed = facts.model_bytes + 2 * state.of(inputs.fixed_context)
    shortage = f"{format_bytes(needed)} is over 90% of {format_bytes(facts.vram_mib * MIB)} of VRAM"
    return first_obstacle(
        (inputs.is_external, "external", "the preset is for a remote API"),
        (inputs.key("PARALLEL") not in ("", "2"), "parallel", "PARALLEL is not 2"),
        (flag, "overridden", f"{flag} is already given"),
        (variable, "overridden", f"LLAMA_ARG_{variable} is set"),
        (not inputs.engine_has("--no-kv-unified"), "unsupported", "this engine is too old"),
        (not inputs.fixed_context, "context", "it needs CTX to be a number of tokens"),
        (not facts.vram_mib, "unknown-vram", "it needs an NVIDIA card whose memory is known"),
        (not inputs.knows_model, "unknown-model", "the model's header or size is unknown"),
        (on_cpu, "weights-on-cpu", on_cpu),
        (not state.per_token, "unknown-state", "the KV cache's size is unknown"),
        (not fits_vram(needed, facts.vram_mib), "vram", shortage),
    )
