"""Patterns for the engine's version, back ends and SIMD, and the GPUs that it finds and uses."""

import functools
import re
from dataclasses import replace

from stoker.doctor.patterns.matching import ANY_LINE, LogState, Patterns
from stoker.doctor.patterns.values import SIZE, size_in_bytes, version
from stoker.doctor.run import ListedGpu, vector_extensions
from stoker.engine.probe import parse_features

PATTERNS = Patterns()

_MOST_GPUS = 64
_BACKENDS = ("CPU", "CUDA", "ROCm", "Vulkan", "Metal", "SYCL", "OpenCL", "MUSA", "CANN")
_BACKEND_NAMES = {name.lower(): name for name in _BACKENDS} | {"mtl": "Metal", "hip": "ROCm"}
_ANY_GPU = "(?:CUDA|ROCm|Vulkan|SYCL|MTL|Metal|MUSA|CANN)"
# By the letters that begin the library's name: the least that it has.
_CPU_VARIANTS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("x", "sse"): (),
    ("sandybridge", "ivybridge", "piledriver"): ("AVX",),
    ("haswell", "alderlake", "skylakex", "cannonlake", "cascadelake"): ("AVX", "AVX2"),
    ("icelake", "cooperlake", "sapphirerapids", "zen"): ("AVX", "AVX2"),
    ("armv", "android", "apple"): ("NEON",),
}
_OLLAMA_FEATURE = re.compile(r"\b(\w+)\.\d+\.(\w+)=(\S+)")
_FIELD = re.compile(r'\b(\w+)=(?:"([^"]*)"|(\S*))')
_BEFORE_LIST = re.compile(r"^.*?\bsystem")
_CPU_FEATURES = re.compile(r"\bAVX = [01] \||\bCPU : ")
_LIST_END = re.compile(r"NEON = |cgo\(|compiler=|(?:LLAMAFILE|OPENMP|REPACK) = 1[\s|]*$")


def gpu_works(log: LogState) -> None:
    """Notes that a GPU works, and forgets the errors of the search for one.

    NVIDIA's errors are kept if only integrated graphics were found: they lost the better GPU.
    """
    run = log.run
    is_weak = bool(run.gpus) and all(gpu.is_integrated for gpu in run.gpus)
    for meaning in [meaning for meaning in run.messages if meaning.startswith("probe:")]:
        if not (is_weak and meaning.startswith("probe:nvidia")):
            run.forget(meaning)
    log.note("gpu-works")


def add_backends(log: LogState, *words: str) -> None:
    names = {_BACKEND_NAMES[word.lower()] for word in words if word.lower() in _BACKEND_NAMES}
    known = log.run.backends.value if log.run.backends else frozenset()
    if not names | {"CPU"} <= known:
        log.run.backends = log.fact(known | names | {"CPU"})


def _add(gpus: list[ListedGpu], gpu: ListedGpu) -> None:
    """Adds a GPU, or moves it to the end: a runner that is given one GPU numbers it anew."""
    for known in gpus:
        if (known.name, known.label) == (gpu.name, gpu.label):
            gpus.remove(known)
            gpu = replace(known, evidence=gpu.evidence, traits=gpu.traits or known.traits)
            break
    if len(gpus) < _MOST_GPUS:
        gpus.append(gpu)


PATTERNS.fact(
    "version",
    "llama.cpp b{}".format,
    r"\bbuild\b(?::| =) (\d{1,6}) \(\w+\)",
    r"^version: (?:\S+ \(build )?(\d{1,6})(?: \(\w+\)|, commit)",
    r"\bbuild: [0-9a-f]{7,12} \((\d{1,6})\)",
    r"\bbuild\b(?:_info)?\s*: b(\d{1,6})-",
    r"\bbuild (\d{1,6}) \(\w+\) with",
)
PATTERNS.fact("version", "Ollama {}".format, r"ollama version is ([\w.-]{1,30})")
PATTERNS.fact("toolkit", version, r"Cuda compilation tools, release (\d\d)\.(\d)")


@PATTERNS.on(r"\bAVX = [01] \|.*", r"\bCPU : \w+ = .*", r"\bCPU\.\d\.\w+=.*")
def _features(log: LogState) -> None:
    simd, backends, is_whole = _feature_list(_BEFORE_LIST.sub("", log.text))
    if is_whole or vector_extensions(simd):
        log.run.simd = log.fact(simd | (log.run.simd.value if log.run.simd else frozenset()))
    if is_whole and backends is not None:
        add_backends(log, *backends)


