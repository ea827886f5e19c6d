"""Sizes and times in Ollama's words, since scripts read these columns."""

import time

_HOUR = 3600
_DAY = 24 * _HOUR
_YEAR = 365 * _DAY
_FOR_EVER = 20 * _YEAR
# A unit is used from two of it upwards.
_LONG_UNITS = (("years", _YEAR), ("months", 30 * _DAY), ("weeks", 7 * _DAY), ("days", _DAY))


def decimal_size(size: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("KB", 10**3)):
        if size >= scale:
            has_fraction = size < 10 * scale and size % scale
            return f"{size / scale:.1f} {unit}" if has_fraction else f"{size // scale} {unit}"
    return f"{size} B"


def relative_time(moment: float) -> str:
    ahead = moment - time.time()
    return from_now(ahead) if ahead > 0 else f"{_span(-ahead)} ago"


def from_now(seconds: float) -> str:
    return "Forever" if seconds > _FOR_EVER else f"{_span(seconds)} from now"


def _span(seconds: float) -> str:
    if seconds < 2:
        return "1 second" if seconds >= 1 else "Less than a second"
    if seconds < 60:
        return f"{int(seconds)} seconds"
    if seconds < _HOUR:
        return f"{int(seconds // 60)} minutes" if seconds >= 120 else "About a minute"
    hours = int(seconds / _HOUR + 0.5)
    for unit, length in _LONG_UNITS:
        if (count := hours * _HOUR // length) >= 2:
            return f"{count} {unit}"
    return f"{hours} hours" if hours > 1 else "About an hour"
