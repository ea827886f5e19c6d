"""How the weights are loaded: `--load-mode` on recent engines, three switches on older ones."""

from collections.abc import Sequence

from stoker.facts.reports import Note
from stoker.facts.units import MIB, format_bytes
from stoker.plan.arguments import TRUTHY
from stoker.plan.preset.inputs import Decisions, Inputs, warning
from stoker.plan.preset.words import Words

LOAD_REFUSED = "load-guard-refused"
"""The code of the one note that forbids the launch."""

# The first row whose switches are all there applies.
_SWITCHES = {
    "mlock": ("--mlock", "--no-mmap"),
    "mmap+mlock": ("--mlock",),
    "none": ("--no-mmap",),
}
_OLD_FLAGS = ("--mlock", "--no-mmap", "--mmap")
_RESIDENT_MODES = (*_SWITCHES, "dio")
_REFUSED_SHARE = 0.9
_WARNED_SHARE = 0.8


def respell_load_flags(words: Sequence[str], has_load_mode: bool) -> tuple[list[str], list[Note]]:
    return (_to_load_mode(words), []) if has_load_mode else _to_switches(words)


def _to_load_mode(words: Sequence[str]) -> list[str]:
    kept = [word for word in words if word not in _OLD_FLAGS]
    if len(kept) == len(words) or Words(kept).has("--load-mode"):
        return kept
    return [*kept, "--load-mode", _mode_of(words)]


def _mode_of(words: Sequence[str]) -> str:
    return next((mode for mode, flags in _SWITCHES.items() if set(flags) <= set(words)), "mmap")


def _to_switches(words: Sequence[str]) -> tuple[list[str], list[Note]]:
    kept, mode = [], ""
    remaining = iter(words)
    for word in remaining:
        if word in ("--load-mode", "-lm"):
            mode = next(remaining, mode)
        elif word.startswith("--load-mode="):
            mode = word.partition("=")[2]
        else:
            kept.append(word)
    mode = mode.strip().lower()
    kept += [flag for flag in _SWITCHES.get(mode, ()) if flag not in kept]
    text = "--load-mode dio is ignored: this engine has no --load-mode. Use a newer engine."
    return kept, [warning("direct-io-unsupported", text)] if mode == "dio" else []


def load_guard(inputs: Inputs) -> Decisions:
    """Mapped weights can be dropped and read again; these modes leave the system only swap."""
    facts, mode = inputs.facts, _load_mode(inputs)
    if mode not in _RESIDENT_MODES or not facts.ram_mib:
        return
    ram = facts.ram_mib * MIB
    resident = facts.model_bytes - (0 if facts.has_unified_memory else facts.vram_mib * MIB)
    is_sure = facts.has_unified_memory or facts.vram_mib > 0
    cause = (
        f"Load mode {mode} pins {format_bytes(resident)} of weights in {format_bytes(ram)} of RAM"
    )
    if is_sure and resident > _REFUSED_SHARE * ram and inputs.keyword("LOAD_GUARD") != "off":
        yield warning(LOAD_REFUSED, f"{cause}. Use --load-mode mmap, or set LOAD_GUARD=off.")
    elif resident > _WARNED_SHARE * ram:
        yield warning("load-guard-tight", f"{cause}, so the system may swap. Use --load-mode mmap.")


def _load_mode(inputs: Inputs) -> str:
    variables = {"--mlock": "MLOCK", "--no-mmap": "NO_MMAP"}
    inherited = [f for f, name in variables.items() if inputs.variable(name).lower() in TRUTHY]
    return inputs.given("-lm", "LOAD_MODE").lower() or _mode_of([*inputs.extra.words, *inherited])