@functools.lru_cache(64)
def _feature_list(line: str) -> tuple[frozenset[str], list[str] | None, bool]:
    """Returns the SIMD, the back ends if the list names them, and whether the list is whole."""
    listed = _OLLAMA_FEATURE.findall(line)
    text = "|".join(f"{name} : {key} = {value}" for name, key, value in listed) or line
    first = _CPU_FEATURES.search(text)
    simd = frozenset(parse_features(text[first.start() if first else 0 :].replace('"', "|"))[1])
    # Before late 2024, every GPU back end showed as BLAS = 1 and nothing more.
    backends = None if "BLAS = 1" in text else re.findall(r"\b(\w+) : ", text)
    return simd, backends, bool(_LIST_END.search(line)) and not line.endswith(">")


@PATTERNS.on(r"loaded CPU backend from .*\w*ggml-cpu-([a-z]+)")
def _cpu_backend(log: LogState, variant: str) -> None:
    """Ollama 0.5.8 to 0.5.12 lists its features before it has loaded the back end that has them."""
    simd = next((simd for names, simd in _CPU_VARIANTS.items() if variant in names), None)
    known = log.run.simd
    if simd is not None and (known is None or (simd and not vector_extensions(known.value))):
        log.run.simd = log.fact(frozenset(simd))


@PATTERNS.on(
    rf"load_backend: loaded ({_ANY_GPU}|HIP|OpenCL) backend",
    r"\bggml_(cuda|vulkan|metal|sycl|opencl)(?:_\w+)?: ",
    r"ggml_cuda_init: (?:found \d+|failed to initialize) (ROCm|MUSA)",
)
def _backend(log: LogState, name: str) -> None:
    is_port_of_cuda = name == "cuda" and re.search("ROCm|MUSA|FORCE_", log.text)
    if not is_port_of_cuda:
        add_backends(log, name)


@PATTERNS.on(r"Dynamic LLM libraries\W+(?:runners=\W+)?([\w.\s]+)\]")
def _runners(log: LogState, runners: str) -> None:
    if not re.search("cuda|rocm|metal|oneapi", runners):
        log.note("no-gpu-runner")


@PATTERNS.on(
    r"\bDevice (?P<index>\d+): (?P<name>[^,]{1,80}), (?P<traits>compute capability|gfx\w+)",
    r"ggml_vulkan: (?P<index>\d+) = (?P<name>[^|]{1,100}?) \| uma: (?P<shared>\d)",
    rf"\b(?P<label>{_ANY_GPU}\d+)\s*: (?P<name>.{{1,100}}?) \(\d+ MiB, \d+ MiB free",
    r"\b(?P<label>Vulkan\d+): (?P<name>[^|]{1,100}?) \| uma: (?P<shared>\d)",
    r"ggml_metal_init: found device: (?P<name>.{1,80})",
)
def _listed_gpu(
    log: LogState, name: str, label: str = "", index: str = "", traits: str = "", shared: str = ""
) -> None:
    gpu = ListedGpu(name, log.quote(), label, f"uma: {shared}" if shared else traits)
    if index:  # Until 2025, ROCm gave a compute capability too.
        backend = "Vulkan" if shared else "ROCm" if gpu.is_amd else "CUDA"
        gpu = replace(gpu, label=backend + index)
    add_backends(log, gpu.label.rstrip("0123456789") or "Metal")
    _found(log, gpu)


@PATTERNS.on(r"\|\s*(\d+)\|\s*\[(?:\w+):gpu:\d+\]\|\s*([^|]{1,80})\|")
def _sycl_gpu(log: LogState, index: str, name: str) -> None:
    _found(log, ListedGpu(name, log.quote(), f"SYCL{index}"))


def _found(log: LogState, gpu: ListedGpu) -> None:
    _add(log.run.gpus, gpu)
    gpu_works(log)


def _ollama_gpu(log: LogState) -> ListedGpu:
    fields = {key: quoted or bare for key, quoted, bare in _FIELD.findall(log.text)}
    name = fields.get("description") or fields.get("name") or fields.get("library", "GPU")
    label = fields.get("name" if "description" in fields else "id", "")
    traits = f"{fields.get('compute', '')} {fields.get('type', '')}"
    library = fields.get("library", "").lower()
    size = re.fullmatch(SIZE, fields.get("available", ""))
    free = size_in_bytes(size[0]) if size else 0
    return ListedGpu(name, log.quote(), label, traits, library, fields.get("id", ""), free)


