"""Logs with known causes: those written for the tests, and those in ../shared."""

import json
from typing import NamedTuple

import pytest

from stoker.doctor.diagnosis import diagnose_text
from tests.support.golden import ROOT

SHARED_LOGS = ROOT.parent / "shared" / "logs"
needs_shared_logs = pytest.mark.skipif(
    not SHARED_LOGS.exists(), reason="The sample logs are not in ../shared/logs"
)


class Case(NamedTuple):
    name: str
    codes: set[str]
    text: str


def written_cases(file):
    _, *sections = (ROOT / "tests/doctor/logs" / file).read_text("utf-8").split("\n=== ")
    for section in sections:
        heading, _, text = section.partition("\n")
        yield Case(heading, set(heading.partition(":")[0].split()), text)


def shared_index():
    index = SHARED_LOGS / "index.jsonl"
    return list(map(json.loads, index.read_text("utf-8").splitlines())) if index.exists() else []


def codes_in(text):
    return {finding.code for finding in diagnose_text(text, "test.log").findings}
