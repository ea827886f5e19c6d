"""Splits the streamed reply to a Go template's prompt into thinking, content and tool calls.

Whatever is not a call, or the markup around one, stays content.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec

from stoker.templates.template import Template

_BARE_PREFIXES = ("{", "[")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_STRUCTURE = re.compile(r'\\.?|[{}"]', re.S)
_JSON_IN_MARKUP = re.compile(r'"\w+"\s*:|[{}"]')
_MARKUP_PIECE = re.compile(r"<[^<>\s]*>?|\[/?\w+\]|`+\w*|\w+|\S")
_LONGEST_MARKUP = 1024


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parsed:
    thinking: str = ""
    content: str = ""
    calls: tuple[ParsedCall, ...] = ()


class OutputParser:
    """Parses one reply. The results add up to the same however the text is split."""

    def __init__(
        self, template: Template, *, prompt: str, tools: Sequence[Mapping[str, Any]], thinks: bool
    ) -> None:
        self._splitter = self._finder = None
        if thinks and template.thinking_tags:
            opened = prompt.rstrip().endswith(template.thinking_tags[0])
            self._splitter = _ThinkingSplitter(*template.thinking_tags, opened=opened)
        offered = ((tool.get("function") or {}).get("name") for tool in tools)
        if names := [name for name in offered if name and isinstance(name, str)]:
            self._finder = _CallFinder(template.tool_prefix, template.tool_markup, names)

    def feed(self, text: str) -> Parsed:
        thinking, content = self._splitter.feed(text) if self._splitter else ("", text)
        content, calls = self._finder.feed(content) if self._finder else (content, [])
        return Parsed(thinking, content, tuple(calls))

    def finish(self) -> Parsed:
        """Returns what was held back because it might have become a tag or a call."""
        thinking, content = self._splitter.finish() if self._splitter else ("", "")
        if not self._finder:
            return Parsed(thinking, content)
        content, calls = self._finder.feed(content)
        return Parsed(thinking, content + self._finder.finish(), tuple(calls))


class _Stage(Enum):
    UNDECIDED = auto()
    OPENED = auto()
    THINKING = auto()
    CLOSED = auto()
    ANSWERING = auto()


class _ThinkingSplitter:
    """Separates the thinking at the start of a reply, and drops white space after its tags.

    Each method returns the new thinking and the new content.
    """

    def __init__(self, opening: str, closing: str, *, opened: bool) -> None:
        self._opening, self._closing = opening, closing
        self._stage = _Stage.OPENED if opened else _Stage.UNDECIDED
        self._held: list[str] = []
        self._is_blank = not opened
        """Whether only white space has come, which may be followed by the opening tag."""

    def feed(self, text: str) -> tuple[str, str]:
        self._held.append(text)
        self._is_blank = self._is_blank and not text.strip()
        if self._is_blank:
            return "", ""
        text, self._held, thinking = "".join(self._held), [], ""
        if self._stage is _Stage.UNDECIDED:
            start = text.lstrip()
            if start.startswith(self._opening):
                text, self._stage = start.removeprefix(self._opening), _Stage.OPENED
            elif self._opening.startswith(start):
                self._held = [text]
                return "", ""
            else:
                self._stage = _Stage.ANSWERING
        if self._stage is _Stage.OPENED and (text := text.lstrip()):
            self._stage = _Stage.THINKING
        if self._stage is _Stage.THINKING:
            thinking, closed, text = text.partition(self._closing)
            if not closed:
                sure = _partial_tag_start(thinking, self._closing)
                self._held = [thinking[sure:]]
                return thinking[:sure], ""
            self._stage = _Stage.CLOSED
        if self._stage is _Stage.CLOSED and (text := text.lstrip()):
            self._stage = _Stage.ANSWERING
        return thinking, text

    def finish(self) -> tuple[str, str]:
        held, self._held = "".join(self._held), []
        return (held, "") if self._stage is _Stage.THINKING else ("", held)


def _partial_tag_start(text: str, tag: str) -> int:
    """Returns where the end of `text` may begin `tag`, or its length if nowhere."""
    starts = range(max(len(text) - len(tag) + 1, 0), len(text))
    return next((start for start in starts if tag.startswith(text[start:])), len(text))


class _CallFinder:
    """Finds tool calls. From the prefix on, it holds text until a call or the reply ends.

    A bare `{` or `[` counts only at the start of the reply, and only if a call follows at once.
    """

    def __init__(self, prefix: str, markup: Iterable[str], names: Sequence[str]) -> None:
        self._prefix, self._names = prefix, sorted(names, key=len, reverse=True)
        self._markup = _Markup([prefix, *markup])
        self._held = _Buffer()
        self._objects = _ObjectScanner(prefix, self._held)
        self._calling = self._called = self._given_up = False

    def feed(self, text: str) -> tuple[str, list[ParsedCall]]:
        if self._given_up:
            return text, []
        held = self._held
        is_waiting = held.end > held.start and self._prefix in _BARE_PREFIXES
        held.add(text)
        if is_waiting and not text.strip():  # White space after a [ decides nothing.
            return "", []
        content = [] if self._calling else [self._seek_prefix()]
        calls: list[ParsedCall] = []
        for start, end in self._objects.new_spans() if self._calling else ():
            begin, found = self._read(start, end)
            if found:
                content.append(self._markup.after(self._markup.before(held.take(begin))))
                calls += found
                held.start, self._called = end, True
            elif self._prefix in _BARE_PREFIXES and not self._called:
                content.append(self._give_up())
                break
        return "".join(content), calls

    def finish(self) -> str:
        held = self._held.take(self._held.end)
        return self._markup.after(held) if self._called else held

    def _give_up(self) -> str:
        self._given_up = True
        return self.finish()

    def _seek_prefix(self) -> str:
        text = self._held.between(0, self._held.end)
        if self._prefix in _BARE_PREFIXES:
            start = len(text) - len(text.lstrip())
            expected = "{" if self._prefix == "{" else "[{"
            opening = "".join(text.split())[: len(expected)]
            if not expected.startswith(opening):
                return self._give_up()
            self._calling = opening == expected
        else:
            self._calling = self._prefix in text
            start = (
                text.find(self._prefix) if self._calling else _partial_tag_start(text, self._prefix)
            )
        return self._held.take(self._held.start + start)

    def _read(self, start: int, end: int) -> tuple[int, list[ParsedCall]]:
        """Returns where an object's calls begin, with any name written before it, and the calls."""
        value = _decoded(self._held.between(start, end))
        if value is None:
            return start, []
        calls = list(self._calls_in(value))
        before = self._held.between(start - _LONGEST_MARKUP - 1, start)
        name, position = self._name_ending(before)
        if not name or (calls and (calls[0].name == name or self._prefix in _BARE_PREFIXES)):
            return start, calls
        return start - len(before) + position, [ParsedCall(name, value)]

    def _name_ending(self, text: str) -> tuple[str, int]:
        """Finds a name that stands outside the JSON, as in `get_weather[ARGS]{…}`."""
        offset = max(len(text) - _LONGEST_MARKUP, 0)
        for name in self._names:
            position = text.rfind(name, offset)
            if position < 0 or re.match(r"[\w-]", text[position - 1 : position]):
                continue
            rest = self._markup.after(text[position + len(name) :])
            if not re.search(r"[\w{}]", rest) and self._prefix not in text[position:]:
                return name, position
        return "", 0

    def _calls_in(self, value: Any) -> Iterator[ParsedCall]:
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                pending += reversed(item)
            elif isinstance(item, dict):
                if call := self._call(item):
                    yield call
                elif not any(key in item for key in _NAME_KEYS):
                    pending += reversed(item.values())

    def _call(self, item: dict[str, Any]) -> ParsedCall | None:
        name = next((item[key] for key in _NAME_KEYS if key in item), None)
        arguments = next((item[key] for key in _ARGUMENT_KEYS if key in item), None)
        if name is None and arguments is not None:
            name = next((value for value in item.values() if value in self._names), None)
        elif name is None and len(item) == 1:
            [(name, arguments)] = item.items()
        elif arguments is None and item.keys() <= {*_NAME_KEYS, *_ARGUMENT_KEYS, "id", "type"}:
            arguments = {}
        if isinstance(arguments, str):
            arguments = _decoded(arguments)
        if name in self._names and isinstance(arguments, dict):
            return ParsedCall(str(name), arguments)
        return None


