"""`stoker doctor` without a log."""

import os
import sys
from pathlib import Path

from stoker.cli.terminal import show_status
from stoker.doctor.findings import Diagnosis
from stoker.doctor.machine import TrialModel, diagnose_machine
from stoker.doctor.report import report_path, write_report
from stoker.engine.registry import Engines
from stoker.server.config import find_model, read_command_line
from stoker.settings import Settings, load_settings


def check_up(model: str | None, report: Path | None) -> Diagnosis:
    settings = load_settings()
    report = report and report_path(report)
    subject = None if model is None else _subject(model, settings)
    if subject and sys.stderr.isatty():
        show_status(f"Running {subject.model.name}...")
    diagnosis = diagnose_machine(settings, subject=subject)
    if report:
        write_report(report, diagnosis, settings)
        show_status(f"Wrote {report}. Read it before you publish it.")
    return diagnosis


def _subject(model: str, settings: Settings) -> TrialModel:
    """As `stoker serve -m MODEL` would start it."""
    config = read_command_line(["-m", model], os.environ, settings, Engines(settings).current())
    assert config.model is not None
    return TrialModel(find_model(config.model, settings), config.models)
