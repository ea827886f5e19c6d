"""How logs write numbers, sizes, durations and times, and the parsers for them."""

import re
from datetime import datetime

NUMBER = r"\d{1,15}(?:\.\d+)?"
DURATION = rf"(?:{NUMBER}(?:h|ms|m|s|[µμun]s)){{1,3}}"
SIZE = rf"{NUMBER}\s*[KMGT]?i?B"

_PART = re.compile(rf"({NUMBER})\s*(\D+)")
_BYTES = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_JOURNAL_STAMP = re.compile(r"([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d)")
_UPTIME = re.compile(r"(?<![\d.])(\d{1,6})\.(\d\d\.\d{3})\.\d{3} [DIWET] ")
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_STAMP = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)(?:T| - | )(\d\d):(\d\d):(\d\d)")


def seconds(duration: str) -> float:
    """Parses a duration in Go's form, such as 1m30.5s."""
    return sum(float(n) * _SECONDS.get(unit, 0.0) for n, unit in _PART.findall(duration))


def size_in_bytes(size: str) -> int:
    number, unit = _PART.findall(size)[0]
    return round(float(number) * _BYTES.get(unit[0].upper(), 1))


def version(major: str, minor: str) -> tuple[int, int]:
    return int(major), int(minor)


def timestamp(line: str) -> float | None:
    """Returns the line's outermost time stamp in seconds. Only differences have a meaning."""
    try:
        if (stamp := _JOURNAL_STAMP.match(line)) and stamp[1] in _MONTHS:
            month = _MONTHS.index(stamp[1]) // 3 + 1
            time = datetime.fromisoformat(f"2024-{month:02}-{stamp[2]:0>2}T{stamp[3]}")
        elif stamp := _STAMP.search(line):
            time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*stamp.groups()))
        else:
            return 60 * int(up[1]) + float(up[2]) if (up := _UPTIME.search(line)) else None
    except ValueError:
        return None
    return (time - datetime.min).total_seconds()
