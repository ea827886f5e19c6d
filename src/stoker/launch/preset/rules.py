"""Runs Loki's rules, which decide the keys of a preset that can be honoured, and how.

They never fail: a key that cannot be honoured is left out, with a note.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from stoker.launch.config import Choice, ModelConfig, Source, unread_choice
from stoker.launch.preset import caches, gpus, speculation
from stoker.launch.preset.inputs import Decisions, Inputs, PresetFacts, Variable, warning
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
        dict(d for d in decisions if isinstance(d, Variable)),
        tuple(d for d in decisions if isinstance(d, Note)),
    )


def _weights(inputs: Inputs) -> Decisions:
    yield Choice(_C.weights, inputs.facts.model, Source.STOKER, "the model's weights")


def _projector(inputs: Inputs) -> Decisions:
    if inputs.facts.projector:
        yield Choice(_C.projector, inputs.facts.projector, Source.STOKER, "the model's projector")


def _batches(inputs: Inputs) -> Decisions:
    yield from map(inputs.as_written, (_C.batch, _C.micro_batch))


def _address(inputs: Inputs) -> Decisions:
    if listener := inputs.facts.listener:
        yield _for_listener("--host", listener.host)
        yield _for_listener("--port", listener.port)


def _api_key(inputs: Inputs) -> Decisions:
    if (listener := inputs.facts.listener) and listener.api_key:
        yield _for_listener("--api-key", listener.api_key)


def _for_listener(flag: str, value: str) -> Choice[tuple[str, ...]]:
    return unread_choice(flag, value, Source.STOKER, "the listener's")


def _threads(inputs: Inputs) -> Decisions:
    """Without -t the engine takes the physical cores, while `-t 0` takes every logical CPU."""
    yield from filter(None, map(inputs.unreadable, (_C.threads, _C.prefill_threads)))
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
    if note := inputs.unreadable(_C.preserves_reasoning):
        yield note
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
