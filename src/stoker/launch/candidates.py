"""A candidate launch: one context size, slots and batches to suit it, and the memory they take."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from stoker.gguf.header import ModelFacts
from stoker.launch.config import Choice, ModelConfig, longest_draft
from stoker.launch.memory import (
    CELL_PADDING,
    ContextParams,
    DeviceUse,
    Estimate,
    LoadSettings,
    MemoryUse,
    ModelLayout,
    Placement,
)
from stoker.launch.placement import Budget, Placer, allowed_gpus
from stoker.launch.plan import LaunchFacts, as_option
from stoker.launch.values import INT32
from stoker.notes import Note

_C = ModelConfig
SMALLEST, LARGEST = 2048, 2**24
"""The range of the context sizes that are tried."""
_LAST_TOKEN_POOLING = 3
# N-gram drafts are chosen after the context, so the estimate allows for the longest of them.
_AUTOMATIC_DRAFT = 15
# Each layer on the CPU slows decoding. This many times the fewest possible may go for a gain.
_LAYER_TOLERANCE = 1.25
_UNMAPPED_MODES = ("none", "mlock", "dio")
_DRAFTS_THAT_ROLL_BACK = frozenset({"draft-mtp", "draft-eagle3", "draft-dflash", "draft-dspark"})


class BatchShape(NamedTuple):
    slots: int
    micro_batch: int


BATCH_SHAPES = (BatchShape(4, 512), BatchShape(4, 256), BatchShape(1, 512), BatchShape(1, 256))
"""Best first. The first is llama-server's own default; the others are for tight memory."""


@dataclass(frozen=True)
class Candidate:
    """One way to launch the model: a config with slots and batches, at the size in `params`."""

    config: ModelConfig
    notes: tuple[Note, ...]
    estimate: Estimate
    placement: Placement
    budget: Budget
    uses: dict[str, MemoryUse]
    is_spilled: bool
    """Whether weights left the GPU that the user had not sent away."""
    is_reduced: bool
    """Whether slots, the micro-batch or the projector's place on the GPU were given up for it."""

    @property
    def params(self) -> ContextParams:
        return self.estimate.load.params

    @property
    def weights_on_gpus(self) -> int:
        return sum(self.uses[card].weights for card in self.placement.gpus)

    @property
    def devices(self) -> tuple[DeviceUse, ...]:
        return self.budget.devices(self.uses)

    @property
    def fits(self) -> bool:
        return not self.budget.shortages(self.uses)

    @property
    def spilled_layers(self) -> int:
        return self.estimate.layers - self.placement.layers if self.is_spilled else 0

    def spills_little_more_than(self, other: "Candidate") -> bool:
        return self.spilled_layers <= _LAYER_TOLERANCE * other.spilled_layers


