"""A report as Markdown, and llama-bench's table, which is Markdown in a terminal too."""

import re
import statistics
from collections.abc import Iterable, Iterator

from stoker.bench import figures
from stoker.bench.report import Report, Subject
from stoker.bench.results import Series
from stoker.facts.units import GIB, MIB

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


def markdown(report: Report, chart_name: str) -> str:
    blocks = [
        f"# {_text(figures.subject(report))}",
        _text(f"{figures.machine(report)}. stoker {report.version}, {report.date[:10]}."),
        f"![The figures below as bars]({chart_name})",
        "\n".join(_comparisons(report)),
        "\n".join(llama_bench_table(report)),
        "\n".join(f"- {_text(remark)}" for remark in figures.remarks(report)),
        "\n".join(f"- {note.severity.title()}: {_text(note.text)}" for note in report.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", figures.one_line(text))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _comparisons(report: Report) -> Iterator[str]:
    if not (results := figures.compared(report)):
        return
    labels = list(dict.fromkeys(series.server for result in results for series in result.series))
    versus = [f"stoker against {label} (95% interval)" for label in labels[1:]]
    yield _row(map(_text, ["Workload", *labels, *versus]))
    yield _row(["---", *["---:"] * (len(labels) + len(versus))])
    for result in results:
        medians = {s.server: figures.amount(s.median, result.unit) for s in result.series}
        verdicts = {s.server: "**{}** ({})".format(*figures.verdict(s)) for s in result.series}
        yield _row(
            [
                _text(f"{result.title} ({figures.detail(result)})"),
                *(medians.get(label, "") for label in labels),
                *(verdicts.get(label, "") for label in labels[1:]),
            ]
        )


def llama_bench_table(report: Report) -> list[str]:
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
        if result not in figures.compared(report)
        for series in result.series
    ]
    if not rows:
        return []
    varies = len({row["server"] for row in rows}) > 1
    widths = {name: width for name, width in _COLUMNS.items() if varies or name != "server"}
    header, *lines = (
        _row(_padded(_text(row[name]), width) for name, width in widths.items())
        for row in ({name: name for name in widths}, *rows)
    )
    rule = _row("-" * (abs(width) - 1) + (":" if width > 0 else "-") for width in widths.values())
    return [header, rule, *lines]


def _padded(text: str, width: int) -> str:
    return text.rjust(width) if width > 0 else text.ljust(-width)


def _model_cells(model: Subject) -> dict[str, str]:
    count, letter = (
        (model.parameters / 1e9, "B") if model.parameters >= 1e9 else (model.parameters / 1e6, "M")
    )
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
