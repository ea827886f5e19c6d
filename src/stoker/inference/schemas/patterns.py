r"""Rewrites a schema's `pattern` in the few forms that the engines' grammars take.

llama.cpp drops a pattern with `\d`, most escapes or no anchors, and matches the rest against the
JSON text, so that `.` may write a bare quote. What no grammar can express (look-arounds, word
boundaries, back-references) is left out here, and is for the check of the finished reply.
"""

import contextlib
import functools
import re
from dataclasses import dataclass, replace

import regex

MOST_REPEATS = 1999
"""llama.cpp takes a larger maximum for none, and fails on a larger minimum."""
_MOST_CHARACTERS = 10_000
_MOST_DEPTH = 32
_MOST_WIDE_CLASSES = 32
_MOST_UNROLLED = 100_000
_MOST_RULES_IN_A_GROUP = 1900

_TOKEN = re.compile(
    r"""(?P<assertion>\\[bB]|\(\?[ims]+\))
    |(?P<start>\^|\\A)|(?P<end>\$|\\[zZ])
    |(?P<reference>\\[1-9]\d*|\\k<\w+>|\(\?P=\w+\))
    |(?P<look>\(\?<?[=!])
    |(?P<group>\((?:\?(?:[ims]*:|P?<\w+>))?)
    |(?P<mark>[|)])
    |(?P<repeat>[*+?]|\{\d{1,18}(?:,\d{0,18})?\}|\{,\d{1,18}\})[?+]?
    |(?P<set>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]
        |\\(?:[pP](?:\{[^}]*\}|\w)|x\w\w|u\w{4}|U\w{8}|.)|[^\[\\])""",
    re.VERBOSE | re.DOTALL,
)
_ECMA = re.compile(r"\\[ux]\{([0-9a-fA-F]{1,6})\}|\\k<(\w+)>|\[\^\]|\\.", re.DOTALL)
_WIDE = re.compile(r"[^\x00-\x7f]|\\[pPuU]|\\x[89a-fA-F]")
_SHORT_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPED = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
_LAST = 0x10FFFF
_BARE = ((0x20, 0x21), (0x23, 0x5B), (0x5D, _LAST))
"""What JSON writes without an escape."""

_Ranges = tuple[tuple[int, int], ...]


class PatternError(ValueError):
    """A pattern is no regular expression, or too large a one."""


class _NeedsEscapeError(Exception):
    """Every text that a node matches has a character that may not be written."""


@dataclass(frozen=True)
class _Repeat:
    item: "_Node"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class _Group:
    branches: tuple[tuple["_Node", ...], ...]


_Node = _Ranges | _Repeat | _Group
_ANYTHING = _Repeat(((0, _LAST),))


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> regex.Pattern[str]:
    """Compiles a pattern for searches with a timeout. Raises PatternError."""
    if _unrolled(_parsed(pattern)) > _MOST_UNROLLED:
        raise PatternError("it repeats too much")
    try:
        return regex.compile(_from_ecma(pattern), _flags(pattern))
    except (regex.error, OverflowError) as error:
        raise PatternError(str(error)) from None


def for_grammar(pattern: str, lengths: tuple[int, int | None], escapes: bool) -> str | None:
    """Returns the pattern in a grammar's terms, or None if none holds it. Raises PatternError.

    With `escapes` it spells JSON's escapes, as llama.cpp's own grammars need. Without, it leaves
    out the characters that need one, and so means the same to llguidance.
    """
    compiled(pattern)
    whole = _within(_parsed(pattern), *lengths)
    if _rules(whole) is None:
        return None
    try:
        return f"^{_written(whole, escapes, is_repeated=False)}$"
    except _NeedsEscapeError:
        return None


def _from_ecma(pattern: str) -> str:
    def respell(found: re.Match[str]) -> str:
        if found[1]:
            return rf"\U{int(found[1], 16):08X}"
        return f"(?P={found[2]})" if found[2] else r"[\s\S]" if found[0] == "[^]" else found[0]

    return _ECMA.sub(respell, pattern)


def _flags(pattern: str) -> int:
    r"""In a schema `\d` and `\w` are ASCII, but that flag would narrow `\p{L}` too."""
    return regex.UNICODE if r"\p" in pattern.lower() else regex.ASCII


@functools.lru_cache(maxsize=256)
def _parsed(pattern: str) -> _Group:
    if len(pattern) > _MOST_CHARACTERS:
        raise PatternError(f"it is over the limit of {_MOST_CHARACTERS:,} characters")
    return _Parser(_from_ecma(pattern)).whole()


