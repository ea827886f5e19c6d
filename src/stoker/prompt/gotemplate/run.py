"""The state of one rendering, and its budget."""

import time
from typing import Any

from stoker.prompt.gotemplate import limits
from stoker.prompt.gotemplate.errors import ActionError
from stoker.prompt.gotemplate.functions import Functions
from stoker.prompt.gotemplate.strings import mended, valid

_STEPS_PER_CHECK = 64


class Run:
    """Several executions may share one, and then share its output and its bounds."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.variables: list[Any] = []
        self.depth = 0
        self._output: list[str] = []
        self._room = limits.TEXT_CHARACTERS
        self._steps = self._next_check = 0
        # The thread's own time, so that a busy machine fails no template.
        self._deadline = time.thread_time() + limits.CPU_SECONDS

    def write(self, text: str) -> None:
        self._room -= len(text)
        if self._room < 0:
            raise ActionError(limits.TOO_MUCH_TEXT)
        self._output.append(text)

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps < self._next_check:
            return
        self._next_check = self._steps + _STEPS_PER_CHECK
        if self._steps > limits.STEPS or time.thread_time() > self._deadline:
            raise ActionError(
                f"it runs for more than {limits.STEPS:,} steps or {limits.CPU_SECONDS} seconds;"
                " look for a runaway range"
            )

    def output(self) -> str:
        return valid(mended("".join(self._output)))
