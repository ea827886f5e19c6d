"""Gathers the facts about a model, an engine and the machine, and has the launch planned.

The projector and the draft model that a launch names, found and checked.

The memory and GPUs that a launch may use, as they would be without stoker's own models.

The engine for a model that only Ollama's patched llama.cpp can read.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from stoker import hardware
from stoker.engine import Engines
from stoker.engine.backends import vendor_of
from stoker.engine.info import RAM, Device, Engine
from stoker.engine.kernels import variables_for
from stoker.engine.ollama import is_ollamas
from stoker.engine.probe import TIMEOUT_SECONDS, parse_devices
from stoker.engine.tools import capture
from stoker.errors import EngineError, InputError, NotFoundError, StokerError
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import is_projector, model_facts
from stoker.hardware.types import Gpu, Hardware
from stoker.launch import failures
from stoker.launch.config import ModelConfig
from stoker.launch.corrections import corrected
from stoker.launch.failures import without_known_failures
from stoker.launch.machine import Card, Machine
from stoker.launch.placement import checked_workers
from stoker.launch.plan import LaunchFacts, LaunchPlan
from stoker.launch.planner import plan_launch
from stoker.launch.preset.facts import DraftFile, shape_of
from stoker.launch.preset.gpus import visibility_variables
from stoker.launch.template import with_published_template
from stoker.launch.workers import Workers
from stoker.models.compatibility import patch_needed
from stoker.models.in_place import open_file
from stoker.models.model import Model
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings
from stoker.units import MIB


def find_projector(
    model: Model, config: ModelConfig, settings: Settings
) -> tuple[Model, ModelFacts | None]:
    """MMPROJ is a file, or a stored model that has a projector."""
    if name := config.projector_name:
        try:
            path = _file(name, model) or Store(settings.paths).find(name).projector
        except NotFoundError:
            path = None
        if path is None:
            raise InputError(f"The projector {name} is not there. Correct MMPROJ or remove it.")
        model = replace(model, projector=path)
    if model.projector is None:
        return model, None
    facts = model_facts([model.projector])
    if not is_projector(facts):
        raise InputError(f"{model.projector} is not a projector. Give the model's mmproj file.")
    return model, facts


def find_draft(
    model: Model, config: ModelConfig, settings: Settings
) -> tuple[DraftFile, ModelFacts | None]:
    """A flag's draft must be there. A preset's may be missing, which the planner notes."""
    if path := config.draft_model:
        return DraftFile(), model_facts(open_file(path).weights)
    name = config.draft_name
    if not name:
        return DraftFile(), None
    try:
        file = _file(name, model)
        draft = open_file(file) if file else Store(settings.paths).find(name)
        facts = model_facts(draft.weights)
    except StokerError as error:
        return DraftFile(error=str(error)), None
    is_main = draft.weights[0].samefile(model.weights[0])
    return DraftFile(str(draft.weights[0]), shape_of(facts), is_main_model=is_main), facts


def _file(name: str, model: Model) -> Path | None:
    """As given, or beside the model."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - it leaves an unknown ~user be
    return next(filter(os.path.isfile, (path.absolute(), model.weights[0].parent / path)), None)


# macOS counts what it can compress or swap as taken, and makes this much room when asked.
_MACOS_FREE_SHARE = 2 / 3
# --list-devices does not say which GPUs are part of a processor, and Vulkan gives those the size of
# the RAM that they may borrow, which is often more than a real card has.
_INTEGRATED_NAME = re.compile(
    r"Ryzen|Radeon(\(TM\))? (\d{3}M|80\d0S)|Radeon\(TM\) Graphics"
    r"|RADV (RAPHAEL|RENOIR|REMBRANDT|PHOENIX|STRIX|GFX1103|GFX115)"
    r"|Intel(?!.*(\b[AB]\d{2,3}|DG[12]|BMG|Data Center|\[0x))"
)
_SAME_SIZE_TOLERANCE = 0.05


