"""The doctor's rules, applied to what a launch's engine logged. Everything here blocks."""

import logging
from collections.abc import Sequence

from stoker.doctor.causes.gpus import GPU_FAILURES
from stoker.doctor.findings import Finding
from stoker.doctor.live import add_simd, add_threads, find_live, read_run, runs_in
from stoker.doctor.rules import FATAL
from stoker.engine.log import EngineLog, read_log
from stoker.engine.probe import startup_output
from stoker.hardware import usable_cpus
from stoker.launch.gather import GPU_LOST
from stoker.launch.plan import LaunchPlan
from stoker.notes import Note
from stoker.scheduler.launcher import CPU_FALLBACK, planned_gpus

# The plan's notes that say the same as a finding, and know the reason too.
_SAID_BY_THE_PLAN = {
    "partial-offload": ("partial-offload", CPU_FALLBACK),
    "graph-splits": ("partial-offload", CPU_FALLBACK),
}


def examine(plan: LaunchPlan, log: str, file: str) -> list[Finding]:
    """Returns the findings that neither the plan nor the advice on the engine has given."""
    # What a wrapper or a back end prints before the server's banner can look like an earlier run.
    runs = runs_in(log, file)
    run = runs[-1]
    engine = plan.engine
    if engine.simd:  # At its usual level, the log does not show it.
        add_simd(run, engine)
    elif run.simd is None:
        run.simd = read_run(startup_output(engine).log, engine.name).simd
    add_threads(run, plan.config.threads, usable_cpus())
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
