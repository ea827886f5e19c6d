"""What each check of this machine adds to."""

import re
from dataclasses import dataclass, field

from stoker.diagnose.run import Run
from stoker.facts.findings import Evidence, Finding, Severity


@dataclass
class Checks:
    run: Run = field(default_factory=lambda: Run("this machine"))
    """The facts that the rules read, as if one log had shown them all."""
    findings: list[Finding] = field(default_factory=list)
    """Of what no log shows."""
    facts: dict[str, str] = field(default_factory=dict)
    """What was looked at, by label, whether or not it is well."""

    def quote(self, label: str) -> Evidence:
        return Evidence(label, 0, self.facts[label])

    def find(self, label: str, code: str, severity: Severity, summary: str, fix: str) -> None:
        self.findings.append(Finding(code, severity, summary, (self.quote(label),), fix))

    def adopt(self, label: str, code: str, severity: Severity, message: str) -> None:
        """Of a note or an error, which names its cause and then the next step."""
        cause, *rest = re.split(r"\. |, so ", message, maxsplit=1)
        fix = "".join(step[:1].upper() + step[1:] for step in rest)
        self.find(label, code, severity, f"{cause.rstrip('.')}.", fix)
