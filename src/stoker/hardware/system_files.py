from collections.abc import Callable
from pathlib import Path

ReadFile = Callable[[str], str | None]
"""Given a path below the root, such as `proc/cpuinfo`: its text, or None if it cannot be read."""


def read_system_file(path: str) -> str | None:
    try:
        return Path("/", path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
