"""The facts of one run: one load of a model, with what came before and after it.

A fact is None where the evidence does not give it. Checks of a live machine fill in the same types.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from stoker.doctor.findings import Evidence
from stoker.engine.info import RAM
from stoker.engine.log import device_of

T = TypeVar("T")

MOST_QUOTES = 3
LONG_LOAD_SECONDS = 60
_VECTORS = ("AVX", "AMX", "NEON", "ARM_FMA", "SVE", "VSX", "VXE", "RISCV_V", "RVV", "LSX", "WASM")

_DISCRETE = re.compile(
    r"GeForce|\b[RG]TX\b|Quadro|Tesla|NVIDIA (?!GB10|Tegra)|Instinct|Arc\S* (?:Pro )?[AB]\d\d"
    r"|Radeon\S* (?:RX|Pro|AI|VII)(?! Vega \d\d?\b(?<!56|64))|(?:Radeon|Intel).*uma: 0"
    r"|gfx(?:90[068a]|94\d|101\d|103[0124]|110[012]|120\d)\b|NAVI\d\d|\b(?:discrete|BMG|DG2)\b"
    r"|Graphics \[0x(?:e2|56)\w\w\]|Data Center GPU",
    re.IGNORECASE,
)
_INTEGRATED = re.compile(
    r"Intel.*(?:Graphics|Iris|Xe\b|Arc\S* 1\d0[VT])|Radeon\S* (?:Graphics|\d{3}M|Vega \d\d?\b)"
    r"|gfx(?:902|90c|103[3567]|1103|115[023])\b|uma: 1|iGPU|Ryzen"
    r"|RADV (?:RAVEN|RENOIR|REMBRANDT|RAPHAEL|PHOENIX)",
    re.IGNORECASE,
)
# HSA_OVERRIDE_GFX_VERSION gives these a discrete GPU's target, and Ollama has called them discrete.
_SURELY_INTEGRATED = re.compile(
    r"Intel.*(?:HD Graphics|Iris|Mobile Graphics)|Intel\S* (?:Arc\S* )?Graphics(?: \(\w\wL\b|$)"
    r"|Radeon\S* \d{3}M\b|Radeon\(TM\) Graphics",
    re.IGNORECASE,
)
_NO_TENSOR_CORES = re.compile(r"\bGTX (?:[679]|10)\d0\b|(?:Tesla|Quadro) [KMP]\d")
_TENSOR_CORES = re.compile(r"\bRTX\b|\b[AH]100\b")
_AMD = re.compile(r"AMD|Radeon|Instinct|ROCm|gfx", re.IGNORECASE)
_EMULATED = re.compile(r"llvmpipe|SwiftShader|Microsoft Basic", re.IGNORECASE)
_ENTRY_LEVEL = re.compile(r"\bGT \d{3,4}\b|\bMX ?\d{3}\b|\bNVS \d|\b[KPT][46][02]0\b")
# These have memory and speed to match a discrete GPU.
_LARGE_UNIFIED = re.compile(r"80[456]0S|gfx1151|Apple|GB10|Orin|Tegra", re.IGNORECASE)


@dataclass(slots=True)
class Fact(Generic[T]):
    """A value, with the line that shows it."""

    value: T
    evidence: Evidence


class LayerSplit(NamedTuple):
    on_gpu: int
    total: int


class BufferKey(NamedTuple):
    device: str
    kind: str
    """model, KV, RS, compute or output."""


@dataclass(frozen=True, slots=True)
class ListedGpu:
    """A GPU as an engine lists it. Logs often give only its name, so that must tell its kind."""

    name: str
    evidence: Evidence
    label: str = ""
    """The engine's name for the device, such as CUDA0."""
    traits: str = ""
    """What tells its kind where the name does not, such as `gfx1036` or `uma: 1`."""
    library: str = ""
    """Ollama's library for it, in lower case."""
    id: str = ""
    """Ollama's id for it, which is unique only within a library."""
    free: int = 0
    """Its free bytes when it was listed."""

    @property
    def is_discrete(self) -> bool:
        if _DISCRETE.search(self.name):
            return True
        if _SURELY_INTEGRATED.search(self.name) or "iGPU" in self.traits:
            return False
        return bool(_DISCRETE.search(f"{self.name} {self.traits}"))

    @property
    def is_integrated(self) -> bool:
        text = f"{self.name} {self.traits}"
        is_small = _INTEGRATED.search(text) and not _LARGE_UNIFIED.search(text)
        return self.is_emulated or (bool(is_small) and not self.is_discrete)

    @property
    def is_weak(self) -> bool:
        """Whether it is integrated, or an entry-level GPU that is meant to drive a display."""
        return self.is_integrated or bool(_ENTRY_LEVEL.search(self.name))

    @property
    def is_emulated(self) -> bool:
        return bool(_EMULATED.search(self.name))

    @property
    def is_amd(self) -> bool:
        return bool(_AMD.search(f"{self.name} {self.label} {self.traits}"))

    def is_outclassed_by(self, other: "ListedGpu") -> bool:
        return bool(_NO_TENSOR_CORES.search(self.name) and _TENSOR_CORES.search(other.name))


@dataclass(slots=True)
class GpuReport:
    """A GPU as its driver reports it, in degrees Celsius, watts, megahertz and per cent."""

    name: Fact[str] | None = None
    slowdowns: list[Fact[str]] = field(default_factory=list)
    """The active reasons, in nvidia-smi's words, such as `SW Thermal Slowdown`."""
    readings: dict[str, Fact[float]] = field(default_factory=dict)
    """The readings by name.

    The names are temperature, temperature_limit, temperature_margin, power, power_limit,
    default_power_limit, clock, max_clock, use, state (8 for P8) and slowed_seconds.
    """


