"""A benchmark's report in a terminal."""

from stoker.bench import figures
from stoker.bench.markdown import llama_bench_table
from stoker.bench.report import Report
from stoker.cli.terminal import show, show_table


def show_report(report: Report) -> None:
    show(f"{figures.subject(report)}\n{figures.machine(report)}")
    if results := figures.compared(report):
        show("")
        show_table(
            ("WORKLOAD", "SERVER", "MEDIAN", "STOKER AGAINST IT", "95% INTERVAL"),
            [
                (r.workload, s.server, figures.amount(s.median, r.unit), *figures.verdict(s))
                for r in results
                for s in r.series
            ],
        )
    for lines in (llama_bench_table(report), list(figures.remarks(report))):
        if lines:
            show("\n" + "\n".join(lines))
