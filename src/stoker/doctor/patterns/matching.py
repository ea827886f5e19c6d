"""How a pattern is written, how the patterns of a line are found, and what their handlers get.

A pattern is a regular expression in which case is ignored, a space stands for any white space, and
`^` is the start of the message, after any prefix. The words outside its groups must be whole words
of the line, digits and `_` being separators. So `PatternIndex` need try, and compile, only the few
patterns whose words are all there.

A handler gets the `LogState` and then the groups: by name if they have names, and otherwise in
order. A group that did not take part is empty.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from stoker.doctor.findings import Evidence
from stoker.doctor.patterns.values import seconds
from stoker.doctor.run import MOST_QUOTES, Fact, Run

T = TypeVar("T")
Handler = Callable[..., object]

ANY_LINE = ""

_LONGEST_QUOTE = 600
_RECENT_RUNS = 200
_EARLIER_RUNS = 500

# After a quotation mark, Compose's `name |`, a journal's `name[1]:` or Docker's time stamp.
_MESSAGE_START = r"(?:^|(?<=[|>]\s)|(?<=\]:\s)|(?<=\dZ\s))\s*"
_PREFIX = re.compile(rf".*{_MESSAGE_START}")
_TO_WORDS = bytes(b if b > 127 or bytes([b]).isalpha() else 32 for b in range(256)).lower()
_INNERMOST_GROUP = re.compile(r"\([^()]*\)|\[[^\]]*\]")
_OPTIONAL = re.compile(r"[^ .][?*+]|\{[\d,]+\}")


class Patterns(list[tuple[str, Handler]]):
    """Patterns with their handlers, in the order in which they are tried."""

    def add(self, handler: Handler, *patterns: str) -> Handler:
        self.extend((pattern, handler) for pattern in patterns)
        return handler

    def on(self, *patterns: str) -> Callable[[Handler], Handler]:
        return lambda handler: self.add(handler, *patterns)

    def fact(self, name: str, parse: Callable[..., object], *patterns: str) -> None:
        """Adds patterns that set the run's fact `name` to what `parse` makes of their groups."""
        self.add(lambda log, *groups: setattr(log.run, name, log.fact(parse(*groups))), *patterns)

    def message(self, meaning: str, *patterns: str) -> None:
        """Adds patterns whose lines are noted under a meaning, with their named groups."""
        self.add(functools.partial(LogState.note_match, meaning=meaning), *patterns)

    def followed(self, pattern: str, next_line: dict[str, Handler | None]) -> None:
        """Adds a pattern whose line only gives the next line its meaning."""
        self.add(lambda log: setattr(log, "next_line", next_line), pattern)


class Matcher(NamedTuple, Generic[T]):
    find: Callable[[str, int], re.Match[str] | None]
    start: int
    value: T


class PatternIndex(Generic[T]):
    """Patterns by their longest word. A match of one whose value is None ends the search."""

    def __init__(self, rows: Iterable[tuple[str, T | None]]) -> None:
        self._by_word: dict[bytes, list[tuple[int, frozenset[bytes], str, T | None]]] = {}
        for order, (pattern, value) in enumerate(rows):
            if value is None and _tells_digits_apart(pattern):
                raise ValueError(f"The pattern {pattern} ends the search, so it may name no digit.")
            words = _required_words(pattern)
            self._by_word.setdefault(max(words, key=len), []).append((order, words, pattern, value))

    def matchers(self, line: str) -> tuple[Matcher[T], ...]:
        """Returns what to try, in order, on every line that differs from this only in digits."""
        words = _words_of(line)
        if self._by_word.keys().isdisjoint(words):
            return ()
        return tuple(self._matchers(line, set(words)))

    def _matchers(self, line: str, words: set[bytes]) -> Iterator[Matcher[T]]:
        rows = (row for word in self._by_word.keys() & words for row in self._by_word[word])
        for _, _, pattern, value in sorted(row for row in rows if row[1] <= words):
            compiled = _compiled(pattern)
            if value is not None and _tells_digits_apart(pattern):
                yield Matcher(compiled.search, 0, value)
            elif match := compiled.search(line):
                if value is None:
                    return
                yield Matcher(compiled.match, match.start(), value)


