"""What one launch holds on each device."""

from dataclasses import dataclass, replace
from itertools import accumulate

from stoker.engine.info import RAM, Engine
from stoker.gguf.header import ModelFacts
from stoker.launch.machine import Use, is_remote
from stoker.launch.memory import buffers
from stoker.launch.memory.architectures import OLLAMA_NAMES
from stoker.launch.memory.buffers import (
    Context,
    Override,
    Weights,
    checkpoint_size,
    group_weights,
    layer_sizes,
    repacked_size,
)
from stoker.launch.memory.layers import Hparams, describe_layers
from stoker.units import MIB

_ENGINE = 17 * MIB
_PYTHON = 19 * MIB
_PER_TOKEN_OR_MERGE = 150
# Allowances, not measurements: a GPU runtime's kernels and workspaces, on the card and in RAM.
_GPU_RUNTIME = 256 * MIB
_GPU_RUNTIME_IN_RAM = 384 * MIB
# Engines with this flag are recent enough to skip the logits when they embed.
_SKIPS_LOGITS = "--spec-draft-n-ubatch"
# Those with this one reserve logits for each slot's draft, and not for a whole micro-batch.
_LIMITS_LOGITS = "--kv-unified-per-slot"


@dataclass(frozen=True)
class Load:
    """The launch settings that bear on memory, apart from the placement of layers."""

    context: Context
    embeds: bool = False
    is_mapped: bool = True
    repacks: bool = True
    cache_on_gpu: bool = True
    projector_on_gpu: bool = True
    longest_draft: int = 0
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

    @property
    def own(self) -> list[str]:
        """The GPUs of this machine."""
        return [gpu for gpu in self.gpus if not is_remote(gpu)]

    def spans(self, total: int) -> list[range]:
        """The layers on each GPU, by the engine's own rule."""
        offloaded = min(self.layers, total)
        ends = list(accumulate(self.shares, initial=0.0))
        bounds = [total - offloaded - int(-offloaded * end // (ends[-1] or 1)) for end in ends]
        return list(map(range, bounds, bounds[1:]))


class ModelLayout:
    """What is worked out once for a model, however many settings are tried."""

    def __init__(self, facts: ModelFacts, engine: Engine) -> None:
        self.facts = facts
        self.hparams = Hparams(
            OLLAMA_NAMES.get(facts.architecture, facts.architecture), facts.hparams
        )
        self.layers = describe_layers(self.hparams)
        self.repacked, self.needed_twice = repacked_size(facts, engine)
        self.is_gated = facts.kind == "generation" or any("ffn_gate" in n for n in facts.tensors)
        self.embeds_with_logits = _SKIPS_LOGITS not in engine.help
        self.limits_logits = _LIMITS_LOGITS in engine.help
        self.overhead = _ENGINE + _PER_TOKEN_OR_MERGE * (facts.vocabulary + facts.merges)
        self.overhead += _PYTHON if engine.is_wheel else 0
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
        self,
        model: ModelLayout,
        load: Load,
        projector: ModelFacts | None,
        draft: ModelLayout | None,
    ) -> None:
        context, hparams = load.context, model.hparams
        self.load = load
        self.weights = model.weights(load)
        self.layers = len(model.layers) + 1
        self._model = model
        held = list(zip(model.layers, layer_sizes(model.layers, context), strict=True))
        self._kv = [0 if layer.is_mtp else size.kv for layer, size in held]
        self._recurrent = [size.recurrent for _, size in held]
        # A head runs in a context of its own, so it has working memory besides this cache.
        drafts_itself = load.drafts_with_mtp and not draft
        self._mtp = [size.kv if layer.is_mtp and drafts_itself else 0 for layer, size in held]
        cells = context.cells if any(self._kv) else context.ubatch
        self._mask = buffers.attention(hparams, replace(context, flash_attention=True), cells)
        self._working = buffers.attention(hparams, context, cells)
        self._working += buffers.activations(hparams, context, is_gated=model.is_gated)
        self._gpu_working = self._working + buffers.dequantised_cache(hparams, context)
        self._largest_part = max(*self.weights.experts, *self.weights.feed_forward)
        self._logits = 0
        if model.facts.kind == "generation" or model.embeds_with_logits:
            rows = context.ubatch
            if model.limits_logits and not load.embeds:
                rows = min(rows, context.slots * (1 + load.longest_draft))
            self._logits = buffers.logits(model.facts.vocabulary + hparams.width, rows)
        self._projector = buffers.projector_size(projector) if projector else 0
        self._draft_alone = self._draft_in_ram = self._draft_on_gpus = 0
        if draft and load.draft_context:
            self._size_draft(
                Estimate(
                    draft, Load(load.draft_context, longest_draft=load.longest_draft), None, None
                )
            )

    def _size_draft(self, draft: "Estimate") -> None:
        whole = Placement(("GPU",), (1,), draft.layers) if self.load.draft_on_gpu else Placement()
        uses = (draft.use(Placement())[RAM], *draft.use(whole).values(), Use())
        sizes = [use.total - use.overhead for use in uses]
        self._draft_alone, self._draft_in_ram, self._draft_on_gpus = sizes[:3]

    @property
    def checkpoint(self) -> int:
        return checkpoint_size(self._model.layers, self.load.context)

    def use(self, placement: Placement) -> dict[str, Use]:
        """Returns what RAM holds, and then each GPU of the placement."""
        spans = enumerate(placement.spans(self.layers))
        gpus = {placement.gpus[index]: self.on_gpu(placement, index, span) for index, span in spans}
        return {RAM: self._in_ram(placement), **gpus}

    def on_gpu(self, placement: Placement, index: int, span: range) -> Use:
        """Returns what that GPU would hold with these layers, whatever the placement's shares."""
        weights, load = self.weights, self.load
        here = slice(span.start, span.stop)
        cached = here if load.cache_on_gpu else slice(0)
        share = len(span) / placement.layers if placement.layers else 1 / len(placement.gpus)
        is_first = placement.gpus[index] == (placement.own or placement.gpus)[0]
        return Use(
            weights=sum(weights.common[here])
            + sum(weights.experts[max(span.start, placement.cpu_experts) : span.stop])
            + sum(weights.feed_forward[max(span.start, placement.cpu_feed_forward) : span.stop])
            + weights.overridden[placement.gpus[index]],
            kv=sum(self._kv[cached]),
            recurrent=sum(self._recurrent[cached]),
            compute=self._gpu_buffer(placement, index, span),
            projector=self._projector if load.projector_on_gpu and is_first else 0,
            draft=sum(self._mtp[cached])
            + (max(self._gpu_working, self._logits) if any(self._mtp[here]) else 0)
            + int(self._draft_on_gpus * share),
            overhead=_GPU_RUNTIME,
        )

    def _gpu_buffer(self, placement: Placement, index: int, span: range) -> int:
        """Unlike RAM, a GPU gives all that is reserved at once."""
        size = self._gpu_working
        is_split = placement.layers < self.layers or self.weights.overridden[RAM]
        if index == 0 and (is_split or placement.cpu_experts or placement.cpu_feed_forward):
            # For a long prompt, weights in RAM are copied to the first card a matrix at a time.
            # A layer has three. Room is left for two, since gate and up may be one tensor.
            size += max(self._largest_part, self.weights.overridden[RAM] // self.layers) * 2 // 3
        return max(size, self._logits) if self.layers - 1 in span else size

    def _in_ram(self, placement: Placement) -> Use:
        load, has_gpu = self.load, bool(placement.gpus)
        kept = self.layers - min(placement.layers, self.layers) if has_gpu else self.layers
        cached = slice(kept if load.cache_on_gpu else self.layers)
        return Use(
            weights=self._weights_in_ram(placement, kept),
            kv=sum(self._kv[cached]),
            recurrent=sum(self._recurrent[cached]),
            compute=self._ram_buffer(has_gpu, is_idle=not cached.stop),
            projector=0 if has_gpu and load.projector_on_gpu else self._projector,
            draft=sum(self._mtp[cached])
            + (self._working if any(self._mtp[:kept]) else 0)
            + (self._draft_in_ram if has_gpu else self._draft_alone),
            overhead=self._model.overhead + (_GPU_RUNTIME_IN_RAM if placement.own else 0),
        )

    def _weights_in_ram(self, placement: Placement, kept: int) -> int:
        weights, model = self.weights, self._model
        size = weights.input + sum(weights.common[:kept])
        size += sum(weights.experts[: max(kept, placement.cpu_experts)])
        size += sum(weights.feed_forward[: max(kept, placement.cpu_feed_forward)])
        size += sum(n for device, n in weights.overridden.items() if device not in placement.gpus)
        if kept == self.layers:
            size -= weights.tied
        if self.load.repacks and not placement.gpus:
            # The file's pages stay resident beside their repacked copy.
            size += model.repacked if self.load.is_mapped else model.needed_twice
        return size

    def _ram_buffer(self, has_gpu: bool, *, is_idle: bool) -> int:
        """Of the space for logits, only the rows that are written become resident."""
        context = self.load.context
        rows = context.slots
        if self.load.embeds and self._model.embeds_with_logits:
            rows = context.ubatch * (2 if any(self._kv) and not has_gpu else 1)
        working = self._mask if is_idle else self._working
        return working + buffers.logits(self._model.facts.vocabulary, rows)
