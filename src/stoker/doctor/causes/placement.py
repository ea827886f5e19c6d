"""Rules about where a model runs: its layers, its graph, and the CPU's share of the work."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.doctor.causes.advice import ON_CPU, finding, symptom
from stoker.doctor.causes.gpus import has_backend
from stoker.doctor.findings import Evidence, Finding, Severity
from stoker.doctor.patterns.log import size_in_bytes
from stoker.doctor.run import Fact, Run, evidence_of, vector_extensions
from stoker.engine.info import RAM
from stoker.units import GIB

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
        yield finding("partial-offload", [layers.evidence, *_buffers(run, "model")], detail)
    elif _has_experts_on_cpu(run):
        yield _experts_on_cpu(run)


def beyond_ram(run: Run) -> Iterator[Finding]:
    """Warns of weights that exceed RAM. A mapped buffer may also span what the GPU holds."""
    held, memory = run.bytes_by_device(), run.messages.get("system-memory")
    on_gpu = held.total() - held[RAM]
    if memory and held[RAM] - on_gpu > size_in_bytes(memory.values["size"]):
        detail = f"The CPU's weights exceed the machine's {memory.values['size']}."
        yield finding("out-of-ram", [memory.quotes[0], *_buffers(run, "model")], detail, "warning")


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
    """Finds an engine without SIMD, which does not matter if a GPU has the whole model."""
    quotes = [*evidence_of(run.simd), *(() if run.says("arm") else run.quotes("no-avx"))]
    if not quotes or (run.simd and vector_extensions(run.simd.value)):
        return
    has_gpu = run.has_weights_on_gpu() or has_backend(run)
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
        quotes = evidence_of(run.layers or run.planned_layers) or _buffers(run, "model")
        return symptom("cpu-fallback", f"The model runs on the CPU{aside}.", quotes)
    if quotes := run.quotes("cpu-fallback", "no-room", "no-gpu-found"):
        return symptom("cpu-fallback", "No GPU is used.", quotes)
    if run.generation_rate and not run.says("gpu-works"):
        summary = f"Its {run.generation_rate.value:g} tokens a second are the CPU's."
        return symptom("cpu-fallback", summary, [run.generation_rate.evidence])
    return None


def _experts_on_cpu(run: Run) -> Finding:
    found = finding(
        "partial-offload",
        [*evidence_of(run.offload()), *run.quotes("experts-on-cpu"), *_buffers(run, "model")],
        "The CPU has the experts, which is the best split for a model that does not fit.",
        "warning",
    )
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
    if not has_gpu and (run.says("no-gpu-found") or (run.backends and not has_backend(run))):
        return []  # Some versions of Ollama say it of a machine with no GPU.
    if run.says("no-room"):
        return [*run.quotes("no-room"), *evidence_of(layers)]
    # Left to itself, Ollama gives a GPU all the layers that fit.
    is_by_choice = run.layers and run.layers.value.on_gpu == 0 and run.says("layers-left-open")
    return evidence_of(layers) if is_by_choice and run.gpus and has_backend(run) else []


def _signs_of_split(run: Run) -> list[Evidence]:
    if RAM in run.bytes_by_device("KV") and len(run.bytes_by_device("KV")) > 1:
        return _buffers(run, "KV")
    if run.says("layer-on-cpu") and run.says("layer-on-gpu"):
        return [run.quotes("layer-on-cpu")[0], run.quotes("layer-on-gpu")[0]]
    if run.is_on_cpu_alone() or run.says("gpu-declined"):
        return []
    held, asked = run.bytes_by_device(), run.messages.get("layers-asked")
    if asked and run.blocks and int(asked.values["layers"]) < run.blocks.value:
        return [*asked.quotes, run.blocks.evidence]
    is_most_in_ram = held.total() > held[RAM] > max(_LARGE_EMBEDDINGS, held.total() / 2)
    if is_most_in_ram and not run.says("has-experts", "experts-on-cpu"):
        return _buffers(run, "model")
    return run.quotes("partly-on-gpu")


def _is_trial(run: Run) -> bool:
    """Whether this is one of the loads without allocation by which llama.cpp finds what fits."""
    return any(b.kind == "model" for b in run.buffers) and not run.bytes_by_device()


def _buffers(run: Run, kind: str) -> list[Evidence]:
    return [size.evidence for buffer, size in run.buffers.items() if buffer.kind == kind]


def _has_experts_on_cpu(run: Run) -> bool:
    held = run.bytes_by_device()
    is_much_in_ram = held.total() > held[RAM] > _EMBEDDINGS_SHARE * held.total()
    has_experts = run.says("has-experts") or held[RAM] > _LARGEST_EMBEDDINGS
    return run.says("experts-on-cpu") or (has_experts and is_much_in_ram)
