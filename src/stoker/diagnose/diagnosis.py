"""The whole answer for a log: a verdict, the findings, and what to collect if they fall short."""

from collections.abc import Sequence

from stoker.diagnose.reading import read_runs
from stoker.diagnose.rules import find
from stoker.diagnose.run import Run
from stoker.facts.findings import Diagnosis


def diagnose_text(text: str, file: str) -> Diagnosis:
    return diagnose(read_runs(text.split("\n"), file))


def diagnose(runs: Sequence[Run]) -> Diagnosis:
    return Diagnosis("inconclusive" if runs else "not-a-log", "", tuple(find(runs)))
