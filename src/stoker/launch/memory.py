"""How much memory llama.cpp takes for a launch, on each device.

`Estimate` adds up the buffers. The sizes of working memory are fitted to what engines print, and
the rest follow llama.cpp's code.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from stoker.engine.info import RAM, Engine
from stoker.gguf.header import TENSOR_TYPES, ModelFacts
from stoker.launch.architectures import OLLAMA_NAMES, Cache, Hparams, LayerMemory, describe_layers
from stoker.launch.values import TensorOverride
from stoker.units import MIB

REMOTE = "RPC"

CELL_PADDING = 256
_ELEMENT_BYTES = {t.name.lower(): t.block_bytes / t.block_elements for t in TENSOR_TYPES.values()}
_FLOAT, _HALF = 4, 2
# Encoders that take pictures of any size reserve for about this many patches.
_ANY_SIZE_PATCHES = 8464
_AUDIO_FRAMES = 1500
_BLOCK = re.compile(r"(?:enc\.|dec\.)?blk\.([0-9]{1,9})\.")
# The patterns behind --n-cpu-moe and --n-cpu-ffn.
_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps")
_FEED_FORWARD = re.compile(r"\.ffn_(up|down|gate)\.")
_INPUT = re.compile(r"(per_layer_)?token_embd\.|position_embd\.|token_types\.")
_TOKENS, _OUTPUT = "token_embd.weight", "output.weight"
# With these extensions, the CPU back end keeps a second copy of such matrices in its own order.
_REPACKED = {
    "AVX2": ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4"),
    "AVX512": ("Q2_K",),
    "AMX_INT8": ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
    "DOTPROD": ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4", "Q8_0", "Q1_0"),
}
# stoker's kernels read these in the file's own order. Only AMX takes them first.
_READ_IN_PLACE = frozenset({"Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"})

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


def is_remote(device: str) -> bool:
    return device.startswith(REMOTE)


@dataclass(frozen=True)
class MemoryUse:
    """Bytes that a loaded model holds, by purpose."""

    weights: int = 0
    kv: int = 0
    recurrent: int = 0
    compute: int = 0
    projector: int = 0
    draft: int = 0
    overhead: int = 0
    """The engine's own code, tokenizer and GPU runtime."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(**{name: size + getattr(other, name) for name, size in vars(self).items()})


@dataclass(frozen=True)
class DeviceUse:
    name: str
    """`RAM`, or a GPU as the engine lists it: `CUDA0`."""
    capacity: int
    """The bytes that all of stoker's models together may hold there."""
    use: MemoryUse


