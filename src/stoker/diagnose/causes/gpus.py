"""Why a GPU is not used, or the wrong one is."""

import re
from collections.abc import Iterator, Sequence

from stoker.diagnose.causes.advice import finding
from stoker.diagnose.gpu_kinds import is_card, is_emulated, is_integrated, is_weak
from stoker.diagnose.run import Gpu, Run, evidence_of
from stoker.facts.findings import Evidence, Finding

# Each can bring about those after it.
GPU_FAILURES = (
    *("driver-library-mismatch", "driver-too-old", "gpu-lost", "gpu-unsupported"),
    *("gpu-not-visible", "gpu-backend-missing"),
)
_NO_VULKAN = re.compile(r"vulkan.*(?:no devices|found 0)|incompatibledriver")
_AMD_WORDS = ("amd", "rocm", "hip", "kfd", "radeon", "gfx")


def cards_of(runs: Sequence[Run]) -> list[Gpu]:
    """As their driver lists them, anywhere in the evidence."""
    names = {card.name.value: card.name for run in runs for card in run.cards if card.name}
    return [Gpu(name.value, name.evidence, traits="NVIDIA") for name in names.values()]


def failures(run: Run, cards: Sequence[Gpu]) -> Iterator[Finding]:
    present = [*(gpu.evidence for gpu in (*run.gpus, *cards)), *run.quotes("gpu-present")][:1]
    layers = run.offload()
    is_idle = not (
        run.has_weights_on_gpu() or (run.layers and layers and layers.value.on_gpu)
    ) and not run.says("gpu-declined")
    is_unused = is_idle and (run.is_on_cpu_alone() or not (run.gpus or run.planned_layers))
    found = list(_too_old(run))
    for code in GPU_FAILURES:
        quotes = [quote for quote in run.quotes(f"probe:{code}") if _matters(quote, run)]
        if run.says("launched") and not present:  # Ollama's runner for the CPU always says it.
            quotes = [quote for quote in quotes if "not compiled with" not in quote.text.lower()]
        signs = present or (run.quotes("gpu-wanted")[:1] if code == "gpu-backend-missing" else [])
        if signs and is_unused and run.says(f"hint:{code}"):
            quotes += [*run.quotes(f"hint:{code}"), *signs]
        if quotes and code == "gpu-backend-missing" and has_backend(run) and _no_usable(quotes):
            found.append(finding("gpu-not-visible", [*quotes, *evidence_of(run.backends)]))
        elif quotes:
            found.append(finding(code, quotes))
    yield from found
    if is_idle and not found and not run.says(*GPU_FAILURES):
        yield from _silent_failure(run, present)


def _matters(quote: Evidence, run: Run) -> bool:
    """Ollama looks for every maker's cards, on every machine."""
    text = quote.text.lower()
    if _NO_VULKAN.search(text) and run.says("no-gpu-found"):
        return False
    if not run.gpus or run.is_on_cpu_alone():
        return True
    own = " ".join(f"{gpu.name} {gpu.label} {gpu.traits}" for gpu in run.gpus).lower()
    is_about_amd, has_amd = (any(word in said for word in _AMD_WORDS) for said in (text, own))
    return is_about_amd == has_amd or (not is_about_amd and all(map(is_integrated, run.gpus)))


def has_backend(run: Run) -> bool:
    return bool(run.backends and run.backends.value - {"CPU"})


def _no_usable(quotes: Sequence[Evidence]) -> bool:
    """llama.cpp has one warning for a build with no back end and a back end with no device."""
    return any("no usable GPU" in quote.text for quote in quotes)


def _too_old(run: Run) -> Iterator[Finding]:
    if run.driver_cuda and run.build_cuda and run.driver_cuda.value[0] < run.build_cuda.value[0]:
        yield finding("driver-too-old", evidence_of(run.driver_cuda, run.build_cuda))


def _silent_failure(run: Run, present: Sequence[Evidence]) -> Iterator[Finding]:
    """No line names a failure, but a GPU is there, or was asked for, and is not used."""
    wanted = [*present, *run.quotes("gpu-wanted")][:1]
    plan = run.planned_layers
    may_lack_backend = not (has_backend(run) or run.used_gpus or (plan and not plan.value.on_gpu))
    # Vulkan is absent from the system line, so only a load shows that no back end is in use.
    has_run = run.is_on_cpu_alone() or run.says("ready", "gpu-wanted", "launched")
    if present and run.says("no-gpu-runner"):
        yield finding("gpu-backend-missing", [*run.quotes("no-gpu-runner"), *present])
    elif run.says("probe:start-failed"):
        yield finding("gpu-not-visible", run.quotes("probe:start-failed"))
    elif may_lack_backend and wanted and run.backends and (has_run or not run.gpus):
        yield finding("gpu-backend-missing", [run.backends.evidence, *wanted])
    elif present and run.says("no-gpu-found") and not run.gpus:
        yield finding("gpu-not-visible", [*run.quotes("no-gpu-found"), *present])
    elif run.says("probe:discovery") and run.says("no-gpu-found"):
        quotes = run.quotes("probe:discovery", "no-gpu-found")
        detail = "The search for GPUs crashed or timed out. Ignore this if the machine has none."
        yield finding("gpu-not-visible", quotes, detail, "warning")
    elif may_lack_backend and plan and run.is_on_cpu_alone() and not run.layers:
        weights = (size.evidence for size in run.buffers.values())
        yield finding("gpu-backend-missing", [plan.evidence, *weights])


def wrong_gpu(run: Run, cards: Sequence[Gpu]) -> Iterator[Finding]:
    weak = next(filter(is_weak, _in_use(run)), None)
    better = next((gpu for gpu in (*run.gpus, *cards) if is_card(gpu) and not is_weak(gpu)), None)
    if weak and better:
        detail = f"It uses {weak.name}, and there is {better.name}."
        yield finding("wrong-gpu", [weak.evidence, better.evidence], detail)
    elif weak and all(map(is_emulated, run.gpus or [weak])):
        detail = f"{weak.name} is the CPU, which stands in for a GPU that Vulkan has no driver for."
        yield finding("gpu-not-visible", [weak.evidence], detail)


def _in_use(run: Run) -> list[Gpu]:
    if run.is_on_cpu_alone():
        return []
    by_label = {gpu.label: gpu for gpu in (*run.gpus, *run.used_gpus)}
    if listed := [by_label[label] for label in run.held() if label in by_label]:
        return listed
    return run.used_gpus or (run.gpus if len(run.gpus) == 1 else [])
