"""Matching a line against hundreds of patterns in about a microsecond.

A pattern is a regular expression in which case is ignored and a space stands for any white space.
The words outside its groups must be whole words of the line, digits and `_` being separators. Only
the patterns whose words are all there are tried, or ever compiled.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_REMEMBERED_SHAPES = 4096
_TO_WORDS = bytes(b if b > 127 or bytes([b]).isalpha() else 32 for b in range(256)).lower()
_ESCAPE = re.compile(r"\\(.)")
_INNERMOST_GROUP = re.compile(r"\([^()]*\)|\[[^\]]*\]")
_OPTIONAL = re.compile(r"[^ .][?*+]|\{[\d,]+\}")
_UNSURE_WORD = re.compile(r"\S*\0\S*")


def shape_of(line: str) -> bytes:
    """Its words in lower case, which lines that differ only in their numbers share."""
    return line.encode(errors="replace").translate(_TO_WORDS)


def required_words(pattern: str) -> frozenset[bytes]:
    # NUL marks a place that may hold letters, so the word that touches it is not known.
    text = _ESCAPE.sub(lambda escape: "\0" if escape[1] in "wS" else " ", pattern)
    while (flatter := _INNERMOST_GROUP.sub("\0", text)) != text:
        text = flatter
    text = re.sub(r"[^\w\0]|[\d_]", " ", _OPTIONAL.sub("\0", text) if "|" not in text else "")
    if not (words := shape_of(_UNSURE_WORD.sub(" ", text)).split()):
        raise ValueError(f"The pattern {pattern} has no word that every match must hold.")
    return frozenset(words)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", r"\s+"), re.IGNORECASE)


class Table(Generic[T]):
    def __init__(self, rows: Iterable[tuple[str, T]]) -> None:
        self._by_word: dict[bytes, list[tuple[int, frozenset[bytes], str, T]]] = {}
        for order, (pattern, value) in enumerate(rows):
            words = required_words(pattern)
            self._by_word.setdefault(max(words, key=len), []).append((order, words, pattern, value))
        self.candidates = functools.lru_cache(_REMEMBERED_SHAPES)(self._candidates)

    def _candidates(self, shape: bytes) -> list[tuple[re.Pattern[str], T]]:
        words = set(shape.split())
        rows = (row for word in self._by_word.keys() & words for row in self._by_word[word])
        possible = sorted(row for row in rows if row[1] <= words)
        return [(_compiled(pattern), value) for _, _, pattern, value in possible]

    def matches(self, line: str, shape: bytes) -> Iterator[tuple[re.Match[str], T]]:
        """In the order of the rows."""
        for pattern, value in self.candidates(shape):
            if match := pattern.search(line):
                yield match, value
