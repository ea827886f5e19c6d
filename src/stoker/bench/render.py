"""Renders a benchmark's report as text, Markdown, an SVG chart and JSON, and reads the JSON back.

The terminal, the Markdown and the chart share the functions that put figures into words.
"""

import itertools
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple
from xml.sax.saxutils import escape

import msgspec

from stoker.bench.compare import MeanEstimate
from stoker.bench.report import (
    FAIRNESS_CODES,
    FORMAT,
    BenchReport,
    ModelUsed,
    Result,
    Series,
    Unit,
    fairness_notes,
)
from stoker.bench.workloads import WORKLOADS
from stoker.errors import InputError
from stoker.files import read_text
from stoker.units import GIB, MIB, format_bytes

_NEARLY_ALL = 0.99
_MANY_TIMES = 10
_MARKDOWN, _CHART = "bench.md", "bench.svg"
_FROM_BENCH = "Give a file that `stoker bench --output` or `--json` wrote."

# llama-bench's columns and widths, where a negative one is aligned to the left. As there, a column
# that does not vary (the server) is left out.
_COLUMNS = {
    "model": -30,
    "size": 10,
    "params": 10,
    "backend": -10,
    "server": -12,
    "test": 15,
    "t/s": 20,
}
# An underscore inside a word, as in Q4_K_M, is no markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")

# The chart is laid out in pixels.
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
# The colours are GitHub's. With its own background, the chart suits a page of either theme.
_STYLE = """\
text{font:13px -apple-system,"Segoe UI",Helvetica,Arial,sans-serif;fill:#1f2328}
.card{fill:#fff;stroke:#d1d9e0}.rule{stroke:#d1d9e0;stroke-opacity:.6}
.title{font-size:17px;font-weight:600}.verdict{font-size:15px;font-weight:600}
.small{font-size:11.5px;fill:#59636e}.section{font-size:11.5px;font-weight:600;fill:#59636e}
.ours{fill:#e8590c}.peer0{fill:#9aa4af}.peer1{fill:#4493f8}.peer2{fill:#ab7df8}
@media(prefers-color-scheme:dark){text{fill:#f0f6fc}.card{fill:#0d1117;stroke:#3d444d}
.rule{stroke:#3d444d}.small,.section{fill:#9198a1}.ours{fill:#ff7b39}.peer0{fill:#656c76}}"""


class Figure(NamedTuple):
    """How stoker compares with a server, as text."""

    value: str
    interval: str


def amount(value: float, unit: Unit) -> str:
    if unit == "bytes":
        return f"{value / MIB:,.0f} MiB"
    return f"{value:.2f} s" if unit == "s" else f"{value:.1f} {unit}"


def verdict(series: Series) -> Figure:
    if series.sooner:
        style = ".2f" if series.sooner.value < _MANY_TIMES else ".1f"
        return _figure(series.sooner, style, " times sooner")
    if series.ratio:
        return _figure(series.ratio, ".2f", "x")
    if series.difference:
        return _figure(series.difference, "+.1f", " ms")
    return Figure("", "")


def _figure(estimate: MeanEstimate, style: str, unit: str) -> Figure:
    return Figure(
        f"{estimate.value:{style}}{unit}", f"{estimate.low:{style}} to {estimate.high:{style}}"
    )


def _detail(result: Result) -> str:
    """Returns what a row's title leaves out: the prompt's length and the number of samples."""
    ours = result.series[0]
    samples = f"{len(ours.samples)} samples"
    tokens = statistics.fmean(request.prompt_tokens for request in ours.requests)
    if result.workload in ("deep-prefill", "deep-decode", "agent-total"):
        return f"{tokens:,.0f} tokens, {samples}"
    return f"first token at {tokens:,.0f} tokens, {samples}" if result.unit == "s" else samples


def subject(report: BenchReport) -> str:
    engine = report.servers[0].engine
    model = f"{report.model.name} ({report.model.quantization})"
    if not engine:
        return model
    # An engine that was given by its path has that for a name.
    return f"{model}, engine {PurePath(engine.name).name}, {engine.kernels.name} kernels"


