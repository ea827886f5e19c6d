"""The syntax tree.

A template comes from a registry or a request, so everything that it can use up is bounded.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from stoker.errors import InputError


@dataclass(frozen=True)
class Constant:
    value: str | bool | int | float | complex | None


@dataclass(frozen=True)
class Field:
    """`.A.B`. With no names, it is the dot."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Variable:
    name: str
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Function:
    name: str


@dataclass(frozen=True)
class Chain:
    """`(pipeline).A.B`."""

    base: "Operand"
    names: tuple[str, ...]


@dataclass(frozen=True)
class Pipeline:
    commands: tuple[tuple["Operand", ...], ...]
    variables: tuple[str, ...] = ()
    assigns: bool = False
    """`=` rather than `:=`."""


Operand = Constant | Field | Variable | Function | Chain | Pipeline


@dataclass(frozen=True)
class Text:
    line: int
    text: str


@dataclass(frozen=True)
class Action:
    line: int
    pipeline: Pipeline


@dataclass(frozen=True)
class Branch:
    """`if`, `with` or `range`. An `else if` is the only node of `otherwise`."""

    line: int
    keyword: str
    pipeline: Pipeline
    body: "Body"
    otherwise: "Body"


@dataclass(frozen=True)
class Jump:
    """`break` or `continue`."""

    line: int
    keyword: str


@dataclass(frozen=True)
class Include:
    line: int
    name: str
    pipeline: Pipeline


Node = Text | Action | Branch | Jump | Include
Body = tuple[Node, ...]


@dataclass(frozen=True)
class Tree:
    body: Body
    definitions: Mapping[str, Body]


def walk(body: Body) -> Iterator[Node]:
    """Every node, in the order of the source."""
    pending = list(reversed(body))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Branch):
            pending += reversed(node.body + node.otherwise)


def operands(pipeline: Pipeline) -> Iterator[Operand]:
    """In no order. Those inside parentheses too, unless a field is taken of them."""
    pending: list[Operand] = [pipeline]
    while pending:
        if isinstance(operand := pending.pop(), Pipeline):
            pending += (inner for command in operand.commands for inner in command)
        else:
            yield operand


class TemplateError(InputError):
    """A template that cannot be read or run. `line` counts from 1 within the template."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"template line {line}: {reason}")
        self.line = line
        self.reason = reason


class ActionError(Exception):
    """Raised where the line is not known; whoever knows it makes a `TemplateError`."""


SOURCE_CHARACTERS = 256 * 1024
SOURCE_TOKENS = 50_000
DEPTH = 100
PRINTF_VERBS = 10_000

# An empty chat gets a tenth of each of these, and every `_CHARACTERS_PER_TENTH` of it one more.
TEXT_CHARACTERS = 32_000_000
"""Of the output, and of any string on the way to it."""
STEPS = 10_000_000
"""A step is a text, an action, a turn of a loop, a call, or 128 characters into or out of one."""
CPU_SECONDS = 5
_CHARACTERS_PER_TENTH = 50_000

TOO_DEEP = f"it nests more than {DEPTH} deep; flatten it, or end its recursion"
_ADVICE = "the limit for a chat of this size; look for a runaway range"


class Budget:
    """What one rendering may use up."""

    def __init__(self, chat_characters: int) -> None:
        tenths = min(1 + chat_characters // _CHARACTERS_PER_TENTH, 10)
        self._most_characters = TEXT_CHARACTERS * tenths // 10
        self._most_steps = STEPS * tenths // 10
        self._most_seconds = CPU_SECONDS * tenths / 10
        self._steps = 0
        # The thread's own time, so that a busy machine fails no template.
        self._deadline = time.thread_time() + self._most_seconds
        # That clock takes a system call to read, and never runs faster than this one.
        self._next_look = time.monotonic() + self._most_seconds

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._most_steps:
            raise ActionError(f"it takes more than {self._most_steps:,} steps, {_ADVICE}")
        if time.monotonic() > self._next_look:
            if (left := self._deadline - time.thread_time()) < 0:
                raise ActionError(f"it runs for more than {self._most_seconds} seconds, {_ADVICE}")
            self._next_look = time.monotonic() + left

    def check_length(self, characters: int) -> None:
        if characters > self._most_characters:
            raise ActionError(f"it makes more than {self._most_characters:,} characters, {_ADVICE}")


budget = ContextVar[Budget]("budget")
"""Of the rendering under way, for functions, which are given only their arguments."""


def joined(parts: Iterable[str], separator: str = "") -> str:
    """Stops asking for parts once they are too long together, or have taken too long."""
    kept, size, allowed = [], 0, budget.get()
    for part in parts:
        size += len(part)
        allowed.check_length(size)
        allowed.spend(1)
        kept.append(part)
    return separator.join(kept)
