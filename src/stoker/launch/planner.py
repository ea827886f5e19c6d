"""The planner: it completes a resolved config for one model, engine and machine."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from stoker.engine.info import RAM
from stoker.errors import DoesNotFitError
from stoker.launch import explain, speculation
from stoker.launch.candidates import (
    LARGEST,
    SMALLEST,
    Candidate,
    Candidates,
    largest_that,
    may_unmap,
)
from stoker.launch.config import Choice, ModelConfig, Source
from stoker.launch.memory import CELL_PADDING
from stoker.launch.placement import UNAUTHENTICATED, checked_workers, with_placement
from stoker.launch.plan import LaunchFacts, LaunchPlan, checked
from stoker.launch.preset import rules
from stoker.launch.preset.caches import EVICTION_FIXED_IN, larger_cache_ram
from stoker.launch.preset.inputs import Inputs
from stoker.launch.tuning import apply_tuned
from stoker.notes import Note
from stoker.units import GIB, MIB


class _Tier(NamedTuple):
    """Up to so many tokens, the cache may take these shares of the memory that is left for it."""

    tokens: int
    ram: float
    gpu: float
    crowded_gpu: float
    """Of a whole card from which weights have had to move."""


_C = ModelConfig
# The engine zeroes all of its KV cache as it loads, so an idle context costs memory and time.
_TIERS = (_Tier(8192, 1, 1, 1), _Tier(32768, 1 / 2, 1, 1 / 4), _Tier(LARGEST, 1 / 8, 1 / 2, 0))
_STEP = 1024
_LARGEST_EMBEDDING = 8192
_WHEN_UNKNOWN = 8192
# Below these, moving weights off the GPU is the lesser harm. Moving experts costs little.
_LEAST_ON_GPU = 4096
_LEAST_ON_GPU_WITH_EXPERTS = 16384
# In older builds level 4 is `debug`, which logs every prompt.
_TRACE_LEVEL = re.compile(r"\b4: trace\b")
_SHARE_AFTER_FAILURE = 0.8
_ENGINE_CACHE_MIB = 8192
_FEWEST_CHECKPOINTS = 2
# One at the end of the system prompt, and the three that a request adds.
_CHECKPOINTS_AT_THE_ENDS = 4
_CHECKPOINT_BYTES_SAVED = GIB
# For each of the prompt cache and the checkpoints, which grow with use; other models need RAM too.
_SHARE_OF_SPARE_RAM = 1 / 4
_SHARE_WHEN_MAPPED = 1 / 2


def plan_launch(asked: ModelConfig, facts: LaunchFacts, *, shrink: bool = False) -> LaunchPlan:
    """Fills what the config leaves open, and raises DoesNotFitError if nothing fits.

    `shrink` makes the automatic choices smaller, after the engine ran out of memory.
    """
    # 1. The preset rules decide which keys can be honoured.
    tuned = [choice for choice in asked.choices if choice.source is Source.TUNED]
    inputs = rules.launch_inputs(asked.only(lambda c: c.source is not Source.TUNED), facts)
    config, ruled = rules.apply(inputs)
    config = checked(config, facts.engine)
    config, notes = speculation.with_named_draft(config, ruled.notes, inputs, facts)
    workers = checked_workers(config, facts.engine)
    config = _with_basics(config, facts)

    # 2. Candidates of several context sizes are tried against the memory model, and one is chosen.
    candidates, chosen = _choose_candidate(config, inputs, facts, may_use_head=not shrink)
    free = chosen.budget.capacity[RAM]
    if _is_cramped(candidates, chosen) and (roomier := facts.machine.compressed()) != facts.machine:
        facts = replace(facts, machine=roomier)
        candidates, chosen = _choose_candidate(config, inputs, facts, may_use_head=False)
    warnings = [*_guard(candidates, chosen, notes), *([UNAUTHENTICATED] if workers else [])]
    if shrink:
        chosen = _shrunk(candidates, chosen)
    if chosen.fits and (needed := chosen.devices[0].use.total) > free:
        warnings.append(explain.memory_pressure(needed, free))

    # 3. The size is now settled. N-gram drafts, tuned values and the use of spare RAM follow.
    if speculation.can_use_head(chosen, inputs, facts):
        warnings.append(speculation.HEAD_LEFT_OUT)
    chosen = speculation.choose_ngrams(chosen, inputs, facts)
    chosen = apply_tuned(candidates, chosen, tuned, is_shrunk=shrink)
    chosen = _choose_mapping(candidates, _bound_caches(chosen, inputs))

    # 4. The candidate's context size and placement become settings, and so flags.
    config, params = chosen.config, chosen.params
    is_context_fixed = not config.is_automatic(_C.context)
    if not is_context_fixed:
        reason = _context_reason(chosen, facts)
        config = config.put(Choice(_C.context, params.ctx_size, Source.AUTO, reason))
    config = with_placement(config, chosen.placement, chosen.estimate.layers, facts.machine.gpus)
    largest = candidates.largest_context()
    return LaunchPlan(
        config,
        ruled.env,
        (*notes, *chosen.notes, *explain.explain(candidates, chosen, largest), *warnings),
        facts.engine,
        facts.header,
        chosen.devices,
        padded_context=params.padded_size,
        slots=params.slots,
        is_unified=params.is_unified,
        largest_context=largest,
        is_context_fixed=is_context_fixed,
        growth_limit=_growth_limit(candidates, chosen),
        workers=workers,
        checkpoint=chosen.estimate.checkpoint,
    )


def _choose_candidate(
    config: ModelConfig, inputs: Inputs, facts: LaunchFacts, *, may_use_head: bool
) -> tuple[Candidates, Candidate]:
    """Chooses the context, and again with the model's MTP head, which is kept if it pays."""
    candidates = Candidates(config, facts)
    plain = _choose_context(candidates)
    if may_use_head and speculation.can_use_head(plain, inputs, facts):
        headed = Candidates(speculation.with_head(config, inputs), facts)
        if speculation.head_pays(with_head := _choose_context(headed), plain):
            return headed, with_head
    return candidates, plain