def fresh_devices(engine: Engine, variables: Mapping[str, str]) -> tuple[Device, ...]:
    """The probe's figures are old, and it did not see a preset's CUDA_VISIBLE_DEVICES."""
    if not engine.devices:
        return ()
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    (listing,) = capture(
        [[*engine.command, "--list-devices"]], TIMEOUT_SECONDS, {**env, **variables}
    )
    return tuple(device for device in parse_devices(listing.output) if device.total_mib)


def cards_of(
    devices: Sequence[Device], gpus: Sequence[Gpu], held: Mapping[str, int]
) -> tuple[Card, ...]:
    cards = []
    for device in devices:
        total, free = device.total_mib * MIB, device.free_mib * MIB
        if (driven := _as_the_driver_sees(device, devices, gpus)) and driven.total_bytes:
            free = min(free, driven.free_bytes)
        shares_ram = _shares_ram(device, gpus)
        free = total if shares_ram else min(free + held.get(device.id, 0), total)
        cards.append(Card(device.id, total, free, shares_ram, _is_spare(device, devices, gpus)))
    return tuple(cards)


def _as_the_driver_sees(
    device: Device, devices: Sequence[Device], gpus: Sequence[Gpu]
) -> Gpu | None:
    """CUDA sorts unlike cards by speed, and leaves like ones in the driver's order."""
    listed = [other for other in devices if other.name == device.name]
    driven = [gpu for gpu in gpus if gpu.vendor == "nvidia" and gpu.name == device.name]
    return driven[listed.index(device)] if len(listed) == len(driven) else None


def _is_spare(device: Device, devices: Sequence[Device], gpus: Sequence[Gpu]) -> bool:
    """A build with two back ends lists a card under both, and Vulkan's comes second."""
    is_integrated = _is_integrated(device, gpus)
    peers = [other for other in devices if _is_integrated(other, gpus) == is_integrated]
    if is_integrated and len(peers) < len(devices):
        return True
    native = {vendor_of(peer) for peer in peers if not peer.id.startswith("Vulkan")}
    return device.id.startswith("Vulkan") and vendor_of(device) in native - {None}


def _is_integrated(device: Device, gpus: Sequence[Gpu]) -> bool:
    kin = _kin(device, gpus)
    sizes = [gpu.total_bytes / MIB for gpu in kin if not _has_no_memory(gpu)]
    if _INTEGRATED_NAME.search(device.name) or (kin and not sizes):
        return True
    # ROCm may call both kinds "AMD Radeon Graphics".
    is_a_cards = any(math.isclose(n, device.total_mib, rel_tol=_SAME_SIZE_TOLERANCE) for n in sizes)
    return len(sizes) < len(kin) and all(sizes) and not is_a_cards


def _shares_ram(device: Device, gpus: Sequence[Gpu]) -> bool:
    """Not so an integrated GPU for which the firmware has set much of the memory aside."""
    return _is_integrated(device, gpus) and any(map(_has_no_memory, _kin(device, gpus)))


def _kin(device: Device, gpus: Sequence[Gpu]) -> list[Gpu]:
    vendor = "apple" if device.id.startswith(("MTL", "Metal")) else vendor_of(device)
    return [gpu for gpu in gpus if gpu.vendor == vendor]


def _has_no_memory(gpu: Gpu) -> bool:
    """NVML reports none for a chip that has only the system's."""
    is_nvidias = bool(gpu.compute_capability) and not gpu.total_bytes
    return gpu.integrated or gpu.vendor == "apple" or is_nvidias


def free_ram(hardware: Hardware, held: int) -> int:
    free = hardware.ram_free_bytes + held
    if hardware.system == "macos":
        free = max(free, int(hardware.ram_total_bytes * _MACOS_FREE_SHARE))
    return min(free, hardware.ram_total_bytes)


# Its engine aborts when given a file of any other architecture as the projector.
_WITH_INNER_PROJECTOR = {
    *("gemma3", "gemma4", "qwen35", "qwen35moe", "qwen25vl", "qwen3vl", "qwen3vlmoe", "mistral3"),
    *("deepseekocr", "glmocr", "llama4", "nemotron_h_omni"),
}


