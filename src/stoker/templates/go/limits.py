"""The limits on what a template may use up, and the errors that it can raise.

A template comes from a registry or a request, so it is not trusted to end.
"""

import time
from collections.abc import Iterable
from contextvars import ContextVar

from stoker.errors import InputError

SOURCE_CHARACTERS = 256 * 1024
SOURCE_TOKENS = 50_000
DEPTH = 100
PRINTF_VERBS = 10_000

# An empty chat gets a tenth of each of these, and every `_CHARACTERS_PER_TENTH` of it one more.
TEXT_CHARACTERS = 32_000_000
"""It applies to the output, and to every string on the way to it."""
STEPS = 10_000_000
"""A step is a text, an action, an iteration, a call, or 128 characters into or out of one."""
CPU_SECONDS = 5
_CHARACTERS_PER_TENTH = 50_000

TOO_DEEP = f"it nests more than {DEPTH} deep; flatten it, or end its recursion"
_ADVICE = "the limit for a chat of this size; look for a runaway range"


class TemplateError(InputError):
    """A template that cannot be read or run. `line` counts from 1 within the template."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"template line {line}: {reason}")
        self.line = line
        self.reason = reason


class ActionError(Exception):
    """An error whose line is not known yet. A caller makes a `TemplateError` of it."""


class RenderBudget:
    """What one rendering may use up."""

    def __init__(self, chat_characters: int) -> None:
        tenths = min(1 + chat_characters // _CHARACTERS_PER_TENTH, 10)
        self._most_characters = TEXT_CHARACTERS * tenths // 10
        self._most_steps = STEPS * tenths // 10
        self._most_seconds = CPU_SECONDS * tenths / 10
        self._steps = 0
        # The limit is on the thread's own time, so that a busy machine fails no template.
        self._deadline = time.thread_time() + self._most_seconds
        # That clock takes a system call to read, and never runs faster than this one.
        self._next_check = time.monotonic() + self._most_seconds

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._most_steps:
            raise ActionError(f"it takes more than {self._most_steps:,} steps, {_ADVICE}")
        if time.monotonic() > self._next_check:
            if (left := self._deadline - time.thread_time()) < 0:
                raise ActionError(f"it runs for more than {self._most_seconds} seconds, {_ADVICE}")
            self._next_check = time.monotonic() + left

    def check_length(self, characters: int) -> None:
        if characters > self._most_characters:
            raise ActionError(f"it makes more than {self._most_characters:,} characters, {_ADVICE}")


budget = ContextVar[RenderBudget]("budget")
"""The current rendering's budget, for template functions, which get only their arguments."""


def bounded_join(parts: Iterable[str], separator: str = "") -> str:
    """Joins the parts, but stops drawing them once the budget is used up."""
    kept, size, allowed = [], 0, budget.get()
    for part in parts:
        size += len(part)
        allowed.check_length(size)
        allowed.spend(1)
        kept.append(part)
    return separator.join(kept)