@dataclass(slots=True)
class LogMessage:
    """The lines of a run that have one meaning."""

    quotes: list[Evidence] = field(default_factory=list)
    """The first few of the lines."""
    count: int = 0
    values: dict[str, str] = field(default_factory=dict)
    """What the lines name, such as `size` or `architecture`."""


@dataclass(slots=True)
class Run:
    file: str
    version: Fact[str] | None = None
    model: Fact[str] | None = None
    driver: Fact[str] | None = None
    driver_cuda: Fact[tuple[int, int]] | None = None
    """The newest CUDA that the driver runs."""
    build_cuda: Fact[tuple[int, int]] | None = None
    toolkit: Fact[tuple[int, int]] | None = None
    """The CUDA compiler on the machine, which may not be the one that made the build."""
    gpu_reports: list[GpuReport] = field(default_factory=list)
    gpus: list[ListedGpu] = field(default_factory=list)
    used_gpus: list[ListedGpu] = field(default_factory=list)
    backends: Fact[frozenset[str]] | None = None
    """All that the engine has, CPU included."""
    simd: Fact[frozenset[str]] | None = None
    """What the engine uses, in its own words, such as AVX2."""
    threads: Fact[int] | None = None
    cores: Fact[float] | None = None
    """Logical processors, or the container's quota if that is less."""
    load: Fact[int] | None = None
    """The load average of the last minute."""
    context: Fact[int] | None = None
    flash_attention: Fact[str] | None = None
    """on, off or auto."""
    layers: Fact[LayerSplit] | None = None
    """The split that the engine claims. `buffers` shows whether it is so."""
    planned_layers: Fact[LayerSplit] | None = None
    """Ollama's estimate before the load."""
    blocks: Fact[int] | None = None
    """The model's repeating layers."""
    buffers: dict[BufferKey, Fact[int]] = field(default_factory=dict)
    splits: Fact[int] | None = None
    """How often the graph for one token changes device."""
    loaded_at: Fact[float] | None = None
    """When the load was, in seconds on the log's own clock."""
    load_seconds: Fact[float] | None = None
    prompt_rate: Fact[float] | None = None
    generation_rate: Fact[float] | None = None
    request_seconds: Fact[float] | None = None
    messages: dict[str, LogMessage] = field(default_factory=dict)
    """The messages by meaning. A meaning that is a finding's code states that finding."""

    def note(self, meaning: str, evidence: Evidence, **values: str) -> None:
        message = self.messages.get(meaning) or self.messages.setdefault(meaning, LogMessage())
        if len(message.quotes) < MOST_QUOTES and evidence not in message.quotes:
            message.quotes.append(evidence)
        message.count += 1
        message.values = values | message.values

    def quotes(self, *meanings: str) -> list[Evidence]:
        found = (self.messages[meaning] for meaning in meanings if meaning in self.messages)
        return [quote for message in found for quote in message.quotes]

    def says(self, *meanings: str) -> bool:
        return not self.messages.keys().isdisjoint(meanings)

    def forget(self, *meanings: str) -> None:
        for meaning in meanings:
            self.messages.pop(meaning, None)

    def bytes_by_device(self, kind: str = "model") -> Counter[str]:
        sizes = Counter[str]()
        for buffer, size in self.buffers.items():
            if buffer.kind == kind:
                sizes[device_of(buffer.device)] += size.value
        return +sizes

    def buffer_quotes(self, kind: str = "model") -> list[Evidence]:
        return [size.evidence for buffer, size in self.buffers.items() if buffer.kind == kind]

    def has_gpu_backend(self) -> bool:
        return bool(self.backends and self.backends.value - {"CPU"})

    def has_weights_on_gpu(self) -> bool:
        return bool(self.bytes_by_device().keys() - {RAM})

    def is_on_cpu_alone(self) -> bool:
        """Whether the whole model is on the CPU.

        The CPU's weights are often listed first, so a log that ends there does not show it.
        """
        if self.has_weights_on_gpu():
            return False
        layers = self.layers or self.planned_layers
        if layers and layers.value.on_gpu == 0:
            return True
        is_whole = self.says("ready") or self.bytes_by_device("KV").keys() == {RAM}
        return is_whole and bool(self.bytes_by_device())

    def offload(self) -> Fact[LayerSplit] | None:
        """Returns the layers that are on the GPU, whatever the engine claims."""
        layers = self.layers or self.planned_layers
        if layers and self.is_on_cpu_alone():
            return Fact(LayerSplit(0, layers.value.total), layers.evidence)
        return layers

    def leaves_gpu_idle(self) -> bool:
        """Whether no GPU got any of the model, although the user did not decline one.

        Ollama's estimate does not show that a GPU got anything.
        """
        has_layers = self.layers and self.layers.value.on_gpu and not self.is_on_cpu_alone()
        return not (has_layers or self.has_weights_on_gpu() or self.says("gpu-declined"))

    def is_all_on_gpu(self) -> bool:
        layers = self.offload()
        return layers is not None and layers.value.on_gpu >= layers.value.total


def vector_extensions(simd: Iterable[str]) -> list[str]:
    return sorted(name for name in simd if name.startswith(_VECTORS))


def evidence_of(*facts: Fact[Any] | None) -> list[Evidence]:
    return [fact.evidence for fact in facts if fact]