def engine_for(model: Model, engine: Engine, settings: Settings) -> tuple[Engine, list[Note]]:
    """`engine`, unless it cannot read the model."""
    reason = patch_needed(model)
    if reason is None or is_ollamas(Path(engine.command[-1])):
        return engine, []
    patched = Engines(settings).ollamas()
    if patched is None:
        raise EngineError(
            f"{reason} Or install Ollama 0.30 or later, whose engine stoker then uses for it."
        )
    return patched, [Note("ollama-engine", f"It runs on {patched.command[-1]}. {reason}")]


def with_inner_projector(model: Model, header: ModelFacts) -> Model:
    """Ollama's engine finds the vision tensors in a model's file when given it as the projector."""
    if model.projector or header.architecture not in _WITH_INNER_PROJECTOR:
        return model
    has_them = any(name.startswith("v.") for name in header.tensors)
    return replace(model, projector=model.weights[0]) if has_them else model


_NOTHING: Mapping[str, int] = MappingProxyType({})
GPU_LOST = Note(
    "cpu-fallback",
    "The engine no longer finds its GPU, so the model runs on the CPU. Check the driver, and "
    "CUDA_VISIBLE_DEVICES.",
    "warning",
)


def plan_model(
    model: Model,
    config: ModelConfig,
    engine: Engine,
    settings: Settings,
    *,
    held: Mapping[str, int] = _NOTHING,
    vram: Sequence[int] | None = None,
    ram: int | None = None,
    shrink: bool = False,
    workers: Workers | None = None,
) -> LaunchPlan:
    """Plans a resolved config. Loads nothing, and raises DoesNotFitError for what does not fit.

    `held` is what stoker's loaded models could give back on each device. `vram` and `ram` are the
    bytes of another machine. `shrink` is for the retry after running out of memory.
    """
    header = model_facts(model.weights)
    engine, notes = engine_for(model, engine, settings)
    if cause := failures.kernel_failure(settings.paths, model, engine):
        engine = failures.as_stock(engine)
        notes.append(failures.stock_kernels_note(cause))
    model, projector = find_projector(model, config, settings)
    model = with_inner_projector(model, header)
    draft_file, draft = find_draft(model, config, settings)
    machine = _survey(engine, config, settings, held, vram, ram)
    if engine.devices and not machine.cards and vram is None:
        notes.append(GPU_LOST)
    if addresses := checked_workers(config, engine):
        remote = (workers or Workers()).cards(engine, addresses)
        machine = replace(machine, cards=(*remote, *machine.cards))
    facts = LaunchFacts(model, header, engine, machine, projector, draft, draft_file)
    plan = corrected(plan_launch(config, facts, shrink=shrink), model)
    plan = with_published_template(plan, model, settings.paths)
    plan = without_known_failures(settings.paths, model, plan)
    return replace(plan, env={**plan.env, **variables_for(engine.kernels)}).noting(*notes)


def _survey(
    engine: Engine,
    config: ModelConfig,
    settings: Settings,
    held: Mapping[str, int],
    vram: Sequence[int] | None,
    ram: int | None,
) -> Machine:
    found = hardware.detect()
    if vram is None:
        variables = visibility_variables(config)
        devices = fresh_devices(engine, variables)
        driven_mib = hardware.nvidia_vram_mib(found.gpus, {**os.environ, **variables})
        cards = cards_of(devices, found.gpus, held)
    else:
        sizes = [size // MIB for size in vram if size >= MIB]
        devices = tuple(Device(f"CUDA{n}", "a GPU", size, size) for n, size in enumerate(sizes))
        cards, driven_mib = cards_of(devices, (), {}), 0
    overhead = settings.gpu_overhead
    cards = tuple(replace(card, free=max(card.free - overhead, 0)) for card in cards)
    machine = Machine(found.cpu.cores, ram or 0, ram or 0, cards)
    if ram is None:
        free = free_ram(found, held.get(RAM, 0))
        machine = Machine(found.cpu.cores, found.ram_total_bytes, free, cards, settings.max_memory)
    inherited = {k: v for k, v in os.environ.items() if k.startswith(("GGML_", "CUDA_"))}
    nvidia_mib = driven_mib if devices else 0
    return replace(machine, devices=devices, nvidia_mib=nvidia_mib, variables=inherited)
