"""What changed between a good run and a bad one, and which change explains it."""

from collections.abc import Sequence
from dataclasses import replace

from stoker.diagnose.causes.gpus import GPU_FAILURES
from stoker.diagnose.diagnosis import diagnose
from stoker.diagnose.outline import last_load
from stoker.diagnose.run import Run
from stoker.facts.findings import Change, Comparison, Finding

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


def compare(before: Sequence[Run], after: Sequence[Run]) -> Comparison:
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


def _figure(runs: Sequence[Run], fact: str) -> float:
    figures = (getattr(run, fact) for run in reversed(runs[last_load(runs) :]))
    return next((float(seen.value) for seen in figures if seen), 0)
