"""`stoker doctor`, and how its findings look in a terminal."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from stoker.cli.arguments import complete_file, read_settings
from stoker.cli.terminal import (
    json_option,
    one_line,
    printable,
    report_width,
    show_json,
    show_status,
)
from stoker.errors import InputError

if TYPE_CHECKING:
    from stoker.doctor.findings import Change, Comparison, Diagnosis, Evidence, Finding
    from stoker.doctor.machine import TrialModel
    from stoker.settings import Settings

_EXIT_STATUS = {"fault": 1, "not-a-log": 2}

_NARROWEST = 50
_LABEL_WIDTH = len("warning  ")
_QUOTED_ROWS = 2
# A journal's prefix and Ollama's would fill the first row of a quotation.
_PREFIXES = re.compile(r"^(?:\w{3} +\d+ [\d:]{8} \S+ \S+: )?(?:time=\S+ level=\w+ source=\S+ )?")
_COLOURS = {"fault": "red", "warning": "yellow", "info": "cyan", "healthy": "green"}


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...", shell_complete=complete_file)
@click.option("--model", metavar="MODEL", help="Check this machine, and run the model briefly.")
@click.option(
    "--report",
    type=click.Path(path_type=Path),
    is_flag=False,
    flag_value=".",
    metavar="[PATH]",
    help="Check this machine, and write a file for a bug report.",
)
@click.option(
    "--compare", is_flag=True, help="Of two FILEs, a good run and a bad one, show what changed."
)
@json_option
def doctor(
    files: tuple[str, ...], model: str | None, report: Path | None, compare: bool, as_json: bool
) -> None:
    """Say why a model is slow or fails.

    Reads logs of Ollama, llama.cpp, nvidia-smi and programs that embed llama.cpp. A FILE of - is
    standard input. With no log, it checks this machine.
    """
    from stoker.cli.stdin import is_input_given
    from stoker.doctor.diagnosis import diagnose
    from stoker.doctor.reading import STANDARD_INPUT, read_log

    is_checkup = model is not None or report is not None
    if files and is_checkup:
        raise InputError("--model and --report check this machine. Leave out them, or the FILE.")
    if files.count(STANDARD_INPUT) > 1:
        raise InputError("Standard input can be read only once. Name a file for the other log.")
    if compare:
        _compare(files, as_json)
    if files or (not is_checkup and is_input_given()):
        logs = {path: read_log(path) for path in files or [STANDARD_INPUT]}
        if any(logs.values()):
            for path in (path for path, runs in logs.items() if not runs):
                show_status(f"{path} is not a log, and was left out.")
        diagnosis = diagnose([run for runs in logs.values() for run in runs])
    else:
        diagnosis = _check_machine(model, report)
    (show_json if as_json else _show_diagnosis)(diagnosis)
    sys.exit(_EXIT_STATUS.get(diagnosis.verdict, 0))


def _compare(files: tuple[str, ...], as_json: bool) -> NoReturn:
    from stoker.doctor.diagnosis import compare
    from stoker.doctor.reading import read_log

    if len(files) != 2:
        raise InputError(
            "--compare needs two logs, as in `stoker doctor --compare good.log bad.log`."
        )
    before, after = map(read_log, files)
    if not (before and after):
        path = files[1] if before else files[0]
        raise InputError(f"{path} is not a log of Ollama, llama.cpp or nvidia-smi. Name another.")
    comparison = compare(before, after)
    (show_json if as_json else _show_comparison)(comparison)
    sys.exit(_EXIT_STATUS.get(comparison.verdict, 0))


def _check_machine(model: str | None, report: Path | None) -> Diagnosis:
    from stoker.doctor.machine import diagnose_machine
    from stoker.doctor.report import report_path, write_report

    settings = read_settings()
    report = report and report_path(report)
    subject = None if model is None else _trial_model(model, settings)
    if subject and sys.stderr.isatty():
        show_status(f"Running {subject.model.name}...")
    diagnosis = diagnose_machine(settings, subject=subject)
    if report:
        write_report(report, diagnosis, settings)
        show_status(f"Wrote {report}. Read it before you publish it.")
    return diagnosis


def _trial_model(model: str, settings: Settings) -> TrialModel:
    """Returns the model with the config that `stoker serve -m MODEL` would give it."""
    from stoker.doctor.machine import TrialModel
    from stoker.engine.registry import Engines
    from stoker.server.config import find_model, read_command_line

    config = read_command_line(["-m", model], os.environ, settings, Engines(settings).current())
    assert config.model is not None
    return TrialModel(find_model(config.model, settings), config.models)


def _show_diagnosis(diagnosis: Diagnosis) -> None:
    _show_blocks(
        [
            _headline(diagnosis.summary, diagnosis.verdict),
            *map(_finding_lines, diagnosis.findings),
            _titled("What no known cause explains", _quotes(diagnosis.unexplained, 2)),
            _titled("What the evidence shows", _facts(diagnosis.facts)),
            _titled("What to collect", _bullets(diagnosis.collect)),
        ]
    )


def _show_comparison(comparison: Comparison) -> None:
    _show_blocks(
        [
            _headline(comparison.summary, comparison.verdict),
            _titled("What changed", _changes(comparison.changes)),
            *map(_finding_lines, comparison.findings),
        ]
    )


def _show_blocks(blocks: Iterable[Iterable[str]]) -> None:
    click.echo("\n\n".join(filter(None, map("\n".join, blocks))))


def _finding_lines(finding: Finding) -> Iterator[str]:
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
    """Yields the quoted lines under the names of their files, but for `file`, already named."""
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
    import textwrap

    width = report_width(_NARROWEST) - indent
    plain = one_line(text)
    return textwrap.wrap(
        plain, width, break_on_hyphens=False, max_lines=most_rows, placeholder=" ..."
    )
