"""A stored model's sampling settings go with each request, so changing them reloads nothing."""

from collections.abc import Callable, Mapping, Sequence

from stoker.facts.launch import Option

# By preset key: the request's field, its type, and the flags that override it.
_SAMPLING: dict[str, tuple[str, Callable[[str], float], tuple[str, ...]]] = {
    "TEMP": ("temperature", float, ("--temp", "--temperature")),
    "TOP_P": ("top_p", float, ("--top-p",)),
    "TOP_K": ("top_k", int, ("--top-k",)),
    "MIN_P": ("min_p", float, ("--min-p",)),
    "PRESENCE_PENALTY": ("presence_penalty", float, ("--presence-penalty",)),
    "REPEAT_PENALTY": ("repeat_penalty", float, ("--repeat-penalty",)),
}


def launch_settings(settings: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in settings.items() if key not in _SAMPLING}


def sampling_defaults(settings: Mapping[str, str], launched: Sequence[Option]) -> dict[str, float]:
    given = {option.flag for option in launched if option.source != "environment"}
    return {
        field: parse(settings[key])
        for key, (field, parse, flags) in _SAMPLING.items()
        if settings.get(key) and given.isdisjoint(flags)
    }
