"""Rules about loading and serving: stated errors, slow or repeated loads, and cache misses."""

import contextlib
from collections.abc import Iterator, Sequence

from stoker.doctor.causes.advice import ADVICE, finding
from stoker.doctor.findings import Finding
from stoker.doctor.run import (
    LONG_LOAD_SECONDS,
    LogMessage,
    Run,
    evidence_of,
)
from stoker.units import MIB

# The summary gets the first template whose fields the lines give.
_DETAILS = {
    "port-in-use": ("It asked for {address}.",),
    "unknown-architecture": ("It is {name}.",),
    "engine-too-old": (
        "It does not know the tensor type {type}.",
        "It does not know GGUF version {version}.",
    ),
    "model-too-old": ("It has tensors of type {type}.",),
    "out-of-vram": ("It was asked for {size}.",),
    "out-of-ram": ("It needs {size}.",),
    "partial-offload": ("The CPU has {share}% of it.",),
    "prompt-truncated": (
        "It had {tokens} tokens, and {limit} fit.",
        "The context is {limit} tokens.",
    ),
}
# What a file holds in place of a model, by its first four bytes.
_LOOKALIKES = {
    ("'vers'", "73726576"): "It is a Git LFS pointer.",
    ("'<!do", "'<htm", "4f44213c", "6f64213c"): "It is a web page.",
    ("'tjgg'", "67676a74", "'lmgg'", "67676d6c"): "It is in GGML, the format before GGUF.",
}

_SLOW_DISK_BYTES_A_SECOND = 200 * MIB
_PATIENT_CLIENT_SECONDS = 25
_RELOAD_WINDOW_SECONDS = 15 * 60


def stated_causes(run: Run) -> Iterator[Finding]:
    """Yields the causes that a line states outright, or all but states."""
    for code, message in run.messages.items():
        if code in ADVICE:
            yield finding(code, message.quotes, _detail(code, message))
    if run.says("maybe-out-of-vram") and not run.says("other-metal-error"):
        yield _likely_out_of_vram(run)
    if run.says("out-of-some-memory") and not run.says("out-of-vram", "out-of-ram"):
        yield _out_of_some_memory(run)
    is_other_version = run.says("engine-too-old", "model-too-old", "other-format")
    if run.says("unreadable") and not is_other_version:
        yield finding("corrupt-model", run.quotes("unreadable"))
    if run.says("no-tensors") and run.says("failure"):
        yield finding("corrupt-model", run.quotes("no-tensors"), "It holds no weights.")


def slow_load(run: Run) -> Iterator[Finding]:
    took, abandoned = run.load_seconds, run.quotes("load-abandoned")
    if (
        took
        and took.value >= LONG_LOAD_SECONDS
        and run.bytes_by_device().total() < _SLOW_DISK_BYTES_A_SECOND * took.value
    ):
        outcome = "It took" if run.says("ready") else "It had not ended after"
        detail = f"{'The client gave up after' if abandoned else outcome} {took.value:.0f} s."
        yield finding("slow-load", [took.evidence, *abandoned], detail)
    elif run.says("creeping") and not run.says("ready"):
        detail = "At the pace of its progress it takes over five minutes."
        yield finding("slow-load", run.quotes("creeping"), detail, "warning")
    elif abandoned and (took is None or took.value >= _PATIENT_CLIENT_SECONDS):
        quotes = [*abandoned, *evidence_of(took)]
        yield finding("slow-load", quotes, "The client gave up before it ended.", "warning")


def restarted_prompts(run: Run) -> Iterator[Finding]:
    """Finds prompts that were prefilled again from the start, by their sizes alone.

    Among prompts that have nothing in common, up to half are a little longer than the last.
    """
    restarts, others = (run.messages.get(m) for m in ("prompt-restarted", "other-long-prompt"))
    if restarts and restarts.count >= 2 + 2 * (others.count if others else 0):
        yield finding("prompt-cache-miss", restarts.quotes)
    elif run.says("long-turn-restarted") and not others:
        detail = "Only the sizes show that it goes on from the last one."
        yield finding("prompt-cache-miss", run.quotes("long-turn-restarted"), detail, "warning")


def reloading(runs: Sequence[Run]) -> Iterator[Finding]:
    """Finds a model that is loaded again and again, in the runs of one server from its start."""
    decisions = [quote for run in runs for quote in run.quotes("reload-decided")]
    unloads = [quote for run in runs for quote in run.quotes("unloaded-at-once")]
    begun = (run for run in runs if run.says("scheduled", "launched", "started"))
    loads = [run for run in begun if not run.says("failure")]
    timed = sorted((run for run in loads if run.loaded_at), key=_time)
    for start, first in enumerate(timed):
        near = [
            run
            for run in timed[start : start + 50]
            if _time(run) - _time(first) <= _RELOAD_WINDOW_SECONDS
        ]
        if len(near) - len({run.model and run.model.value for run in near}) >= 2:
            minutes = max((_time(near[-1]) - _time(first)) / 60, 1)
            detail = f"There were {len(near)} loads in about {minutes:.0f} min."
            yield finding("model-reloading", evidence_of(*(run.loaded_at for run in near)), detail)
            return
    if len(decisions) >= 2:
        yield finding("model-reloading", decisions)
    elif len({quote.text for quote in unloads}) >= 2:
        yield finding("model-reloading", unloads, "Its keep-alive is zero.")
    elif decisions:
        detail = "The log shows it once, for a request with other options."
        yield finding("model-reloading", decisions, detail, "warning")


def _out_of_some_memory(run: Run) -> Finding:
    layers = run.offload()
    uses_gpu = layers.value.on_gpu if layers else run.gpus
    code, other = ("out-of-vram", "system's") if uses_gpu else ("out-of-ram", "GPU's")
    detail = f"The log does not say which memory, so it may be the {other}."
    return finding(code, run.quotes("out-of-some-memory"), detail, "warning")


def _likely_out_of_vram(run: Run) -> Finding:
    quotes = [*run.quotes("maybe-out-of-vram"), *run.quotes("over-working-set")[:1]]
    if run.says("over-working-set"):
        return finding("out-of-vram", quotes)
    detail = "The log does not say so, but that is the usual reason for this error."
    return finding("out-of-vram", quotes, detail, "warning")


def _detail(code: str, message: LogMessage) -> str:
    if code == "corrupt-model":
        text = " ".join(quote.text for quote in message.quotes).lower()
        return next(
            (said for marks, said in _LOOKALIKES.items() if any(m in text for m in marks)), ""
        )
    for template in _DETAILS.get(code, ()):
        with contextlib.suppress(KeyError):
            return template.format_map(message.values)
    return ""


def _time(run: Run) -> float:
    return run.loaded_at.value if run.loaded_at else 0
