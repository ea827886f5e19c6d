"""What is known of one run: one load of a model, with what came before and after it.

A fact is None where the evidence does not give it. Checks of a live machine fill in the same types.

Numbers as logs write them.

Telling integrated graphics from a card, by name.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from stoker.doctor.findings import Evidence
from stoker.engine.info import RAM
from stoker.engine.log import device_of

T = TypeVar("T")

MOST_QUOTES = 3
LONG_LOAD = 60
"""Seconds."""
_VECTORS = ("AVX", "AMX", "NEON", "ARM_FMA", "SVE", "VSX", "VXE", "RISCV_V", "RVV", "LSX", "WASM")


@dataclass(slots=True)
class Seen(Generic[T]):
    value: T
    evidence: Evidence


class Layers(NamedTuple):
    on_gpu: int
    total: int


class Buffer(NamedTuple):
    device: str
    kind: str
    """model, KV, RS, compute or output."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """A GPU as an engine lists it."""

    name: str
    evidence: Evidence
    label: str = ""
    """Such as CUDA0."""
    traits: str = ""
    """What tells its kind where the name does not, such as `gfx1036` or `uma: 1`."""
    library: str = ""
    """Ollama's, in lower case."""
    id: str = ""
    """Ollama's, which is unique only within a library."""
    free: int = 0
    """Bytes, when it was listed."""


@dataclass(slots=True)
class Card:
    """A GPU as its driver reports it. Degrees Celsius, watts, megahertz and per cent."""

    name: Seen[str] | None = None
    slowdowns: list[Seen[str]] = field(default_factory=list)
    """The active reasons, in nvidia-smi's words, such as `SW Thermal Slowdown`."""
    readings: dict[str, Seen[float]] = field(default_factory=dict)
    """By name: temperature, temperature_limit, temperature_margin, power, power_limit,
    default_power_limit, clock, max_clock, use, state (8 for P8) and slowed_seconds."""


@dataclass(slots=True)
class Message:
    """The lines that say one thing."""

    quotes: list[Evidence] = field(default_factory=list)
    """The first few."""
    count: int = 0
    values: dict[str, str] = field(default_factory=dict)
    """What the lines name, such as `size` or `architecture`."""


@dataclass(slots=True)
class Run:
    file: str
    version: Seen[str] | None = None
    model: Seen[str] | None = None
    driver: Seen[str] | None = None
    driver_cuda: Seen[tuple[int, int]] | None = None
    """The newest CUDA that the driver runs."""
    build_cuda: Seen[tuple[int, int]] | None = None
    toolkit: Seen[tuple[int, int]] | None = None
    """The CUDA compiler on the machine, which may not be the one that made the build."""
    cards: list[Card] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    used_gpus: list[Gpu] = field(default_factory=list)
    backends: Seen[frozenset[str]] | None = None
    """All that the engine has, CPU included."""
    simd: Seen[frozenset[str]] | None = None
    """What the engine uses, in its own words, such as AVX2."""
    threads: Seen[int] | None = None
    cores: Seen[float] | None = None
    """Logical processors, or the container's quota if that is less."""
    load: Seen[int] | None = None
    """The load average of the last minute."""
    context: Seen[int] | None = None
    flash_attention: Seen[str] | None = None
    """on, off or auto."""
    layers: Seen[Layers] | None = None
    """As the engine claims; `buffers` shows whether it is so."""
    planned_layers: Seen[Layers] | None = None
    """Ollama's estimate before the load."""
    blocks: Seen[int] | None = None
    """The model's repeating layers."""
    buffers: dict[Buffer, Seen[int]] = field(default_factory=dict)
    splits: Seen[int] | None = None
    """Of the graph for one token."""
    loaded_at: Seen[float] | None = None
    """In seconds, on the log's own clock."""
    load_seconds: Seen[float] | None = None
    prompt_rate: Seen[float] | None = None
    generation_rate: Seen[float] | None = None
    request_seconds: Seen[float] | None = None
    messages: dict[str, Message] = field(default_factory=dict)
    """By meaning. A finding's code as the meaning states that finding outright."""

    def note(self, meaning: str, evidence: Evidence, **values: str) -> None:
        message = self.messages.get(meaning) or self.messages.setdefault(meaning, Message())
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

    def held(self, kind: str = "model") -> Counter[str]:
        """Bytes by device."""
        sizes = Counter[str]()
        for buffer, size in self.buffers.items():
            if buffer.kind == kind:
                sizes[device_of(buffer.device)] += size.value
        return +sizes

    def has_weights_on_gpu(self) -> bool:
        return bool(self.held().keys() - {RAM})

    def is_on_cpu_alone(self) -> bool:
        """The CPU's weights are often listed first, so a log that ends there does not show it."""
        if self.has_weights_on_gpu():
            return False
        layers = self.layers or self.planned_layers
        if layers and layers.value.on_gpu == 0:
            return True
        return bool(self.held()) and (self.says("ready") or self.held("KV").keys() == {RAM})

    def offload(self) -> Seen[Layers] | None:
        """The layers on the GPU, whatever the engine claims."""
        layers = self.layers or self.planned_layers
        if layers and self.is_on_cpu_alone():
            return Seen(Layers(0, layers.value.total), layers.evidence)
        return layers

    def leaves_gpu_idle(self) -> bool:
        """And not by choice. Ollama's estimate does not show that a GPU got anything."""
        has_layers = self.layers and self.layers.value.on_gpu and not self.is_on_cpu_alone()
        return not (has_layers or self.has_weights_on_gpu() or self.says("gpu-declined"))

    def is_all_on_gpu(self) -> bool:
        layers = self.offload()
        return layers is not None and layers.value.on_gpu >= layers.value.total