def machine(report: BenchReport) -> str:
    hardware = report.hardware
    devices = [f"{hardware.cpu.name}, {hardware.cpu.cores} cores", *(g.name for g in hardware.gpus)]
    return "; ".join(devices)


def compared(report: BenchReport) -> list[Result]:
    """Returns the results but those of llama-bench's tests, which have their own table."""
    tests = [each.name for each in WORKLOADS if each.group == "llama-bench"]
    return [result for result in report.results if result.workload not in tests]


def _labels(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(series.server for result in results for series in result.series))


def remarks(report: BenchReport) -> Iterator[str]:
    """Yields a sentence for each figure that is no comparison."""
    yield from _page_cache(report)
    for bandwidth in filter(None, (report.bandwidth, report.bandwidth_at_depth)):
        where = f" at {bandwidth.depth:,} tokens" if bandwidth.depth else ""
        yield (
            f"Decoding{where} reaches {bandwidth.share:.0%} of the measured memory bandwidth: "
            f"{bandwidth.tokens_per_second:.1f} tokens/s of {bandwidth.bytes_per_token / 1e9:.2f} "
            f"GB each, where {bandwidth.cores} cores read "
            f"{bandwidth.read_bytes_per_second / 1e9:.1f} GB/s."
        )
    if footprint := report.footprint:
        yield (
            f"stoker without its engine: {format_bytes(footprint.resident_bytes)} resident, "
            f"{footprint.idle_cpu_percent:.1f}% CPU when idle. "
            f"stoker --help: {footprint.help_ms:.0f} ms."
        )


def _page_cache(report: BenchReport) -> Iterator[str]:
    every = [series for result in report.results for series in result.series]
    if seen := [sample.page_cache for s in every for sample in s.samples if sample.page_cache]:
        yield (
            "In the page cache before each timed return to a conversation: "
            f"the weights {_least([cache.weights for cache in seen])}, "
            f"the snapshots {_least([cache.snapshots for cache in seen])}."
        )


def _least(shares: list[float | None]) -> str:
    least = min((share for share in shares if share is not None), default=None)
    if least is None:
        return "not known"
    return "wholly" if least >= _NEARLY_ALL else f"as little as {least:.0%}"


def _one_line(text: str) -> str:
    """Removes line breaks, and the control characters that XML forbids."""
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _markdown(report: BenchReport, chart_name: str) -> str:
    blocks = [
        f"# {_escape_markdown(subject(report))}",
        _escape_markdown(f"{machine(report)}. stoker {report.version}, {report.date[:10]}."),
        f"![The figures below as bars]({chart_name})",
        "\n".join(_comparisons(report)),
        "\n".join(llama_bench_table(report)),
        "\n".join(f"- {_escape_markdown(remark)}" for remark in remarks(report)),
        "\n".join(
            f"- {note.severity.title()}: {_escape_markdown(note.text)}" for note in report.notes
        ),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _one_line(text))


def _table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _comparisons(report: BenchReport) -> Iterator[str]:
    if not (results := compared(report)):
        return
    labels = _labels(results)
    versus = [f"stoker against {label} (95% interval)" for label in labels[1:]]
    yield _table_row(map(_escape_markdown, ["Workload", *labels, *versus]))
    yield _table_row(["---", *["---:"] * (len(labels) + len(versus))])
    for result in results:
        medians = {s.server: amount(s.median, result.unit) for s in result.series}
        verdicts = {s.server: "**{}** ({})".format(*verdict(s)) for s in result.series}
        yield _table_row(
            [
                _escape_markdown(f"{result.title} ({_detail(result)})"),
                *(medians.get(label, "") for label in labels),
                *(verdicts.get(label, "") for label in labels[1:]),
            ]
        )


