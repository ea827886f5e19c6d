"""Applies the rules to stoker's own machine and engines.

What stoker knows without a log goes into a `Run` as values, and findings get stoker's own fixes.
Everything here blocks.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from stoker.doctor.diagnosis import find
from stoker.doctor.findings import (
    ADVICE,
    FATAL,
    GPU_FAILURES,
    VERSION_MISMATCHES,
    Evidence,
    Finding,
)
from stoker.doctor.reading import read_runs
from stoker.doctor.run import Fact, GpuReport, Run
from stoker.engine.log import EngineLog, read_log
from stoker.engine.probe import startup_output
from stoker.hardware import format_version, nvidia, usable_cpus
from stoker.launch.gather import GPU_LOST
from stoker.launch.plan import LaunchPlan
from stoker.notes import Note
from stoker.scheduler.launcher import CPU_FALLBACK, planned_gpus

# The plan's notes that say the same as a finding, and know the reason too.
_SAID_BY_THE_PLAN = {
    "partial-offload": ("partial-offload", CPU_FALLBACK),
    "graph-splits": ("partial-offload", CPU_FALLBACK),
}
_NVML_FAULTS: dict[nvidia.FaultKind, str] = {
    "version-mismatch": "driver-library-mismatch",
    "lost": "gpu-lost",
    "no-access": "gpu-not-visible",
}


def runs_in(text: str, source: str) -> list[Run]:
    """Returns the runs in a text, or one empty run if it shows none."""
    return read_runs(text.split("\n"), source) or [Run(source)]


def read_run(text: str, source: str) -> Run:
    """Returns the last run in a text."""
    return runs_in(text, source)[-1]


def nvidia_driver_run() -> Run | None:
    """Returns what NVIDIA's driver says of itself and its GPUs, or None without a driver.

    `nvidia-smi` comes first because its report also has the temperature limits and the counters.
    """
    if (report := nvidia.nvidia_smi_report()) is not None:
        return read_run(report, "nvidia-smi -q")
    driver = nvidia.health()
    return _run_from_nvml(driver) if driver else None


def add_threads(run: Run, threads: int) -> None:
    """Adds the threads, and the CPUs that they really have.

    An engine counts the host's processors, not those that a container or affinity leaves.
    """
    cpus = usable_cpus()
    run.cores = Fact(cpus, Evidence("this machine", 0, f"CPUs that stoker may use: {cpus}"))
    if threads > 0:
        run.threads = Fact(threads, Evidence("settings", 0, f"--threads {threads}"))


def find_live(runs: Sequence[Run]) -> list[Finding]:
    return [replace(found, fix=ADVICE[found.code].own_fix or found.fix) for found in find(runs)]


def version_mismatch(output: str) -> str | None:
    """Returns the cause and its fix if the output shows an engine too old or new for a file."""
    found = (f for f in find_live(runs_in(output, "")) if f.code in VERSION_MISMATCHES)
    return next((_as_note(finding).text for finding in found), None)


def examine(plan: LaunchPlan, log: str, file: str) -> list[Finding]:
    """Returns the findings that neither the plan nor the advice on the engine has given."""
    # What a wrapper or a back end prints before the server's banner can look like an earlier run.
    runs = runs_in(log, file)
    run = runs[-1]
    engine = plan.engine
    if engine.simd:  # At its usual level, the log does not show it.
        quote = Evidence(f"the engine {engine.name}", 0, f"SIMD: {' '.join(engine.simd)}")
        run.simd = Fact(frozenset(engine.simd), quote)
    elif run.simd is None:
        run.simd = read_run(startup_output(engine).log, engine.name).simd
    add_threads(run, plan.config.threads)
    said = {note.code for note in plan.notes}
    expects_gpu = planned_gpus(plan) or GPU_LOST in plan.notes
    return [
        finding
        for finding in find_live(runs)
        if not finding.code.startswith("prompt-")  # stoker reports on prompts itself.
        and said.isdisjoint(_SAID_BY_THE_PLAN.get(finding.code, ()))
        and (expects_gpu or finding.code not in GPU_FAILURES)
    ]


def notes_after_load(plan: LaunchPlan, log: EngineLog, has_fallen_back: bool) -> list[Note]:
    """Returns the findings as notes. A fallback to the CPU and its cause make one."""
    findings = _examine_safely(plan, log.startup(), log)
    if not has_fallen_back:
        return list(map(_as_note, findings))
    causes = [finding for finding in findings if finding.code in GPU_FAILURES]
    others = [f for f in findings if f not in causes and f.code not in _SAID_BY_THE_PLAN]
    return [_fallback(plan, causes, log), *map(_as_note, others)]


def cause_of_failure(plan: LaunchPlan, log: EngineLog) -> Note | None:
    findings = _examine_safely(plan, read_log(log.path), log)
    return next((_as_note(f) for f in findings if f.code in FATAL), None)


def _examine_safely(plan: LaunchPlan, text: str, log: EngineLog) -> list[Finding]:
    """Findings are advice, so a rule that breaks on a log must not fail the load or a request."""
    try:
        return examine(plan, text, str(log.path))
    except Exception as error:
        logging.getLogger("stoker").warning("The doctor could not read %s: %r", log.path, error)
        return []


def _as_note(finding: Finding) -> Note:
    return Note(finding.code, f"{finding.summary} {finding.fix}", "warning")


def _fallback(plan: LaunchPlan, causes: Sequence[Finding], log: EngineLog) -> Note:
    wanted = ", ".join(planned_gpus(plan)) or "a GPU"
    cause = _as_note(causes[0]).text if causes else "`stoker doctor` checks the GPU and its driver."
    text = (
        f"The model was meant for {wanted}, but the engine put it on the CPU, which is many times "
        f"slower. {cause} The engine's log is {log.path}"
    )
    return Note(CPU_FALLBACK, text, "warning")


def _run_from_nvml(driver: nvidia.DriverHealth) -> Run:
    run = Run("NVML")

    def quote(text: str) -> Evidence:
        return Evidence(run.file, 0, text)

    if driver.version and driver.cuda:
        run.driver = Fact(driver.version, quote(f"driver {driver.version}"))
        run.driver_cuda = Fact(driver.cuda, quote(f"CUDA up to {format_version(driver.cuda)}"))
    for kind, text in driver.faults:
        run.note(_NVML_FAULTS[kind], quote(text))
    for gpu in driver.gpus:
        if gpu.is_unlicensed:
            run.note("vgpu-unlicensed", quote(f"{gpu.name}: unlicensed"))
        slowdowns = [Fact(reason, quote(f"{gpu.name}: {reason}")) for reason in gpu.slowdowns]
        readings = {
            name: Fact(value, quote(f"{gpu.name}: {name.replace('_', ' ')} {value:g}"))
            for name, value in gpu.readings.items()
        }
        run.gpu_reports.append(GpuReport(Fact(gpu.name, quote(gpu.name)), slowdowns, readings))
    return run
