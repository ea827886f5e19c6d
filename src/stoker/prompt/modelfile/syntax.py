"""A Modelfile's lines and quotes."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stoker.errors import InputError
from stoker.facts.reports import Note

KEYWORDS = (
    *("FROM", "PARAMETER", "TEMPLATE", "SYSTEM", "ADAPTER", "DRAFT", "LICENSE", "MESSAGE"),
    *("RENDERER", "PARSER", "REQUIRES", "FLAGS", "PRESET"),
)
MAX_LINES = 50_000
OWN_LINE = "# stoker:"
"""Hides what follows from Ollama, which refuses instructions that it does not know."""
ESCAPED = f"{OWN_LINE} escaped"
"""In the next instruction, `\\u{22}` stands for that code point. Ollama has no escapes."""

_OWN_INSTRUCTION = re.compile(r"(?i)#\s*stoker:\s*(?=(?:FLAGS|PRESET)\s)")
_ESCAPED_LINE = re.compile(r"(?i)#\s*stoker:\s*escaped\s*")
_ESCAPE = re.compile(r"\\u\{((?:10|[0-9a-f])?[0-9a-f]{1,4})\}", re.IGNORECASE)
_WORD = re.compile(r"(\S+)\s*")
# Ollama drops what Go does not call printable. Unassigned code points stay: they may be newer
# than Python's tables.
_DROPPED_CATEGORIES = frozenset({"Cc", "Cf", "Co", "Cs", "Zl", "Zp", "Zs"})
_PROSE = ("SYSTEM", "MESSAGE", "TEMPLATE", "LICENSE")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ud800-\udfff]")
_KEPT = frozenset("\t\n ")
_INSTRUCTION_LINE = re.compile(rf"^[ \t]*({'|'.join(KEYWORDS)})[ \t]", re.MULTILINE)


@dataclass(frozen=True)
class Statement:
    source: str
    line: int
    keyword: str
    name: str = ""
    """The word between PARAMETER or MESSAGE and the value."""
    value: str = ""

    def error(self, text: str, lines_below: int = 0) -> InputError:
        return InputError(f"{self.source}, line {self.line + lines_below}: {text}")

    def warning(self, code: str, text: str) -> Note:
        return Note(code, f"{self.source}, line {self.line}: {text}", "warning")


def read_statements(text: str, source: str) -> tuple[list[Statement], list[Note]]:
    statements: list[Statement] = []
    notes: list[Note] = []
    text = with_plain_newlines(text)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{source} is over the limit of {MAX_LINES:,} lines. Check the path.")
    lines = enumerate(text.split("\n"), 1)
    is_escaped = False
    for number, line in lines:
        visible = without_invisibles(line).strip()
        if own := _OWN_INSTRUCTION.match(visible):
            line = line[line.index("#") + own.end() :]
        elif not visible or visible.startswith("#"):
            is_escaped = is_escaped or bool(_ESCAPED_LINE.fullmatch(visible))
            continue
        statement = _begin(line, source, number)
        if statement.keyword not in ("FLAGS", "PRESET"):  # Their quotes are a shell's.
            written = _through_closing_quote(statement, lines)
            value = _value(statement.keyword, written)
            notes += _surprises(statement, written, value)
            statement = replace(statement, value=_unescaped(value) if is_escaped else value)
        statements.append(statement)
        is_escaped = False
    return statements, notes


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_invisibles(text: str) -> str:
    hidden = invisibles(text)
    return text.translate(dict.fromkeys(map(ord, hidden))) if hidden else text


def invisibles(text: str) -> list[str]:
    unusual = [] if text.isprintable() else sorted(set(text) - _KEPT)
    return [char for char in unusual if unicodedata.category(char) in _DROPPED_CATEGORIES]


def _begin(line: str, source: str, number: int) -> Statement:
    word, rest = _first_word(line)
    statement = Statement(source, number, word.upper())
    if statement.keyword not in KEYWORDS:
        meant = difflib.get_close_matches(statement.keyword[:80], KEYWORDS, 1, 0.7)
        advice = (
            f"Did you mean {meant[0]}?"
            if meant
            else f'Begin with one of {", ".join(KEYWORDS)}, and put text of several lines in """.'
        )
        raise statement.error(f"{word[:80]!r} is not an instruction. {advice}")
    if statement.keyword in ("PARAMETER", "MESSAGE"):
        name, rest = _first_word(rest)
        statement = replace(statement, name=name)
    return replace(statement, value=rest)


def _first_word(text: str) -> tuple[str, str]:
    for match in _WORD.finditer(text):
        if word := without_invisibles(match[1]):
            return word, text[match.end() :]
    return "", ""


def _opening_quote(visible: str) -> str:
    return next(quote for quote in ('"""', '"', "") if visible.startswith(quote))


def _through_closing_quote(statement: Statement, lines: Iterator[tuple[int, str]]) -> str:
    """A quote closes a value only at the end of a line."""
    first = without_invisibles(statement.value).strip()
    quote = _opening_quote(first)
    if first.removeprefix(quote).endswith(quote):
        return statement.value
    parts = [statement.value]
    for _, line in lines:
        parts.append(line)
        if without_invisibles(line).rstrip().endswith(quote):
            return "\n".join(parts)
    raise statement.error(
        f"the {quote} after {statement.keyword} is never closed. End the last line of the text "
        f"with {quote}, with nothing after it."
    )


def _value(keyword: str, written: str) -> str:
    """Prose keeps its invisible characters: Persian, French and emoji are spelled with them."""
    visible = _unquoted(without_invisibles(written).strip())
    if keyword not in _PROSE:
        return visible
    whole = _unquoted(_CONTROL.sub("", written).strip())
    return whole if without_invisibles(whole) == visible else visible


def _unquoted(visible: str) -> str:
    quote = _opening_quote(visible)
    return visible.removeprefix(quote).removesuffix(quote)


def _unescaped(value: str) -> str:
    def character(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)).encode(errors="replace").decode()

    return _ESCAPE.sub(character, value)


def _surprises(statement: Statement, written: str, value: str) -> Iterator[Note]:
    if dropped := [char for char in invisibles(written.strip()) if char not in value]:
        codes = ", ".join(f"U+{ord(char):04X}" for char in dropped[:5])
        yield statement.warning(
            "modelfile-invisible",
            f"invisible characters ({codes}) are left out, as in Ollama. To keep one, write it as "
            f"\\u{{{ord(dropped[0]):x}}} and put the line `{ESCAPED}` above the instruction.",
        )
    if swallowed := _INSTRUCTION_LINE.search(written.partition("\n")[2]):
        yield statement.warning(
            "modelfile-open-quote",
            f"the quoted text takes in a later {swallowed[1]} line. If that is an instruction, "
            "close the quote at the end of an earlier line.",
        )
