"""Matches a line against hundreds of patterns, with little work for each line.

A pattern is a regular expression in which case is ignored, a space stands for any white space, and
`^` is the start of the message, after any prefix. The words outside its groups must be whole words
of the line, digits and `_` being separators.

`pieces` first removes what journals, containers, terminals and web pages put around a line.
`PatternIndex` then tries, and compiles, only the patterns whose words are all there. The reader
remembers the result by the line's form, which is the line without its numbers and ids.
"""

import functools
import html
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

import msgspec

# After a quotation mark, Compose's `name |`, a journal's `name[1]:` or Docker's time stamp.
MESSAGE_START = r"(?:^|(?<=[|>]\s)|(?<=\]:\s)|(?<=\dZ\s))\s*"

_PREFIX = re.compile(rf".*{MESSAGE_START}")
_LONGEST = 4000
_OVERLAP = 200
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|#033|\^\[|←|␛)\[[0-9;?]{0,20}[A-Za-z]")
_ENTITY = re.compile(r"&(?:quot|amp|lt|gt|apos|nbsp|#\d{1,6}|#x\w{1,5});")
_ESCAPED_MARK = re.compile(r"""(?<!\\)\\+(["'_|*\[\]])""")
_BREAK = re.compile(r"[\r\n]|(?<!\\)\\[nr](?![a-z]+\\)|<br ?/?>")
# What a person typed, or a model answered, may quote any error.
_CONVERSATION = re.compile(
    r"""\b(?:prompt|content|response|input|system|template)\\?["']?[=:] ?\\?["']"""
)
_MESSAGE_KEYS = {
    "log",
    "MESSAGE",
    "message",
    "msg",
    "line",
    "text",
    "textPayload",
    "event",
    "error",
}
_decode_record = msgspec.json.Decoder(dict[str, object]).decode

T = TypeVar("T")

_TO_WORDS = bytes(b if b > 127 or bytes([b]).isalpha() else 32 for b in range(256)).lower()
_ESCAPE = re.compile(r"\\(.)")
_INNERMOST_GROUP = re.compile(r"\([^()]*\)|\[[^\]]*\]")
_OPTIONAL = re.compile(r"[^ .][?*+]|\{[\d,]+\}")
_UNSURE_WORD = re.compile(r"\S*\0\S*")
_CARET = re.compile(r"(?<![\[\\])\^")
_ANY_DIGIT = re.compile(r"\{[\d,]+\}|0-9")

_ID_CHARACTERS = f"{string.ascii_letters}{string.digits}_+/-".encode()
_TO_SHAPE = bytes.maketrans(_ID_CHARACTERS, b"0" * len(_ID_CHARACTERS))
_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_HEX_TO_ZEROS = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)
_FIELD = re.compile(rb"0{4,}")
_SAMPLES = 16
_MOST_SAMPLE_BYTES = 2**24
_MOST_SHAPES = 30_000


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
            words = required_words(pattern)
            self._by_word.setdefault(max(words, key=len), []).append((order, words, pattern, value))

    def matchers(self, line: str) -> tuple[Matcher[T], ...]:
        """Returns what to try, in the patterns' order, on every line of this one's form."""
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


class IdFinder:
    """Learns where lines have ids of any letters.

    Lines of one shape have their spaces and punctuation in the same places. Words recur, so a field
    that differs in every one of many such lines is an id.
    """

    def __init__(self) -> None:
        self._parts_to_keep: dict[int, Callable[[bytes], tuple[bytes, ...]]] = {}
        self._samples: dict[int, list[bytes]] = {}
        self._sample_bytes = 0

    def form_of(self, line: str) -> int:
        """Returns a hash that also ignores the ids found so far."""
        text = _zeroed(line)
        keep = self._parts_to_keep.get(shape := hash(text.translate(_TO_SHAPE)))
        return hash((shape, keep(text)) if keep else text)

    def study(self, line: str) -> None:
        """Learns from a line of a new form."""
        text = _zeroed(line)
        shape = text.translate(_TO_SHAPE)
        if (key := hash(shape)) in self._parts_to_keep:
            return
        if self._sample_bytes > _MOST_SAMPLE_BYTES or len(self._samples) > _MOST_SHAPES:
            self._samples, self._sample_bytes = {}, 0
        samples = self._samples.setdefault(key, [])
        samples.append(text)
        self._sample_bytes += len(text)
        if len(samples) == _SAMPLES:
            self._learn(shape, self._samples.pop(key))

    def _learn(self, shape: bytes, samples: list[bytes]) -> None:
        parts, start = [], 0
        for field in _FIELD.finditer(shape):
            if len({sample[field.start() : field.end()] for sample in samples}) == len(samples):
                parts.append(slice(start, field.start()))
                start = field.end()
        if parts and len(self._parts_to_keep) < _MOST_SHAPES:
            self._parts_to_keep[hash(shape)] = itemgetter(*parts, slice(start, None))


