"""The doctor's answer for a log, and for a good log against a bad one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.doctor.causes.gpus import GPU_FAILURES
from stoker.doctor.causes.placement import cpu_fallback
from stoker.doctor.findings import Change, Comparison, Diagnosis, Evidence, Finding, Verdict
from stoker.doctor.reading import read_runs
from stoker.doctor.rules import FATAL, find
from stoker.doctor.run import Run, vector_extensions
from stoker.hardware.types import format_version
from stoker.units import format_bytes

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

_NOISE = 1.2
# The facts in which a cause shows.
_SHOWN_BY = {
    **dict.fromkeys(GPU_FAILURES, ("Driver", "Runs on", "Back ends", "Layers", "Weights")),
    "wrong-gpu": ("GPUs found", "Weights"),
    "partial-offload": ("Layers", "Weights", "Context"),
    "out-of-vram": ("Context", "KV cache"),
    "out-of-ram": ("Context", "KV cache"),
    "graph-splits": ("Graph splits",),
    "flash-attention-unavailable": ("Flash attention",),
    "cpu-no-simd": ("SIMD",),
    "cpu-oversubscribed": ("Threads",),
    "slow-load": ("Load",),
}
# Where no rule speaks, the changes most likely to alter speed come first.
_SUSPECTS = (
    *("Model", "Layers", "GPUs found", "Back ends", "Graph splits", "SIMD", "Threads"),
    *("Flash attention", "Context", "Engine", "Driver"),
)


def diagnose_text(text: str, file: str) -> Diagnosis:
    return diagnose(read_runs(text.split("\n"), file))


def diagnose(runs: Sequence[Run]) -> Diagnosis:
    """Returns the verdict and the findings, with what to collect if the evidence falls short."""
    if not runs:
        summary = "This is not a log of Ollama, llama.cpp or nvidia-smi, so it shows nothing."
        return Diagnosis("not-a-log", summary, (), collect=(_WHOLE_LOG,))
    findings = tuple(find(runs))
    unexplained = tuple(_unexplained(runs, findings))[:_MOST_UNEXPLAINED]
    verdict, summary = _verdict(runs, findings, unexplained)
    collect = (
        ()
        if verdict == "fault" and not unexplained
        else tuple(_evidence_to_collect(runs, unexplained))
    )
    if _is_licence_unknown(runs):
        collect = (_LICENCE, *collect)
    return Diagnosis(verdict, summary, findings, _outline(runs, findings), unexplained, collect)


def compare(before: Sequence[Run], after: Sequence[Run]) -> Comparison:
    """Returns what changed between a good run and a bad one, and which change explains it."""
    old, new = diagnose(before), diagnose(after)
    appeared = _only_in(new.findings, old.findings)
    gone = _only_in(old.findings, new.findings)
    changes = [
        Change(label, old.facts.get(label, ""), new.facts.get(label, ""))
        for label in new.facts | old.facts
        if old.facts.get(label) != new.facts.get(label)
    ]
    explanation, labels = _explain(appeared, gone, changes)
    marked = (replace(c, explains=c.fact in labels and bool(c.before and c.after)) for c in changes)
    summary = f"{_speed(before, after)} {explanation}".strip()
    return Comparison(
        new.verdict, summary, tuple(marked), (*appeared, *_only_in(new.findings, appeared))
    )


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
    if any(run.says("ready") or run.gpu_reports for run in runs):
        return "healthy", "Found no fault."
    return "inconclusive", "Found no fault so far, but the log does not show a whole load."


def _evidence_to_collect(runs: Sequence[Run], unexplained: Sequence[Evidence]) -> Iterator[str]:
    if any(run.says("other-format") for run in runs):
        yield _OTHER_VERSION
    if not any(run.bytes_by_device() and run.says("ready", "failure") for run in runs):
        yield _WHOLE_LOG
    has_nvidia = any(run.driver or any("NVIDIA" in gpu.name for gpu in run.gpus) for run in runs)
    readings = {name for run in runs for report in run.gpu_reports for name in report.readings}
    if has_nvidia and readings.isdisjoint(("temperature_limit", "temperature_margin")):
        yield _DRIVER_REPORT
    yield _SYSTEM_LOG if unexplained else _GOOD_RUN


def _outline(runs: Sequence[Run], findings: Sequence[Finding]) -> dict[str, str]:
    """Describes the last load and what followed it, with the driver from wherever it is named."""
    last = _last_load(runs)
    facts = {"Engine": "", "Model": "", "Driver": "", "Cards": "", "GPUs found": ""}
    for run in runs:
        facts |= _known(_machine(run))
    facts["Runs on"] = _processor(runs[last], findings)
    for run in runs[last:]:
        facts |= _known(_load(run) | _speeds(run))
    return _known(facts)


def _last_load(runs: Sequence[Run]) -> int:
    return max((at for at, run in enumerate(runs) if run.layers or run.buffers), default=0)


def _processor(run: Run, findings: Sequence[Finding]) -> str:
    if run.is_on_cpu_alone():
        return "the CPU"
    if layers := run.offload():
        return "the GPU" if layers.value.on_gpu >= layers.value.total else "the GPU and the CPU"
    if not run.generation_rate:
        return ""
    has_failed = any(finding.code in GPU_FAILURES for finding in findings)
    return "the GPU" if run.says("gpu-works") else "the CPU" if has_failed else ""


def _known(facts: dict[str, str]) -> dict[str, str]:
    return {label: value for label, value in facts.items() if value}


def _machine(run: Run) -> dict[str, str]:
    cuda = f"for CUDA up to {format_version(run.driver_cuda.value)}" if run.driver_cuda else ""
    return {
        "Engine": run.version.value if run.version else "",
        "Driver": ", ".join(filter(None, [run.driver.value if run.driver else "", cuda])),
        "Cards": ", ".join(
            dict.fromkeys(report.name.value for report in run.gpu_reports if report.name)
        ),
        "GPUs found": ", ".join(dict.fromkeys(gpu.name for gpu in run.gpus)),
    }


def _load(run: Run) -> dict[str, str]:
    layers = run.offload()
    estimate = "" if run.layers or run.is_on_cpu_alone() else ", by Ollama's estimate"
    cores = f" on {run.cores.value:g} processors" if run.cores else ""
    return {
        "Model": run.model.value if run.model else "",
        "Back ends": ", ".join(sorted(run.backends.value)) if run.backends else "",
        "SIMD": " ".join(vector_extensions(run.simd.value)) or "none" if run.simd else "",
        "Threads": f"{run.threads.value}{cores}" if run.threads else "",
        "Layers": "{} of {} on the GPU".format(*layers.value) + estimate if layers else "",
        "Weights": _by_device(run, "model"),
        "KV cache": _by_device(run, "KV"),
        "Context": f"{run.context.value} tokens" if run.context else "",
        "Flash attention": run.flash_attention.value if run.flash_attention else "",
        "Graph splits": str(run.splits.value) if run.splits else "",
    }


def _by_device(run: Run, kind: str) -> str:
    return ", ".join(
        f"{format_bytes(size)} in {name}"
        for name, size in sorted(run.bytes_by_device(kind).items())
    )


def _speeds(run: Run) -> dict[str, str]:
    figures = (
        ("Load", run.load_seconds, "s"),
        ("Prompt", run.prompt_rate, "tokens/s"),
        ("Generation", run.generation_rate, "tokens/s"),
        ("Last request", run.request_seconds, "s"),
    )
    return {label: f"{fact.value:.1f} {unit}" for label, fact, unit in figures if fact}


def _only_in(findings: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    return [found for found in findings if all(found.code != other.code for other in others)]


def _explain(
    appeared: Sequence[Finding], gone: Sequence[Finding], changes: Sequence[Change]
) -> tuple[str, Sequence[str]]:
    if appeared:
        code = appeared[0].code
        return f"What explains the change is {code}, which is new.", _SHOWN_BY.get(code, ())
    if gone:
        code = gone[0].code
        return f"The first run had {code}, and the second does not.", _SHOWN_BY.get(code, ())
    changed = {change.fact for change in changes if change.before and change.after}
    if suspect := next((label for label in _SUSPECTS if label in changed), None):
        return f"No fault is new. The change most likely to matter is in: {suspect}.", (suspect,)
    return "No fault is new, and the logs show no change of set-up.", ()


def _speed(before: Sequence[Run], after: Sequence[Run]) -> str:
    measures = (
        ("Generation is", "generation_rate", 1),
        ("Prompt processing is", "prompt_rate", 1),
        ("The last request, whose length may differ, was", "request_seconds", -1),
    )
    for subject, fact, sign in measures:
        if (old := _figure(before, fact)) and (new := _figure(after, fact)):
            slowdown = (old / new) ** sign
            if 1 / _NOISE < slowdown < _NOISE:
                return f"{subject} about as fast."
            word = "slower" if slowdown > 1 else "faster"
            return f"{subject} {max(slowdown, 1 / slowdown):.1f} times {word}."
    return ""


def _figure(runs: Sequence[Run], name: str) -> float:
    figures = (getattr(run, name) for run in reversed(runs[_last_load(runs) :]))
    return next((float(fact.value) for fact in figures if fact), 0)