def llama_bench_table(report: BenchReport) -> list[str]:
    backends = {s.label: ",".join(s.engine.backends) for s in report.servers if s.engine}
    rows = [
        {
            **_model_cells(report.model),
            "backend": backends.get(series.server, ""),
            "server": series.server,
            "test": result.workload,
            "t/s": _mean_and_deviation(series),
        }
        for result in report.results
        if result not in compared(report)
        for series in result.series
    ]
    if not rows:
        return []
    varies = len({row["server"] for row in rows}) > 1
    widths = {name: width for name, width in _COLUMNS.items() if varies or name != "server"}
    header, *lines = (
        _table_row(_padded(_escape_markdown(row[name]), width) for name, width in widths.items())
        for row in ({name: name for name in widths}, *rows)
    )
    rule = _table_row(
        "-" * (abs(width) - 1) + (":" if width > 0 else "-") for width in widths.values()
    )
    return [header, rule, *lines]


def _padded(text: str, width: int) -> str:
    return text.rjust(width) if width > 0 else text.ljust(-width)


def _model_cells(model: ModelUsed) -> dict[str, str]:
    scale, letter = (1e9, "B") if model.parameters >= 1e9 else (1e6, "M")
    count = model.parameters / scale
    size = f"{model.size / GIB:.2f} GiB" if model.size >= GIB else f"{model.size / MIB:.2f} MiB"
    name = f"{model.architecture} {round(count, 1 if count < 10 else None)}{letter}"
    return {
        "model": f"{name} {model.quantization}",
        "size": size,
        "params": f"{count:.2f} {letter}",
    }


def _mean_and_deviation(series: Series) -> str:
    values = [sample.value for sample in series.samples]
    return f"{statistics.fmean(values):.2f} ± {statistics.stdev(values):.2f}"


def _chart(report: BenchReport) -> str:
    """Returns an SVG with a bar for each server in each workload, and the verdict beside it."""
    labels = _labels(report.results)
    colours = {label: f"peer{n % _PEER_COLOURS}" for n, label in enumerate(labels[1:])}
    colours = {labels[0]: "ours", **colours}
    title = " against ".join(filter(None, [labels[0], ", ".join(labels[1:])]))
    parts = [
        _svg_text(_MARGIN, 36, title, "title", 80),
        _svg_text(_MARGIN, 55, f"{subject(report)} · {machine(report)}", "small", 135),
        *_svg_legend(colours),
    ]
    top = _HEADER
    for unit, heading in _SECTIONS.items():
        if results := [result for result in report.results if _section(result) == unit]:
            parts.append(_svg_text(_MARGIN, top + 20, heading, "section"))
            top += 28
        for result in results:
            parts += _svg_row(result, top, colours)
            top += 2 * _ROW_PADDING + _BAR + _bar_offset(max(len(result.series) - 1, 1))
    footer = "Bars are medians, each row on its own scale. Ranges are 95% intervals."
    parts.append(_svg_text(_MARGIN, top + 16, footer, "small"))
    height = top + 34
    opening = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{escape(_one_line(title))}</title>",
        f"<style>\n{_STYLE}\n</style>",
        f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"/>',
    ]
    return "\n".join([*opening, *parts, "</svg>\n"])


def _section(result: Result) -> str:
    """A follow-up is timed in seconds, but includes no load."""
    return "ms" if result.workload == "follow-up" else result.unit


def _svg_legend(colours: dict[str, str]) -> Iterator[str]:
    x, longest = float(_MARGIN), 90 // len(colours) + 1
    for label, colour in colours.items():
        yield _svg_bar(x, 66, _BAR, colour)
        yield _svg_text(x + _BAR + 6, 76, label, "small", longest)
        x += _BAR + 20 + _LEGEND_CHARACTER * min(len(label), longest)


def _bar_offset(place: int) -> int:
    """Peers' bars are further apart, since each has two lines of verdict."""
    return _BAR_STEP + (place - 1) * _PEER_STEP if place else 0


def _svg_row(result: Result, top: int, colours: dict[str, str]) -> Iterator[str]:
    right, first = _WIDTH - _MARGIN, top + _ROW_PADDING
    yield f'<path class="rule" d="M{_MARGIN} {top + 0.5}H{right}"/>'
    yield _svg_text(_MARGIN, first + 11, result.title, "label", 42)
    yield _svg_text(_MARGIN, first + 27, _detail(result), "small")
    largest = max(series.median for series in result.series) or 1
    for place, series in enumerate(result.series):
        y, length = first + _bar_offset(place), max(_LONGEST_BAR * series.median / largest, 2)
        yield _svg_bar(_BARS_X, y, length, colours[series.server])
        yield _svg_text(_BARS_X + length + 7, y + 10, amount(series.median, result.unit), "small")
        if place:
            value, interval = verdict(series)
            yield _svg_text(right, y - 5, value, "verdict", anchor="end")
            yield _svg_text(right, y + 10, interval, "small", anchor="end")


