"""Makes elements of Markdown. Each is a text, or a list: its tag, its attributes, its children."""

import functools
import html
import itertools
import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block.table import escapedSplit
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from stoker.server.web.markdown.syntax import PARSER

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


def render(text: str) -> dict[str, object]:
    """Returns the blocks, and how many of them and of the lines no further text can change."""
    try:
        blocks = SyntaxTreeNode(PARSER.parse(text)).children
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
