"""Terminal output: messages, tables, progress, sizes and times.

Results go to standard output, and all else to standard error. Sizes and times are worded as in
Ollama, since scripts parse those columns.
"""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from stoker.notes import Note, OnProgress, Progress
from stoker.units import format_bytes

if TYPE_CHECKING:
    import rich.progress

# Controls that move the cursor or start an escape sequence, and those that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

ID_LENGTH = 12
"""How much of a model's digest a table shows."""

_HOUR = 3600
_DAY = 24 * _HOUR
_YEAR = 365 * _DAY
_FOR_EVER = 20 * _YEAR
# A unit is used from two of it upwards.
_LONG_UNITS = (("years", _YEAR), ("months", 30 * _DAY), ("weeks", 7 * _DAY), ("days", _DAY))

_WIDEST_REPORT = 110


def printable(text: str) -> str:
    """Replaces the control characters in text from a model, a file or a server."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def show(text: str) -> None:
    click.echo(printable(text))


def show_status(text: str) -> None:
    click.echo(printable(text), err=True)


def show_error(text: str) -> None:
    _show_labelled("Error:", "red", text)


def warn(text: str) -> None:
    _show_labelled("Warning:", "yellow", text)


def inform(text: str) -> None:
    _show_labelled("Note:", "cyan", text)


def show_notes(*notes: Note) -> None:
    for note in notes:
        (warn if note.severity == "warning" else inform)(note.text)


def show_json(value: object) -> None:
    import json

    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints plain columns that are never wrapped or truncated, so that `awk` works on them."""
    click.echo("\n".join(aligned([[one_line(cell) for cell in row] for row in (header, *rows)])))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a line for each row, with its cells padded into columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["    ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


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


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    """Yields a thread-safe progress callback. Nothing is shown until it is called."""
    display = _Bars() if sys.stderr.isatty() else _Lines()
    lock = threading.Lock()

    def report(progress: Progress) -> None:
        with lock:
            display.update(progress)

    try:
        yield report
    finally:
        display.close()


class _Lines:
    """Shows progress outside a terminal, as a line for each tenth of a task."""

    def __init__(self) -> None:
        self._tenths: dict[str, int] = {}

    def update(self, progress: Progress) -> None:
        tenth = 10 * progress.completed // progress.total if progress.total else 0
        if self._tenths.get(progress.task) != tenth:
            self._tenths[progress.task] = tenth
            show_status(f"{progress.task}: {_amount(progress)}".removesuffix(": "))

    def close(self) -> None:
        pass


class _Bars:
    """Shows progress in a terminal, as bars."""

    def __init__(self) -> None:
        self._bars: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID | None] = {}

    def update(self, progress: Progress) -> None:
        bars = self._bars = self._bars or self._start()
        name = printable(progress.task)
        if name not in self._tasks:
            if progress.total:
                self._tasks[name] = bars.add_task(name, completed=progress.completed, amount="")
            else:
                self._tasks[name] = None
                bars.console.print(name, markup=False, highlight=False, emoji=False)
        if (task := self._tasks[name]) is not None:
            bars.update(
                task, completed=progress.completed, total=progress.total, amount=_amount(progress)
            )

    def close(self) -> None:
        if self._bars:
            self._bars.stop()

    @staticmethod
    def _start() -> rich.progress.Progress:
        from rich import console, progress

        bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[amount]}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console.Console(stderr=True),
            redirect_stdout=False,
        )
        bars.start()
        return bars


def report_width(narrowest: int) -> int:
    """Returns the terminal's width, within the bounds that keep a report readable."""
    import shutil

    return max(
        min(shutil.get_terminal_size((_WIDEST_REPORT, 0)).columns, _WIDEST_REPORT), narrowest
    )


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _show_labelled(label: str, colour: str, text: str) -> None:
    click.echo(f"{click.style(label, fg=colour, bold=True)} {printable(text)}", err=True)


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


def _amount(progress: Progress) -> str:
    if not progress.total:
        return ""
    if progress.unit == "bytes":
        return f"{format_bytes(progress.completed)} of {format_bytes(progress.total)}"
    return f"{progress.completed} of {progress.total}"