def pieces(line: str) -> Sequence[str]:
    """Returns the plain lines in a line of a file. There is usually just one."""
    if '{"' in line:
        line = _unwrapped(line)
    if "\x1b" in line or "#033" in line or "^[" in line or "\\" in line or not line.isascii():
        line = _COLOUR.sub("", line).replace("\xa0", " ").replace("\ufeff", "")
    if "&" in line:
        line = _ENTITY.sub(lambda entity: html.unescape(entity[0]), line).replace("\xa0", " ")
    if '{"' in line:  # One that was inside another, or inside colour codes.
        line = _unwrapped(line)
    line = line.strip().strip("`")
    if len(line) <= _LONGEST and not ("\\" in line or "\r" in line or "\n" in line or "<b" in line):
        return (line,)
    parts = (part for row in re.split("[\r\n]", line) for part in _BREAK.split(unquoted(row)))
    return [window for part in parts for window in _windows(_ESCAPED_MARK.sub(r"\1", part.strip()))]


def without_prefix(line: str) -> str:
    return _PREFIX.sub("", line, count=1)


def unquoted(line: str) -> str:
    """Returns the line up to where it quotes a conversation."""
    quote = _CONVERSATION.search(line) if '"' in line or "'" in line else None
    return line[: quote.start()] if quote else line


def required_words(pattern: str) -> frozenset[bytes]:
    # NUL marks a place that may hold letters, so the word that touches it is not known.
    text = _ESCAPE.sub(lambda escape: "\0" if escape[1] in "wS" else " ", pattern)
    while (flatter := _INNERMOST_GROUP.sub("\0", text)) != text:
        text = flatter
    text = re.sub(r"[^\w\0]|[\d_]", " ", _OPTIONAL.sub("\0", text) if "|" not in text else "")
    if not (words := _words_of(_UNSURE_WORD.sub(" ", text))):
        raise ValueError(f"The pattern {pattern} has no word that every match must hold.")
    return frozenset(words)


def form_of(line: str) -> int:
    """Returns a hash that ignores the values of digits, hexadecimal ones too."""
    return hash(_zeroed(line))


def _windows(line: str) -> Iterator[str]:
    return (line[at : at + _LONGEST] for at in range(0, len(line), _LONGEST - _OVERLAP))


def _unwrapped(line: str) -> str:
    """Rewrites a JSON record as its message and then `key=value`, as the same logs read in text."""
    start = line.index('{"')
    try:
        record = _decode_record(line[start:])
    except (ValueError, RecursionError):
        return line
    texts = (value for key, value in record.items() if key in _MESSAGE_KEYS)
    if (message := next((text for text in texts if isinstance(text, str)), None)) is None:
        return line
    if "log" in record or "MESSAGE" in record:
        return message
    fields = (_field(key, value) for key, value in record.items() if value is not message)
    return " ".join([line[:start], _field("msg", message.strip()), *fields])


def _field(key: str, value: object) -> str:
    return f'{key}="{value}"' if isinstance(value, str) and " " in value else f"{key}={value}"


def _words_of(line: str) -> list[bytes]:
    return line.encode(errors="replace").translate(_TO_WORDS).split()


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    source = _CARET.sub(lambda _: MESSAGE_START, pattern.replace(" ", r"\s+"))
    return re.compile(source, re.IGNORECASE)


@functools.cache
def _tells_digits_apart(pattern: str) -> bool:
    return bool(re.search(r"\d", _ANY_DIGIT.sub("", pattern)))


def _zeroed(line: str) -> bytes:
    # Windows' exit codes are the only numbers whose letters a pattern names.
    has_exit_code = "0xc0" in line or "0xC0" in line
    return line.encode("utf-8", "replace").translate(_TO_ZEROS if has_exit_code else _HEX_TO_ZEROS)
