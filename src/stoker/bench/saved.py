"""Reports as files: written to a folder, and read back as one."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from stoker.bench.chart import chart
from stoker.bench.markdown import markdown
from stoker.bench.report import FORMAT, Report
from stoker.bench.results import FAIRNESS_CODES, fairness_notes
from stoker.bench.workloads import WORKLOADS
from stoker.errors import InputError
from stoker.files import read_text

_MARKDOWN, _CHART = "bench.md", "bench.svg"
_FROM_BENCH = "Give a file that `stoker bench --output` or `--json` wrote."


class _Versioned(msgspec.Struct):
    format: int


def prepare_folder(folder: Path) -> None:
    """Fails now, rather than after the measuring."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {folder}. Give --output another folder.")


def save_json(report: Report, folder: Path) -> Path:
    """Never over an earlier run's."""
    names = itertools.chain(["bench.json"], (f"bench-{n}.json" for n in itertools.count(2)))
    path = next(folder / name for name in names if not os.path.lexists(folder / name))
    with path.open("xb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    return path


def save_pages(report: Report, folder: Path) -> list[Path]:
    pages = {folder / _MARKDOWN: markdown(report, _CHART), folder / _CHART: chart(report)}
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")
    return list(pages)


def load_reports(paths: Sequence[Path]) -> Report:
    """As one report. Of a workload that was measured twice, the newer result stays."""
    reports = {path: _load(path) for path in paths}
    for path, report in reports.items():
        if _conditions(report) != _conditions(reports[paths[0]]):
            raise InputError(
                f"{path} is of another model, engine or machine than {paths[0]}. "
                "Give each a page of its own."
            )
    return _merged(sorted(reports.values(), key=lambda report: report.date))


def _load(path: Path) -> Report:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise InputError(
                f"{path} has format {version}, and this stoker reads up to {FORMAT}. "
                "Upgrade stoker."
            )
        report = msgspec.json.decode(text, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a benchmark's report ({error}). {_FROM_BENCH}") from error
    if not _is_whole(report):
        raise InputError(f"{path} lacks servers, results or samples. {_FROM_BENCH}")
    return report


def _is_whole(report: Report) -> bool:
    for result in report.results:
        counts = {(len(series.samples), len(series.requests)) for series in result.series}
        if len(counts) != 1 or min(counts.pop()) < 2:
            return False
    return bool(report.servers and report.results)


def _conditions(report: Report) -> object:
    engine, hardware = report.servers[0].engine, report.hardware
    code = engine and (engine.identity, engine.kernels.name)
    return report.model, code, hardware.cpu, [g.name for g in hardware.gpus]


def _merged(reports: Sequence[Report]) -> Report:
    order = {workload.name: place for place, workload in enumerate(WORKLOADS)}
    newest = {result.workload: result for report in reports for result in report.results}
    results = sorted(newest.values(), key=lambda result: order.get(result.workload, len(order)))
    others = [note for r in reports for note in r.notes if note.code not in FAIRNESS_CODES]
    return replace(
        reports[-1],
        servers=list({server.label: server for r in reports for server in r.servers}.values()),
        results=results,
        bandwidth=next((r.bandwidth for r in reversed(reports) if r.bandwidth), None),
        bandwidth_at_depth=next(filter(None, (r.bandwidth_at_depth for r in reports[::-1])), None),
        footprint=next((r.footprint for r in reversed(reports) if r.footprint), None),
        notes=[*fairness_notes(results), *dict.fromkeys(others)],
    )
