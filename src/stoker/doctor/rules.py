"""Rules about a model's load, its placement and its requests. `gpu_rules` has those about GPUs.

A rule reads the facts of a run, and yields a finding or nothing.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.doctor.findings import ADVICE, ON_CPU, Evidence, Finding, Severity, finding, symptom
from stoker.doctor.patterns.values import size_in_bytes
from stoker.doctor.run import (
    LONG_LOAD_SECONDS,
    Fact,
    LogMessage,
    Run,
    evidence_of,
    vector_extensions,
)
from stoker.engine.info import RAM
from stoker.units import GIB, MIB

# What a file holds in place of a model, by its first four bytes.
_LOOKALIKES = {
    "'vers'|73726576": "It is a Git LFS pointer.",
    "'<!do|'<htm|4f44213c|6f64213c": "It is a web page.",
    "'tjgg'|67676a74|'lmgg'|67676d6c": "It is in GGML, the format before GGUF.",
}

_SLOW_DISK_BYTES_A_SECOND = 200 * MIB
_PATIENT_CLIENT_SECONDS = 25
_RELOAD_WINDOW_SECONDS = 15 * 60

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


def stated_causes(run: Run) -> Iterator[Finding]:
    """Yields the causes that a line states outright, or all but states."""
    for code, message in run.messages.items():
        if code in ADVICE:
            yield finding(code, message.quotes, _detail(code, message))
    is_other_version = run.says("engine-too-old", "model-too-old", "other-format")
    if run.says("unreadable") and not is_other_version:
        yield finding("corrupt-model", run.quotes("unreadable"))
    if run.says("no-tensors") and run.says("failure"):
        yield finding("corrupt-model", run.quotes("no-tensors"), "It holds no weights.")


def likely_out_of_memory(run: Run) -> Iterator[Finding]:
    """Reads the errors that do not say that memory ran out, or whose memory it was."""
    if run.says("maybe-out-of-vram") and not run.says("other-metal-error"):
        quotes = run.quotes("maybe-out-of-vram")
        if run.says("over-working-set"):
            yield finding("out-of-vram", [*quotes, run.quotes("over-working-set")[0]])
        else:
            detail = "The log does not say so, but that is the usual reason for this error."
            yield finding("out-of-vram", quotes, detail, "warning")
    if run.says("out-of-some-memory") and not run.says("out-of-vram", "out-of-ram"):
        layers = run.offload()
        uses_gpu = layers.value.on_gpu if layers else run.gpus
        code, other = ("out-of-vram", "system's") if uses_gpu else ("out-of-ram", "GPU's")
        detail = f"The log does not say which memory, so it may be the {other}."
        yield finding(code, run.quotes("out-of-some-memory"), detail, "warning")


def slow_load(run: Run) -> Iterator[Finding]:
    took, abandoned = run.load_seconds, run.quotes("load-abandoned")
    size = run.bytes_by_device().total()
    if took and took.value >= LONG_LOAD_SECONDS and size < _SLOW_DISK_BYTES_A_SECOND * took.value:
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
    timed = [(run.loaded_at, run.model and run.model.value) for run in loads if run.loaded_at]
    timed.sort(key=lambda load: load[0].value)
    for start, (first, _) in enumerate(timed):
        latest = first.value + _RELOAD_WINDOW_SECONDS
        near = [(time, model) for time, model in timed[start : start + 50] if time.value <= latest]
        times, models = zip(*near, strict=True)
        if len(times) - len(set(models)) >= 2:
            minutes = max((times[-1].value - first.value) / 60, 1)
            detail = f"There were {len(times)} loads in about {minutes:.0f} min."
            yield finding("model-reloading", evidence_of(*times), detail)
            return
    if len(decisions) >= 2:
        yield finding("model-reloading", decisions)
    elif len({quote.text for quote in unloads}) >= 2:
        yield finding("model-reloading", unloads, "Its keep-alive is zero.")
    elif decisions:
        detail = "The log shows it once, for a request with other options."
        yield finding("model-reloading", decisions, detail, "warning")


def partial_offload(run: Run) -> Iterator[Finding]:
    """Finds a model that the GPU holds only in part.

    The count of layers decides if the log gives one, and otherwise the buffers do. A count of all
    layers may still hide weights in RAM: the experts, or types that the GPU has no kernels for.
    """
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
        yield finding("partial-offload", [layers.evidence, *run.buffer_quotes()], detail)
    elif _has_experts_on_cpu(run):
        yield _experts_on_cpu(run)


def beyond_ram(run: Run) -> Iterator[Finding]:
    """Warns of weights that exceed RAM. A mapped buffer may also span what the GPU holds."""
    held, memory = run.bytes_by_device(), run.messages.get("system-memory")
    on_gpu = held.total() - held[RAM]
    if memory and held[RAM] - on_gpu > size_in_bytes(memory.values["size"]):
        detail = f"The CPU's weights exceed the machine's {memory.values['size']}."
        yield finding("out-of-ram", [memory.quotes[0], *run.buffer_quotes()], detail, "warning")


def graph_splits(run: Run) -> Iterator[Finding]:
    splits, layers = run.splits, run.offload()
    if splits is None or run.is_on_cpu_alone() or run.says("split-by-design") or _is_trial(run):
        return
    is_shared = not run.is_all_on_gpu() if layers else RAM in (run.bytes_by_device("KV") or {RAM})
    if run.says("splits-may-be-of-batch") and is_shared:
        return
    depth = layers.value.total if layers else run.blocks.value if run.blocks else 0
    # The CPU's own layers may split the graph, so it must also split in each of the GPU's.
    in_each = 2 * layers.value.on_gpu if layers and is_shared else 0
    between_gpus = _SPLITS_PER_GPU * len(run.bytes_by_device("compute").keys() - {RAM})
    if splits.value >= max(_MANY_SPLITS, _SPLITS_PER_LAYER * depth, in_each, between_gpus):
        detail = f"The graph has {splits.value} splits, where 2 is usual."
        quotes = evidence_of(splits, layers, run.flash_attention)
        severity: Severity = "warning" if _has_experts_on_cpu(run) else "fault"
        yield finding("graph-splits", quotes, detail, severity)


def vision_splits(run: Run) -> Iterator[Finding]:
    if run.says("vision-splits") and run.says("vision-on-cpu"):
        quotes = run.quotes("vision-splits", "vision-on-cpu")
        detail = "It is the graph for images, not for text."
        yield finding("graph-splits", quotes, detail, "warning")


def no_simd(run: Run) -> Iterator[Finding]:
    """Finds an engine without SIMD, which does not matter if a GPU has the whole model."""
    quotes = [*evidence_of(run.simd), *(() if run.says("arm") else run.quotes("no-avx"))]
    if not quotes or (run.simd and vector_extensions(run.simd.value)):
        return
    has_gpu = run.has_weights_on_gpu() or run.has_gpu_backend()
    if not (has_gpu and run.is_all_on_gpu()):
        is_unsure = has_gpu and run.offload() is None
        yield finding("cpu-no-simd", quotes, severity="warning" if is_unsure else "fault")


def cpu_limits(runs: Sequence[Run]) -> list[Fact[float]]:
    """Returns the CPU counts from files that show no engine, such as the output of `nproc`."""
    engines = {run.file for run in runs if run.threads}
    return [run.cores for run in runs if run.cores and run.file not in engines]


def too_many_threads(run: Run, limits: Sequence[Fact[float]]) -> Iterator[Finding]:
    threads = run.threads
    cores = min(filter(None, [run.cores, *limits]), key=lambda fact: fact.value, default=None)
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
    """Returns the symptom that the model runs on the CPU, if the run shows it."""
    claim = run.layers.value.on_gpu if run.layers else 0
    if run.is_on_cpu_alone():
        aside = f", although the log says that the GPU has {claim} layers" if claim else ""
        quotes = evidence_of(run.layers or run.planned_layers) or run.buffer_quotes()
        return symptom("cpu-fallback", f"The model runs on the CPU{aside}.", quotes)
    if quotes := run.quotes("cpu-fallback", "no-room", "no-gpu-found"):
        return symptom("cpu-fallback", "No GPU is used.", quotes)
    if run.generation_rate and not run.says("gpu-works"):
        summary = f"Its {run.generation_rate.value:g} tokens a second are the CPU's."
        return symptom("cpu-fallback", summary, [run.generation_rate.evidence])
    return None


def _detail(code: str, message: LogMessage) -> str:
    if code == "corrupt-model":
        text = " ".join(quote.text for quote in message.quotes).lower()
        return next((said for marks, said in _LOOKALIKES.items() if re.search(marks, text)), "")
    for template in ADVICE[code].details:
        with contextlib.suppress(KeyError):
            return template.format_map(message.values)
    return ""


def _experts_on_cpu(run: Run) -> Finding:
    quotes = [*evidence_of(run.offload()), *run.quotes("experts-on-cpu"), *run.buffer_quotes()]
    detail = "The CPU has the experts, which is the best split for a model that does not fit."
    found = finding("partial-offload", quotes, detail, "warning")
    return replace(found, cost="Generation runs at about the speed of system memory.")


def _has_only_norms_on_gpu(run: Run) -> bool:
    held = run.bytes_by_device()
    is_little = 0 < held.total() - held[RAM] < _NEXT_TO_NOTHING * held.total()
    return is_little and not run.says("has-experts", "experts-on-cpu")


def _no_room(run: Run) -> list[Evidence]:
    """Returns the evidence that a working GPU had no room for even one layer."""
    layers = run.offload()
    if not run.leaves_gpu_idle():
        return []
    has_gpu = run.gpus or run.says("gpu-present")
    if not has_gpu and (run.says("no-gpu-found") or (run.backends and not run.has_gpu_backend())):
        return []  # Some versions of Ollama say it of a machine with no GPU.
    if run.says("no-room"):
        return [*run.quotes("no-room"), *evidence_of(layers)]
    # Left to itself, Ollama gives a GPU all the layers that fit.
    is_by_choice = run.layers and run.layers.value.on_gpu == 0 and run.says("layers-left-open")
    return evidence_of(layers) if is_by_choice and run.gpus and run.has_gpu_backend() else []


def _signs_of_split(run: Run) -> list[Evidence]:
    if RAM in run.bytes_by_device("KV") and len(run.bytes_by_device("KV")) > 1:
        return run.buffer_quotes("KV")
    if run.says("layer-on-cpu") and run.says("layer-on-gpu"):
        return [run.quotes("layer-on-cpu")[0], run.quotes("layer-on-gpu")[0]]
    if run.is_on_cpu_alone() or run.says("gpu-declined"):
        return []
    held, asked = run.bytes_by_device(), run.messages.get("layers-asked")
    if asked and run.blocks and int(asked.values["layers"]) < run.blocks.value:
        return [*asked.quotes, run.blocks.evidence]
    is_most_in_ram = held.total() > held[RAM] > max(_LARGE_EMBEDDINGS, held.total() / 2)
    if is_most_in_ram and not run.says("has-experts", "experts-on-cpu"):
        return run.buffer_quotes()
    return run.quotes("partly-on-gpu")


def _is_trial(run: Run) -> bool:
    """Whether this is one of the loads without allocation by which llama.cpp finds what fits."""
    return any(b.kind == "model" for b in run.buffers) and not run.bytes_by_device()


def _has_experts_on_cpu(run: Run) -> bool:
    held = run.bytes_by_device()
    is_much_in_ram = held.total() > held[RAM] > _EMBEDDINGS_SHARE * held.total()
    has_experts = run.says("has-experts") or held[RAM] > _LARGEST_EMBEDDINGS
    return run.says("experts-on-cpu") or (has_experts and is_much_in_ram)
