"""The syntax tree of a Go template, and its parser, which refuses what Go's parser refuses."""

import math
import re
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from stoker.templates.go import limits
from stoker.templates.go.limits import ActionError, TemplateError
from stoker.templates.go.values import ESCAPES, from_bytes, valid_utf8

_SPACE = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_CLOSE = r"[ \t\r\n]-\}\}[ \t\r\n]*|\}\}"
_COMMENT_END = re.compile(_CLOSE)
_WORD_END = r"(?=[ \t\r\n.,|:()]|\}\}|\Z)"
_TOKEN = re.compile(
    rf"""(?P<close>{_CLOSE})
    |(?P<space>(?:(?!{_CLOSE})[ \t\r\n])+)
    |(?P<string>"(?:[^"\\\n]|\\.)*+"|`[^`]*`)
    |(?P<rune>'(?:[^'\\\n]|\\.)*+')
    |(?P<number>(?:[+-]|\.?[0-9])(?:[\w.]|(?<=[0-9eEpP])[+-](?=[0-9.]))*)
    |(?P<field>\.\w++{_WORD_END})
    |(?P<dot>\.{_WORD_END})
    |(?P<variable>\$\w*+{_WORD_END})
    |(?P<word>\w++{_WORD_END})
    |(?P<mark>:=|[=|(),])""",
    re.VERBOSE,
)

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)")
_COMPLEX = re.compile(r"(.*[^eEpP](?=[+-]))?(.+)i")
_KEYWORDS = {
    *("if", "range", "with", "else", "end", "break", "continue"),
    *("define", "template", "block"),
}
_CONSTANTS = {"true": True, "false": False, "nil": None}


@dataclass(frozen=True)
class Constant:
    value: str | bool | int | float | complex | None


