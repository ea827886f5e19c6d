"""A report as an SVG: a bar for each server in each workload, and the verdict beside it."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from stoker.bench import figures
from stoker.bench.report import Report
from stoker.bench.results import Result
from stoker.bench.workloads import FOLLOW_UP

_WIDTH, _MARGIN, _HEADER = 880, 24, 84
_BARS_X, _LONGEST_BAR, _BAR, _BAR_STEP = 316, 270, 12, 17
_ROW_PADDING, _PEER_STEP = 12, 34
_LEGEND_CHARACTER = 7.5
_PEER_COLOURS = 3
_SECTIONS = {
    "s": "Returning to a conversation, load included · shorter is better",
    "tokens/s": "Throughput · longer is better",
    "ms": "Latency · shorter is better",
    "bytes": "Memory · shorter is better",
}
# GitHub's own colours. With a background of its own, it reads on a page of the other theme too.
_STYLE = """\
text{font:13px -apple-system,"Segoe UI",Helvetica,Arial,sans-serif;fill:#1f2328}
.card{fill:#fff;stroke:#d1d9e0}.rule{stroke:#d1d9e0;stroke-opacity:.6}
.title{font-size:17px;font-weight:600}.verdict{font-size:15px;font-weight:600}
.small{font-size:11.5px;fill:#59636e}.section{font-size:11.5px;font-weight:600;fill:#59636e}
.ours{fill:#e8590c}.peer0{fill:#9aa4af}.peer1{fill:#4493f8}.peer2{fill:#ab7df8}
@media(prefers-color-scheme:dark){text{fill:#f0f6fc}.card{fill:#0d1117;stroke:#3d444d}
.rule{stroke:#3d444d}.small,.section{fill:#9198a1}.ours{fill:#ff7b39}.peer0{fill:#656c76}}"""


def chart(report: Report) -> str:
    labels = list(dict.fromkeys(s.server for result in report.results for s in result.series))
    colours = {label: f"peer{n % _PEER_COLOURS}" for n, label in enumerate(labels[1:])}
    colours = {labels[0]: "ours", **colours}
    title = " against ".join(filter(None, [labels[0], ", ".join(labels[1:])]))
    parts = [
        _text(_MARGIN, 36, title, "title", 80),
        _text(_MARGIN, 55, f"{figures.subject(report)} · {figures.machine(report)}", "small", 135),
        *_legend(colours),
    ]
    top = _HEADER
    for unit, heading in _SECTIONS.items():
        if results := [result for result in report.results if _section(result) == unit]:
            parts.append(_text(_MARGIN, top + 20, heading, "section"))
            top += 28
        for result in results:
            parts += _row(result, top, colours)
            top += 2 * _ROW_PADDING + _BAR + _bar_offset(max(len(result.series) - 1, 1))
    footer = "Bars are medians, each row on its own scale. Ranges are 95% intervals."
    parts.append(_text(_MARGIN, top + 16, footer, "small"))
    return _document(title, top + 34, parts)


def _section(result: Result) -> str:
    """A follow-up is timed in seconds, but includes no load."""
    return "ms" if result.workload == FOLLOW_UP.name else result.unit


def _document(title: str, height: int, parts: Sequence[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img">',
            f"<title>{escape(figures.one_line(title))}</title>",
            f"<style>\n{_STYLE}\n</style>",
            f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _legend(colours: dict[str, str]) -> Iterator[str]:
    x, longest = float(_MARGIN), 90 // len(colours) + 1
    for label, colour in colours.items():
        yield _bar(x, 66, _BAR, colour)
        yield _text(x + _BAR + 6, 76, label, "small", longest)
        x += _BAR + 20 + _LEGEND_CHARACTER * min(len(label), longest)


def _bar_offset(place: int) -> int:
    """Peers' bars are further apart, since each has two lines of verdict."""
    return _BAR_STEP + (place - 1) * _PEER_STEP if place else 0


def _row(result: Result, top: int, colours: dict[str, str]) -> Iterator[str]:
    right, first = _WIDTH - _MARGIN, top + _ROW_PADDING
    yield f'<path class="rule" d="M{_MARGIN} {top + 0.5}H{right}"/>'
    yield _text(_MARGIN, first + 11, result.title, "label", 42)
    yield _text(_MARGIN, first + 27, figures.detail(result), "small")
    largest = max(series.median for series in result.series) or 1
    for place, series in enumerate(result.series):
        y, length = first + _bar_offset(place), max(_LONGEST_BAR * series.median / largest, 2)
        yield _bar(_BARS_X, y, length, colours[series.server])
        yield _text(
            _BARS_X + length + 7, y + 10, figures.amount(series.median, result.unit), "small"
        )
        if place:
            value, interval = figures.verdict(series)
            yield _text(right, y - 5, value, "verdict", anchor="end")
            yield _text(right, y + 10, interval, "small", anchor="end")


def _bar(x: float, y: int, length: float, colour: str) -> str:
    return f'<rect class="{colour}" x="{x:g}" y="{y}" width="{length:.1f}" height="{_BAR}" rx="2"/>'


def _text(x: float, y: int, text: str, style: str, longest: int = 80, anchor: str = "start") -> str:
    text = figures.one_line(text)
    shown = escape(text if len(text) <= longest else f"{text[: longest - 1]}…")
    return f'<text class="{style}" x="{x:.0f}" y="{y}" text-anchor="{anchor}">{shown}</text>'
