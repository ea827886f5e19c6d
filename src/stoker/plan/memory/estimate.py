"""What one launch holds on each device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

from stoker.facts.engine import Engine
from stoker.facts.memory import RAM, Use
from stoker.facts.model import ModelFacts
from stoker.facts.units import MIB
from stoker.plan.memory import compute
from stoker.plan.memory.caches import Context, checkpoint_size, layer_sizes
from stoker.plan.memory.hparams import Hparams
from stoker.plan.memory.layers import describe_layers
from stoker.plan.memory.weights import Override, Weights, group_weights, repacked_size

_ENGINE = 17 * MIB
_PYTHON = 19 * MIB
_PER_TOKEN_OF_VOCABULARY = 300
# Allowances, not measurements: a GPU runtime's kernels and workspaces, on the card and in RAM.
_GPU_RUNTIME = 256 * MIB
_GPU_RUNTIME_IN_RAM = 384 * MIB
# Engines with this flag are recent enough to skip the logits when they embed.
_SKIPS_LOGITS = "--spec-draft-n-ubatch"


@dataclass(frozen=True)
class Load:
    """The launch settings that bear on memory, apart from the placement of layers."""

    context: Context
    embeds: bool = False
    is_mapped: bool = True
    repacks: bool = True
    cache_on_gpu: bool = True
    projector_on_gpu: bool = True
    drafts_with_mtp: bool = False
    draft_context: Context | None = None
    draft_on_gpu: bool = True
    overrides: tuple[Override, ...] = ()


@dataclass(frozen=True)
class Placement:
    gpus: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    """As --tensor-split."""
    layers: int = 0
    """As --gpu-layers: the last so many, the output layer being one."""
    cpu_experts: int = 0
    cpu_feed_forward: int = 0

    def spans(self, total: int) -> Iterator[tuple[str, int, int]]:
        """Each device with its first layer and the one after its last."""
        offloaded = min(self.layers, total) if self.gpus else 0
        start = first = total - offloaded
        yield RAM, 0, first
        ends = list(accumulate(map(Fraction, self.shares)))
        for gpu, end in zip(self.gpus, ends, strict=True):
            stop = first + math.ceil(offloaded * end / (ends[-1] or 1))
            yield gpu, start, stop
            start = stop


class Anatomy:
    """What is worked out once for a model, however many settings are tried."""

    def __init__(self, facts: ModelFacts, engine: Engine) -> None:
        self.facts = facts
        self.hparams = Hparams(facts.architecture, facts.hparams)
        self.layers = describe_layers(self.hparams)
        self.repacked, self.needed_twice = repacked_size(facts, engine.simd)
        self.is_gated = facts.kind == "generation" or any("ffn_gate" in n for n in facts.tensors)
        self.embeds_with_logits = _SKIPS_LOGITS not in engine.help
        self.overhead = _ENGINE + _PER_TOKEN_OF_VOCABULARY * facts.vocabulary
        self.overhead += _PYTHON if engine.kind == "embedded" else 0
        self._weights: dict[object, Weights] = {}

    def weights(self, load: Load) -> Weights:
        key = load.drafts_with_mtp, load.overrides
        if key not in self._weights:
            blocks = self.hparams.blocks
            used = blocks if load.drafts_with_mtp else self.hparams.trunk
            self._weights[key] = group_weights(self.facts, blocks, used, load.overrides)
        return self._weights[key]


class Estimate:
    def __init__(
        self, model: Anatomy, load: Load, projector: ModelFacts | None, draft: Anatomy | None
    ) -> None:
        self.load = load
        self.weights = model.weights(load)
        self.layers = len(model.layers) + 1
        self._model = model
        held = list(zip(model.layers, layer_sizes(model.layers, load.context), strict=True))
        self._kv = [0 if layer.is_mtp else size.kv for layer, size in held]
        self._recurrent = [size.recurrent for _, size in held]
        drafts_itself = load.drafts_with_mtp and not draft
        self._mtp = [size.kv if layer.is_mtp and drafts_itself else 0 for layer, size in held]
        cells = load.context.cells if any(self._kv) else load.context.ubatch
        self._mask = compute.attention(
            model.hparams, replace(load.context, flash_attention=True), cells
        )
        self._working = compute.attention(model.hparams, load.context, cells)
        self._working += compute.activations(model.hparams, load.context, is_gated=model.is_gated)
        self._projector = compute.projector_size(projector) if projector else 0
        self._draft = None
        if draft and load.draft_context:
            draft_load = replace(load, context=load.draft_context, overrides=())
            self._draft = Estimate(draft, draft_load, None, None)

    @property
    def checkpoint(self) -> int:
        return checkpoint_size(self._model.layers, self.load.context)

    def use(self, placement: Placement) -> dict[str, Use]:
        """RAM first, then each GPU of the placement."""
        uses = dict.fromkeys((RAM, *placement.gpus), Use())
        for device, part in self._parts(placement):
            uses[device if device in uses else RAM] += part
        return uses

    def _parts(self, placement: Placement) -> Iterator[tuple[str, Use]]:
        for device, start, stop in placement.spans(self.layers):
            yield from self._layers(placement, device, start, stop)
        for device, size in self.weights.overridden.items():
            yield device, Use(weights=size)
        yield RAM, self._host(placement)
        for index, gpu in enumerate(placement.gpus):
            yield gpu, Use(compute=self._gpu_buffer(placement, index), overhead=_GPU_RUNTIME)
        on_gpu = placement.gpus and self.load.projector_on_gpu
        yield placement.gpus[0] if on_gpu else RAM, Use(projector=self._projector)
        if self._draft:
            whole = Placement(placement.gpus, placement.shares, self._draft.layers)
            for device, use in self._draft.use(
                whole if self.load.draft_on_gpu else Placement()
            ).items():
                yield device, Use(draft=use.total - use.overhead)

    def _layers(
        self, placement: Placement, device: str, start: int, stop: int
    ) -> Iterator[tuple[str, Use]]:
        weights = self.weights
        here, in_ram = sum(weights.common[start:stop]), 0
        for sizes, kept in (
            (weights.experts, placement.cpu_experts),
            (weights.feed_forward, placement.cpu_feed_forward),
        ):
            in_ram += sum(sizes[start : min(kept, stop)])
            here += sum(sizes[max(kept, start) : stop])
        if device == RAM and stop == self.layers:
            here -= weights.tied
        yield device, Use(weights=here)
        yield RAM, Use(weights=in_ram)
        kv, recurrent, mtp = (sum(x[start:stop]) for x in (self._kv, self._recurrent, self._mtp))
        yield device if self.load.cache_on_gpu else RAM, Use(kv=kv, recurrent=recurrent, draft=mtp)

    def _host(self, placement: Placement) -> Use:
        model, load = self._model, self.load
        weights, overhead = self.weights.input, model.overhead
        if placement.gpus:
            overhead += _GPU_RUNTIME_IN_RAM
        elif load.repacks:
            # The file's pages stay resident beside their repacked copy.
            weights += model.repacked if load.is_mapped else model.needed_twice
        is_idle = placement.gpus and placement.layers >= self.layers and load.cache_on_gpu
        working = self._mask if is_idle else self._working
        # Only the rows of logits that are written become resident.
        rows = load.context.slots
        if load.embeds and model.embeds_with_logits:
            rows = load.context.ubatch * (2 if any(self._kv) and not placement.gpus else 1)
        working += compute.logits(model.facts.vocabulary, rows)
        return Use(weights=weights, compute=working, overhead=overhead)

    def _gpu_buffer(self, placement: Placement, index: int) -> int:
        """Unlike RAM, a card gives all that is reserved at once."""
        model, context, weights = self._model, self.load.context, self.weights
        size = self._working + compute.dequantised_cache(model.hparams, context)
        is_split = placement.layers < self.layers or weights.overridden[RAM]
        if index == 0 and (is_split or placement.cpu_experts or placement.cpu_feed_forward):
            # For a long prompt, weights in RAM are copied to the first card a layer at a time.
            size += max(
                *weights.experts, *weights.feed_forward, weights.overridden[RAM] // self.layers
            )
        if index == len(placement.gpus) - 1 and (any(self._kv) or any(self._recurrent)):
            size = max(
                size, compute.logits(model.facts.vocabulary + model.hparams.width, context.ubatch)
            )
        return size
