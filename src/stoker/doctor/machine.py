"""The check of this machine, by the rules that read logs."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from stoker import hardware
from stoker.doctor import checks as accelerators
from stoker.doctor import checks as host
from stoker.doctor.causes.gpus import GPU_FAILURES
from stoker.doctor.checks import Checks
from stoker.doctor.findings import Diagnosis, Finding, Verdict
from stoker.doctor.live import find_live
from stoker.doctor.rules import FATAL
from stoker.doctor.trial import BELOW_BANDWIDTH
from stoker.doctor.trial import TRIAL_FAILED
from stoker.doctor.trial import TrialModel
from stoker.doctor.trial import check_model
from stoker.engine.registry import Engines
from stoker.engine.advisor import FASTER_ENGINE, STOCK_KERNELS
from stoker.errors import StokerError
from stoker.scheduler.launcher import CPU_FALLBACK
from stoker.settings import Settings

_SEVERITIES = ("fault", "warning", "info")
# What only this check finds, with the causes under which it is folded.
_CAUSES: dict[str, Collection[str]] = {
    CPU_FALLBACK: GPU_FAILURES,
    TRIAL_FAILED: FATAL,
    FASTER_ENGINE: {"cpu-no-simd"},
    STOCK_KERNELS: {"cpu-no-simd"},
    BELOW_BANDWIDTH: {
        *("cpu-no-simd", "cpu-oversubscribed", "gpu-throttled", "vgpu-unlicensed"),
        *("graph-splits", "swapping", "machine-busy"),
    },
}
_SUMMARIES: dict[Verdict, str] = {
    "fault": "This machine has a fault.",
    "warning": "This machine has no fault, but something needs a look.",
    "healthy": "Nothing is wrong with this machine.",
}


def diagnose_machine(
    settings: Settings, *, is_serving: bool = False, subject: TrialModel | None = None
) -> Diagnosis:
    """Blocks for a second or so, and may run in a thread. A server's own port is no fault."""
    checks, machine = Checks(), hardware.detect()
    host.check_processor(checks, machine)
    host.check_memory(checks, machine)
    host.check_disk(checks, settings.paths.data)
    host.check_port(checks, settings.address, is_serving)
    accelerators.check_driver(checks, machine)
    try:
        engines = Engines(settings)
        engine = engines.get(engines.current().name, refresh=True)
        accelerators.check_engine(checks, machine, engine)
    except StokerError as error:
        checks.facts["Engine"] = "does not start"
        checks.adopt("Engine", "engine-broken", "fault", str(error))
    else:
        if subject:
            check_model(checks, machine, engine, settings, subject)
    findings = _folded([*find_live([checks.run]), *checks.findings])
    verdict: Verdict = "healthy"
    if findings and (worst := findings[0].severity) != "info":
        verdict = worst
    return Diagnosis(verdict, _SUMMARIES[verdict], tuple(findings), checks.facts)


def _folded(found: Sequence[Finding]) -> list[Finding]:
    """Each code once, the gravest first."""
    by_code: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity)):
        by_code.setdefault(finding.code, finding)
    for code, causes in _CAUSES.items():
        cause = next((by_code[other] for other in by_code if other in causes), None)
        if cause and code in by_code:
            others = (symptom for symptom in cause.symptoms if symptom.code != code)
            by_code[cause.code] = replace(cause, symptoms=(*others, by_code.pop(code)))
    return list(by_code.values())
