"""Runs Loki's rules, which decide the keys of a preset that can be honoured, and how.

They never fail: a key that cannot be honoured is left out, with a note.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from stoker.launch.config import Choice, ModelConfig, Source, by_precedence, unread_choice
from stoker.launch.plan import LaunchFacts
from stoker.launch.preset import caches, gpus, speculation
from stoker.launch.preset.inputs import (
    Decisions,
    EngineVariable,
    Inputs,
    PresetFacts,
    is_key,
    warning,
)
from stoker.notes import Note
from stoker.units import MIB, format_bytes

_C = ModelConfig
Rule = Callable[[Inputs], Decisions]
LOAD_REFUSED = "load-guard-refused"
"""The code of the one note that forbids the launch."""

_AFFINITY = ("-C", "--cpu-mask", "-Cr", "--cpu-range", "--cpu-strict")
# Without -tb, the engine overwrites these with the settings for decoding.
_BATCH_TUNING = (
    *("-Cb", "--cpu-mask-batch", "-Crb", "--cpu-range-batch"),
    *("--cpu-strict-batch", "--prio-batch", "--poll-batch"),
)
_PINNING_MODES = ("mlock", "mmap+mlock", "none", "dio")
_REFUSED_SHARE = 0.9
_WARNED_SHARE = 0.8
# A source build counts its own commits, so only a release's number says how old it is.
_FIRST_TRUSTED_BUILD = 5000
_CHOSEN_BY_THE_PLANNER = (_C.context, _C.batch, _C.micro_batch, _C.slots, _C.gpu_layers)
_ABOUT_GPUS = (_C.gpu_layers, _C.split_mode, _C.main_gpu, _C.devices)
_WRITTEN_FOR_ANY_MACHINE = (Source.OLLAMA_VARIABLE, Source.MODEL, Source.REQUEST)
# A key that needs room is judged at a small context; the memory model bounds the rest.
_STAND_IN_CONTEXT = 4096


@dataclass(frozen=True)
class Outcome:
    choices: tuple[Choice[Any], ...]
    """In the order of Loki's command line, where the user's own flags follow them."""
    env: dict[str, str]
    """Only what is added to the inherited environment."""
    notes: tuple[Note, ...]


def inputs_for(config: ModelConfig, facts: PresetFacts, default_context: int = 32768) -> Inputs:
    """Settles the two keys on which other rules depend."""
    inputs = Inputs(config, facts, default_context)
    return replace(
        inputs,
        is_tensor_mode=config.tensor_mode and not gpus.tensor_mode_obstacle(inputs),
        has_side_slot=config.side_slot and not caches.side_slot_obstacle(inputs),
    )


def run(rules: Iterable[Rule], inputs: Inputs) -> Outcome:
    decisions = [decision for rule in rules for decision in rule(inputs)]
    return Outcome(
        tuple(d for d in decisions if isinstance(d, Choice)),
        dict(d for d in decisions if isinstance(d, EngineVariable)),
        tuple(d for d in decisions if isinstance(d, Note)),
    )


def launch_inputs(config: ModelConfig, facts: LaunchFacts) -> Inputs:
    """Returns what the rules read of a launch."""
    machine, engine = facts.machine, facts.engine
    if not machine.gpus:  # Then an option about GPUs must not cause a reload.
        config = config.only(
            lambda c: not (c.setting in _ABOUT_GPUS and c.source in _WRITTEN_FOR_ANY_MACHINE)
        )
    own = [card for card in machine.gpus if not card.is_remote]
    nvidia = [device for device in machine.devices if device.id.startswith("CUDA")]
    is_release = engine.kind != "built" and engine.build >= _FIRST_TRUSTED_BUILD
    preset_facts = PresetFacts(
        str(facts.model.weights[0]),
        facts.header,
        sum(facts.header.tensors.values()),
        projector=str(facts.model.projector or ""),
        projector_bytes=sum(facts.projector.tensors.values()) if facts.projector else 0,
        draft=facts.draft,
        help=engine.help,
        engine_build=engine.build if is_release else 0,
        variables=machine.variables,
        ram_mib=machine.ram_total // MIB,
        ram_free_mib=machine.ram_free // MIB,
        has_unified_memory=bool(own) and all(card.shares_ram for card in own),
        gpus=len(nvidia),
        vram_mib=sum(device.total_mib for device in nvidia) or machine.nvidia_mib,
        devices=machine.devices,
        drafts_beside_projector=True,
    )
    tokens = config.context or config.request_context or _STAND_IN_CONTEXT
    return inputs_for(config, preset_facts, tokens)


def apply(inputs: Inputs) -> tuple[ModelConfig, Outcome]:
    """Returns the config with what the rules made of the keys in place of the keys.

    The planner runs `larger_cache_ram` itself, once it has chosen the context.
    """
    ruled = run((rule for rule in RULES if rule is not caches.larger_cache_ram), inputs)
    is_context_open = not inputs.keys.has(_C.context)
    honoured = (
        choice
        for choice in ruled.choices
        if not (choice.source is Source.DEFAULT and choice.setting in _CHOSEN_BY_THE_PLANNER)
        and not (choice.setting is _C.context and is_context_open)
    )
    others = (choice for choice in inputs.config.choices if not _is_for_the_rules(choice))
    config = by_precedence((*honoured, *_effort_as_argument(inputs.config), *others))
    launched = config.for_launch()
    # A model's sampling values go with each request, so a variable's stays the engine's default.
    sent = config.settled().only(lambda choice: choice not in launched.choices)
    return launched.settled().add(*sent.choices), ruled


def _is_for_the_rules(choice: Choice[Any]) -> bool:
    return is_key(choice) and bool(choice.setting.flags) and not choice.setting.per_request


def _effort_as_argument(config: ModelConfig) -> Iterator[Choice[Any]]:
    """This is just what --reasoning-effort does, which only recent engines have."""
    if (effort := config.choice(_C.reasoning_effort)) and effort.value != "default":
        value = json.dumps({"reasoning_effort": effort.value})
        yield unread_choice("--chat-template-kwargs", value, effort.source, effort.reason)


# The rules that are not about caches, GPUs or speculation


def _weights(inputs: Inputs) -> Decisions:
    yield Choice(_C.weights, inputs.facts.model, Source.STOKER, "the model's weights")


def _projector(inputs: Inputs) -> Decisions:
    if inputs.facts.projector:
        yield Choice(_C.projector, inputs.facts.projector, Source.STOKER, "the model's projector")


def _batches(inputs: Inputs) -> Decisions:
    yield from map(inputs.as_written, (_C.batch, _C.micro_batch))


def _address(inputs: Inputs) -> Decisions:
    if listener := inputs.facts.listener:
        yield unread_choice("--host", listener.host, Source.STOKER, "the listener's")
        yield unread_choice("--port", listener.port, Source.STOKER, "the listener's")


def _api_key(inputs: Inputs) -> Decisions:
    if (listener := inputs.facts.listener) and listener.api_key:
        yield unread_choice("--api-key", listener.api_key, Source.STOKER, "the listener's")


def _threads(inputs: Inputs) -> Decisions:
    """Without -t the engine takes the physical cores, while `-t 0` takes every logical CPU."""
    yield from (*inputs.unreadable(_C.threads), *inputs.unreadable(_C.prefill_threads))
    flags, keys, usable = inputs.flags, inputs.keys, inputs.facts.threads
    count = flags.threads if flags.has(_C.threads) else keys.threads
    if not flags.has(_C.threads) and keys.threads:
        yield inputs.as_written(_C.threads)
    elif not flags.has(_C.threads) and usable and not flags.unread(*_AFFINITY):
        count = usable
        yield Choice(_C.threads, usable, Source.RULE, "the cores that are allowed")
        yield Note(
            "threads-limited",
            f"Using {usable} threads: the engine would not see that this process is kept to so "
            "many cores.",
        )
    if flags.has(_C.prefill_threads):
        return
    if keys.prefill_threads:
        yield inputs.as_written(_C.prefill_threads, "-tb")
    elif flags.unread(*_BATCH_TUNING):
        reason = "keeps the CPU settings given for batches"
        yield Choice(_C.prefill_threads, count, Source.RULE, reason, "-tb")
        if count == 0:
            yield Note(
                "batch-threads-all",
                "-tb 0 keeps the CPU settings given for batches, and takes every logical CPU. "
                "THREADS_BATCH chooses the number.",
            )


def _reasoning(inputs: Inputs) -> Decisions:
    if not inputs.keys.has(_C.reasoning):
        return
    if inputs.keys.reasoning != "off":
        yield inputs.as_written(_C.reasoning)
        yield inputs.as_written(_C.reasoning_budget)
    elif inputs.engine_has("--reasoning "):
        yield inputs.as_written(_C.reasoning)
    else:
        yield inputs.unsupported(_C.reasoning)


def _preserved_reasoning(inputs: Inputs) -> Decisions:
    yield from inputs.unreadable(_C.preserves_reasoning)
    if not inputs.keys.has(_C.preserves_reasoning):
        return
    given, arguments = inputs.given.choice(_C.preserves_reasoning), "--chat-template-kwargs"
    if not inputs.engine_has("--no-reasoning-preserve"):
        yield inputs.unsupported(_C.preserves_reasoning)
    elif given or any("preserve_reasoning" in text for text in inputs.given.unread(arguments)):
        rival = given.flag if given else arguments
        text = f"REASONING_PRESERVE is ignored: {rival} already decides it."
        yield warning("reasoning-preserve-overridden", text)
    else:
        yield inputs.as_written(_C.preserves_reasoning)


def _load_guard(inputs: Inputs) -> Decisions:
    """Mapped weights can be dropped and read again; the other modes leave the system only swap."""
    facts, mode = inputs.facts, inputs.given.load_mode
    if mode == "dio" and not any(map(inputs.engine_has, ("--load-mode", "--direct-io"))):
        text = "--load-mode dio is ignored: this engine has no --load-mode. Use a newer engine."
        yield warning("direct-io-unsupported", text)
        return
    if mode not in _PINNING_MODES or not facts.ram_mib:
        return
    ram = facts.ram_mib * MIB
    pinned = facts.model_bytes - (0 if facts.has_unified_memory else facts.vram_mib * MIB)
    is_sure = facts.has_unified_memory or facts.vram_mib > 0
    cause = f"Load mode {mode} pins {format_bytes(pinned)} of weights in {format_bytes(ram)} of RAM"
    if is_sure and pinned > _REFUSED_SHARE * ram and inputs.keys.load_guard:
        yield warning(LOAD_REFUSED, f"{cause}. Use --load-mode mmap, or set LOAD_GUARD=off.")
    elif pinned > _WARNED_SHARE * ram:
        yield warning("load-guard-tight", f"{cause}, so the system may swap. Use --load-mode mmap.")


RULES: tuple[Rule, ...] = (
    _weights,
    caches.context,
    _threads,
    _batches,
    _address,
    caches.slots,
    gpus.gpu_layers,
    gpus.margins,
    gpus.tensor_mode,
    caches.cache_types,
    _projector,
    _reasoning,
    _preserved_reasoning,
    _api_key,
    caches.cache_ram,
    caches.larger_cache_ram,
    caches.slot_files,
    caches.checkpoint_count,
    caches.checkpoint_step,
    speculation.speculation,
    gpus.visible_gpus,
    gpus.launch_queues,
    gpus.graph_optimisation,
    gpus.operation_offload,
    _load_guard,
    caches.lossy_choices,
    speculation.synthetic_drafts,
    gpus.experts_by_hand,
)
