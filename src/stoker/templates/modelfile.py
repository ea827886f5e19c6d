"""Parses a Modelfile, and writes a model as one.

Parsing has two steps: lines and quotes become `Statement`s, and those become a `Modelfile`.
"""

import difflib
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.errors import InputError
from stoker.models.model import (
    OPTIONS,
    RETIRED,
    Model,
    ModelfileInstructions,
    Options,
    OptionValue,
    range_fault,
)
from stoker.notes import Note
from stoker.templates.choice import is_known
from stoker.templates.template import Template, TemplateError

KEYWORDS = (
    *("FROM", "PARAMETER", "TEMPLATE", "SYSTEM", "ADAPTER", "DRAFT", "LICENSE", "MESSAGE"),
    *("RENDERER", "PARSER", "REQUIRES", "FLAGS", "PRESET"),
)
MAX_LINES = 50_000
OWN_LINE = "# stoker:"
"""This prefix hides what follows from Ollama, which refuses instructions that it does not know."""
ESCAPED = f"{OWN_LINE} escaped"
"""In the next instruction, `\\u{22}` stands for that code point. Ollama has no escapes."""
MAX_ENGINE_SETTINGS = 256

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
_NOT_JINJA = (
    " TEMPLATE is in Go's language, not Jinja. Leave it out to use the GGUF's own, or give "
    "`FLAGS --chat-template-file ./FILE`."
)
_ROLES = ("system", "user", "assistant")
_GO_BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,4})?", re.IGNORECASE)
_VERSION = re.compile(r"v?(\d+(\.\d+(\.\d+(-[\w.-]+)?(\+[\w.-]+)?)?)?)", re.ASCII)
_INCOMPLETE = "# Warning: MESSAGE cannot hold this model's tool calls, results, thinking or images."
_CLOSING_TRIPLE = re.compile(r'"""(?=[ \t]*\n)')


@dataclass(frozen=True)
class Statement:
    """One instruction, with the place where it stands for error messages."""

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


@dataclass(frozen=True)
class Modelfile:
    instructions: ModelfileInstructions
    files: tuple[Statement, ...]
    """The FROM, ADAPTER and DRAFT statements."""
    engine_settings: tuple[Statement, ...]
    """FLAGS, PRESET, and each PARAMETER that is none of Ollama's. They are not checked yet."""
    notes: tuple[Note, ...]


def parse_modelfile(text: str, source: str = "Modelfile") -> Modelfile:
    """Raises InputError with the line of the first mistake."""
    statements, notes = _read_statements(text, source)
    files = _of_kind(statements, "FROM", "ADAPTER", "DRAFT")
    if not _of_kind(files, "FROM"):
        raise InputError(f"{source} has no FROM line. Add one that names a model or a GGUF file.")
    if empty := next((statement for statement in files if not statement.value), None):
        raise empty.error(f"{empty.keyword} names nothing. Put a path after it.")
    last = {statement.keyword: statement for statement in statements}
    given: dict[str, list[Statement]] = defaultdict(list)
    engine_settings = []
    for statement in _of_kind(statements, "PARAMETER", "FLAGS", "PRESET"):
        name = statement.name.lower()
        if name in OPTIONS:
            given[name].append(statement)
            last[name] = statement
        elif name in RETIRED:
            notes.append(statement.warning("retired-parameter", retirement(name)))
        else:
            engine_settings.append(statement)
    if excess := engine_settings[MAX_ENGINE_SETTINGS:]:
        raise excess[0].error(
            f"this is over the limit of {MAX_ENGINE_SETTINGS} engine settings. Give fewer."
        )
    texts = {keyword: statement.value for keyword, statement in last.items()}
    instructions = ModelfileInstructions(
        template=_template(last["TEMPLATE"]) if "TEMPLATE" in last else "",
        system=texts.get("SYSTEM", ""),
        parameters={name: _parameter(OPTIONS[name].kind, given[name]) for name in sorted(given)},
        messages=tuple(map(_message, _of_kind(statements, "MESSAGE"))),
        licenses=tuple(statement.value for statement in _of_kind(statements, "LICENSE")),
        renderer=texts.get("RENDERER", ""),
        parser=texts.get("PARSER", ""),
        requires=_version(last["REQUIRES"]) if "REQUIRES" in last else "",
    )
    notes += (last[about].warning(note.code, note.text) for about, note in cautions(instructions))
    return Modelfile(instructions, tuple(files), tuple(engine_settings), tuple(notes))


