"""Numbers as logs write them."""

import re
from datetime import datetime

NUMBER = r"\d{1,15}(?:\.\d+)?"
DURATION = rf"(?:{NUMBER}(?:h|ms|m|s|[µμun]s)){{1,3}}"
SIZE = rf"{NUMBER}\s*[KMGT]?i?B"

_PART = re.compile(rf"({NUMBER})\s*(\D+)")
_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_MOMENT = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)(?:T| - | )(\d\d):(\d\d):(\d\d)")


def seconds(duration: str) -> float:
    """From Go's form, such as 1m30.5s."""
    return sum(float(n) * _SECONDS.get(unit, 0.0) for n, unit in _PART.findall(duration))


def size_in_bytes(size: str) -> int:
    number, unit = _PART.findall(size)[0]
    return round(float(number) * (1 << 10 * "BKMGT".index(unit[0].upper())))


def moment(line: str) -> float | None:
    """Seconds from a fixed day to the line's time stamp, whatever its zone."""
    if not (stamp := _MOMENT.search(line)):
        return None
    try:
        time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*stamp.groups()))
    except ValueError:
        return None
    return (time - datetime.min).total_seconds()