@dataclass(frozen=True)
class Field:
    """A field of the dot, as in `.A.B`. With no names, it is the dot itself."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class VariableRef:
    name: str
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class FunctionRef:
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


Operand = Constant | Field | VariableRef | FunctionRef | Chain | Pipeline
_DOT = Field(())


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


def parse(source: str, functions: Container[str]) -> Tree:
    """Raises TemplateError with the line. `functions` are the names that may be called."""
    if len(source) > limits.SOURCE_CHARACTERS:
        raise TemplateError(1, f"it is longer than {limits.SOURCE_CHARACTERS:,} characters")
    parser = _Parser(valid_utf8(source), functions)
    try:
        return parser.tree()
    except ActionError as error:
        raise TemplateError(parser.line, str(error)) from None


class _Token(NamedTuple):
    kind: str
    """It is `text`, `open`, `end`, a group of `_TOKEN`, or the mark itself."""
    text: str
    line: int
    spaced: bool = False
    """Whether white space comes before it."""


class _Parser:
    """A recursive descent parser. It also checks that variables and functions are defined."""

    def __init__(self, source: str, functions: Container[str]) -> None:
        self.line = 1
        self._tokens = list(islice(_tokenize(source), limits.SOURCE_TOKENS))[::-1]
        if (last := self._tokens[0]).kind != "end":
            raise TemplateError(last.line, f"it is longer than {limits.SOURCE_TOKENS:,} tokens")
        self._functions = functions
        self._definitions: dict[str, Body] = {}
        self._filled: set[str] = set()
        """The definitions that are not blank."""
        self._variables = ChainMap({"$": None})
        self._depth = self._loops = 0

    def tree(self) -> Tree:
        body = self._body()
        if (stray := self._take()).kind != "end":
            raise ActionError(f"unexpected {{{{ {stray.text} }}}}: no if, range or with is open")
        return Tree(body, self._definitions)

    def _peek(self, ahead: int = 0) -> _Token:
        return self._tokens[max(len(self._tokens) - 1 - ahead, 0)]

    def _take(self, kind: str | None = None) -> _Token:
        token = self._tokens.pop()
        self.line = token.line
        if kind not in (None, token.kind):
            raise _unexpected(token)
        return token

    def _skip(self, text: str) -> bool:
        return self._peek().text == text and bool(self._take())

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > limits.DEPTH:
            raise ActionError(limits.TOO_DEEP)
        yield
        self._depth -= 1

    def _body(self) -> Body:
        """Parses nodes up to the word `else` or `end`, or to the end of the source."""
        body: list[Node] = []
        while self._peek().kind != "end":
            token = self._take()
            if token.kind == "text":
                body.append(Text(token.line, token.text))
            elif self._peek().text in ("else", "end"):
                break
            elif not self._depth and self._skip("define"):
                name = _string(self._take("string").text)
                self._take("close")
                self._define(name, "define", token.line)
            else:
                body.append(self._action(token.line))
        return tuple(body)

    def _action(self, line: int) -> Node:
        word = self._peek().text
        if word in ("if", "range", "with"):
            return self._branch(self._take().text, line)
        if word in ("break", "continue"):
            self._take()
            self._take("close")
            if not self._loops:
                raise ActionError(f"{{{{ {word} }}}} is outside a range")
            return Jump(line, word)
        if word not in ("template", "block"):
            return Action(line, self._pipeline("the action"))
        self._take()
        name = _string(self._take("string").text)
        if self._peek().kind == "close":
            # Go allows this, but Ollama does not.
            raise ActionError(f'{word} needs a value to pass on: {{{{ {word} "name" . }}}}')
        pipeline = self._pipeline(word)
        if word == "block":
            self._define(name, word, line)
        return Include(line, name, pipeline)

    def _branch(self, keyword: str, line: int) -> Branch:
        self._variables = self._variables.new_child()
        pipeline = self._pipeline(keyword)
        otherwise: Body = ()
        with self._deeper():
            self._loops += keyword == "range"
            body = self._body()
            self._loops -= keyword == "range"
            if not self._skip("else"):
                self._end(keyword, line)
            elif keyword != "range" and self._skip(keyword):
                otherwise = (self._branch(keyword, self.line),)
            else:
                self._take("close")
                otherwise = self._body()
                self._end(keyword, line)
        self._variables = self._variables.parents
        return Branch(line, keyword, pipeline, body, otherwise)

    def _end(self, keyword: str, line: int) -> None:
        token = self._take()
        if token.kind == "end":
            raise TemplateError(line, f"unexpected EOF: this {keyword} has no {{{{ end }}}}")
        if token.text != "end":
            raise _unexpected(token)
        self._take("close")

    def _define(self, name: str, keyword: str, line: int) -> None:
        outside = self._variables, self._loops
        self._variables, self._loops = ChainMap({"$": None}), 0
        with self._deeper():
            body = self._body()
        self._end(keyword, line)
        self._variables, self._loops = outside
        if name not in self._filled:
            self._definitions[name] = body
        if not _is_blank(body):
            if name in self._filled:
                raise TemplateError(line, f"the template {name!r} is defined twice")
            self._filled.add(name)

    def _pipeline(self, owner: str, closer: str = "close") -> Pipeline:
        variables, assigns = self._declarations(2 if owner == "range" else 1)
        commands: list[tuple[Operand, ...]] = []
        while self._peek().kind not in ("close", ")"):
            command = self._command()
            if commands and (isinstance(command[0], Constant) or command[0] == _DOT):
                raise ActionError("only a function can follow |")
            commands.append(command)
        if self._peek().kind == "close" != closer:
            raise ActionError("unclosed left parenthesis")
        self._take(closer)
        if not commands:
            raise ActionError(f"missing value for {owner}")
        return Pipeline(tuple(commands), variables, assigns)

    def _declarations(self, most: int) -> tuple[tuple[str, ...], bool]:
        if self._peek().kind != "variable" or self._peek(1).kind not in (":=", "=", ","):
            return (), False
        names = [self._take().text]
        while self._skip(","):
            names.append(self._take("variable").text)
        if len(names) > most:
            raise ActionError("too many variables are declared at once")
        if (mark := self._take()).kind not in (":=", "="):
            raise _unexpected(mark)
        self._variables.update(dict.fromkeys(names))
        return tuple(names), mark.kind == "="

    def _command(self) -> tuple[Operand, ...]:
        command = [self._operand()]
        while not self._skip("|") and self._peek().kind not in ("close", ")"):
            if not self._peek().spaced:
                raise _unexpected(self._take())
            command.append(self._operand())
        return tuple(command)

    def _operand(self) -> Operand:
        term = self._term(self._take())
        names = []
        while self._peek().kind == "field" and not self._peek().spaced:
            names.append(self._take().text[1:])
        if not names:
            return term
        if isinstance(term, Constant) or term == _DOT:
            raise ActionError(f"unexpected .{names[0]} after a value that has no fields")
        if isinstance(term, Field | VariableRef):
            return replace(term, names=(*term.names, *names))
        return Chain(term, tuple(names))

    def _term(self, token: _Token) -> Operand:
        kind, text = token.kind, token.text
        if kind in _LITERALS:
            return Constant(_LITERALS[kind](text))
        if kind in ("field", "dot"):
            return Field((text[1:],)) if kind == "field" else _DOT
        if kind == "variable":
            if text not in self._variables:
                raise ActionError(f'undefined variable "{text}"; declare it with :=')
            return VariableRef(text)
        if kind == "(":
            with self._deeper():
                return self._pipeline("the parentheses", ")")
        if kind != "word" or text in _KEYWORDS:
            raise _unexpected(token)
        if text in _CONSTANTS:
            return Constant(_CONSTANTS[text])
        if text not in self._functions:
            raise ActionError(f'function "{text}" not defined; a field starts with a dot')
        return FunctionRef(text)


def _is_blank(body: Body) -> bool:
    return all(isinstance(node, Text) and node.text.isspace() for node in body)


def _unexpected(token: _Token) -> ActionError:
    return ActionError(f"unexpected {token.text[:20]!r} in an action")


def _tokenize(source: str) -> Iterator[_Token]:
    """Yields the texts and the tokens of the actions, trimmed and without comments."""
    position, line = 0, 1
    while opening := _OPEN.search(source, position):
        text = source[position : opening.start()]
        if trimmed := text.rstrip(_SPACE) if opening[1] else text:
            yield _Token("text", trimmed, line)
        line += source.count("\n", position, opening.end())
        if source.startswith("/*", opening.end()):
            position = _after_comment(source, opening.end(), line)
        else:
            action, position = _action_tokens(source, opening.end(), line)
            yield from action
        line += source.count("\n", opening.end(), position)
    if position < len(source):
        yield _Token("text", source[position:], line)
    yield _Token("end", "", line + source.count("\n", position))


def _after_comment(source: str, start: int, line: int) -> int:
    end = source.find("*/", start + 2)
    if end < 0:
        raise TemplateError(line, "unclosed comment; end it with */}}")
    if closing := _COMMENT_END.match(source, end + 2):
        return closing.end()
    raise TemplateError(line, "a comment must end at its closing braces: */}} or */ -}}")


def _action_tokens(source: str, position: int, line: int) -> tuple[list[_Token], int]:
    found, spaced = [_Token("open", "{{", line)], False
    while match := _TOKEN.match(source, position):
        kind, text, position = str(match.lastgroup), match[0], match.end()
        if kind == "close":
            return [*found, _Token(kind, "}}", line, spaced)], position
        if kind != "space":
            found.append(_Token(text if kind == "mark" else kind, text, line, spaced))
        spaced = kind == "space"
        line += text.count("\n")
    rest = source[position:]
    if rest[:1] in ('"', "'", "`"):
        raise TemplateError(line, f"unterminated quoted string; close it with {rest[0]}")
    if "}}" not in rest.partition("{{")[0]:
        raise TemplateError(found[0].line, "unclosed action; end it with }}")
    raise TemplateError(line, f"unexpected {rest.split(' ')[0][:20]!r} in an action")


def _string(literal: str) -> str:
    if literal[0] == "`":
        return literal[1:-1].replace("\r", "")
    data = bytearray()
    for index, part in enumerate(_ESCAPE.split(literal[1:-1])):
        data += _unescaped(part, literal[0]) if index % 2 else part.encode()
    return from_bytes(bytes(data))


def _unescaped(escape: str, quote: str) -> bytes:
    if escape == quote or escape in ESCAPES:
        return ESCAPES.get(escape, quote).encode()
    if len(escape) == 3:
        return bytes([int(escape[1:], 16) if escape[0] == "x" else int(escape, 8)])
    try:
        return chr(int(escape[1:], 16)).encode()
    except (ValueError, OverflowError):
        raise ActionError(f"\\{escape} is not an escape; write \\\\ for a backslash") from None


def _rune(literal: str) -> int:
    text = _string(literal)
    if len(text) != 1:
        raise ActionError("single quotes hold one character; put a string in double quotes")
    return ord(text) & 0xFF if "\udc80" <= text <= "\udcff" else ord(text)


def _number(literal: str) -> int | float | complex:
    try:
        if literal.endswith("i") and (parts := _COMPLEX.fullmatch(literal)):
            return complex(_float(parts[1] or "0"), _float(parts[2]))
        digits = literal.lstrip("+-").lower()
        if re.search("[.p]" if digits.startswith("0x") else "[.e]", digits):
            return _float(literal)
        value = int(literal, 8 if re.match("0[0-9_]", digits) else 0)
    except (ValueError, OverflowError):
        raise ActionError(f"{literal[:40]} is not a number") from None
    if not -(2**63) <= value < 2**63:
        raise ActionError(f"{literal[:40]} overflows int")
    return value


def _float(literal: str) -> float:
    hexadecimal = re.match("[+-]?0x.*p", literal.lower())
    value = float.fromhex(literal.replace("_", "")) if hexadecimal else float(literal)
    if not math.isfinite(value):
        raise OverflowError
    return value


_LITERALS: dict[str, Callable[[str], str | int | float | complex]] = {
    "string": _string,
    "rune": _rune,
    "number": _number,
}