@dataclass(slots=True)
class LogState:
    """The current line and run, the earlier runs, and what the next lines may need."""

    run: Run
    number: int = 0
    text: str = ""
    match: re.Match[str] = field(init=False)
    next_line: dict[str, Handler | None] = field(default_factory=dict)
    """Patterns for the next line alone. The first that matches counts, and None drops the line."""
    heading: str = ""
    """The section of `nvidia-smi -q` that is open."""
    prompt_tokens: int = 0
    """The size of the last prompt whose reused part is known too."""
    new_tokens: int = 0
    """The size of the prompt that is being prefilled."""
    reused: int | None = None
    held_tokens: int = 0
    """The size of the last finished request, with its answer."""
    evaluated: tuple[int, int] = (0, 0)
    """The tokens of the last timed request: of its prompt, and of its answer."""
    is_counted: bool = False
    """Whether the lines so far have shown how much of this request's prompt was reused."""
    answered: tuple[int, str, str] | None = None
    """The line number, text and duration of the last request. Of a million, only it is parsed."""
    load_began: float | None = None
    first_progress: tuple[float, float] | None = None
    """When a load first told how far it had come, and the share that it told."""
    _recent: list[Run] = field(default_factory=list)
    _earlier: dict[object, Run] = field(default_factory=dict)

    @property
    def message(self) -> str:
        """The line without its prefix."""
        return _PREFIX.sub("", self.text, count=1)

    def handle(self, handler: Handler, match: re.Match[str]) -> None:
        self.match = match
        if match.re.groupindex:
            handler(self, **match.groupdict(""))
        else:
            handler(self, *match.groups(""))

    def continue_with(self, text: str) -> bool:
        """Applies `next_line` to the text, and returns whether to read it in the usual way too."""
        self.text, expected, self.next_line = text, self.next_line, {}
        for pattern, handler in expected.items():
            if match := _compiled(pattern).search(text):
                if handler:
                    self.handle(handler, match)
                return handler is not None
        return True

    def quote(self, start: int = 0) -> Evidence:
        return Evidence(self.run.file, self.number, self.text[start : start + _LONGEST_QUOTE])

    def fact(self, value: T) -> Fact[T]:
        return Fact(value, Evidence(self.run.file, self.number, self.text[:_LONGEST_QUOTE]))

    def note(self, meaning: str, start: int = 0, /, **values: str) -> None:
        message = self.run.messages.get(meaning)
        if message and len(message.quotes) >= MOST_QUOTES and not values:
            message.count += 1
        else:
            self.run.note(meaning, self.quote(start), **values)

    def note_match(self, meaning: str, **groups: str) -> None:
        """Notes the groups that took part. Of a long line, it quotes the part with the match."""
        at = self.match.start()
        start = at - 100 if at > _LONGEST_QUOTE // 2 and len(self.text) > _LONGEST_QUOTE else 0
        self.note(meaning, start, **{name: value for name, value in groups.items() if value})

    def open_run(self) -> None:
        """Begins another run if this one is past the start of its load."""
        if self.run.says("loading", "ready", "failure") and not self.run.says("discovering"):
            self.next_run()

    def next_run(self) -> None:
        self._recent.append(old := self._ended_run())
        self.run = Run(old.file, version=old.version, gpus=old.gpus.copy(), cores=old.cores)
        self.prompt_tokens = self.new_tokens = self.held_tokens = 0
        self.reused = self.answered = self.load_began = self.first_progress = None
        if len(self._recent) > _RECENT_RUNS:  # Memory is bounded: one run of each kind is kept.
            oldest = self._recent.pop(0)
            if len(self._earlier) < _EARLIER_RUNS:
                self._earlier.setdefault(_kind(oldest), oldest)

    def runs(self) -> list[Run]:
        return [*self._earlier.values(), *self._recent, self._ended_run()]

    def _ended_run(self) -> Run:
        if self.answered:
            number, text, duration = self.answered
            quote = Evidence(self.run.file, number, text[:_LONGEST_QUOTE])
            self.run.request_seconds = Fact(seconds(duration), quote)
        return self.run


def _kind(run: Run) -> object:
    facts = (run.layers, run.planned_layers, run.splits, run.simd, run.backends, run.threads)
    return (
        frozenset(run.messages),
        tuple(fact and fact.value for fact in facts),
        tuple(gpu.name for gpu in run.used_gpus),
        tuple(bool(report.slowdowns) for report in run.gpu_reports),
        run.load_seconds and run.load_seconds.value // 60,
    )


def _required_words(pattern: str) -> frozenset[bytes]:
    # NUL marks a place that may hold letters, so the word that touches it is not known.
    text = re.sub(r"\\(.)", lambda escape: "\0" if escape[1] in "wS" else " ", pattern)
    while (flatter := _INNERMOST_GROUP.sub("\0", text)) != text:
        text = flatter
    text = re.sub(r"[^\w\0]|[\d_]", " ", _OPTIONAL.sub("\0", text) if "|" not in text else "")
    if not (words := _words_of(re.sub(r"\S*\0\S*", " ", text))):
        raise ValueError(f"The pattern {pattern} has no word that every match must hold.")
    return frozenset(words)


def _words_of(line: str) -> list[bytes]:
    return line.encode(errors="replace").translate(_TO_WORDS).split()


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    source = re.sub(r"(?<![\[\\])\^", lambda _: _MESSAGE_START, pattern.replace(" ", r"\s+"))
    return re.compile(source, re.IGNORECASE)


@functools.cache
def _tells_digits_apart(pattern: str) -> bool:
    return bool(re.search(r"\d", re.sub(r"\{[\d,]+\}|0-9", "", pattern)))
