"""Gathers the facts about a model, an engine and the machine, and has the launch planned."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from stoker import hardware
from stoker.engine.kernels import variables_for
from stoker.facts.engine import Device, Engine
from stoker.facts.machine import Machine
from stoker.facts.memory import RAM
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.facts.units import MIB
from stoker.gguf import model_facts
from stoker.launch.config import ModelConfig
from stoker.launch.placement import checked_workers
from stoker.launch.plan import LaunchFacts, LaunchPlan
from stoker.launch.planner import plan_launch
from stoker.launch.preset.gpus import visibility_variables
from stoker.runtime import failed_kernels
from stoker.runtime.companions import find_draft, find_projector
from stoker.runtime.corrections import corrected
from stoker.runtime.failed_drafts import without_known_failures
from stoker.runtime.machine import cards_of, free_ram, fresh_devices
from stoker.runtime.patched import engine_for, with_inner_projector
from stoker.runtime.published import with_published_template
from stoker.runtime.workers import Workers
from stoker.settings import Settings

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
    if cause := failed_kernels.recall(settings.paths, model, engine):
        engine = failed_kernels.as_stock(engine)
        notes.append(failed_kernels.warning(cause))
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
