"""The preset rules for the KV cache: slots, types, idle prompts and checkpoints."""

import math

from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.preset.inputs import (
    Decisions,
    Inputs,
    Listener,
    Obstacle,
    first_obstacle,
    fits_vram,
    warning,
)
from stoker.notes import Note
from stoker.units import MIB, format_bytes

_C = ModelConfig
_SLOT_SETTINGS = (_C.context, _C.slots, _C.kv_unified, _C.slot_context, _C.empties_idle_slots)
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_ENGINE_CACHE_MIB = 8192
_IDLE_CONVERSATIONS = 2.5
_IDLE_RAM_PERCENT = 30
_HYBRID_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")
# Builds before this one evict a hybrid model's checkpoints too early.
EVICTION_FIXED_IN = 10864
_TIGHT_STEP = 2048
_UNKNOWN_CHECKPOINT_MIB = 200
_CROWDED_RAM_SHARE = 0.7
# The worse of the two cache types decides, so the worst comes first.
_CACHE_LOSSES = (
    (("q4", "iq4"), "kv-lossy", "loses measurable quality"),
    (("q",), "kv-slightly-lossy", "changes answers slightly"),
    (("bf16",), "kv-bf16", "rounds differently"),
)


def context(inputs: Inputs) -> Decisions:
    if inputs.has_side_slot:
        reason = "a whole context for each of the two slots"
        yield Choice(_C.context, 2 * inputs.context, Source.RULE, reason)
    elif inputs.keys.has(_C.context):
        yield inputs.as_written(_C.context)
    else:
        yield inputs.honour(_C.context, inputs.default_context)


def slots(inputs: Inputs) -> Decisions:
    """SIDE_SLOT adds a slot with a context of its own, for side jobs."""
    if inputs.has_side_slot:
        yield inputs.honour(_C.slots, 2, key=_C.side_slot)
        yield Choice(_C.kv_unified, False, Source.RULE, "side jobs leave the main context alone")
        yield Note("side-slot", "There are two slots, so the KV cache takes twice the memory.")
        return
    if not inputs.flags.has(_C.slots):
        yield inputs.as_written(_C.slots)
    if inputs.keys.side_slot and (obstacle := side_slot_obstacle(inputs)):
        yield obstacle.note("side-slot", "SIDE_SLOT is refused")


def side_slot_obstacle(inputs: Inputs) -> Obstacle | None:
    facts, state, on_cpu = inputs.facts, inputs.state, inputs.weights_on_cpu
    rivals = [choice.flag for choice in inputs.given.choices if choice.setting in _SLOT_SETTINGS]
    needed = facts.model_bytes + 2 * state.of(inputs.context)
    shortage = f"{format_bytes(needed)} is over 90% of {format_bytes(facts.vram_mib * MIB)} of VRAM"
    return first_obstacle(
        (facts.is_external, "external", "the preset is for a remote API"),
        (inputs.keys.has(_C.slots) and inputs.keys.slots != 2, "parallel", "PARALLEL is not 2"),
        (rivals, "overridden", f"{' and '.join(rivals)} is already given"),
        (not inputs.engine_has("--no-kv-unified"), "unsupported", "this engine is too old"),
        (not inputs.context, "context", "it needs CTX to be a number of tokens"),
        (not facts.vram_mib, "unknown-vram", "it needs an NVIDIA card whose memory is known"),
        (not inputs.knows_model, "unknown-model", "the model's header or size is unknown"),
        (on_cpu, "weights-on-cpu", on_cpu),
        (not state.per_token, "unknown-state", "the KV cache's size is unknown"),
        (not fits_vram(needed, facts.vram_mib), "vram", shortage),
    )


def cache_types(inputs: Inputs) -> Decisions:
    for side, flag in ((_C.key_type, "-ctk"), (_C.value_type, "-ctv")):
        if asked := inputs.keys.choice(side) or inputs.keys.choice(_C.kv_type):
            yield inputs.honour(side, asked.value, key=asked.setting, flag=flag)


def cache_ram(inputs: Inputs) -> Decisions:
    return inputs.passed_on(_C.cache_ram)