def _choose_context(candidates: Candidates) -> Candidate:
    """Returns the candidate for a fixed size, else for `num_ctx`, else for an automatic size."""
    config = candidates.config
    if not config.is_automatic(_C.context):
        return candidates.at(config.context)
    if config.request_context:
        trained = candidates.facts.header.context_length or LARGEST
        return _giving_each_request(candidates, min(config.request_context, trained))
    automatic = _automatic_context(candidates, _ceiling(candidates))
    if config.min_context <= automatic.params.cells:
        return automatic
    doubled = 1 << (config.min_context - 1).bit_length()  # Each step is a reload.
    grown = min(doubled, _growth_limit(candidates, automatic))
    return _giving_each_request(candidates, grown) if grown > automatic.params.cells else automatic


def _giving_each_request(candidates: Candidates, tokens: int) -> Candidate:
    """The engine divides --ctx-size among its streams: the slots, unless they share one cache."""
    padded = tokens + -tokens % CELL_PADDING
    return candidates.at(min(padded * candidates.at(SMALLEST).params.streams, LARGEST))


def _ceiling(candidates: Candidates) -> int:
    """Returns what llama-server takes by itself: the trained length, for a pool or each slot."""
    smallest = candidates.at(SMALLEST)
    if limit := smallest.config.slot_context:
        return min(max(limit, 1) * smallest.params.slots, LARGEST)
    trained = candidates.facts.header.context_length or _WHEN_UNKNOWN
    useful = min(trained, _LARGEST_EMBEDDING) if smallest.config.embeds else trained
    return min(useful * smallest.params.streams, LARGEST)


def _automatic_context(candidates: Candidates, most: int) -> Candidate:
    """Returns the best candidate of up to `most` tokens in all, or the smallest if none fits."""
    sizes = [*range(SMALLEST, most, _STEP), most]
    least = min(most, _LEAST_ON_GPU_WITH_EXPERTS if candidates.has_experts else _LEAST_ON_GPU)

    def stays_whole(size: int) -> bool:
        candidate = candidates.at(size)
        return _is_worthwhile(candidate) and not candidate.is_spilled

    def spills_little(size: int) -> bool:
        candidate = candidates.at(size)
        is_cheap = candidates.has_experts or candidate.spills_little_more_than(candidates.at(least))
        return _is_worthwhile(candidate) and is_cheap

    size = largest_that(sizes, stays_whole)
    if size < least:
        size = largest_that(sizes, spills_little)
    return candidates.at(size or sizes[0])


