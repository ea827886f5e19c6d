"""The whole answer for a log: a verdict, the findings, and what to collect if they fall short."""

from collections.abc import Iterator, Sequence

from stoker.diagnose.causes.gpus import GPU_FAILURES
from stoker.diagnose.causes.placement import cpu_fallback
from stoker.diagnose.outline import outline
from stoker.diagnose.reading import read_runs
from stoker.diagnose.rules import FATAL, find
from stoker.diagnose.run import Run
from stoker.facts.findings import Diagnosis, Evidence, Finding, Verdict

_MOST_UNEXPLAINED = 5
_WHOLE_LOG = (
    "The server's log from its start to the end of one slow request. For Ollama, set "
    "OLLAMA_DEBUG=1 and take `journalctl -u ollama --no-pager`, `docker logs`, or server.log in "
    "~/.ollama/logs or %LOCALAPPDATA%\\Ollama. For llama-server, add -lv 4."
)
_DRIVER_REPORT = (
    "`nvidia-smi -q`, taken while the model generates. It shows the driver, the licence, and the "
    "limits of heat and power."
)
_LICENCE = (
    "`nvidia-smi -q | grep License`. This is a virtual GPU, which without a licence becomes very "
    "slow about 20 minutes after boot."
)
_SYSTEM_LOG = "`sudo dmesg -T` from just after the failure. It shows GPU resets and lack of memory."
_OTHER_VERSION = (
    "The same load on the newest engine, and the file's checksum. The engine expects another "
    "format or other tensors, which is more often a difference of versions than damage."
)
_GOOD_RUN = "A log from when it was fast, if there is one, for `stoker doctor --compare GOOD BAD`."


def diagnose_text(text: str, file: str) -> Diagnosis:
    return diagnose(read_runs(text.split("\n"), file))


def diagnose(runs: Sequence[Run]) -> Diagnosis:
    if not runs:
        summary = "This is not a log of Ollama, llama.cpp or nvidia-smi, so it shows nothing."
        return Diagnosis("not-a-log", summary, (), collect=(_WHOLE_LOG,))
    findings = tuple(find(runs))
    unexplained = tuple(_unexplained(runs, findings))[:_MOST_UNEXPLAINED]
    verdict, summary = _verdict(runs, findings, unexplained)
    collect = () if verdict == "fault" and not unexplained else tuple(_wanted(runs, unexplained))
    if _is_licence_unknown(runs):
        collect = (_LICENCE, *collect)
    return Diagnosis(verdict, summary, findings, outline(runs, findings), unexplained, collect)


def _is_licence_unknown(runs: Sequence[Run]) -> bool:
    is_known = any(run.says("licensed", "vgpu-unlicensed") for run in runs)
    return not is_known and any(run.says("virtual-gpu") for run in runs)


def _unexplained(runs: Sequence[Run], findings: Sequence[Finding]) -> Iterator[Evidence]:
    codes = {finding.code for finding in findings}
    for run in runs:
        if codes.isdisjoint((*FATAL, "slow-load")):
            yield from dict.fromkeys(run.quotes("other-format", "failure"))
        is_gpu_unused = run.gpus and run.is_on_cpu_alone() and not run.says("gpu-declined")
        is_explained = not codes.isdisjoint((*GPU_FAILURES, "partial-offload"))
        if (is_gpu_unused or run.says("cpu-fallback")) and not is_explained:
            fallback = cpu_fallback(run)
            yield from fallback.evidence[:1] if fallback else ()


def _verdict(
    runs: Sequence[Run], findings: Sequence[Finding], unexplained: Sequence[Evidence]
) -> tuple[Verdict, str]:
    faults = sum(finding.severity == "fault" for finding in findings)
    counts = ((faults, "fault"), (len(findings) - faults, "warning"))
    if found := " and ".join(f"{n} {kind}{'s' * (n > 1)}" for n, kind in counts if n):
        return "fault" if faults else "warning", f"Found {found}."
    if unexplained:
        return "inconclusive", "Something went wrong, but the evidence does not show why."
    if any(run.says("ready") or run.cards for run in runs):
        return "healthy", "Found no fault."
    return "inconclusive", "Found no fault so far, but the log does not show a whole load."


def _wanted(runs: Sequence[Run], unexplained: Sequence[Evidence]) -> Iterator[str]:
    if any(run.says("other-format") for run in runs):
        yield _OTHER_VERSION
    if not any(run.held() and run.says("ready", "failure") for run in runs):
        yield _WHOLE_LOG
    has_nvidia = any(run.driver or any("NVIDIA" in gpu.name for gpu in run.gpus) for run in runs)
    readings = {name for run in runs for card in run.cards for name in card.readings}
    if has_nvidia and readings.isdisjoint(("temperature_limit", "temperature_margin")):
        yield _DRIVER_REPORT
    yield _SYSTEM_LOG if unexplained else _GOOD_RUN
