"""Causes in where a model runs: its layers, its graph, and the CPU's part.

Causes that a line states outright.

Causes of waiting before the first token: loads that are slow or many, and prompts read twice.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.doctor.causes.advice import ADVICE, ON_CPU, finding, symptom
from stoker.doctor.causes.gpus import has_backend
from stoker.doctor.findings import Evidence, Finding, Severity
from stoker.doctor.run import LONG_LOAD, Run, Seen, evidence_of, size_in_bytes, vectors_of
from stoker.engine.info import RAM
from stoker.units import GIB, MIB

# A healthy graph splits once for each GPU, and once or twice more.
_MANY_SPLITS = 16
_SPLITS_PER_LAYER = 0.4
_SPLITS_PER_GPU = 5
# The embeddings stay in RAM however many layers the GPU has.
_LARGEST_EMBEDDINGS = 12 * GIB
_EMBEDDINGS_SHARE = 0.25
_LARGE_EMBEDDINGS = 8 * GIB
# Of the weights, a GPU that has only the norms holds far less.
_NEXT_TO_NOTHING = 0.02
_OVERLOADED = 3


def partial_offload(run: Run) -> Iterator[Finding]:
    layers = run.offload()
    if quotes := _no_room(run):
        found = finding("partial-offload", quotes)
        summary = "The GPU works, but has no room for even one layer, so the CPU has them all."
        yield replace(found, summary=summary, cost=ON_CPU)
        return
    if layers is None:
        if quotes := _signs_of_split(run):
            yield finding("partial-offload", quotes)
        elif (run.has_weights_on_gpu() or run.splits) and _has_experts_on_cpu(run):
            yield _experts_on_cpu(run)
        return
    if layers.value.on_gpu == 0 or _is_trial(run):
        return
    on_gpu, total = layers.value
    if on_gpu < total:
        detail = f"The GPU has {on_gpu} of {total} layers."
        yield finding("partial-offload", [layers.evidence], detail)
    elif _has_only_norms_on_gpu(run):
        detail = "The GPU has almost no weights, so it may lack kernels for their type."
        yield finding("partial-offload", [layers.evidence, *_buffers(run, "model")], detail)
    elif _has_experts_on_cpu(run):
        yield _experts_on_cpu(run)


def _experts_on_cpu(run: Run) -> Finding:
    found = finding(
        "partial-offload",
        [*evidence_of(run.offload()), *run.quotes("experts-on-cpu"), *_buffers(run, "model")],
        "The CPU has the experts, which is the best split for a model that does not fit.",
        "warning",
    )
    return replace(found, cost="Generation runs at about the speed of system memory.")


def _has_only_norms_on_gpu(run: Run) -> bool:
    held = run.held()
    is_little = 0 < held.total() - held[RAM] < _NEXT_TO_NOTHING * held.total()
    return is_little and not run.says("has-experts", "experts-on-cpu")


def _no_room(run: Run) -> list[Evidence]:
    layers = run.offload()
    if not run.leaves_gpu_idle():
        return []
    has_gpu = run.gpus or run.says("gpu-present")
    if not has_gpu and (run.says("no-gpu-found") or (run.backends and not has_backend(run))):
        return []  # Some versions of Ollama say it of a machine with no GPU.
    if run.says("no-room"):
        return [*run.quotes("no-room"), *evidence_of(layers)]
    # Left to itself, Ollama gives a GPU all the layers that fit.
    is_by_choice = run.layers and run.layers.value.on_gpu == 0 and run.says("layers-left-open")
    return evidence_of(layers) if is_by_choice and run.gpus and has_backend(run) else []


def _signs_of_split(run: Run) -> list[Evidence]:
    if RAM in run.held("KV") and len(run.held("KV")) > 1:
        return _buffers(run, "KV")
    if run.says("layer-on-cpu") and run.says("layer-on-gpu"):
        return [run.quotes("layer-on-cpu")[0], run.quotes("layer-on-gpu")[0]]
    if run.is_on_cpu_alone() or run.says("gpu-declined"):
        return []
    held, asked = run.held(), run.messages.get("layers-asked")
    if asked and run.blocks and int(asked.values["layers"]) < run.blocks.value:
        return [*asked.quotes, run.blocks.evidence]
    is_most_in_ram = held.total() > held[RAM] > max(_LARGE_EMBEDDINGS, held.total() / 2)
    if is_most_in_ram and not run.says("has-experts", "experts-on-cpu"):
        return _buffers(run, "model")
    return run.quotes("partly-on-gpu")


def _is_trial(run: Run) -> bool:
    """llama.cpp finds what fits by loads that allocate nothing."""
    return any(b.kind == "model" for b in run.buffers) and not run.held()


def _buffers(run: Run, kind: str) -> list[Evidence]:
    return [size.evidence for buffer, size in run.buffers.items() if buffer.kind == kind]


def _has_experts_on_cpu(run: Run) -> bool:
    held = run.held()
    is_much_in_ram = held.total() > held[RAM] > _EMBEDDINGS_SHARE * held.total()
    has_experts = run.says("has-experts") or held[RAM] > _LARGEST_EMBEDDINGS
    return run.says("experts-on-cpu") or (has_experts and is_much_in_ram)


def beyond_ram(run: Run) -> Iterator[Finding]:
    """A mapped buffer may also span what the GPU holds."""
    held, memory = run.held(), run.messages.get("system-memory")
    on_gpu = held.total() - held[RAM]
    if memory and held[RAM] - on_gpu > size_in_bytes(memory.values["size"]):
        detail = f"The CPU's weights exceed the machine's {memory.values['size']}."
        yield finding("out-of-ram", [memory.quotes[0], *_buffers(run, "model")], detail, "warning")


def graph_splits(run: Run) -> Iterator[Finding]:
    splits, layers = run.splits, run.offload()
    if splits is None or run.is_on_cpu_alone() or run.says("split-by-design") or _is_trial(run):
        return
    is_shared = not run.is_all_on_gpu() if layers else RAM in (run.held("KV") or {RAM})
    if run.says("splits-may-be-of-batch") and is_shared:
        return
    depth = layers.value.total if layers else run.blocks.value if run.blocks else 0
    # The CPU's own layers may split the graph, so it must also split in each of the GPU's.
    in_each = 2 * layers.value.on_gpu if layers and is_shared else 0
    between_gpus = _SPLITS_PER_GPU * len(run.held("compute").keys() - {RAM})
    if splits.value >= max(_MANY_SPLITS, _SPLITS_PER_LAYER * depth, in_each, between_gpus):
        detail = f"The graph has {splits.value} splits, where 2 is usual."
        quotes = evidence_of(splits, layers, run.flash_attention)
        yield finding(
            "graph-splits", quotes, detail, "warning" if _has_experts_on_cpu(run) else "fault"
        )


def vision_splits(run: Run) -> Iterator[Finding]:
    if run.says("vision-splits") and run.says("vision-on-cpu"):
        quotes = run.quotes("vision-splits", "vision-on-cpu")
        yield finding(
            "graph-splits", quotes, "It is the graph for images, not for text.", "warning"
        )


def no_simd(run: Run) -> Iterator[Finding]:
    """With the whole model on a GPU, the CPU does too little for it to matter."""
    quotes = [*evidence_of(run.simd), *(() if run.says("arm") else run.quotes("no-avx"))]
    if not quotes or (run.simd and vectors_of(run.simd.value)):
        return
    has_gpu = run.has_weights_on_gpu() or has_backend(run)
    if not (has_gpu and run.is_all_on_gpu()):
        is_unsure = has_gpu and run.offload() is None
        yield finding("cpu-no-simd", quotes, severity="warning" if is_unsure else "fault")


def limits_of(runs: Sequence[Run]) -> list[Seen[float]]:
    """From files that show no engine, such as the output of `nproc`."""
    engines = {run.file for run in runs if run.threads}
    return [run.cores for run in runs if run.cores and run.file not in engines]


def too_many_threads(run: Run, limits: Sequence[Seen[float]]) -> Iterator[Finding]:
    threads = run.threads
    cores = min(filter(None, [run.cores, *limits]), key=lambda seen: seen.value, default=None)
    if threads and cores and threads.value > math.ceil(cores.value):
        detail = f"{threads.value} threads share {cores.value:g}."
        severity: Severity = "warning" if run.is_all_on_gpu() else "fault"
        yield finding("cpu-oversubscribed", evidence_of(threads, cores), detail, severity)
    elif threads and cores:
        return
    elif run.says("quota-spent"):
        quotes = [*evidence_of(threads), *run.quotes("quota-spent")]
        yield finding("cpu-oversubscribed", quotes, "They often use up their quota.", "warning")
    elif cores and run.load and run.load.value >= _OVERLOADED * cores.value:
        detail = f"The load is {run.load.value} on {cores.value:g}."
        yield finding("cpu-oversubscribed", evidence_of(run.load, cores), detail, "warning")


def cpu_fallback(run: Run) -> Finding | None:
    claim = run.layers.value.on_gpu if run.layers else 0
    if run.is_on_cpu_alone():
        aside = f", although the log says that the GPU has {claim} layers" if claim else ""
        quotes = evidence_of(run.layers or run.planned_layers) or _buffers(run, "model")
        return symptom("cpu-fallback", f"The model runs on the CPU{aside}.", quotes)
    if quotes := run.quotes("cpu-fallback", "no-room", "no-gpu-found"):
        return symptom("cpu-fallback", "No GPU is used.", quotes)
    if run.generation_rate and not run.says("gpu-works"):
        summary = f"Its {run.generation_rate.value:g} tokens a second are the CPU's."
        return symptom("cpu-fallback", summary, [run.generation_rate.evidence])
    return None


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


_SLOW_DISK = 200 * MIB
_IMPATIENT = 25
_RELOAD_WINDOW = 15 * 60


def slow_load(run: Run) -> Iterator[Finding]:
    took, abandoned = run.load_seconds, run.quotes("load-abandoned")
    if took and took.value >= LONG_LOAD and run.held().total() < _SLOW_DISK * took.value:
        outcome = "It took" if run.says("ready") else "It had not ended after"
        detail = f"{'The client gave up after' if abandoned else outcome} {took.value:.0f} s."
        yield finding("slow-load", [took.evidence, *abandoned], detail)
    elif run.says("creeping") and not run.says("ready"):
        detail = "At the pace of its progress it takes over five minutes."
        yield finding("slow-load", run.quotes("creeping"), detail, "warning")
    elif abandoned and (took is None or took.value >= _IMPATIENT):
        quotes = [*abandoned, *evidence_of(took)]
        yield finding("slow-load", quotes, "The client gave up before it ended.", "warning")


def restarted_prompts(run: Run) -> Iterator[Finding]:
    """Among prompts that have nothing in common, up to half are a little longer than the last."""
    restarts, others = (run.messages.get(m) for m in ("prompt-restarted", "other-long-prompt"))
    if restarts and restarts.count >= 2 + 2 * (others.count if others else 0):
        yield finding("prompt-cache-miss", restarts.quotes)
    elif run.says("long-turn-restarted") and not others:
        detail = "Only the sizes show that it goes on from the last one."
        yield finding("prompt-cache-miss", run.quotes("long-turn-restarted"), detail, "warning")


def reloading(runs: Sequence[Run]) -> Iterator[Finding]:
    """Of the runs of one server, from its start."""
    decisions = [quote for run in runs for quote in run.quotes("reload-decided")]
    unloads = [quote for run in runs for quote in run.quotes("unloaded-at-once")]
    begun = (run for run in runs if run.says("scheduled", "launched", "started"))
    loads = [run for run in begun if not run.says("failure")]
    timed = sorted((run for run in loads if run.loaded_at), key=_time)
    for start, first in enumerate(timed):
        near = [
            run for run in timed[start : start + 50] if _time(run) - _time(first) <= _RELOAD_WINDOW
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


def _time(run: Run) -> float:
    return run.loaded_at.value if run.loaded_at else 0
