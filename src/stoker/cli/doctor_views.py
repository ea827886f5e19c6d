"""How the doctor's findings look in a terminal."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import click

from stoker.cli.terminal import printable
from stoker.doctor.findings import Change, Comparison, Diagnosis, Evidence, Finding

_WIDEST = 110
_NARROWEST = 50
_LABEL_WIDTH = len("warning  ")
_QUOTED_ROWS = 2
# A journal's prefix and Ollama's would fill the first row of a quotation.
_PREFIXES = re.compile(r"^(?:\w{3} +\d+ [\d:]{8} \S+ \S+: )?(?:time=\S+ level=\w+ source=\S+ )?")
_COLOURS = {"fault": "red", "warning": "yellow", "info": "cyan", "healthy": "green"}


def show_diagnosis(diagnosis: Diagnosis) -> None:
    show_blocks(
        [
            _headline(diagnosis.summary, diagnosis.verdict),
            *map(finding_lines, diagnosis.findings),
            _titled("What no known cause explains", _quotes(diagnosis.unexplained, 2)),
            _titled("What the evidence shows", _facts(diagnosis.facts)),
            _titled("What to collect", _bullets(diagnosis.collect)),
        ]
    )


def show_comparison(comparison: Comparison) -> None:
    show_blocks(
        [
            _headline(comparison.summary, comparison.verdict),
            _titled("What changed", _changes(comparison.changes)),
            *map(finding_lines, comparison.findings),
        ]
    )


def show_blocks(blocks: Iterable[Iterable[str]]) -> None:
    click.echo("\n\n".join(filter(None, map("\n".join, blocks))))


def finding_lines(finding: Finding) -> Iterator[str]:
    label = click.style(
        finding.severity.upper().ljust(_LABEL_WIDTH), fg=_COLOURS[finding.severity], bold=True
    )
    yield label + click.style(finding.code, bold=True)
    yield from _labelled("", finding.summary)
    yield from _quotes(finding.evidence, _LABEL_WIDTH)
    file = finding.evidence[-1].file if finding.evidence else ""
    for symptom in finding.symptoms:
        yield from _labelled("  Effect", symptom.summary)
        yield from _quotes(symptom.evidence[:1], _LABEL_WIDTH, file)
    yield from _labelled("  Cost", finding.cost)
    yield from _labelled("  Fix", finding.fix)


def _headline(summary: str, verdict: str) -> list[str]:
    colour = _COLOURS.get(verdict, "yellow")
    return [click.style(row, fg=colour, bold=True) for row in _wrap(summary, 0)]


def _changes(changes: Sequence[Change]) -> Iterator[str]:
    width = max((len(change.fact) for change in changes), default=0) + 4
    for change in changes:
        text = f"{change.before or '(not shown)'} -> {change.after or '(not shown)'}"
        for row in _labelled(f"{'*' if change.explains else ' '} {change.fact}", text, width):
            yield click.style(row, bold=True) if change.explains else row


def _titled(title: str, rows: Iterable[str]) -> list[str]:
    body = list(rows)
    return [click.style(title, bold=True), *body] if body else []


def _labelled(label: str, text: str, width: int = _LABEL_WIDTH) -> Iterator[str]:
    for index, row in enumerate(_wrap(text, width)):
        yield (" " * width if index else click.style(label.ljust(width), fg="cyan")) + row


def _facts(facts: dict[str, str]) -> Iterator[str]:
    width = max(map(len, facts), default=0) + 4
    for label, value in facts.items():
        yield from _labelled(f"  {label}", value, width)


def _bullets(items: Iterable[str]) -> Iterator[str]:
    for item in items:
        yield from _labelled("  -", item, 4)


def _quotes(evidence: Sequence[Evidence], indent: int, file: str = "") -> Iterator[str]:
    """`file` has been named already."""
    digits = max((len(str(quote.line)) for quote in evidence), default=0)
    for quote in evidence:
        if quote.file != file:
            file = quote.file
            yield " " * indent + click.style(printable(" ".join(file.split())), dim=True)
        rows = _wrap(_PREFIXES.sub("", quote.text), indent + digits + 5, _QUOTED_ROWS)
        for index, row in enumerate(rows):
            number = "" if index or not quote.line else str(quote.line)
            yield " " * indent + click.style(f"  {number:>{digits}} | ", dim=True) + row


def _wrap(text: str, indent: int, most_rows: int | None = None) -> list[str]:
    width = max(min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), _NARROWEST) - indent
    plain = " ".join(printable(text).split())
    return textwrap.wrap(
        plain, width, break_on_hyphens=False, max_lines=most_rows, placeholder=" ..."
    )