def _is_worthwhile(candidate: Candidate) -> bool:
    """Whether a candidate fits, and its KV cache stays within its tier's shares of memory."""
    tier = next((t for t in _TIERS if candidate.params.ctx_size <= t.tokens), _TIERS[-1])
    if not candidate.fits or tier is _TIERS[0]:
        return candidate.fits
    ram, *cards = candidate.devices
    cards = [card for card in cards if card.use.total]
    cache, room = sum(c.use.kv for c in cards), sum(c.capacity for c in cards)
    if candidate.is_spilled and cache + ram.use.kv > tier.crowded_gpu * (room or ram.capacity):
        return False
    spare = room - sum(card.use.total for card in cards)
    return (
        not candidate.is_reduced
        and cache <= tier.gpu * (spare + cache)
        and ram.use.kv <= tier.ram * (ram.capacity - ram.use.total + ram.use.kv)
    )


def _growth_limit(candidates: Candidates, chosen: Candidate) -> int:
    """Returns the most tokens for one request that leave the weights where they are."""
    now = chosen.params.cells
    if not candidates.has_automatic_context or chosen.config.embeds:
        return now
    return max(candidates.largest_context(placed_as=chosen) // chosen.params.streams, now)


def _context_reason(chosen: Candidate, facts: LaunchFacts) -> str:
    if chosen.config.request_context:
        return "for num_ctx, or else OLLAMA_CONTEXT_LENGTH"
    if chosen.params.cells >= facts.header.context_length > 0:
        return "as trained"
    return "as much as leaves room for the weights and for other work"


def _is_cramped(candidates: Candidates, chosen: Candidate) -> bool:
    useful = min(_LEAST_ON_GPU, candidates.facts.header.context_length)
    return not chosen.fits or (candidates.has_automatic_context and chosen.params.cells < useful)


def _guard(candidates: Candidates, chosen: Candidate, notes: tuple[Note, ...]) -> list[Note]:
    if not chosen.fits:
        return [explain.load_guard(candidates, chosen)]
    for note in notes:
        if note.code == rules.LOAD_REFUSED:
            raise DoesNotFitError(note.text)
    return []


def _with_basics(config: ModelConfig, facts: LaunchFacts) -> ModelConfig:
    kind = facts.header.kind
    if kind != "generation" and not config.embeds:
        switch = _C.reranking if kind == "rerank" else _C.embedding
        config = config.choose(switch, True, f"this is a model for {kind}")
    config = config.choose(_C.threads, facts.machine.cores, "the physical cores that are usable")
    if config.supports(_C.alias):
        config = config.put(Choice(_C.alias, facts.model.name, Source.STOKER, "its name in /props"))
    if config.supports(_C.metrics) and not config.metrics:
        config = config.put(Choice(_C.metrics, True, Source.STOKER, "for stoker's /metrics"))
    has_devices = facts.machine.gpus or config.workers
    # A warm-up compiles a GPU's kernels and reads in every expert. Otherwise it is a wasted pass.
    if kind == "generation" and not (has_devices or facts.header.hparams.get("expert_count")):
        config = config.choose(_C.warmup, False, "it would only delay the first reply")
    # Without a GPU there is one place to go, and the extra lines take 1 ms from each first token.
    level = config.engine_flags.get("--log-verbosity") if config.engine_flags else None
    if has_devices and level and _TRACE_LEVEL.search(level.description) and not config.verbose:
        config = config.choose(_C.log_level, 4, "so the log says where the model went")
    return config


def _shrunk(candidates: Candidates, failed: Candidate) -> Candidate:
    """Returns half the automatic context, and less on each GPU than the failed launch had."""
    config, facts = candidates.config, candidates.facts
    cards = tuple(
        replace(card, free=card.free - capacity + int(use.total * _SHARE_AFTER_FAILURE))
        if (use := failed.uses.get(card.id)) and (capacity := failed.budget.capacity[card.id])
        else card
        for card in facts.machine.gpus
    )
    tighter = replace(facts, machine=replace(facts.machine, gpus=cards))
    half = max(failed.params.ctx_size // 2, min(failed.params.ctx_size, SMALLEST))
    for attempt in (Candidates(config, tighter), candidates):
        if candidates.has_automatic_context:
            smaller = _automatic_context(attempt, half)
        else:  # Nobody gets less than they asked for.
            smaller = _choose_context(attempt)
        # What left a GPU is in RAM now, so RAM counts only where no GPU was used.
        devices = failed.placement.gpus or (RAM,)
        held = [sum(c.uses[d].total for d in devices if d in c.uses) for c in (smaller, failed)]
        if smaller.fits and held[0] < held[1]:
            return replace(smaller, budget=failed.budget)
    raise DoesNotFitError(
        f"{facts.model.name} ran out of memory, and no automatic choice can be made smaller. "
        "Lower --ctx-size or --gpu-layers, or free some memory."
    )


def _bound_caches(chosen: Candidate, inputs: Inputs) -> Candidate:
    """Sizes the engine's prompt cache and checkpoints by the RAM that the model leaves."""
    ram, tokens = chosen.devices[0], chosen.params.ctx_size // (1 + inputs.has_side_slot)
    larger = rules.run([larger_cache_ram], replace(inputs, default_context=tokens))
    allowance = int(max(ram.capacity - ram.use.total, 0) * _SHARE_OF_SPARE_RAM)
    size = min(allowance // MIB, _ENGINE_CACHE_MIB)
    config = chosen.config.add(*larger.choices)
    config = config.choose(_C.cache_ram, size, "MiB for idle prompts, within free RAM")
    if chosen.estimate.checkpoint:
        config = _bound_checkpoints(replace(chosen, config=config), inputs, allowance)
    return replace(chosen, config=config, notes=(*chosen.notes, *larger.notes))


def _bound_checkpoints(chosen: Candidate, inputs: Inputs, allowance: int) -> ModelConfig:
    """The engine writes all of a slot's checkpoints at each save, and serves nobody meanwhile.

    A full list loses those within a step of an earlier one, and failing that its first, which a
    new conversation with the same system prompt needs. So the steps must cover the context.
    """
    config, size, cells = chosen.config, chosen.estimate.checkpoint, chosen.params.cells
    usual_step = _C.checkpoint_step.default
    count = max(allowance // (size * chosen.params.slots), _FEWEST_CHECKPOINTS)
    if is_current := not 0 < inputs.facts.engine_build < EVICTION_FIXED_IN:
        covering = _CHECKPOINTS_AT_THE_ENDS + math.ceil(cells / usual_step)
        count = min(count, max(covering, _CHECKPOINT_BYTES_SAVED // size))
    if count < _C.checkpoints.default:
        config = config.choose(_C.checkpoints, count, "for each slot, to spare RAM and saving time")
    step = math.ceil(cells / max(config.checkpoints - _CHECKPOINTS_AT_THE_ENDS, 1))
    if is_current and config.checkpoints >= _CHECKPOINTS_AT_THE_ENDS and step > usual_step:
        config = config.choose(_C.checkpoint_step, step, "so that the system prompt's is kept")
    return config


def _choose_mapping(candidates: Candidates, chosen: Candidate) -> Candidate:
    """Mapping the file is the engine's default, but holds repacked weights twice."""
    if not may_unmap(chosen.config):
        return chosen

    def mapped(repacks: bool) -> Candidate:
        load = replace(chosen.estimate.load, is_mapped=True, repacks=repacks)
        estimate = candidates.estimate(load)
        return replace(chosen, estimate=estimate, uses=estimate.use(chosen.placement))

    usual = mapped(chosen.config.repack)
    ram = usual.devices[0]
    if ram.use.total <= ram.capacity * _SHARE_WHEN_MAPPED or usual.uses[RAM] == chosen.uses[RAM]:
        return usual
    if not chosen.fits:
        reason = "only weights that stay as in the file can be dropped and read again"
        return replace(mapped(False), config=chosen.config.choose(_C.repack, False, reason))
    reason = "a mapped file would stay in RAM beside its repacked copy"
    return replace(
        chosen, config=chosen.config.put(Choice(_C.load_mode, "none", Source.AUTO, reason))
    )
