"""Working memory. These are estimates, fitted to the buffer sizes that engines print."""

from stoker.facts.model import ModelFacts
from stoker.launch.memory.caches import Context
from stoker.launch.memory.hparams import Hparams

_FLOAT, _HALF = 4, 2
# Encoders that take pictures of any size reserve for about this many patches.
_ANY_SIZE_PATCHES = 8464
_AUDIO_FRAMES = 1500


def activations(model: Hparams, context: Context, *, is_gated: bool) -> int:
    """One layer's intermediate results for a micro-batch; every layer reuses the space."""
    experts = model.largest("expert_used_count")
    dense = model.largest("feed_forward_length")
    hidden = max(
        dense,
        experts * (model.largest("expert_feed_forward_length") or dense),
        2 * model.number("ssm.inner_size"),
    )
    per_token = 3 * hidden + (5 + experts) * model.width if is_gated else hidden + 6 * model.width
    return _FLOAT * context.ubatch * per_token


def attention(model: Hparams, context: Context, cells: int) -> int:
    """The mask, and without flash attention every head's scores as well."""
    if context.flash_attention:
        return _HALF * context.ubatch * cells
    return _FLOAT * context.ubatch * cells * (1 + max(model.heads, default=0))


def dequantised_cache(model: Hparams, context: Context) -> int:
    """A GPU's flash attention expands one layer of a quantised cache at a time."""
    if context.key_type == context.value_type == "f16":
        return 0
    width = max(model.kv_heads, default=0) * (model.key_length + model.value_length)
    return _HALF * context.cells * context.streams * width


def logits(vocabulary: int, tokens: int) -> int:
    return _FLOAT * vocabulary * tokens


def projector_size(projector: ModelFacts) -> int:
    """Its weights, which are read and never mapped, and the encoding of one picture or clip."""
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