def vectors_of(simd: Iterable[str]) -> list[str]:
    return sorted(name for name in simd if name.startswith(_VECTORS))


def evidence_of(*facts: Seen[Any] | None) -> list[Evidence]:
    return [fact.evidence for fact in facts if fact]


NUMBER = r"\d{1,15}(?:\.\d+)?"
DURATION = rf"(?:{NUMBER}(?:h|ms|m|s|[µμun]s)){{1,3}}"
SIZE = rf"{NUMBER}\s*[KMGT]?i?B"

_PART = re.compile(rf"({NUMBER})\s*(\D+)")
_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_JOURNAL_STAMP = re.compile(r"([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d)")
_UPTIME = re.compile(r"(?<![\d.])(\d{1,6})\.(\d\d\.\d{3})\.\d{3} [DIWET] ")
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_STAMP = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)(?:T| - | )(\d\d):(\d\d):(\d\d)")


def seconds(duration: str) -> float:
    """From Go's form, such as 1m30.5s."""
    return sum(float(n) * _SECONDS.get(unit, 0.0) for n, unit in _PART.findall(duration))


def size_in_bytes(size: str) -> int:
    number, unit = _PART.findall(size)[0]
    return round(float(number) * (1 << 10 * "BKMGT".index(unit[0].upper())))


def moment(line: str) -> float | None:
    """Seconds on the clock of the line's outermost time stamp. Only differences have a meaning."""
    try:
        if (stamp := _JOURNAL_STAMP.match(line)) and stamp[1] in _MONTHS:
            month = _MONTHS.index(stamp[1]) // 3 + 1
            time = datetime.fromisoformat(f"2024-{month:02}-{stamp[2]:0>2}T{stamp[3]}")
        elif stamp := _STAMP.search(line):
            time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*stamp.groups()))
        else:
            return 60 * int(up[1]) + float(up[2]) if (up := _UPTIME.search(line)) else None
    except ValueError:
        return None
    return (time - datetime.min).total_seconds()


_CARD = re.compile(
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
# HSA_OVERRIDE_GFX_VERSION gives these a card's target, and Ollama has called them discrete.
_SURELY_INTEGRATED = re.compile(
    r"Intel.*(?:HD Graphics|Iris|Mobile Graphics)|Intel\S* (?:Arc\S* )?Graphics(?: \(\w\wL\b|$)"
    r"|Radeon\S* \d{3}M\b|Radeon\(TM\) Graphics",
    re.IGNORECASE,
)
_OLD_CARD = re.compile(r"\bGTX (?:[679]|10)\d0\b|(?:Tesla|Quadro) [KMP]\d")
_NEW_CARD = re.compile(r"\bRTX\b|\b[AH]100\b")
_AMD = re.compile(r"AMD|Radeon|Instinct|ROCm|gfx", re.IGNORECASE)
_EMULATED = re.compile(r"llvmpipe|SwiftShader|Microsoft Basic", re.IGNORECASE)
_DISPLAY_CARD = re.compile(r"\bGT \d{3,4}\b|\bMX ?\d{3}\b|\bNVS \d|\b[KPT][46][02]0\b")
# These have memory and speed to match a card.
_LARGE_UNIFIED = re.compile(r"80[456]0S|gfx1151|Apple|GB10|Orin|Tegra", re.IGNORECASE)


def is_card(gpu: Gpu) -> bool:
    if _CARD.search(gpu.name):
        return True
    if _SURELY_INTEGRATED.search(gpu.name) or "iGPU" in gpu.traits:
        return False
    return bool(_CARD.search(f"{gpu.name} {gpu.traits}"))


def is_outclassed(gpu: Gpu, other: Gpu) -> bool:
    """Of two cards, only the second has tensor cores."""
    return bool(_OLD_CARD.search(gpu.name) and _NEW_CARD.search(other.name))


def is_amd(gpu: Gpu) -> bool:
    return bool(_AMD.search(f"{gpu.name} {gpu.label} {gpu.traits}"))


def is_emulated(gpu: Gpu) -> bool:
    return bool(_EMULATED.search(gpu.name))


def is_weak(gpu: Gpu) -> bool:
    return is_integrated(gpu) or bool(_DISPLAY_CARD.search(gpu.name))


def is_integrated(gpu: Gpu) -> bool:
    if is_emulated(gpu):
        return True
    text = f"{gpu.name} {gpu.traits}"
    return bool(_INTEGRATED.search(text)) and not is_card(gpu) and not _LARGE_UNIFIED.search(text)
