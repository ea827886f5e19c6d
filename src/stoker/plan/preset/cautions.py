"""Warnings about what the user chose, which change nothing in the plan."""

from stoker.facts.reports import Note
from stoker.plan.arguments import FALSY, TRUTHY
from stoker.plan.preset import placement
from stoker.plan.preset.inputs import Decisions, Inputs, positive, warning
from stoker.plan.preset.state import cache_types

# The worse of the two cache types decides, so the worst comes first.
_CACHE_LOSSES = (
    (("q4", "iq4"), "kv-lossy", "loses measurable quality"),
    (("q",), "kv-slightly-lossy", "changes answers slightly"),
    (("bf16",), "kv-bf16", "rounds differently"),
)
_SYNTHETIC_VARIABLES = "LLAMA_ARG_SPEC_SYNTH_"


def lossy_cache(inputs: Inputs) -> Decisions:
    types = cache_types(inputs)
    for prefixes, code, effect in _CACHE_LOSSES:
        if any(name.startswith(prefixes) for name in types):
            yield warning(code, f"A KV cache of {'/'.join(types)} {effect} compared with f16.")
            return


def context_shift(inputs: Inputs) -> Decisions:
    effect = f"When the context is full the model silently forgets its start{_unless(inputs)}"
    asked = _asks_for_shift(inputs)
    is_default = inputs.engine_has("--no-context-shift") and not inputs.engine_has(
        "--context-shift"
    )
    if asked:
        yield warning("context-shift", f"Context shift is on. {effect}.")
    elif asked is None and is_default:
        yield warning(
            "context-shift-default",
            f"This engine shifts the context by default. {effect}. --no-context-shift stops it.",
        )


def _asks_for_shift(inputs: Inputs) -> bool | None:
    if flag := inputs.extra.last("--context-shift", "--no-context-shift"):
        return flag == "--context-shift"
    if inputs.variable("NO_CONTEXT_SHIFT").lower() in TRUTHY:
        return False
    value = inputs.variable("CONTEXT_SHIFT").lower()
    return value in TRUTHY if value in TRUTHY | FALSY else None


def cache_reuse(inputs: Inputs) -> Decisions:
    if positive(inputs.given("--cache-reuse", "CACHE_REUSE")):
        yield warning(
            "cache-reuse",
            "--cache-reuse keeps cache that was computed after other text, so answers differ "
            f"from those of a full computation{_unless(inputs)}.",
        )


def _unless(inputs: Inputs) -> str:
    return " (though llama.cpp turns this off for a projector)" if inputs.has_projector else ""


def synthetic_drafts(inputs: Inputs) -> Decisions:
    variables = (name for name in inputs.facts.variables if name.startswith(_SYNTHETIC_VARIABLES))
    flag = inputs.extra.starting("--spec-synth-", "--spec_synth_")
    if name := flag or next(filter(inputs.inherited, variables), ""):
        yield warning(
            "spec-synthetic",
            f"{name} accepts drafted tokens at random, so answers are not the model's. "
            "Remove it unless you are measuring.",
        )


def experts_by_hand(inputs: Inputs) -> Decisions:
    by_pattern = any("exps" in override for override in placement.cpu_overrides(inputs))
    if inputs.shape.expert_count and (by_pattern or placement.experts_on_cpu(inputs)):
        yield Note(
            "experts-by-hand",
            "Experts are placed by hand, so nothing moves them to make room. Before raising "
            "UBATCH, raise --n-cpu-moe, or leave the placement automatic.",
        )
