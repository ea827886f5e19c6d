"""Progress on standard error: bars in a terminal, a line for each tenth elsewhere."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stoker.cli.terminal import printable, show_status
from stoker.notes import OnProgress, Progress
from stoker.units import format_bytes

if TYPE_CHECKING:
    import rich.progress


@contextmanager
def progress_display() -> Iterator[OnProgress]:
    """Yields a callback that any thread may call. Nothing is shown until it is called."""
    display = _Bars() if sys.stderr.isatty() else _Lines()
    lock = threading.Lock()

    def report(progress: Progress) -> None:
        with lock:
            display.update(progress)

    try:
        yield report
    finally:
        display.close()


def _amount(progress: Progress) -> str:
    if not progress.total:
        return ""
    if progress.unit == "bytes":
        return f"{format_bytes(progress.completed)} of {format_bytes(progress.total)}"
    return f"{progress.completed} of {progress.total}"


class _Lines:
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
    def _start() -> "rich.progress.Progress":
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