def render_modelfile(model: Model) -> str:
    """Returns a Modelfile that creates a model with the same instructions and settings."""
    heading = (
        '# Modelfile generated by "stoker show"',
        "# To build a new Modelfile based on this, replace FROM with:",
        f"# FROM {' '.join(model.name.splitlines())}",
        *([_INCOMPLETE] if any(map(_is_partly_written, model.instructions.messages)) else []),
        "",
    )
    statements = (_statement(head, value) for head, value in _contents(model))
    settings = (
        f"{OWN_LINE} FLAGS {value}" if key == "EXTRA_ARGS" else f"{OWN_LINE} PRESET {key}={value}"
        for key, value in model.settings.items()
    )
    return "".join(f"{line}\n" for line in (*heading, *statements, *settings))


def cautions(instructions: ModelfileInstructions) -> Iterator[tuple[str, Note]]:
    """Yields warnings of what is allowed but probably not meant, each after its subject."""
    for name, value in instructions.parameters.items():
        if fault := range_fault(name, value):
            yield name, Note("parameter-out-of-range", fault, "warning")
    if (
        instructions.template
        and not instructions.renderer
        and not Template(instructions.template).keeps_system
    ):
        text = (
            "the template drops the system prompt, so SYSTEM and system messages will have no "
            "effect. Put {{ .System }} in it."
        )
        yield "TEMPLATE", Note("template-drops-system", text, "warning")
    if instructions.renderer and not is_known(instructions.renderer):
        text = (
            f"RENDERER {instructions.renderer[:80]} names code inside Ollama, for which stoker has "
            "no template. The GGUF's own is used, and without one chats are refused."
        )
        yield "RENDERER", Note("built-in-missing", text, "warning")


def retirement(name: str) -> str:
    """Returns the warning for a parameter that Ollama no longer takes."""
    return f"the parameter {name} is retired, and is left out as in Ollama."


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def single_values(parameters: Options) -> Iterator[tuple[str, bool | int | float | str]]:
    """Yields each parameter by name, and a list once for each of its items."""
    for name, value in sorted(parameters.items()):
        for item in value if isinstance(value, tuple) else (value,):
            yield name, item


def spelled(value: OptionValue | str) -> str:
    """Returns a value as a PARAMETER line writes it."""
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def _read_statements(text: str, source: str) -> tuple[list[Statement], list[Note]]:
    statements: list[Statement] = []
    notes: list[Note] = []
    text = with_plain_newlines(text)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{source} is over the limit of {MAX_LINES:,} lines. Check the path.")
    lines = enumerate(text.split("\n"), 1)
    is_escaped = False
    for number, line in lines:
        visible = _without_invisibles(line).strip()
        if own := _OWN_INSTRUCTION.match(visible):
            line = line[line.index("#") + own.end() :]
        elif not visible or visible.startswith("#"):
            is_escaped = is_escaped or bool(_ESCAPED_LINE.fullmatch(visible))
            continue
        statement = _first_line(line, source, number)
        if statement.keyword not in ("FLAGS", "PRESET"):  # Their quotes are a shell's.
            written = _through_closing_quote(statement, lines)
            value = _value(statement.keyword, written)
            notes += _quoting_warnings(statement, written, value)
            statement = replace(statement, value=_unescaped(value) if is_escaped else value)
        statements.append(statement)
        is_escaped = False
    return statements, notes


def _without_invisibles(text: str) -> str:
    hidden = _invisibles(text)
    return text.translate(dict.fromkeys(map(ord, hidden))) if hidden else text


def _invisibles(text: str) -> list[str]:
    unusual = [] if text.isprintable() else sorted(set(text) - _KEPT)
    return [char for char in unusual if unicodedata.category(char) in _DROPPED_CATEGORIES]


def _first_line(line: str, source: str, number: int) -> Statement:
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
        if word := _without_invisibles(match[1]):
            return word, text[match.end() :]
    return "", ""


def _opening_quote(visible: str) -> str:
    return next(quote for quote in ('"""', '"', "") if visible.startswith(quote))


def _through_closing_quote(statement: Statement, lines: Iterator[tuple[int, str]]) -> str:
    """Returns the value with its later lines. A quote closes it only at the end of a line."""
    first = _without_invisibles(statement.value).strip()
    quote = _opening_quote(first)
    if first.removeprefix(quote).endswith(quote):
        return statement.value
    parts = [statement.value]
    for _, line in lines:
        parts.append(line)
        if _without_invisibles(line).rstrip().endswith(quote):
            return "\n".join(parts)
    raise statement.error(
        f"the {quote} after {statement.keyword} is never closed. End the last line of the text "
        f"with {quote}, with nothing after it."
    )


