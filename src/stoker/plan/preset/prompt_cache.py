"""Where idle conversations wait: in RAM (--cache-ram), and on disk (--slot-save-path)."""

import math

from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.facts.units import MIB
from stoker.plan.preset.checkpoints import DEFAULT_CHECKPOINTS, DEFAULT_STEP
from stoker.plan.preset.inputs import (
    SWITCHED_ON,
    Decisions,
    Inputs,
    Obstacle,
    first_obstacle,
    integer,
    warning,
)
from stoker.plan.preset.placement import weights_on_cpu
from stoker.plan.preset.speculation import is_speculating
from stoker.plan.preset.state import fits_vram, state_of

_ENGINE_DEFAULT_MIB = 8192
_CONVERSATIONS = 2.5
_RAM_PERCENT = 30


def prompt_cache(inputs: Inputs) -> Decisions:
    flag, size = "--cache-ram", integer(inputs.key("CACHE_RAM"))
    if inputs.is_given(flag, "CACHE_RAM"):
        return
    if inputs.keyword("CACHE_RAM") in ("", "auto"):
        if inputs.engine_has(flag):
            yield from _automatic_cache(inputs)
    elif size is None or size < -1:
        yield inputs.bad_value("CACHE_RAM", "MiB, 0 for none, -1 for no limit, or auto")
    elif not inputs.engine_has(flag):
        yield inputs.unsupported("CACHE_RAM", flag)
    else:
        yield inputs.option(flag, "CACHE_RAM", size)


def _automatic_cache(inputs: Inputs) -> Decisions:
    """Only when the weights are sure to leave the RAM alone."""
    facts, state = inputs.facts, state_of(inputs)
    tokens = inputs.shape.context_length if integer(inputs.context) == 0 else inputs.fixed_context
    if not (inputs.knows_model and state.per_token and tokens > 0) or weights_on_cpu(inputs):
        return
    if not fits_vram(facts.model_bytes + state.per_token * tokens, facts.vram_mib):
        return
    checkpoints = min(DEFAULT_CHECKPOINTS, tokens // DEFAULT_STEP + 1)
    need = math.ceil(_CONVERSATIONS * (state.of(tokens) + state.recurrent * checkpoints) / MIB)
    size = min(need, facts.ram_mib * _RAM_PERCENT // 100, facts.ram_free_mib // 2)
    if size > _ENGINE_DEFAULT_MIB:
        yield Option("--cache-ram", (str(size),), "planner", "room for a few full conversations")
        yield Note(
            "cache-ram-auto",
            f"Idle conversations may take {size} MiB of RAM. CACHE_RAM sets it; 0 turns it off.",
        )


def slot_files(inputs: Inputs) -> Decisions:
    persists = inputs.keyword("SLOT_PERSIST") in SWITCHED_ON
    if persists and (obstacle := _persistence_obstacle(inputs)):
        persists = False
        yield warning(f"slot-persist-{obstacle.code}", f"SLOT_PERSIST is refused: {obstacle.text}.")
    cache_size = inputs.given("-cram", "CACHE_RAM") or inputs.key("CACHE_RAM")
    isolates = inputs.keyword("CACHE_ISOLATE") != "off" and cache_size != "0"
    flag, folder = "--slot-save-path", inputs.facts.slot_folder
    is_possible = folder and inputs.engine_has(flag) and not inputs.extra.has(flag)
    if is_possible and inputs.is_private and (persists or isolates):
        yield Option(flag, (folder,), "planner", "lets slots be saved and erased")


def _persistence_obstacle(inputs: Inputs) -> Obstacle | None:
    flag, on_cpu = "--slot-save-path", weights_on_cpu(inputs)
    return first_obstacle(
        (inputs.is_external, "external", "the preset is for a remote API"),
        (not inputs.engine_has(flag), "unsupported", f"this engine has no {flag}"),
        (inputs.is_given(flag, "SLOT_SAVE_PATH"), "overridden", f"{flag} is already given"),
        (not inputs.facts.slot_folder, "no-folder", "there is no folder for saved slots"),
        (is_speculating(inputs), "speculation", "a saved slot lacks the draft's state"),
        (not inputs.is_private, "public", "others could reach the engine without a key"),
        (on_cpu, "weights-on-cpu", on_cpu),
    )