class _Markup:
    """Recognises what a template writes around calls, such as `</tool_call>` and code fences."""

    def __init__(self, texts: Iterable[str]) -> None:
        found = _MARKUP_PIECE.findall(_JSON_IN_MARKUP.sub(" ", " ".join(texts)[:_LONGEST_MARKUP]))
        closers = [f"</{piece[1:]}" for piece in found if re.fullmatch(r"<\w+>", piece)]
        pieces = sorted({*found, *closers, *"[]},;"}, key=len, reverse=True)
        # A word or a [ after a call is more likely the start of prose.
        self._leading = _run_of(piece for piece in pieces if not piece.isalnum() and piece != "[")
        self._trailing = _run_of(piece[::-1] for piece in pieces)

    def after(self, text: str) -> str:
        """Returns the text without the markup at its start."""
        return self._leading.sub("", text)

    def before(self, text: str) -> str:
        """Returns the text without the markup at its end."""
        return self._trailing.sub("", text[::-1])[::-1]


def _run_of(pieces: Iterable[str]) -> re.Pattern[str]:
    choices = (re.escape(piece) + r"(?!\w)" * bool(re.search(r"[\w`]$", piece)) for piece in pieces)
    return re.compile(rf"\A(?:\s|{'|'.join(choices)})++")