@PATTERNS.on(r"inference compute\W.*library=(?!cpu)\w")
def _discovered_gpu(log: LogState) -> None:
    _found(log, _ollama_gpu(log))


@PATTERNS.on(r"dropping integrated GPU")
def _drops_gpu(log: LogState) -> None:
    if "description=" in log.text:
        _dropped_gpu(log)
    else:
        log.next_line = {ANY_LINE: _dropped_gpu}


def _dropped_gpu(log: LogState) -> None:
    """On laptops Ollama has taken the discrete GPU for the integrated one."""
    if (gpu := _ollama_gpu(log)).is_discrete:
        log.note("gpu-listed", gpu=gpu.name)
        log.note("gpu-dropped", gpu=gpu.name)


@PATTERNS.on(
    r"\bPlatform:\d+ Device:\d+ - .* with (.{1,100})",
    r"-- Device #\d+: (.{1,100})",
    r"\bGPU id = \d+ \((.{1,100})\)",
    r"\] ROCm device name: (.{1,100})",
    r":gpu\b\S* Intel.* Level-Zero, (.{1,60} Graphics)",
)
def _named_gpu(log: LogState, name: str) -> None:
    """Reads a list of all the machine's GPUs, which the engine may not be able to use."""
    if ListedGpu(name, log.quote()).is_discrete:
        log.note("gpu-listed", gpu=name)


@PATTERNS.on(r"selecting (?:requested )?single GPU for .*description=")
def _selected_gpu(log: LogState) -> None:
    _add(log.run.used_gpus, _ollama_gpu(log))


@PATTERNS.on(
    r"will fit in available VRAM in single GPU.* gpu=(\S+)",
    r"Operation:commit .* GPULayers:\d+\[(.*)",
)
def _selected_ids(log: LogState, ids: str) -> None:
    for chosen in re.findall(r"ID:(\S+)", ids) or [ids]:
        _select(log, [gpu for gpu in log.run.gpus if gpu.id == chosen])


@PATTERNS.on(
    r"msg=offload library=(\w+)",
    r"offload to (\w+)\W+layers",
    r"selecting GPU backend for .*library=(\w+)",
)
def _selected_library(log: LogState, library: str) -> None:
    _select(log, [gpu for gpu in log.run.gpus if gpu.library == library.lower()])


def _select(log: LogState, gpus: list[ListedGpu]) -> None:
    """Notes that a GPU is used, unless the line fits several."""
    if len(gpus) == 1:
        _add(log.run.used_gpus, replace(gpus[0], evidence=log.quote()))


@PATTERNS.on(
    r"using device (?P<label>[a-z]+\d*) \((?P<name>.{1,100}?)\)(?: \([^()]*\))? - \d+ MiB",
    r"using device \d+ \((?P<name>.{1,100})\) as main device",
    r"ggml_opencl: selecting device: '(?P<name>.{1,100})'",
    r"ggml_vulkan: Using (?P<name>[^|]{1,100}?) \|",
    r"picking default device: (?P<name>\w.{1,80})",
    r"ggml_metal_\w+: GPU name: (?P<name>(?:Intel|AMD).{1,80})",
    r"Using Platform: .* Device: (?P<name>.{1,100})",
    r"llama\.cpp: using Vulkan on (?P<name>.{1,100})",
)
def _used_gpu(log: LogState, name: str, label: str = "") -> None:
    traits = next((gpu.traits for gpu in log.run.gpus if label and gpu.label == label), "")
    gpu = ListedGpu(name, log.quote(), label, traits)
    _add(log.run.used_gpus, gpu)
    _found(log, gpu)


PATTERNS.message("required", rf'will fit in available VRAM.* required="(?P<size>{SIZE})"')


@PATTERNS.on(
    rf"layer \d+ assigned to device ({_ANY_GPU}\d+)",
    rf"memory_breakdown_print: \| - ({_ANY_GPU}\d+) .*\+ \(\s*\d+ = [1-9]",
)
def _uses(log: LogState, *labels: str) -> None:
    gpu = next((gpu for gpu in reversed(log.run.gpus) if gpu.label in labels), None)
    if gpu and gpu not in log.run.used_gpus:
        _add(log.run.used_gpus, gpu)


@PATTERNS.on(r"current device: (\d{1,2}), in function")
def _failed_gpu(log: LogState, index: str) -> None:
    _uses(log, f"CUDA{index}", f"ROCm{index}")