class _Parser:
    """Parses a pattern into groups, repeats and sets of characters, without its assertions."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0
        self._seen: set[str] = set()
        """The kinds of token in the outermost branch so far."""
        self._wide: set[str] = set()

    def whole(self) -> _Group:
        branches, mark = [], "|"
        while mark == "|":
            self._seen = set()
            items, mark = self._branch(0)
            branches.append(self._padded(items))
        if mark:
            raise PatternError("it closes a group that is not open")
        return _Group(tuple(branches))

    def _padded(self, items: tuple[_Node, ...]) -> tuple[_Node, ...]:
        r"""Allows any text before and after a branch that has no anchors there.

        One like `\d{3}` is meant for the whole string, though, and a model that was free to put it
        off would write on without being able to end.
        """
        begins, ends = "start" in self._seen, "end" in self._seen
        if items and "repeat" in self._seen and not (begins or ends):
            last = items[-1]
            begins, ends = True, isinstance(last, _Repeat) and (last.most or 0) > 1
        return (*(() if begins else (_ANYTHING,)), *items, *(() if ends else (_ANYTHING,)))

    def _branch(self, depth: int) -> tuple[tuple[_Node, ...], str]:
        """Returns the items of a branch, and the `|` or `)` that ended it."""
        items: list[_Node] = []
        while self._position < len(self._pattern):
            if not (token := _TOKEN.match(self._pattern, self._position)):
                raise PatternError("it ends within a class or an escape")
            self._position, kind = token.end(), token.lastgroup or ""
            self._seen.add(kind)
            match kind:
                case "mark":
                    return tuple(items), token[0]
                case "set":
                    items.append(self._set(token[0]))
                case "group":
                    items.append(self._group(depth + 1))
                case "look":
                    seen = set(self._seen)
                    if _unrolled(self._group(depth + 1)) > MOST_REPEATS:
                        raise PatternError("it repeats too much")
                    self._seen = seen
                case "reference":
                    items.append(_ANYTHING)
                case "repeat" if not items or isinstance(items[-1], _Repeat):
                    raise PatternError(f"its {token[0]} has nothing to repeat")
                case "repeat":
                    items.append(_Repeat(items.pop(), *_counts(token[kind])))
        return tuple(items), ""

    def _group(self, depth: int) -> _Group:
        if depth > _MOST_DEPTH:
            raise PatternError(f"it is over the limit of {_MOST_DEPTH} levels")
        branches, mark = [], "|"
        while mark == "|":
            items, mark = self._branch(depth)
            branches.append(items)
        if not mark:
            raise PatternError("it leaves a group open")
        return _Group(tuple(branches))

    def _set(self, text: str) -> _Ranges:
        if len(text) == 1 and text != ".":
            return ((ord(text), ord(text)),)
        if _WIDE.search(text):
            self._wide.add(text)
            if len(self._wide) > _MOST_WIDE_CLASSES:
                raise PatternError(f"it has over {_MOST_WIDE_CLASSES} classes beyond ASCII")
        return _ranges(text)


def _counts(text: str) -> tuple[int, int | None]:
    if text in _SHORT_REPEATS:
        return _SHORT_REPEATS[text]
    least, comma, most = text[1:-1].partition(",")
    return int(least or 0), (int(most) if most else None) if comma else int(least)


@functools.cache
def _characters(count: int) -> str:
    return "".join(map(chr, range(count)))


@functools.lru_cache(maxsize=1024)
def _ranges(text: str) -> _Ranges:
    """A class that is written in ASCII takes all other characters or none, so one tells."""
    tried = _characters(_LAST + 1 if _WIDE.search(text) else 0x81)
    try:
        runs = regex.finditer(f"(?:{text})+", tried, _flags(text))
    except regex.error as error:
        raise PatternError(str(error)) from None
    return tuple((run.start(), _LAST if run.end() == len(tried) else run.end() - 1) for run in runs)


def _within(whole: _Group, shortest: int, longest: int | None) -> _Group:
    """llama.cpp ignores the lengths of a string with a pattern. One repeated class takes them."""
    match whole.branches:
        case ((_Repeat(tuple(), least, most) as repeat,),):
            least = max(least, shortest)
            most = min((count for count in (most, longest) if count is not None), default=None)
            if most is None or least <= most:
                return _Group(((replace(repeat, least=least, most=most),),))
    return whole


def _unrolled(node: _Node) -> int:
    if isinstance(node, _Repeat):
        return (node.least + 1) * _unrolled(node.item)
    if isinstance(node, _Group):
        return 1 + sum(_unrolled(item) for branch in node.branches for item in branch)
    return 1


def _rules(node: _Node) -> int | None:
    """Returns the most rules that llama.cpp makes of the node, or None if it would fail."""
    if isinstance(node, _Repeat):
        inner = _rules(node.item)
        if inner is None or inner > _MOST_RULES_IN_A_GROUP or node.least > MOST_REPEATS:
            return None
        return inner + 1 + max((_most(node) or 0) - node.least, 1)
    if isinstance(node, _Group):
        counts = [_rules(item) for branch in node.branches for item in branch]
        return None if None in counts else 7 + sum(filter(None, counts))
    return 2 if len(node) > 1 or (node and node[0][0] != node[0][1]) else 0


def _most(repeat: _Repeat) -> int | None:
    return None if repeat.most is None or repeat.most > MOST_REPEATS else repeat.most


def _may_be_empty(node: _Node) -> bool:
    if isinstance(node, _Repeat):
        return node.least == 0 or _may_be_empty(node.item)
    return isinstance(node, _Group) and any(all(map(_may_be_empty, b)) for b in node.branches)


def _never_empty(node: _Node) -> list[tuple[_Node, ...]]:
    """Returns branches that make the same texts under a star, and match no empty one.

    To llama.cpp `(a*)*` is left recursion.
    """
    if isinstance(node, tuple) or not _may_be_empty(node):
        return [(node,)]
    if isinstance(node, _Repeat):
        return [] if node.most == 0 else _never_empty(node.item)
    found: list[tuple[_Node, ...]] = []
    for branch in node.branches:
        may_be_empty = all(map(_may_be_empty, branch))
        found += [b for item in branch for b in _never_empty(item)] if may_be_empty else [branch]
    return found


def _written(node: _Node, escapes: bool, is_repeated: bool) -> str:
    if isinstance(node, tuple):
        return _written_set(node, escapes, is_repeated)
    if isinstance(node, _Repeat):
        return _written_repeat(node, escapes)
    texts = []
    for branch in node.branches:
        with contextlib.suppress(_NeedsEscapeError):
            texts.append("".join(_written(item, escapes, is_repeated=False) for item in branch))
    if not texts:
        raise _NeedsEscapeError
    return f"({'|'.join(texts)})" if is_repeated or len(texts) > 1 else texts[0]


def _written_repeat(repeat: _Repeat, escapes: bool) -> str:
    item, least, most = repeat.item, repeat.least, _most(repeat)
    if most is None and _may_be_empty(item):
        item, least = _Group(tuple(_never_empty(item))), 0
    if most == 0 or item == _Group(()):
        return ""
    try:
        text = _written(item, escapes, is_repeated=True)
    except _NeedsEscapeError:
        if least:
            raise
        return ""
    short = next((mark for mark, counts in _SHORT_REPEATS.items() if counts == (least, most)), "")
    return text + (short or (f"{{{least}}}" if least == most else f"{{{least},{most or ''}}}"))


def _written_set(ranges: _Ranges, escapes: bool, is_repeated: bool) -> str:
    bare = [(max(a, c), min(b, d)) for a, b in ranges for c, d in _BARE if max(a, c) <= min(b, d)]
    letters = [v for k, v in _ESCAPED.items() if any(a <= ord(k) <= b for a, b in ranges)]
    if letters and escapes:
        escape = rf"\\[{''.join(letters)}]"
        return f"({_written_class(bare)}|{escape})" if bare else f"({escape})"
    if not bare:
        raise _NeedsEscapeError
    # llama.cpp repeats the whole of a run of letters that holds an escape, so those go in classes.
    is_letter = len(bare) == 1 and bare[0][0] == bare[0][1] and _spelled(bare[0][0]).isalnum()
    return chr(bare[0][0]) if is_letter and not is_repeated else _written_class(bare)


def _written_class(ranges: list[tuple[int, int]]) -> str:
    if is_negated := ranges[-1][1] == _LAST:
        starts = [0, *(last + 1 for _, last in ranges)]
        gaps = zip(starts, ranges, strict=False)
        ranges = [(start, first - 1) for start, (first, _) in gaps if start < first]
    spans = (_spelled(a) if a == b else f"{_spelled(a)}-{_spelled(b)}" for a, b in ranges)
    return f"[{'^' * is_negated}{''.join(spans)}]"


def _spelled(code: int) -> str:
    if 0x20 <= code < 0x7F and chr(code) not in "\\[]^-&~":
        return chr(code)
    if 0xD800 <= code <= 0xDFFF:  # No text holds a surrogate, and llguidance refuses one.
        code = 0xD7FF if code < 0xDC00 else 0xE000
    if code < 0x80:
        return rf"\x{code:02X}"
    return rf"\u{code:04X}" if code <= 0xFFFF else rf"\U{code:08X}"