class Candidates:
    """Makes and remembers the candidates for one config, model and machine."""

    def __init__(self, config: ModelConfig, facts: LaunchFacts) -> None:
        self.config, self.facts = config, facts
        self.layout = ModelLayout(facts.header, facts.engine)
        self.has_experts = any(self.layout.weights(LoadSettings(ContextParams(1))).experts)
        self._draft = ModelLayout(facts.draft.header, facts.engine) if facts.draft.header else None
        self._made: dict[object, Candidate] = {}

    @property
    def has_automatic_context(self) -> bool:
        return self.config.is_automatic(_C.context) and not self.config.request_context

    def at(self, ctx_size: int, *changes: Choice[Any]) -> Candidate:
        """Returns the best candidate whose `params.ctx_size` is that, with these changes made."""
        if (ctx_size, changes) not in self._made:
            self._made[ctx_size, changes] = self.best(self.config.put(*changes), ctx_size)
        return self._made[ctx_size, changes]

    def largest_context(self, *changes: Choice[Any], placed_as: Candidate | None = None) -> int:
        """Returns the largest --ctx-size that fits and that the slots can use; 0 if none fits.

        With `placed_as`, it must also leave as much of the model on the GPUs as that one does.
        """
        trained = min(self.facts.header.context_length or LARGEST, LARGEST)
        most = min(trained * self.at(SMALLEST, *changes).params.streams, INT32)
        on_gpus = placed_as.weights_on_gpus if placed_as else 0

        def fits(size: int) -> bool:
            found = self.at(min(size, most), *changes)
            return found.fits and found.weights_on_gpus >= on_gpus

        return min(largest_that(range(CELL_PADDING, most + CELL_PADDING, CELL_PADDING), fits), most)

    def estimate(self, load: LoadSettings) -> Estimate:
        return Estimate(self.layout, load, self.facts.projector, self._draft)

    def best(self, config: ModelConfig, ctx_size: int) -> Candidate:
        """Returns the candidate that keeps the model's layers on the GPU, or else in memory.

        For that it gives up the micro-batch, then slots, then the projector's place on the GPU.
        """
        found = self._best_shape(config, ctx_size)
        if not (found.spilled_layers and self.facts.projector):
            return found
        moved = config.choose(_C.projector_on_gpu, False, "it leaves the GPU before layers do")
        if moved is config:
            return found
        return replace(self._best_shape(moved, ctx_size), is_reduced=True)

    def _best_shape(self, config: ModelConfig, ctx_size: int) -> Candidate:
        """Takes the first batch shape that fits and moves few more layers than the leanest."""
        attempt = cache(partial(self._with_shape, config, ctx_size))
        usual = attempt(BATCH_SHAPES[0])
        if usual.fits and (self.has_experts or not usual.is_spilled):
            return usual
        leanest = attempt(BATCH_SHAPES[-1])
        fitting = (candidate for candidate in map(attempt, BATCH_SHAPES) if candidate.fits)
        if self.has_experts or not leanest.fits:
            return next(fitting, usual)
        return next(each for each in fitting if each.spills_little_more_than(leanest))

    def _with_shape(self, config: ModelConfig, ctx_size: int, shape: BatchShape) -> Candidate:
        facts = self.facts
        config = _choose_slots(config, facts.header, shape)
        config, notes = _choose_batches(config, facts, ctx_size, shape)
        load = _load_of(config, ctx_size, facts.header.context_length)
        # Mapping may double repacked weights, so it must not cost context: it is decided last.
        estimate = self.estimate(replace(load, is_mapped=load.is_mapped and not may_unmap(config)))
        budget = Budget.of(facts.machine, config.gpu_margins)
        placer = Placer(config, estimate, budget, allowed_gpus(config, facts.machine.gpus))
        placement, asked = placer.place(), placer.asked
        is_spilled = bool(asked.gpus) and (
            placement.layers < asked.layers or placement.cpu_experts > asked.cpu_experts
        )
        uses, is_reduced = estimate.use(placement), shape != BATCH_SHAPES[0]
        return Candidate(config, notes, estimate, placement, budget, uses, is_spilled, is_reduced)


def largest_that(sizes: Sequence[int], holds: Callable[[int], bool]) -> int:
    """Returns the largest size that holds, or 0, by binary search."""
    if holds(sizes[-1]):
        return sizes[-1]
    if not holds(sizes[0]):
        return 0
    return sizes[bisect_left(sizes, True, 1, len(sizes) - 1, key=lambda size: not holds(size)) - 1]


def may_unmap(config: ModelConfig) -> bool:
    return config.is_automatic(_C.load_mode) and (
        config.supports(_C.load_mode) or config.supports(_C.mmap)
    )


