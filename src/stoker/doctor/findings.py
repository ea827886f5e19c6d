"""What the doctor concludes, from a log, from the machine or from a running model."""

from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["fault", "warning", "info"]


@dataclass(frozen=True)
class Evidence:
    file: str
    """The log's name or, in a check of the machine, what was asked."""
    line: int
    """Lines count from 1. It is 0 where the source has no lines."""
    text: str


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    summary: str
    """The cause, in plain words."""
    evidence: tuple[Evidence, ...]
    fix: str
    cost: str = ""
    symptoms: tuple["Finding", ...] = ()
    """What follows from this cause, and goes away with it."""


Verdict = Literal["fault", "warning", "healthy", "inconclusive", "not-a-log"]


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    summary: str
    """The verdict as a sentence."""
    findings: tuple[Finding, ...]
    facts: dict[str, str] = field(default_factory=dict)
    """What is known of the last run, ready to show, by label."""
    unexplained: tuple[Evidence, ...] = ()
    """Failures that no finding accounts for."""
    collect: tuple[str, ...] = ()
    """What would settle the questions that the evidence leaves open."""


@dataclass(frozen=True)
class Change:
    fact: str
    before: str
    after: str
    """This and `before` are empty where the log does not say."""
    explains: bool = False


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    """The verdict and the findings are the second run's. New findings come first."""
    summary: str
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]
