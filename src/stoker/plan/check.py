"""Makes options fit one engine: respells what it would reject, refuses what it cannot do."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.errors import InputError
from stoker.facts.engine import Engine
from stoker.facts.launch import Option
from stoker.plan.arguments import FALSY, TRUTHY, last, parse_words, render, whole_number
from stoker.plan.flags import Flag, Flags, read_flags
from stoker.plan.server_flags import OWN_FLAGS, refuse_unoffered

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
    "--top-k": -1,
    "--reasoning-budget": -1,
    "--cache-ram": -1,
    "--n-cpu-moe": 0,
}
_MOST_SLOTS = 256
_FORMS = {
    "--gpu-layers": ("auto|all|-?[0-9]{1,9}", "a number, auto or all"),
    **dict.fromkeys(
        ("--temp", "--top-p", "--min-p", "--presence-penalty", "--repeat-penalty"),
        (r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", "a number"),
    ),
}
_LISTED_VALUES = re.compile(r"allowed values: ((?:\w+, )+\w+)|^\{([\w,]+)\}")
_SWITCH_WORDS = {
    **dict.fromkeys((*TRUTHY, "yes", "oui", "enable"), "on"),
    **dict.fromkeys((*FALSY, "no", "non", "none", "disable"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}
_REASONING_FORMATS = ("deepseek", "deepseek-legacy")
_REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EVERY_LAYER = "999"


def check_plan(options: Sequence[Option], engine: Engine) -> list[Option]:
    """The planner's options for this engine, less those for the public server, which stoker is."""
    flags = read_flags(engine.help)
    words = render(option for option in options if option.source == "user")
    typed = [option for option in options if option.source != "user"]
    given = parse_words(words, _grammar(flags)) if words else []
    kept = [o for o in (*typed, *given) if o.source == "stoker" or o.flag not in OWN_FLAGS]
    refuse_unoffered(kept, flags)
    return check(kept, flags, engine.name)


@functools.lru_cache(maxsize=8)
def _grammar(flags: Flags) -> Flags:
    return Flags([*flags, *OWN_FLAGS])


def check(options: Sequence[Option], flags: Flags, engine_name: str) -> list[Option]:
    if not flags:
        return list(options)
    checked = []
    for option in _respell_load_mode(options, flags):
        for respelled in _respell(option, flags):
            if flag := flags.get(respelled.flag):
                checked.append(_check_value(respelled, flag))
            elif respelled.source not in ("default", "planner"):
                raise _lacking(respelled, flags, engine_name)
    return checked


def _lacking(option: Option, flags: Flags, engine_name: str) -> InputError:
    nearest = flags.nearest(option.flag) if option.source == "user" else None
    advice = f"Did you mean {nearest}?" if nearest else "Remove it or use another engine."
    return InputError(f"The engine {engine_name!r} has no flag {_named(option)}. {advice}")


def _named(option: Option) -> str:
    return f"{option.flag} ({option.reason})" if option.reason else option.flag


def _check_value(option: Option, flag: Flag) -> Option:
    """The engine compares keywords by exact case, and reads a number as far as it makes sense."""
    value = option.values[0].strip().lower() if option.values else ""
    if name := next((name for name in flag.names if name in _WHOLE_NUMBERS), None):
        most = _MOST_SLOTS if name == "--parallel" else 2**31 - 1
        whole_number(option, _WHOLE_NUMBERS[name], most)
        return option
    keywords = _keywords(flag)
    listed = ("|".join(map(re.escape, keywords)), " or ".join(keywords))
    pattern, expected = next((_FORMS[name] for name in flag.names if name in _FORMS), listed)
    if not pattern:
        return option
    value = _SWITCH_WORDS.get(value, value) if "on" in keywords else value
    if not re.fullmatch(pattern, value):
        raise InputError(f"{_named(option)} is {' '.join(option.values)!r}. Give {expected}.")
    return replace(option, values=(value,))


def _keywords(flag: Flag) -> list[str]:
    if flag.hint.startswith("[on|"):
        return flag.hint.strip("[]").split("|")
    if "--load-mode" in flag.names:
        return ["auto", *_LOAD_MODES]
    listed = _LISTED_VALUES.search(f"{flag.hint} {flag.description}")
    return re.findall(r"\w+", listed[1] or listed[2]) if listed else []


def _respell(option: Option, flags: Flags) -> Iterator[Option]:
    flag, value = flags.get(option.flag), "".join(option.values).strip().lower()
    if option.flag in ("-rea", "--reasoning"):
        yield from _respell_reasoning(option, value, flags)
    elif flag and "--flash-attn" in flag.names and not flag.hint and value:
        yield from [replace(option, values=())] if _SWITCH_WORDS.get(value) == "on" else []
    elif value == "all" and flag and _takes_only_a_layer_count(flag):
        yield replace(option, values=(_EVERY_LAYER,))
    elif flag:
        yield option
    else:
        synonyms = next((row for row in _SYNONYMS if option.flag in row), ())
        yield replace(option, flag=next((name for name in synonyms if name in flags), option.flag))


def _takes_only_a_layer_count(flag: Flag) -> bool:
    return "--gpu-layers" in flag.names and "'all'" not in flag.description


def _respell_reasoning(option: Option, value: str, flags: Flags) -> Iterator[Option]:
    """--reasoning is only a switch. Engines without it think unless their budget is 0."""
    if value in _REASONING_FORMATS:
        yield replace(option, flag="--reasoning-format", values=(value,))
    elif value in _REASONING_EFFORTS:
        yield from _respell_reasoning(replace(option, values=("on",)), "on", flags)
        yield replace(option, flag="--reasoning-effort", values=(value,))
    elif option.flag in flags or value not in _SWITCH_WORDS:
        yield option
    elif _SWITCH_WORDS[value] == "off":
        yield replace(option, flag="--reasoning-budget", values=("0",))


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
