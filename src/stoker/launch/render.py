"""Writes a config as the flags of one engine, and refuses what that engine cannot do."""

import re
from dataclasses import replace
from typing import Any

from stoker.engine.info import Engine
from stoker.errors import InputError
from stoker.launch.config import UNREAD, Choice, ModelConfig, Source
from stoker.launch.flags import NO_FLAGS, Flag, Flags, Option, read_flags
from stoker.launch.values import KEYWORD, REASONING_EFFORTS, REASONING_FORMATS, SWITCH

_C = ModelConfig
LOAD_SWITCHES = {
    "auto": (),
    "mlock": ("--mlock", "--no-mmap"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
    "none": ("--no-mmap",),
    "mmap": (),
}
"""Each load mode for the engines from before --load-mode."""
_LISTED_VALUES = re.compile(r"allowed values: ((?:\w+, )+\w+)|^\{([\w,]+)\}")
_EVERY_LAYER = "999"
# The engine knows the workers' devices only once it has read --rpc. The rest is for readers.
_FIRST = (_C.workers, _C.weights, _C.context, _C.threads, _C.batch, _C.micro_batch, _C.slots)
_PLACES = {setting: place for place, setting in enumerate(_FIRST)}
# An engine ignores a variable that it does not know, and nobody asked for the other two.
_DROPPED_IF_UNKNOWN = (Source.DEFAULT, Source.RULE, Source.VARIABLE)


def render(config: ModelConfig) -> list[tuple[Option, Choice[Any]]]:
    """Returns a checked config's options in order, each with the choice that it stands for."""
    flags = config.engine_flags or NO_FLAGS
    ordered = sorted(config.choices, key=lambda choice: _PLACES.get(choice.setting, len(_PLACES)))
    return [(option, choice) for choice in ordered for option in spell(choice, flags)]


def checked(config: ModelConfig, engine: Engine) -> ModelConfig:
    """Returns the config bound to an engine. A choice of the user's that it lacks is an error."""
    flags = read_flags(engine.help)
    kept = [choice for choice in config.choices if _is_taken(choice, flags, engine.name)]
    return replace(config, choices=tuple(kept), engine_flags=flags)


def _is_taken(choice: Choice[Any], flags: Flags, engine_name: str) -> bool:
    for option in spell(choice, flags) if flags else ():
        if flag := flags.get(option.flag):
            _check_keyword(choice, option, flag)
        elif choice.source in _DROPPED_IF_UNKNOWN:
            return False
        else:
            nearest = flags.nearest(option.flag) if choice.source >= Source.EXTRA_ARGS else None
            advice = f"Did you mean {nearest}?" if nearest else "Remove it or use another engine."
            raise InputError(f"The engine {engine_name!r} has no flag {option.named}. {advice}")
    return True


def _check_keyword(choice: Choice[Any], option: Option, flag: Flag) -> None:
    allowed = _keywords(flag) if choice.setting.type in (KEYWORD, UNREAD) else []
    if allowed and option.values[0] not in allowed:
        raise InputError(f"{option.named} is {option.values[0]!r}. Give {' or '.join(allowed)}.")


def _keywords(flag: Flag) -> list[str]:
    if flag.hint.startswith("[on|"):
        return flag.hint.strip("[]").split("|")
    if "--load-mode" in flag.names:
        return list(LOAD_SWITCHES)
    listed = flag.hint and _LISTED_VALUES.search(f"{flag.hint} {flag.description}")
    return re.findall(r"\w+", listed[1] or listed[2]) if listed else []


def as_option(choice: Choice[Any]) -> Option:
    """Returns a choice as the newest engines spell it, or as it was given."""
    setting, flag = choice.setting, choice.setting.flag
    if setting.type is UNREAD:
        return Option(choice.value[0], choice.value[1:], choice.reason)
    if setting.type is SWITCH:
        usual = (flag.names if choice.value else flag.negations)[0]
        return Option(choice.flag or usual, (), choice.reason)
    return Option(choice.flag or flag.names[0], (setting.type.format(choice.value),), choice.reason)


def spell(choice: Choice[Any], flags: Flags) -> list[Option]:
    """Returns a choice as this engine spells it: no option, one or two."""
    setting, value = choice.setting, choice.value
    if not setting.flags:
        return []
    option = as_option(choice)
    if setting is _C.reasoning:
        return _spell_reasoning(option, value, flags)
    if setting is _C.load_mode and flags and "--load-mode" not in flags and value in LOAD_SWITCHES:
        return [Option(name, (), option.origin) for name in LOAD_SWITCHES[value]]
    if not (flag := flags.get(option.flag)):
        is_off = setting.type is SWITCH and not value
        synonyms = setting.flag.negations if is_off else setting.flag.names
        return [replace(option, flag=next((n for n in synonyms if n in flags), option.flag))]
    if setting is _C.flash_attention and not flag.hint:
        return [replace(option, values=())] if value == "on" else []
    if setting is _C.gpu_layers and value == "all" and "'all'" not in flag.description:
        return [replace(option, values=(_EVERY_LAYER,))]
    if setting.type is UNREAD and _keywords(flag):  # The engine compares them in lower case.
        return [replace(option, values=(option.values[0].strip().lower(),))]
    return [option]


def _spell_reasoning(option: Option, value: str, flags: Flags) -> list[Option]:
    """--reasoning is only a switch. Engines without it think unless their budget is 0."""
    if value in REASONING_FORMATS:
        return [replace(option, flag="--reasoning-format")]
    if value in REASONING_EFFORTS:
        switch = _spell_reasoning(replace(option, values=("on",)), "on", flags)
        return [*switch, replace(option, flag="--reasoning-effort")]
    if option.flag in flags or not flags:
        return [option]
    return [replace(option, flag="--reasoning-budget", values=("0",))] if value == "off" else []
