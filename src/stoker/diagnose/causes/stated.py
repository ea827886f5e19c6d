"""Causes that a line states outright."""

import contextlib
from collections.abc import Iterator

from stoker.diagnose.causes.advice import ADVICE, finding
from stoker.diagnose.run import Run
from stoker.facts.findings import Finding

# The first whose names the lines give is added to the summary.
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


def stated(run: Run) -> Iterator[Finding]:
    for code, message in run.messages.items():
        if code in ADVICE:
            text = " ".join(quote.text for quote in message.quotes).lower()
            yield finding(code, message.quotes, _detail(code, message.values, text))
    if run.says("maybe-out-of-vram") and not run.says("other-metal-error"):
        yield _likely_out_of_vram(run)
    if run.says("out-of-some-memory") and not run.says("out-of-vram", "out-of-ram"):
        yield _out_of_some_memory(run)
    is_other_version = run.says("engine-too-old", "model-too-old", "other-format")
    if run.says("unreadable") and not is_other_version:
        yield finding("corrupt-model", run.quotes("unreadable"))
    if run.says("no-tensors") and run.says("failure"):
        yield finding("corrupt-model", run.quotes("no-tensors"), "It holds no weights.")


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


def _detail(code: str, values: dict[str, str], text: str) -> str:
    if code == "corrupt-model":
        return next(
            (said for marks, said in _LOOKALIKES.items() if any(m in text for m in marks)), ""
        )
    for template in _DETAILS.get(code, ()):
        with contextlib.suppress(KeyError):
            return template.format_map(values)
    return ""
