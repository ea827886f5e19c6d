"""How the doctor's findings look in a terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import click

from stoker.cli.terminal import printable
from stoker.facts.findings import Diagnosis, Evidence, Finding

_WIDEST = 110
_NARROWEST = 50
_LABEL_WIDTH = len("warning  ")
_QUOTED_ROWS = 2
_COLOURS = {"fault": "red", "warning": "yellow", "info": "cyan", "healthy": "green"}


def show_diagnosis(diagnosis: Diagnosis) -> None:
    colour = _COLOURS.get(diagnosis.verdict, "yellow")
    show_blocks(
        [
            [click.style(row, fg=colour, bold=True) for row in _wrap(diagnosis.summary, 0)],
            *map(finding_lines, diagnosis.findings),
            _titled("Failures that no known cause explains", _quotes(diagnosis.unexplained, 2)),
            _titled("What the evidence shows", _facts(diagnosis.facts)),
            _titled("What to collect", _bullets(diagnosis.collect)),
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
    for symptom in finding.symptoms:
        yield from _labelled("  Effect", symptom.summary)
        yield from _quotes(symptom.evidence[:1], _LABEL_WIDTH)
    yield from _labelled("  Cost", finding.cost)
    yield from _labelled("  Fix", finding.fix)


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


def _quotes(evidence: Sequence[Evidence], indent: int) -> Iterator[str]:
    file = None
    digits = max((len(str(quote.line)) for quote in evidence), default=0)
    for quote in evidence:
        if quote.file != file:
            file = quote.file
            yield " " * indent + click.style(printable(" ".join(file.split())), dim=True)
        rows = _wrap(quote.text, indent + digits + 5, _QUOTED_ROWS)
        for index, row in enumerate(rows):
            number = "" if index or not quote.line else str(quote.line)
            yield " " * indent + click.style(f"  {number:>{digits}} | ", dim=True) + row


def _wrap(text: str, indent: int, most_rows: int | None = None) -> list[str]:
    width = max(min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), _NARROWEST) - indent
    plain = " ".join(printable(text).split())
    return textwrap.wrap(
        plain, width, break_on_hyphens=False, max_lines=most_rows, placeholder=" ..."
    )