def _svg_bar(x: float, y: int, length: float, colour: str) -> str:
    return f'<rect class="{colour}" x="{x:g}" y="{y}" width="{length:.1f}" height="{_BAR}" rx="2"/>'


def _svg_text(
    x: float, y: int, text: str, style: str, longest: int = 80, anchor: str = "start"
) -> str:
    text = _one_line(text)
    shown = escape(text if len(text) <= longest else f"{text[: longest - 1]}…")
    return f'<text class="{style}" x="{x:.0f}" y="{y}" text-anchor="{anchor}">{shown}</text>'


class _Versioned(msgspec.Struct):
    format: int


def prepare_folder(folder: Path) -> None:
    """Makes the folder, so that a bad one fails before the measuring."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {folder}. Give --output another folder.")


def save_json(report: BenchReport, folder: Path) -> Path:
    """Writes the report under a name that no earlier run has used."""
    names = itertools.chain(["bench.json"], (f"bench-{n}.json" for n in itertools.count(2)))
    path = next(folder / name for name in names if not os.path.lexists(folder / name))
    with path.open("xb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    return path


def save_pages(report: BenchReport, folder: Path) -> list[Path]:
    pages = {folder / _MARKDOWN: _markdown(report, _CHART), folder / _CHART: _chart(report)}
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")
    return list(pages)


def load_reports(paths: Sequence[Path]) -> BenchReport:
    """Reads reports and merges them. Of a workload measured twice, the newer result stays."""
    reports = {path: _load(path) for path in paths}
    for path, report in reports.items():
        if _conditions(report) != _conditions(reports[paths[0]]):
            raise InputError(
                f"{path} is of another model, engine or machine than {paths[0]}. "
                "Give each a page of its own."
            )
    return _merged(sorted(reports.values(), key=lambda report: report.date))


def _load(path: Path) -> BenchReport:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise InputError(
                f"{path} has format {version}, and this stoker reads up to {FORMAT}. "
                "Upgrade stoker."
            )
        report = msgspec.json.decode(text, type=BenchReport)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a benchmark's report ({error}). {_FROM_BENCH}") from error
    if not _is_complete(report):
        raise InputError(f"{path} lacks servers, results or samples. {_FROM_BENCH}")
    return report


def _is_complete(report: BenchReport) -> bool:
    for result in report.results:
        counts = {(len(series.samples), len(series.requests)) for series in result.series}
        if len(counts) != 1 or min(counts.pop()) < 2:
            return False
    return bool(report.servers and report.results)


def _conditions(report: BenchReport) -> object:
    engine, hardware = report.servers[0].engine, report.hardware
    code = engine and (engine.identity, engine.kernels.name)
    return report.model, code, hardware.cpu, [g.name for g in hardware.gpus]


def _merged(reports: Sequence[BenchReport]) -> BenchReport:
    """Merges reports that are in order of their dates."""
    order = {workload.name: place for place, workload in enumerate(WORKLOADS)}
    newest = {result.workload: result for report in reports for result in report.results}
    results = sorted(newest.values(), key=lambda result: order.get(result.workload, len(order)))
    others = [note for r in reports for note in r.notes if note.code not in FAIRNESS_CODES]
    latest = reports[::-1]
    return replace(
        latest[0],
        servers=list({server.label: server for r in reports for server in r.servers}.values()),
        results=results,
        bandwidth=next(filter(None, (r.bandwidth for r in latest)), None),
        bandwidth_at_depth=next(filter(None, (r.bandwidth_at_depth for r in latest)), None),
        footprint=next(filter(None, (r.footprint for r in latest)), None),
        notes=[*fairness_notes(results), *dict.fromkeys(others)],
    )