class _Buffer:
    """A text that grows at its end and is taken from its start, without a copy of the rest."""

    def __init__(self) -> None:
        self._buffer = io.StringIO(newline="")
        self.start = self.end = 0

    def add(self, text: str) -> None:
        self._buffer.seek(self.end)
        self.end += self._buffer.write(text)

    def between(self, start: int, end: int) -> str:
        start = self._buffer.seek(max(start, self.start))
        return self._buffer.read(max(end - start, 0))

    def take(self, end: int) -> str:
        text, self.start = self.between(0, end), end
        return text


class _ObjectScanner:
    """Finds where balanced braces end in a text that grows, reading each character once."""

    def __init__(self, prefix: str, text: _Buffer) -> None:
        self._prefix, self._text = prefix, text
        self._position = self._start = self._depth = 0
        self._quoted = False

    def new_spans(self) -> Iterator[tuple[int, int]]:
        offset, self._position = max(self._position, self._text.start), self._text.end
        for match in _STRUCTURE.finditer(self._text.between(offset, self._text.end)):
            mark, start, end = match[0], offset + match.start(), offset + match.end()
            if mark == "\\":
                self._position = start
            elif mark == '"':
                self._quoted = self._depth > 0 and not self._quoted
            elif self._quoted:
                continue
            elif mark[-1] == "{":
                if not self._depth or self._follows_prefix(start):
                    self._start, self._depth = end - 1, 0
                self._depth += 1
            elif mark == "}" and self._depth:
                self._depth -= 1
                if not self._depth:
                    yield self._start, end

    def _follows_prefix(self, position: int) -> bool:
        """Returns whether a new call begins here, in which case the last was never closed."""
        before = self._text.between(position - len(self._prefix) - 8, position).rstrip()
        return self._prefix not in _BARE_PREFIXES and before.endswith(self._prefix)


def _decoded(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
