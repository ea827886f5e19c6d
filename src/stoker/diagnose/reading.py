"""From the lines of a log to the facts of each run in it."""

from collections.abc import Iterable

from stoker.diagnose.run import Run


def read_runs(lines: Iterable[str], file: str) -> list[Run]:
    """Empty if the text is no log. `file` names it in the evidence."""
    return [Run(file)] if any(lines) else []
