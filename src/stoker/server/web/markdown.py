"""Turns a reply's Markdown into a tree of elements, which the page builds with DOM calls.

The syntax is CommonMark with tables and maths, less the rules that would alter what models write.
No rule looks beyond the next block, so the start of a reply parses as it will in the whole.
An element is a text, or a list: its tag, its attributes, its children.

`page` runs this module as a process of its own.
"""

import faulthandler
import functools
import html
import itertools
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import msgspec
from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, fence
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline, emphasis, escape
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

Node = str | list[Any]

_OPEN_BLOCKS = 2
"""The last block may yet join the one before it, as `2` does a list when its dot arrives."""
_BARE_ADDRESS = re.compile(
    r"""(https?://(?:[^\s<>()"`*]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,;:!?'_~\]]))"""
)
_COLOURS = {
    "comment": (Comment,),
    "keyword": (Keyword, Operator.Word, Name.Tag),
    "string": (String, Generic.Inserted),
    "number": (Number, Name.Builtin, Name.Attribute),
    "name": (Name.Function, Name.Class, Name.Decorator, Generic.Heading, Generic.Subheading),
    "deleted": (Generic.Deleted,),
}
_MATHS_ATTRIBUTES = frozenset(
    {"display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "notation"}
    | {"accent", "accentunder", "fence", "form", "stretchy", "largeop", "movablelimits"}
    | {"lspace", "rspace", "minsize", "maxsize", "width", "columnalign"}
)
"""TeX can also set addresses, styles and classes."""
_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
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


def render(text: str) -> dict[str, object]:
    """Returns the blocks, and how many of them and of the lines no further text can change."""
    try:
        blocks = SyntaxTreeNode(_parser().parse(text)).children
        lines = re.split(r"\r\n?|\n", text)
        nodes = [node for block in blocks for node in _nodes(block, lines)]
    except RecursionError:
        blocks, nodes = [], [["p", {}, text]]
    settled = max(len(blocks) - _OPEN_BLOCKS, 0)
    line = (blocks[settled].map or (0,))[0] if settled else 0
    return {"blocks": nodes, "settled_blocks": settled, "settled_lines": line}


def _nodes(node: SyntaxTreeNode, lines: list[str], is_in_link: bool = False) -> list[Node]:
    is_link = node.type in ("link", "image")
    inner = [x for child in node.children for x in _nodes(child, lines, is_in_link or is_link)]
    match node.type:
        case "inline":
            return inner
        case "text" | "text_special":
            return [node.content] if is_in_link else list(_with_links(node.content))
        case "link" | "image":
            words = inner if node.type == "link" else ["Image: ", *inner]
            address = node.attrs.get("href") or node.attrs.get("src")
            return [["a", {"href": address}, *words]] if address and not is_in_link else words
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            language, code = "".join(node.info.split()[:1]), node.content.removesuffix("\n")
            return [["pre", {"language": language}, *_highlighted(code, language)]]
        case "maths":
            return [_maths(node.meta["formula"], node.meta["display"]) or node.content]
        case "heading":  # The page has the only h1.
            return [[f"h{min(int(node.tag[1]) + 1, 6)}", {}, *inner]]
        case "tr":
            return [["tr", {}, *inner, *_excess_cells(node, lines)]]
    return [[node.tag, _attributes(node), *inner]]


def _attributes(node: SyntaxTreeNode) -> dict[str, str]:
    if node.type == "list_item" and node.info:  # A countdown keeps its numbers.
        return {"value": node.info}
    alignment = str(node.attrs.get("style", "")).removeprefix("text-align:")
    return {"class": alignment} if alignment else {}


def _with_links(text: str) -> Iterator[Node]:
    for index, part in enumerate(_BARE_ADDRESS.split(text)):
        if part:
            yield ["a", {"href": part}, part] if index % 2 else part


def _excess_cells(row: SyntaxTreeNode, lines: list[str]) -> list[Node]:
    """Markdown drops the cells that the header lacks, as those after a `|` in code are."""
    line = lines[row.map[0]] if row.map else ""
    cells = escapedSplit(line.lstrip("> \t").removeprefix("|"))[len(row.children) :]
    return [["td", {}, cell.strip()] for cell in cells if cell.strip()]


def _highlighted(code: str, language: str) -> list[Node]:
    tokens = list(lexer.get_tokens(code)) if (lexer := _lexer(language.lower())) else []
    if "".join(text for _, text in tokens) != code:  # Some lexers drop what they cannot read.
        return [code]
    runs = itertools.groupby(tokens, lambda token: _colour(token[0]))
    texts = ((colour, "".join(text for _, text in run)) for colour, run in runs)
    return [["span", {"class": colour}, text] if colour else text for colour, text in texts]


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


@functools.cache
def _colour(kind: Any) -> str:
    return next((name for name, kinds in _COLOURS.items() if any(kind in k for k in kinds)), "")


def _maths(formula: str, display: str) -> Node | None:
    """Returns MathML, or None for what is not TeX."""
    unescaped = re.sub(r"\\.", "", formula)
    if not formula.strip() or unescaped.count("{") != unescaped.count("}"):
        return None
    try:
        return _mathml(convert_to_element(_convertible(formula), display=display))
    except Exception:  # Its errors have no common base.
        return None


def _convertible(formula: str) -> str:
    """latex2mathml 3.81 lacks some environments, and browsers break lines only in a table."""
    formula = re.sub(r"(?<!\\)%", r"\\%", formula)  # Models mean per cent, not a comment.
    formula = re.sub(r"\{(?:aligned|eqnarray\*?)\}", "{align*}", formula)
    formula = re.sub(r"\{gather(?:ed|\*)?\}", "{matrix}", formula)
    has_loose_lines = "\\\\" in formula and not re.search(r"\\(?:begin|substack)", formula)
    return rf"\begin{{matrix}}{formula}\end{{matrix}}" if has_loose_lines else formula


def _mathml(element: Element) -> Node:
    attributes = {k: v for k, v in element.attrib.items() if k in _MATHS_ATTRIBUTES}
    text = [html.unescape(element.text)] if element.text else []
    return [element.tag, attributes, *text, *map(_mathml, element)]


@functools.cache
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
    parser.validateLink = lambda url: bool(_ADDRESS.match(url))  # type: ignore[method-assign]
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


def _answer_lines(most_seconds: float) -> None:
    """Answers each line of standard input, a JSON string, with its tree. Exits if one is slow."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal's Ctrl-C is for the server.
    with Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin.buffer:
            # This watchdog needs neither the GIL nor a living server.
            faulthandler.dump_traceback_later(most_seconds, file=nowhere, exit=True)
            answer = msgspec.json.encode(render(msgspec.json.decode(line, type=str)))
            faulthandler.cancel_dump_traceback_later()
            try:
                sys.stdout.buffer.write(answer + b"\n")
                sys.stdout.buffer.flush()
            except OSError:  # The server has gone.
                os._exit(0)


if __name__ == "__main__":
    _answer_lines(float(sys.argv[1]))
