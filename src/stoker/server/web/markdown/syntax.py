"""CommonMark with tables and maths, less the rules that would alter what models write.

No rule looks beyond the next block, so the start of a reply parses as it will in the whole.
"""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence
from markdown_it.rules_inline import StateInline, emphasis, escape

ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
"""How the addresses begin that may become links."""
_LANGUAGE = re.compile(r" ?[\w+#.-]+")
_BLOCK_MATHS = {"$$": "$$", r"\[": r"\]"}
_TEX_SIGN = re.compile(r"[\\^_=+<>(]|^\s*[A-Za-z]\s*$")
_INLINE_MATHS = re.compile(
    r"""
      \\\( (?P<round> [^`]{1,2000}? ) \\\)
    | \\\[ (?P<square> [^`]{1,2000}? ) \\\]
    | (?<![$\w]) \$ (?! \d[\d,.]* \s+ [a-z(] )  # Not a price: $5 or $6
      (?! \d[\d.]* [,;] \s+ \d[\d,.]* \$ )  # Nor two, with the second sign behind: $6, 5$
      (?: (?P<tight> (?!\s) [^$`]{1,2000} (?<![\s\\]) ) | [ ] (?P<spaced> [^$`\n]{1,2000} ) [ ] )
      \$ (?! [$\w{] )  # Not variables: $HOME/$USER
    | (?<!\$) \$\$ (?P<double> [^$`]{1,2000} ) \$\$ (?!\$)
    """,
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)
_ESCAPE = re.compile(r"\\[*_`$#|~<>\[\]+-]|(?<=\d)\\\.(?=\s)")
_PATH = re.compile(r"\\[^\W_]|\b[A-Za-z]:\\")
_WORD_REACH = 200
_OPERAND = r"[^\W_\u2e80-\U0010ffff]"  # Chinese and Japanese put no space around emphasis.
_OPERATOR = re.compile(rf"(?:(?<={_OPERAND})|(?<=[)\]%]))\*+(?={_OPERAND}|[(\[]|[-.$]\d)")
_LITERAL = re.compile(r"(?<=/)\*+(?=[/.])|__[a-z][a-z0-9_]{0,40}__")
"""A glob, or a name such as Python's `__init__`."""


def _parser() -> MarkdownIt:
    # At the usual limit of nesting, the rest of the text is dropped. Python's own limit raises.
    parser = MarkdownIt("js-default", {"maxNesting": 10_000})
    # These would swallow link definitions, decode `&copy;`, and strip the indentation of lines.
    parser.disable(["reference", "entity", "newline"])
    interrupts = ["paragraph", "blockquote", "list"]
    parser.block.ruler.at("fence", _nested_fence, {"alt": interrupts})
    parser.block.ruler.after("fence", "maths", _block_maths, {"alt": interrupts})
    parser.inline.ruler.before("escape", "maths", _inline_maths)
    parser.inline.ruler.at("escape", _escape)
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.validateLink = lambda url: bool(ADDRESS.match(url))  # type: ignore[method-assign]
    return parser


def _nested_fence(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Within a fence, one that names a language opens a block, and takes the next closing one."""
    if not (is_fence := fence(state, start, end, silent)) or silent:
        return is_fence
    token, depth, stop = state.tokens[-1], 1, start + 1
    for line, text in _lines(state, start + 1, end):
        if text.startswith(token.markup) and not state.is_code_block(line):
            info = text.lstrip(token.markup[0])
            depth += bool(_LANGUAGE.fullmatch(info)) if info else -1
        if not depth:
            break
        stop = line + 1
    state.line = stop + (not depth)
    token.content = state.getLines(start + 1, stop, state.sCount[start], True)
    return True


def _block_maths(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """As in TeX, a formula cannot hold a blank line. One that is not closed stays as typed."""
    first = _text(state, start)
    closing = _BLOCK_MATHS.get(first[:2])
    if not closing or state.is_code_block(start) or closing in first[2:] or first[2:3] == "$":
        return False
    lines = [first]
    for _, text in _lines(state, start + 1, end):
        if not text:
            break
        lines.append(text)
        if closing in text:
            break
    if not silent:
        state.line = start + len(lines)
        source = "\n".join(lines)
        formula, closed, rest = source[2:].partition(closing)
        state.push("paragraph_open", "p", 1).map = [start, state.line]
        token = state.push("maths" if closed else "text", "", 0)
        token.content = source.removesuffix(rest)
        token.meta = {"formula": formula, "display": "block"}
        token = state.push("inline", "", 0)
        token.content, token.children = rest, []
        state.push("paragraph_close", "p", -1)
    return True


def _lines(state: StateBlock, start: int, end: int) -> Iterator[tuple[int, str]]:
    """Yields the lines as far as the list item or quote goes."""
    for line in range(start, end):
        if (text := _text(state, line)) and state.sCount[line] < state.blkIndent:
            return
        yield line, text


def _text(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] : state.eMarks[line]].strip()


def _inline_maths(state: StateInline, silent: bool) -> bool:
    if not (found := _INLINE_MATHS.match(state.src, state.pos, state.posMax)):
        return False
    kind = found.lastgroup or ""
    if kind in ("square", "spaced") and not _TEX_SIGN.search(found[kind]):
        return False
    if not silent:
        token = state.push("maths", "", 0)
        token.content = found[0]
        display = "block" if kind in ("square", "double") else "inline"
        token.meta = {"formula": found[kind], "display": display}
    state.pos = found.end()
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """A backslash goes only if it guards a mark of Markdown, and never in a path or a pattern."""
    if not _ESCAPE.match(state.src, state.pos, state.posMax):
        return False
    before = state.src[max(state.pos - _WORD_REACH, 0) : state.pos + 1].split()[-1]
    after = state.src[state.pos + 1 : state.pos + _WORD_REACH].split()[0]
    return not _PATH.search(before + after) and escape(state, silent)


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Between operands, `*` multiplies. There `**` can still close, as in **A**rtificial."""
    place = state.src, state.pos, state.posMax
    operator = _OPERATOR.match(*place)
    if operator and len(operator[0]) > 1 and not state.src[operator.end()].isdigit():
        if is_read := emphasis.tokenize(state, silent):
            for delimiter in state.delimiters[-len(operator[0]) :]:
                delimiter.open = False
        return is_read
    if literal := operator or _LITERAL.match(*place):
        state.pending += "" if silent else literal[0]
        state.pos = literal.end()
        return True
    return emphasis.tokenize(state, silent)


PARSER = _parser()
