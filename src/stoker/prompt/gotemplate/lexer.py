"""Splits a source into text and the tokens of its actions. Trims, and drops comments."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stoker.prompt.gotemplate.errors import TemplateError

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


class Token(NamedTuple):
    kind: str
    """`text`, `open`, `end`, a group of `_TOKEN`, or the mark itself."""
    text: str
    line: int
    spaced: bool = False
    """Whether white space comes before it."""


def tokens(source: str) -> Iterator[Token]:
    position, line = 0, 1
    while opening := _OPEN.search(source, position):
        text = source[position : opening.start()]
        if trimmed := text.rstrip(_SPACE) if opening[1] else text:
            yield Token("text", trimmed, line)
        line += source.count("\n", position, opening.end())
        if source.startswith("/*", opening.end()):
            position = _after_comment(source, opening.end(), line)
        else:
            action, position = _action(source, opening.end(), line)
            yield from action
        line += source.count("\n", opening.end(), position)
    if position < len(source):
        yield Token("text", source[position:], line)
    yield Token("end", "", line + source.count("\n", position))


def _after_comment(source: str, start: int, line: int) -> int:
    end = source.find("*/", start + 2)
    if end < 0:
        raise TemplateError(line, "unclosed comment; end it with */}}")
    if closing := _COMMENT_END.match(source, end + 2):
        return closing.end()
    raise TemplateError(line, "a comment must end at its closing braces: */}} or */ -}}")


def _action(source: str, position: int, line: int) -> tuple[list[Token], int]:
    found, spaced = [Token("open", "{{", line)], False
    while match := _TOKEN.match(source, position):
        kind, text, position = str(match.lastgroup), match[0], match.end()
        if kind == "close":
            return [*found, Token(kind, "}}", line, spaced)], position
        if kind != "space":
            found.append(Token(text if kind == "mark" else kind, text, line, spaced))
        spaced = kind == "space"
        line += text.count("\n")
    rest = source[position:]
    if rest[:1] in ('"', "'", "`"):
        raise TemplateError(line, f"unterminated quoted string; close it with {rest[0]}")
    if "}}" not in rest.partition("{{")[0]:
        raise TemplateError(found[0].line, "unclosed action; end it with }}")
    raise TemplateError(line, f"unexpected {rest.split(' ')[0][:20]!r} in an action")