def _value(keyword: str, written: str) -> str:
    """Unquotes a value. Prose keeps invisible characters, which Persian and emoji need."""
    visible = _unquoted(_without_invisibles(written).strip())
    if keyword not in _PROSE:
        return visible
    whole = _unquoted(_CONTROL.sub("", written).strip())
    return whole if _without_invisibles(whole) == visible else visible


def _unquoted(visible: str) -> str:
    quote = _opening_quote(visible)
    return visible.removeprefix(quote).removesuffix(quote)


def _unescaped(value: str) -> str:
    def character(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)).encode(errors="replace").decode()

    return _ESCAPE.sub(character, value)


def _quoting_warnings(statement: Statement, written: str, value: str) -> Iterator[Note]:
    if dropped := [char for char in _invisibles(written.strip()) if char not in value]:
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


def _of_kind(statements: Sequence[Statement], *keywords: str) -> list[Statement]:
    return [statement for statement in statements if statement.keyword in keywords]


def _parameter(kind: type, statements: Sequence[Statement]) -> OptionValue:
    """Returns all the values for a list, and the last one for any other kind."""
    if kind is tuple:
        return tuple(statement.value for statement in statements)
    *_, value = (_scalar(kind, statement) for statement in statements)
    return value


def _scalar(kind: type, statement: Statement) -> OptionValue:
    text = statement.value
    if kind is bool and text.lower() in _GO_BOOLEANS:
        return _GO_BOOLEANS[text.lower()]
    number = float(text) if kind is not bool and _NUMBER.fullmatch(text) else math.nan
    # `ollama show --modelfile` writes a million as 1e+06.
    if number.is_integer() and abs(number) < 2**63:
        return int(text) if text.lstrip("+-").isdecimal() else int(number)
    if kind is float and abs(number) < 2**63:
        return number
    expected = {bool: "true or false", int: "a whole number", float: "a number, such as 0.7"}[kind]
    advice = ", and put the comment on a line of its own" if "#" in text else ""
    raise statement.error(f"{statement.name} is {text[:80]!r}. Give {expected}{advice}.")


def _template(statement: Statement) -> str:
    try:
        Template(statement.value)
    except TemplateError as error:
        advice = _NOT_JINJA if "{%" in statement.value else ""
        text = f"in the TEMPLATE, {error.reason}.{advice}"
        raise statement.error(text, error.line - 1) from error
    return statement.value


def _message(statement: Statement) -> dict[str, str]:
    role = statement.name.lower()
    if role not in _ROLES:
        raise statement.error(
            f"{statement.name[:80]!r} is not a role. Follow MESSAGE with system, user or assistant."
        )
    return {"role": role, "content": statement.value}


def _version(statement: Statement) -> str:
    if version := _VERSION.fullmatch(statement.value):
        return version[1]
    raise statement.error(f"REQUIRES is {statement.value[:80]!r}. Give a version, such as 0.14.0.")


def _contents(model: Model) -> Iterator[tuple[str, str]]:
    given = model.instructions
    paths = (
        *(("FROM", path) for path in (*model.weights, model.projector)),
        *(("ADAPTER", path) for path in model.adapters),
        ("DRAFT", model.draft),
    )
    texts = (
        ("TEMPLATE", given.template),
        ("SYSTEM", given.system),
        ("RENDERER", given.renderer),
        ("PARSER", given.parser),
        ("REQUIRES", given.requires),
    )
    yield from ((keyword, str(value)) for keyword, value in (*paths, *texts) if value)
    for name, value in single_values(given.parameters):
        yield f"PARAMETER {name}", spelled(value)
    for text in given.licenses:
        yield "LICENSE", text
    for message in given.messages:
        if (role := message.get("role")) in _ROLES:
            yield f"MESSAGE {role}", message.get("content") or ""


def _is_partly_written(message: Mapping[str, Any]) -> bool:
    has_more = any(message.get(key) for key in ("tool_calls", "thinking", "images"))
    return has_more or message.get("role") not in _ROLES


def _statement(head: str, value: str) -> str:
    hidden = _invisibles(value)
    if not hidden and not _CLOSING_TRIPLE.search(value):
        return f"{head} {_quoted(value)}"
    value = value.replace("\\u{", "\\u{5c}u{").replace("\\U{", "\\u{5c}U{")
    value = value.translate({ord(char): f"\\u{{{ord(char):x}}}" for char in hidden})
    value = _CLOSING_TRIPLE.sub(r'""\\u{22}', value)
    return f"{ESCAPED}\n{head} {_quoted(value)}"


def _quoted(value: str) -> str:
    if value and value == value.strip() and "\n" not in value and not value.startswith('"'):
        return value
    return f'"""{value}"""' if '"' in value else f'"{value}"'
