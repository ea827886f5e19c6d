"""The doctor's rules on what an engine wrote while it loaded. Everything here blocks."""

import logging
from collections.abc import Sequence

from stoker.diagnose.causes.gpus import GPU_FAILURES
from stoker.diagnose.live import add_simd, add_threads, find_live, read_run, runs_in
from stoker.diagnose.rules import FATAL
from stoker.engine.log import EngineLog, read_log
from stoker.engine.probe import opening_of
from stoker.facts.findings import Finding
from stoker.facts.reports import Note
from stoker.hardware import usable_cpus
from stoker.launch.plan import LaunchPlan
from stoker.runtime.planning import GPU_LOST
from stoker.runtime.watch.gpu import CPU_FALLBACK, planned_gpus

# The plan's notes that say the same as a finding, and know the reason too.
_SAID_BY_THE_PLAN = {
    "partial-offload": ("partial-offload", CPU_FALLBACK),
    "graph-splits": ("partial-offload", CPU_FALLBACK),
}


def examine(planned: LaunchPlan, log: str, file: str) -> list[Finding]:
    """Without what the plan or the advice on the engine has said, such as that no GPU is used."""
    # What a wrapper or a back end prints before the server's banner can look like an earlier run.
    runs = runs_in(log, file)
    run = runs[-1]
    engine = planned.engine
    if engine.simd:  # At its usual level, the log does not show it.
        add_simd(run, engine)
    elif run.simd is None:
        run.simd = read_run(opening_of(engine).log, engine.name).simd
    add_threads(run, planned.config.threads, usable_cpus())
    said = {note.code for note in planned.notes}
    expects_gpu = planned_gpus(planned) or GPU_LOST in planned.notes
    return [
        finding
        for finding in find_live(runs)
        if not finding.code.startswith("prompt-")  # stoker reports on prompts itself.
        and said.isdisjoint(_SAID_BY_THE_PLAN.get(finding.code, ()))
        and (expects_gpu or finding.code not in GPU_FAILURES)
    ]


def notes_after_load(planned: LaunchPlan, log: EngineLog, has_fallen_back: bool) -> list[Note]:
    """A fall to the CPU and its cause are one note."""
    findings = _examine_safely(planned, log.startup(), log)
    if not has_fallen_back:
        return list(map(_as_note, findings))
    causes = [finding for finding in findings if finding.code in GPU_FAILURES]
    others = [f for f in findings if f not in causes and f.code not in _SAID_BY_THE_PLAN]
    return [_fallback(planned, causes, log), *map(_as_note, others)]


def cause_of_failure(planned: LaunchPlan, log: EngineLog) -> Note | None:
    findings = _examine_safely(planned, read_log(log.path), log)
    return next((_as_note(f) for f in findings if f.code in FATAL), None)


def _examine_safely(planned: LaunchPlan, text: str, log: EngineLog) -> list[Finding]:
    """Findings are advice, so a rule that breaks on a log must not fail the load or a request."""
    try:
        return examine(planned, text, str(log.path))
    except Exception as error:
        logging.getLogger("stoker").warning("The doctor could not read %s: %r", log.path, error)
        return []


def _as_note(finding: Finding) -> Note:
    return Note(finding.code, f"{finding.summary} {finding.fix}", "warning")


def _fallback(planned: LaunchPlan, causes: Sequence[Finding], log: EngineLog) -> Note:
    wanted = ", ".join(planned_gpus(planned)) or "a GPU"
    cause = _as_note(causes[0]).text if causes else "`stoker doctor` checks the GPU and its driver."
    text = (
        f"The model was meant for {wanted}, but the engine put it on the CPU, which is many times "
        f"slower. {cause} The engine's log is {log.path}"
    )
    return Note(CPU_FALLBACK, text, "warning")