def larger_cache_ram(inputs: Inputs) -> Decisions:
    """Idle prompts get more than the engine's default when the weights leave the RAM alone."""
    facts, state = inputs.facts, inputs.state
    tokens = inputs.context or inputs.model.number("context_length")
    is_decided = inputs.config.cache_ram is not None or inputs.given.has(_C.cache_ram)
    if is_decided or inputs.unreadable(_C.cache_ram) or not inputs.engine_has("--cache-ram"):
        return
    if not (inputs.knows_model and state.per_token and tokens) or inputs.weights_on_cpu:
        return
    if not fits_vram(facts.model_bytes + state.per_token * tokens, facts.vram_mib):
        return
    checkpoints = min(_C.checkpoints.default, tokens // _C.checkpoint_step.default + 1)
    need = math.ceil(_IDLE_CONVERSATIONS * (state.of(tokens) + state.recurrent * checkpoints) / MIB)
    size = min(need, facts.ram_mib * _IDLE_RAM_PERCENT // 100, facts.ram_free_mib // 2)
    if size > _ENGINE_CACHE_MIB:
        reason = "room for a few full conversations"
        yield Choice[int | None](_C.cache_ram, size, Source.RULE, reason)
        yield Note(
            "cache-ram-auto",
            f"Idle conversations may take {size} MiB of RAM. CACHE_RAM sets it; 0 turns it off.",
        )


def slot_files(inputs: Inputs) -> Decisions:
    """An engine with a listener of its own may save slots, if no stranger can reach them."""
    if not (listener := inputs.facts.listener):
        return
    persists = inputs.keys.has(_C.saves_snapshots) and inputs.keys.saves_snapshots
    if persists and (obstacle := _persistence_obstacle(inputs, listener)):
        persists = False
        yield obstacle.note("slot-persist", "SLOT_PERSIST is refused")
    size = (inputs.given if inputs.given.has(_C.cache_ram) else inputs.keys).cache_ram
    isolates = inputs.keys.isolates_keys and size != 0
    is_possible = inputs.engine_has("--slot-save-path") and not inputs.given.has(_C.snapshot_folder)
    is_wanted = (persists or isolates) and _is_private(inputs, listener)
    if listener.slot_folder and is_possible and is_wanted:
        reason = "lets slots be saved and erased"
        yield Choice(_C.snapshot_folder, listener.slot_folder, Source.RULE, reason)


def _persistence_obstacle(inputs: Inputs, listener: Listener) -> Obstacle | None:
    flag, on_cpu = "--slot-save-path", inputs.weights_on_cpu
    is_public = not _is_private(inputs, listener)
    return first_obstacle(
        (inputs.facts.is_external, "external", "the preset is for a remote API"),
        (not inputs.engine_has(flag), "unsupported", f"this engine has no {flag}"),
        (inputs.given.has(_C.snapshot_folder), "overridden", f"{flag} is already given"),
        (not listener.slot_folder, "no-folder", "there is no folder for saved slots"),
        (inputs.is_speculating, "speculation", "a saved slot lacks the draft's state"),
        (is_public, "public", "others could reach the engine without a key"),
        (on_cpu, "weights-on-cpu", on_cpu),
    )


def _is_private(inputs: Inputs, listener: Listener) -> bool:
    *_, host = (listener.host, *inputs.flags.unread("--host"))
    return host.strip("[]").lower() in _LOOPBACK or bool(listener.api_key)


def checkpoint_count(inputs: Inputs) -> Decisions:
    """Without checkpoints of its state, a hybrid model prefills an edited prompt whole."""
    yield from inputs.passed_on(_C.checkpoints)
    if inputs.is_unset(_C.checkpoints) and _is_hybrid(inputs) and _crowds_ram(inputs):
        yield warning(
            "hybrid-ram",
            f"This hybrid model nearly fills the RAM, and up to {_C.checkpoints.default} "
            f"checkpoints of {format_bytes(_checkpoint_mib(inputs) * MIB)} compete with its "
            "weights. Set CTX_CHECKPOINTS=8 if it slows down.",
        )


def checkpoint_step(inputs: Inputs) -> Decisions:
    yield from inputs.passed_on(_C.checkpoint_step)
    build = inputs.facts.engine_build
    if inputs.is_unset(_C.checkpoint_step) and _is_hybrid(inputs) and 0 < build < EVICTION_FIXED_IN:
        cause = f"Build {build} drops a hybrid model's checkpoints too early, and rereads prompts"
        fix = f"Use build {EVICTION_FIXED_IN} or later"
        if inputs.engine_has("--checkpoint-min-step") and _has_room_for_more(inputs):
            reason = "this build drops checkpoints early"
            yield Choice(_C.checkpoint_step, _TIGHT_STEP, Source.RULE, reason)
            yield Note("checkpoint-step-auto", f"{cause}, so they are set closer together. {fix}.")
        else:
            yield warning("hybrid-old-build", f"{cause}. {fix}.")


def _is_hybrid(inputs: Inputs) -> bool:
    return inputs.model.has_ssm or inputs.model.architecture in _HYBRID_ARCHITECTURES


def _has_room_for_more(inputs: Inputs) -> bool:
    facts = inputs.facts
    count = (inputs.given if inputs.given.has(_C.checkpoints) else inputs.keys).checkpoints
    count = _C.checkpoints.default if count < 0 else count
    if not (count and facts.ram_mib and facts.model_bytes) or _crowds_ram(inputs):
        return False
    asked = (inputs.flags if inputs.flags.has(_C.slots) else inputs.keys).slots
    slot_count = 2 if inputs.has_side_slot else max(asked, 1)
    return count * slot_count * _checkpoint_mib(inputs) <= facts.ram_free_mib // 4


def _checkpoint_mib(inputs: Inputs) -> int:
    return math.ceil(inputs.state.recurrent / MIB) or _UNKNOWN_CHECKPOINT_MIB


def _crowds_ram(inputs: Inputs) -> bool:
    return 0 < _CROWDED_RAM_SHARE * inputs.facts.ram_mib * MIB < inputs.facts.model_bytes


def lossy_choices(inputs: Inputs) -> Decisions:
    """The user is warned of each of their choices that changes a model's answers."""
    types = inputs.cache_types
    for prefixes, code, effect in _CACHE_LOSSES:
        if any(name.startswith(prefixes) for name in types):
            yield warning(code, f"A KV cache of {'/'.join(types)} {effect} compared with f16.")
            break
    unless = " (though llama.cpp turns this off for a projector)" if inputs.has_projector else ""
    effect = f"When the context is full the model silently forgets its start{unless}"
    has = inputs.engine_has
    is_default = has("--no-context-shift") and not has("--context-shift")
    if inputs.given.context_shift:
        yield warning("context-shift", f"Context shift is on. {effect}.")
    elif is_default and not inputs.given.has(_C.context_shift):
        yield warning(
            "context-shift-default",
            f"This engine shifts the context by default. {effect}. --no-context-shift stops it.",
        )
    if inputs.given.cache_reuse > 0:
        yield warning(
            "cache-reuse",
            "--cache-reuse keeps cache that was computed after other text, so answers differ "
            f"from those of a full computation{unless}.",
        )
