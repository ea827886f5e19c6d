"""Makes options fit one engine: respells what it would reject, refuses what it cannot do."""

from collections.abc import Sequence
from dataclasses import replace

from stoker.errors import InputError
from stoker.facts.launch import Option
from stoker.plan.arguments import last, whole_number
from stoker.plan.flags import Flags

# Each row names one setting across engine versions.
_SYNONYMS = (
    ("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n"),
    ("--spec-draft-n-min", "--draft-min", "--draft-n-min"),
    ("--ctx-checkpoints", "--swa-checkpoints"),
    ("--no-ui", "--no-webui"),
)
# --load-mode replaced these switches. The first row whose switches are all given applies.
_LOAD_MODES = {
    "mlock": ("--mlock", "--no-mmap"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
    "none": ("--no-mmap",),
    "mmap": ("--mmap",),
}
_LOAD_SWITCHES = {switch for switches in _LOAD_MODES.values() for switch in switches}
# The engine reads these with stoi, which takes `8k` as 8. The number is the least that is valid.
_WHOLE_NUMBERS = {
    "--ctx-size": 0,
    "--batch-size": 1,
    "--ubatch-size": 1,
    "--parallel": -1,
    "--threads": -1,
    "--threads-batch": -1,
    "--n-predict": -1,
}


def check(options: Sequence[Option], flags: Flags, engine_name: str) -> list[Option]:
    if not flags:
        return list(options)
    checked = [_respell(option, flags) for option in _respell_load_mode(options, flags)]
    for option in checked:
        if option.flag not in flags:
            nearest = flags.nearest(option.flag)
            advice = f"Did you mean {nearest}?" if nearest else "Remove it or use another engine."
            raise InputError(f"The engine {engine_name!r} has no flag {option.flag}. {advice}")
        for name in flags.spellings(option.flag):
            if name in _WHOLE_NUMBERS:
                whole_number(option, _WHOLE_NUMBERS[name])
    return checked


def _respell(option: Option, flags: Flags) -> Option:
    if option.flag in flags:
        return option
    synonyms = next((row for row in _SYNONYMS if option.flag in row), ())
    return replace(option, flag=next((name for name in synonyms if name in flags), option.flag))


def _respell_load_mode(options: Sequence[Option], flags: Flags) -> list[Option]:
    if "--load-mode" in flags:
        old = [o for o in options if o.flag in _LOAD_SWITCHES and o.flag not in flags]
        kept = [option for option in options if option not in old]
        if not old or last(kept, "-lm", "--load-mode"):
            return kept
        given = {option.flag for option in old}
        mode = next(mode for mode, switches in _LOAD_MODES.items() if given >= set(switches))
        return [*kept, replace(old[-1], flag="--load-mode", values=(mode,))]
    new = last(options, "-lm", "--load-mode")
    if new is None or not new.values or new.values[0] not in (*_LOAD_MODES, "auto"):
        return list(options)
    kept = [option for option in options if option.flag not in ("-lm", "--load-mode")]
    return kept + [
        replace(new, flag=name, values=()) for name in _LOAD_MODES.get(new.values[0], ())
    ]