@dataclass(frozen=True)
class ContextParams:
    """The launch settings that decide how much a model remembers, and computes at once."""

    ctx_size: int
    """The value of --ctx-size, which the engine pads and divides among the streams."""
    slots: int = 1
    is_unified: bool = False
    ubatch: int = 512
    key_type: str = "f16"
    value_type: str = "f16"
    flash_attention: bool = True
    full_windows: bool = False
    rollback: int = 0
    """Earlier recurrent states that are kept to undo a rejected draft."""

    @property
    def streams(self) -> int:
        """The separate KV caches: one that all slots share, or one for each."""
        return 1 if self.is_unified else self.slots

    @property
    def cells(self) -> int:
        """The tokens that each stream of the KV cache holds."""
        return _pad(max(_pad(self.ctx_size) // self.streams, 1))

    @property
    def padded_size(self) -> int:
        """The tokens that the engine really holds for `ctx_size`, in all streams together."""
        return self.cells * self.streams


class Held(NamedTuple):
    """The bytes that one layer keeps of earlier tokens."""

    kv: int
    recurrent: int


def layer_sizes(layers: Sequence[LayerMemory], params: ContextParams) -> list[Held]:
    caches = {cache for layer in layers for cache in layer.caches}
    widest = max((cache.values for cache in caches), default=0)
    sizes = {cache: _bytes(cache, params, widest) for cache in caches}
    states = 4 * params.slots * (1 + params.rollback)
    return [Held(sum(sizes[c] for c in layer.caches), layer.state * states) for layer in layers]


def _checkpoint_size(layers: Sequence[LayerMemory], params: ContextParams) -> int:
    """Returns one slot's copy of what cannot be rewound: its windows and recurrent state."""
    windows = (c for layer in layers for c in layer.caches if not params.full_windows)
    cached = sum(min(c.window, params.cells) * _cell(c.keys, c.values, params) for c in windows)
    return cached + 4 * sum(layer.state for layer in layers)


def _bytes(cache: Cache, params: ContextParams, widest_values: int) -> int:
    streams = params.slots if cache.is_always_per_slot else params.streams
    cells = _pad(-(-params.cells // cache.tokens_per_cell))
    if cache.window and not params.full_windows:
        cells = _pad(min(cells, cache.window * (params.slots // streams) + params.ubatch))
    # Without flash attention values are stored transposed, every layer as wide as the widest.
    is_widened = cache.values and not (params.flash_attention or cache.is_index)
    values = widest_values if is_widened else cache.values
    return streams * cells * _cell(cache.keys, values, params)


def element_bytes(cache_type: str) -> float:
    return _ELEMENT_BYTES.get(cache_type, _HALF)


def _cell(keys: int, values: int, params: ContextParams) -> int:
    return int(keys * element_bytes(params.key_type) + values * element_bytes(params.value_type))


def _pad(cells: int) -> int:
    return cells + -cells % CELL_PADDING


def _activations(model: Hparams, params: ContextParams, *, is_gated: bool) -> int:
    """Returns one layer's intermediate results for a micro-batch. All layers reuse the space."""
    experts = model.largest("expert_used_count")
    dense = model.largest("feed_forward_length")
    hidden = max(
        dense,
        experts * (model.largest("expert_feed_forward_length") or dense),
        2 * model.number("ssm.inner_size"),
    )
    per_token = 3 * hidden + (5 + experts) * model.width if is_gated else hidden + 6 * model.width
    return _FLOAT * params.ubatch * per_token


def _attention(model: Hparams, params: ContextParams, cells: int) -> int:
    """Returns the mask, and without flash attention every head's scores as well."""
    if params.flash_attention:
        return _HALF * params.ubatch * cells
    return _FLOAT * params.ubatch * cells * (1 + max(model.heads, default=0))


def _dequantised_cache(model: Hparams, params: ContextParams) -> int:
    """A GPU's flash attention expands one layer of a quantised cache at a time."""
    if params.key_type == params.value_type == "f16":
        return 0
    width = max(model.kv_heads, default=0) * (model.key_length + model.value_length)
    return _HALF * params.cells * params.streams * width


def _logits(vocabulary: int, tokens: int) -> int:
    return _FLOAT * vocabulary * tokens


def _projector_size(projector: ModelFacts) -> int:
    """Returns its weights, which are never mapped, and the encoding of one picture or clip."""
    model = Hparams(projector.architecture, projector.hparams)
    patches = (model.number("vision.image_size") // (model.number("vision.patch_size") or 1)) ** 2
    if model.number("vision.spatial_merge_size") or "qwen" in model.text("projector_type"):
        patches = _ANY_SIZE_PATCHES
    working = (
        positions * model.number(f"{kind}.feed_forward_length")
        + positions * model.number(f"{kind}.embedding_length") * 3
        for kind, positions in (("vision", patches), ("audio", _AUDIO_FRAMES))
    )
    return sum(projector.tensors.values()) + _FLOAT * sum(working) + _tiles(model)


def _tiles(model: Hparams) -> int:
    """Some models enlarge every picture and cut it up. All tiles are held at once, in floats,
    beside the byte copies from resizing and cutting."""
    whole, tile = model.number("vision.preproc_image_size"), model.number("vision.image_size")
    return 3 * (whole**2 + tile**2) * (_FLOAT + 3) if whole > tile else 0


@dataclass
class Weights:
    """The bytes of weights. A list has an item for each block, and one for the output layer."""

    common: list[int]
    experts: list[int]
    feed_forward: list[int]
    input: int = 0
    """Always in RAM."""
    tied: int = 0
    """The part of the output layer that is the input's own table, which the CPU holds once."""
    overridden: Counter[str] = field(default_factory=Counter)


def group_weights(
    model: ModelFacts, blocks: int, used_blocks: int, overrides: Sequence[TensorOverride] = ()
) -> Weights:
    zeros = [0] * (blocks + 1)
    weights = Weights(zeros.copy(), zeros.copy(), zeros.copy())
    for name, size in model.tensors.items():
        block = _BLOCK.match(name)
        index = min(int(block[1]), blocks) if block else blocks
        if used_blocks <= index < blocks:
            continue
        if device := next((o.device for o in overrides if o.pattern.search(name)), None):
            weights.overridden[device] += size
        elif _INPUT.match(name):
            weights.input += size
        elif _EXPERTS.search(name):
            weights.experts[index] += size
        elif _FEED_FORWARD.search(name):
            weights.feed_forward[index] += size
        else:
            weights.common[index] += size
    if _is_tied(model):
        weights.tied = model.tensors[_TOKENS]
        weights.common[blocks] += weights.tied
    return weights


def _repacked_size(model: ModelFacts, engine: Engine) -> tuple[int, int]:
    """Returns the bytes that the CPU copies, and those of them that it needs in both forms."""
    types = {
        name
        for extension in engine.simd
        for name in _REPACKED.get(extension, ())
        if engine.kernels.are_stock or extension == "AMX_INT8" or name not in _READ_IN_PLACE
    }
    sizes = {n: size for n, size in model.tensors.items() if model.tensor_types.get(n) in types}
    twice = sizes.get(_TOKENS, 0) if _is_tied(model) else 0
    return twice + sum(size for name, size in sizes.items() if not _INPUT.match(name)), twice


def _is_tied(model: ModelFacts) -> bool:
    return model.kind == "generation" and _TOKENS in model.tensors and _OUTPUT not in model.tensors


@dataclass(frozen=True)
class LoadSettings:
    """The launch settings that bear on memory, apart from the placement of layers."""

    params: ContextParams
    embeds: bool = False
    is_mapped: bool = True
    repacks: bool = True
    cache_on_gpu: bool = True
    projector_on_gpu: bool = True
    longest_draft: int = 0
    drafts_with_mtp: bool = False
    draft_params: ContextParams | None = None
    draft_on_gpu: bool = True
    overrides: tuple[TensorOverride, ...] = ()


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
        architecture = OLLAMA_NAMES.get(facts.architecture, facts.architecture)
        self.hparams = Hparams(architecture, facts.hparams)
        self.layers = describe_layers(self.hparams)
        self.repacked, self.needed_twice = _repacked_size(facts, engine)
        self.is_gated = facts.kind == "generation" or any("ffn_gate" in n for n in facts.tensors)
        self.embeds_with_logits = _SKIPS_LOGITS not in engine.help
        self.limits_logits = _LIMITS_LOGITS in engine.help
        self.overhead = _ENGINE + _PER_TOKEN_OR_MERGE * (facts.vocabulary + facts.merges)
        self.overhead += _PYTHON if engine.is_wheel else 0
        self._weights: dict[object, Weights] = {}

    def weights(self, load: LoadSettings) -> Weights:
        key = load.drafts_with_mtp, load.overrides
        if key not in self._weights:
            blocks = self.hparams.blocks
            used = blocks if load.drafts_with_mtp else self.hparams.trunk
            self._weights[key] = group_weights(self.facts, blocks, used, load.overrides)
        return self._weights[key]


class Estimate:
    """Sizes a launch's buffers once, and then says what any placement of its layers holds."""

    def __init__(
        self,
        model: ModelLayout,
        load: LoadSettings,
        projector: ModelFacts | None = None,
        draft: ModelLayout | None = None,
    ) -> None:
        params, hparams = load.params, model.hparams
        self.load = load
        self.weights = model.weights(load)
        self.layers = len(model.layers) + 1
        self._model = model
        held = list(zip(model.layers, layer_sizes(model.layers, params), strict=True))
        self._kv = [0 if layer.is_mtp else size.kv for layer, size in held]
        self._recurrent = [size.recurrent for _, size in held]
        # A head runs in a context of its own, so it has working memory besides this cache.
        drafts_itself = load.drafts_with_mtp and not draft
        self._mtp = [size.kv if layer.is_mtp and drafts_itself else 0 for layer, size in held]
        cells = params.cells if any(self._kv) else params.ubatch
        self._mask = _attention(hparams, replace(params, flash_attention=True), cells)
        self._working = _attention(hparams, params, cells)
        self._working += _activations(hparams, params, is_gated=model.is_gated)
        self._gpu_working = self._working + _dequantised_cache(hparams, params)
        self._largest_part = max(*self.weights.experts, *self.weights.feed_forward)
        self._logits = 0
        if model.facts.kind == "generation" or model.embeds_with_logits:
            rows = params.ubatch
            if model.limits_logits and not load.embeds:
                rows = min(rows, params.slots * (1 + load.longest_draft))
            self._logits = _logits(model.facts.vocabulary + hparams.width, rows)
        self._projector = _projector_size(projector) if projector else 0
        self._draft_alone = self._draft_in_ram = self._draft_on_gpus = 0
        if draft and load.draft_params:
            self._size_draft(draft, load.draft_params)

    def _size_draft(self, model: ModelLayout, params: ContextParams) -> None:
        draft = Estimate(model, LoadSettings(params, longest_draft=self.load.longest_draft))
        whole = Placement(("GPU",), (1,), draft.layers) if self.load.draft_on_gpu else Placement()
        uses = (draft.use(Placement())[RAM], *draft.use(whole).values(), MemoryUse())
        sizes = [use.total - use.overhead for use in uses]
        self._draft_alone, self._draft_in_ram, self._draft_on_gpus = sizes[:3]

    @property
    def checkpoint(self) -> int:
        return _checkpoint_size(self._model.layers, self.load.params)

    def use(self, placement: Placement) -> dict[str, MemoryUse]:
        """Returns what RAM holds, and then each GPU of the placement."""
        spans = enumerate(placement.spans(self.layers))
        gpus = {placement.gpus[index]: self.on_gpu(placement, index, span) for index, span in spans}
        return {RAM: self._in_ram(placement), **gpus}

    def on_gpu(self, placement: Placement, index: int, span: range) -> MemoryUse:
        """Returns what that GPU would hold with these layers, whatever the placement's shares."""
        weights, load = self.weights, self.load
        here = slice(span.start, span.stop)
        cached = here if load.cache_on_gpu else slice(0)
        share = len(span) / placement.layers if placement.layers else 1 / len(placement.gpus)
        is_first = placement.gpus[index] == (placement.own or placement.gpus)[0]
        return MemoryUse(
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

    def _in_ram(self, placement: Placement) -> MemoryUse:
        load, has_gpu = self.load, bool(placement.gpus)
        kept = self.layers - min(placement.layers, self.layers) if has_gpu else self.layers
        cached = slice(kept if load.cache_on_gpu else self.layers)
        return MemoryUse(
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
        params = self.load.params
        rows = params.slots
        if self.load.embeds and self._model.embeds_with_logits:
            rows = params.ubatch * (2 if any(self._kv) and not has_gpu else 1)
        working = self._mask if is_idle else self._working
        return working + _logits(self._model.facts.vocabulary, rows)
