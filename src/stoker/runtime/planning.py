"""Gathers the facts about a model, an engine and the machine, and has the launch planned."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from stoker import hardware
from stoker.engine.kernels import variables_for
from stoker.facts.engine import Device, Engine
from stoker.facts.launch import LaunchFacts, LaunchPlan, Wishes
from stoker.facts.machine import Machine
from stoker.facts.memory import RAM
from stoker.facts.model import Model, ModelFacts
from stoker.facts.preset import Draft, PlannerFacts
from stoker.facts.reports import Note
from stoker.facts.units import MIB
from stoker.gguf import model_facts
from stoker.plan.launch import named_workers, plan_launch
from stoker.plan.ollama import with_ollama_wishes
from stoker.plan.preset import shape_of
from stoker.runtime import failed_kernels
from stoker.runtime.companions import find_draft, find_projector
from stoker.runtime.corrections import corrected
from stoker.runtime.failed_drafts import without_known_failures
from stoker.runtime.machine import cards_of, free_ram, fresh_devices
from stoker.runtime.patched import engine_for, with_inner_projector
from stoker.runtime.published import with_published_template
from stoker.runtime.workers import Workers
from stoker.settings import Settings

# A source build counts its own commits, so only a release's number says how old it is.
_FIRST_TRUSTED_BUILD = 5000
_NOTHING: Mapping[str, int] = MappingProxyType({})
GPU_LOST = Note(
    "cpu-fallback",
    "The engine no longer finds its GPU, so the model runs on the CPU. Check the driver, and "
    "CUDA_VISIBLE_DEVICES.",
    "warning",
)


def plan_model(
    model: Model,
    wishes: Wishes,
    engine: Engine,
    settings: Settings,
    *,
    held: Mapping[str, int] = _NOTHING,
    vram: Sequence[int] | None = None,
    ram: int | None = None,
    shrink: bool = False,
    workers: Workers | None = None,
) -> LaunchPlan:
    """Loads nothing, and raises DoesNotFitError for what this machine cannot hold.

    `held` is what stoker's loaded models could give back on each device. `vram` and `ram` are the
    bytes of another machine. `shrink` is for the retry after running out of memory.
    """
    switches = {"LOAD_GUARD": settings.load_guard, "SPEC": settings.speculates}
    off = {key: "off" for key, is_on in switches.items() if not is_on}
    wishes = replace(wishes, preset={**off, **model.settings, **wishes.preset})
    header = model_facts(model.weights)
    engine, notes = engine_for(model, engine, settings)
    if cause := failed_kernels.recall(settings.paths, model, engine):
        engine = failed_kernels.as_stock(engine)
        notes.append(failed_kernels.warning(cause))
    wishes = with_ollama_wishes(wishes, model, settings.habits, bool(engine.devices or vram))
    model, projector = find_projector(model, wishes, settings)
    model = with_inner_projector(model, header)
    draft, draft_header = find_draft(model, wishes, settings)
    machine, planner = _survey(engine, wishes, settings, held, vram, ram)
    planner = _with_model(planner, model, header, projector, draft)
    facts = LaunchFacts(model, header, engine, machine, planner, projector, draft_header)
    if addresses := named_workers(wishes, facts):
        cards = (*(workers or Workers()).cards(engine, addresses), *machine.cards)
        facts = replace(facts, machine=replace(machine, cards=cards))
    launch = corrected(plan_launch(wishes, facts, shrink=shrink), model)
    launch = with_published_template(launch, model, settings.paths)
    launch = without_known_failures(settings.paths, model, launch)
    if engine.devices and not machine.cards and vram is None:
        notes.append(GPU_LOST)
    env = {**launch.plan.env, **variables_for(engine.kernels)}
    return replace(launch, plan=replace(launch.plan, env=env, notes=(*launch.plan.notes, *notes)))


def _survey(
    engine: Engine,
    wishes: Wishes,
    settings: Settings,
    held: Mapping[str, int],
    vram: Sequence[int] | None,
    ram: int | None,
) -> tuple[Machine, PlannerFacts]:
    found = hardware.detect()
    if vram is None:
        visible = wishes.preset.get("CUDA_VISIBLE_DEVICES", "").strip()
        chosen = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        variables = chosen if visible else {}
        devices = fresh_devices(engine, variables)
        driven_mib = hardware.nvidia_vram_mib(found.gpus, {**os.environ, **variables})
        cards = cards_of(devices, found.gpus, held)
    else:
        sizes = [size // MIB for size in vram if size >= MIB]
        devices = tuple(Device(f"CUDA{n}", "a GPU", size, size) for n, size in enumerate(sizes))
        cards, driven_mib = cards_of(devices, (), {}), 0
    overhead = settings.habits.gpu_overhead
    cards = tuple(replace(card, free=max(card.free - overhead, 0)) for card in cards)
    machine = Machine(found.cpu.cores, ram or 0, ram or 0, cards)
    if ram is None:
        free = free_ram(found, held.get(RAM, 0))
        machine = Machine(found.cpu.cores, found.ram_total_bytes, free, cards, settings.max_memory)
    nvidia = [device for device in devices if device.id.startswith("CUDA")]
    is_release = engine.kind != "built" and engine.build >= _FIRST_TRUSTED_BUILD
    return machine, PlannerFacts(
        model="",
        help=engine.help,
        engine_build=engine.build if is_release else 0,
        variables={k: v for k, v in os.environ.items() if k.startswith(("GGML_", "CUDA_"))},
        ram_mib=machine.ram_total // MIB,
        ram_free_mib=machine.ram_free // MIB,
        has_unified_memory=bool(cards) and all(card.shares_ram for card in cards),
        gpus=len(nvidia),
        # Under Vulkan only the driver says which devices are NVIDIA's.
        vram_mib=sum(device.total_mib for device in nvidia) or (driven_mib if devices else 0),
        devices=devices,
    )


def _with_model(
    facts: PlannerFacts,
    model: Model,
    header: ModelFacts,
    projector: ModelFacts | None,
    draft: Draft,
) -> PlannerFacts:
    return replace(
        facts,
        model=str(model.weights[0]),
        shape=shape_of(header),
        model_bytes=sum(header.tensors.values()),
        projector=str(model.projector or ""),
        projector_bytes=sum(projector.tensors.values()) if projector else 0,
        draft=draft,
    )