def _choose_slots(config: ModelConfig, model: ModelFacts, shape: BatchShape) -> ModelConfig:
    if not config.is_automatic(_C.slots):
        return config
    if config.embeds and model.hparams.get("attention.causal", True):
        return config.choose(_C.slots, 1, "so inputs do not compete for context")
    if not config.supports(_C.kv_unified) or (config.has(_C.kv_unified) and not config.kv_unified):
        return config.choose(_C.slots, 1, "more slots would each get a part of the context")
    if shape.slots == 1:
        return config.choose(_C.slots, 1, "there is no memory for more slots")
    config = config.choose(_C.slots, shape.slots, "requests that run side by side")
    return config.choose(_C.kv_unified, True, "any one request may use the whole context")


def _choose_batches(
    config: ModelConfig, facts: LaunchFacts, ctx_size: int, shape: BatchShape
) -> tuple[ModelConfig, tuple[Note, ...]]:
    pools_last = facts.header.hparams.get("pooling_type") == _LAST_TOKEN_POOLING
    if config.pooling:
        pools_last = config.pooling == "last" and facts.header.kind == "generation"
    if config.embeds and not pools_last:
        longest = min(filter(None, (ctx_size, facts.header.context_length)), default=0)
        return _fit_whole_inputs(config, longest)
    usual = BATCH_SHAPES[0].micro_batch
    # The tokens of a picture may have to fit one micro-batch.
    if shape.micro_batch == usual or facts.projector:
        config = config.choose(_C.micro_batch, usual, "tokens computed at once")
    else:
        config = config.choose(_C.micro_batch, shape.micro_batch, "smaller, to save memory")
    batch = max(_C.batch.default, config.micro_batch)
    return config.choose(_C.batch, batch, "prompt tokens between two decoding steps"), ()


def _fit_whole_inputs(config: ModelConfig, longest: int) -> tuple[ModelConfig, tuple[Note, ...]]:
    """Unless it pools by the last token, the engine embeds only what fits one micro-batch."""
    reason, notes = "an input must fit one batch", []
    for setting in (_C.batch, _C.micro_batch) if longest else ():
        given = config.choice(setting)
        if given and not config.is_automatic(setting) and given.value < longest:
            text = f"{as_option(given).flag} was raised from {given.value} to {longest}: {reason}."
            notes.append(Note("batch-raised", text))
            config = config.without(setting)
        config = config.choose(setting, longest, reason)
    return config, tuple(notes)


def _load_of(config: ModelConfig, ctx_size: int, trained: int) -> LoadSettings:
    """Returns what of a config bears on memory, apart from the placement of layers."""
    slots = max(config.slots, 1)
    ctx_size = max(ctx_size or config.slot_context * slots or trained, 1)  # As the engine reads 0.
    rolls_back = not _DRAFTS_THAT_ROLL_BACK.isdisjoint(config.draft_kinds)
    flag = config.engine_flags.get("--flash-attn") if config.engine_flags else None
    tries_flash_attention = config.flash_attention == "auto" and bool(flag and "auto" in flag.hint)
    params = ContextParams(
        ctx_size,
        slots,
        is_unified=config.kv_unified,
        ubatch=min(config.micro_batch, config.batch, ctx_size),
        key_type=config.key_type,
        value_type=config.value_type,
        flash_attention=config.flash_attention == "on" or tries_flash_attention,
        full_windows=config.full_windows,
        rollback=max(config.draft_length, 0) if rolls_back else 0,
    )
    draft_params = replace(
        params, key_type=config.draft_key_type, value_type=config.draft_value_type, rollback=0
    )
    return LoadSettings(
        params,
        embeds=config.embeds,
        is_mapped=config.load_mode not in _UNMAPPED_MODES,
        repacks=config.repack,
        cache_on_gpu=config.kv_on_gpu,
        projector_on_gpu=config.projector_on_gpu,
        longest_draft=max(longest_draft(config), _AUTOMATIC_DRAFT),
        drafts_with_mtp="draft-mtp" in config.draft_kinds,
        draft_params=draft_params if config.draft_model else None,
        draft_on_gpu=config.draft_gpu_layers != 0 and config.draft_devices != ("none",),
        overrides=config.tensor_overrides,
    )
