"""The syntax tree of a Go template."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Constant:
    value: str | bool | int | float | complex | None


@dataclass(frozen=True)
class Field:
    """A field of the dot, as in `.A.B`. With no names, it is the dot itself."""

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
    """A field of another operand, as in `(pipeline).A.B`."""

    base: "Operand"
    names: tuple[str, ...]


@dataclass(frozen=True)
class Pipeline:
    commands: tuple[tuple["Operand", ...], ...]
    variables: tuple[str, ...] = ()
    assigns: bool = False
    """Whether the variables are assigned with `=`, rather than declared with `:=`."""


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
    """An `if`, `with` or `range`. An `else if` is the only node of `otherwise`."""

    line: int
    keyword: str
    pipeline: Pipeline
    body: "Body"
    otherwise: "Body"


@dataclass(frozen=True)
class Jump:
    """A `break` or `continue`."""

    line: int
    keyword: str


@dataclass(frozen=True)
class Include:
    """A `template` or `block` action."""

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
    """Yields every node, in the order of the source."""
    pending = list(reversed(body))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Branch):
            pending += reversed(node.body + node.otherwise)


def operands(pipeline: Pipeline) -> Iterator[Operand]:
    """Yields the operands in no order, with those in parentheses unless they are in a `Chain`."""
    pending: list[Operand] = [pipeline]
    while pending:
        if isinstance(operand := pending.pop(), Pipeline):
            pending += (inner for command in operand.commands for inner in command)
        else:
            yield operand
