"""A benchmark's report in a terminal."""

from stoker.bench import render
from stoker.bench.render import llama_bench_table
from stoker.bench.report import Report
from stoker.cli.terminal import show, show_table


def show_report(report: Report) -> None:
    show(f"{render.subject(report)}\n{render.machine(report)}")
    if results := render.compared(report):
        show("")
        show_table(
            ("WORKLOAD", "SERVER", "MEDIAN", "STOKER AGAINST IT", "95% INTERVAL"),
            [
                (r.workload, s.server, render.amount(s.median, r.unit), *render.verdict(s))
                for r in results
                for s in r.series
            ],
        )
    for lines in (llama_bench_table(report), list(render.remarks(report))):
        if lines:
            show("\n" + "\n".join(lines))
