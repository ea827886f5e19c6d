"""SmolVLM's image encoder and connector, which llama.cpp loads from a file of their own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from stoker.convert.config import Count, VisionConfig
from stoker.convert.documents import read_json, read_optional_json, unsupported
from stoker.convert.tensors import Blueprint, Checkpoint, Module, Value, layers, prefixed

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"

_ALWAYS_TILED = "The engine resizes images and splits them into tiles, which this model turns off."
_Channel = Annotated[float, msgspec.Meta(ge=0, le=255)]


class _Size(msgspec.Struct):
    longest_edge: Count | None = None


class _ImageProcessor(msgspec.Struct):
    image_mean: tuple[_Channel, _Channel, _Channel]
    image_std: tuple[_Channel, _Channel, _Channel]
    size: _Size = msgspec.field(default_factory=_Size)
    do_rescale: bool = True
    do_normalize: bool = True
    do_resize: bool = True
    do_image_splitting: bool = True


class _Processor(msgspec.Struct):
    image_processor: _ImageProcessor | None = None


def projector_blueprint(
    folder: Path, config: VisionConfig, scale_factor: int, text_width: int, checkpoint: Checkpoint
) -> Blueprint:
    # transformers 5 nests these settings in the processor's file.
    nested = read_optional_json(folder / PROCESSOR, _Processor).image_processor
    images = nested or read_json(folder / PREPROCESSOR, _ImageProcessor)
    if not (images.do_rescale and images.do_normalize):
        raise unsupported("a vision model whose pixels are not rescaled and normalised")
    metadata: dict[str, Value] = {
        "has_vision_encoder": True,
        "projector_type": "idefics3",
        "use_gelu": True,
        "vision.projection_dim": text_width,
        "vision.image_size": config.image_size,
        "vision.preproc_image_size": images.size.longest_edge or config.image_size,
        "vision.patch_size": config.patch_size,
        "vision.embedding_length": config.hidden_size,
        "vision.feed_forward_length": config.intermediate_size,
        "vision.block_count": config.num_hidden_layers,
        "vision.attention.head_count": config.num_attention_heads,
        "vision.attention.layer_norm_epsilon": config.layer_norm_eps,
        "vision.image_mean": list(images.image_mean),
        "vision.image_std": list(images.image_std),
        "vision.projector.scale_factor": scale_factor,
    }
    tensors = checkpoint.take(_modules(config, scale_factor, text_width))
    notes = () if images.do_resize and images.do_image_splitting else (_ALWAYS_TILED,)
    return Blueprint("clip", prefixed("clip", metadata), tensors, notes)


def _modules(config: VisionConfig, scale_factor: int, text_width: int) -> Iterator[Module]:
    width, inner, patch = config.hidden_size, config.intermediate_size, config.patch_size
    patches = (config.image_size // patch) ** 2
    yield Module(
        "vision_model.embeddings.patch_embedding",
        "v.patch_embd",
        (width, 3, patch, patch),
        "required",
        exact=True,
    )
    yield Module(
        "vision_model.embeddings.position_embedding",
        "v.position_embd",
        (patches, width),
        exact=True,
    )
    layer = [
        Module("layer_norm1", "ln1", (width,), "required"),
        Module("self_attn.q_proj", "attn_q", (width, width), "required"),
        Module("self_attn.k_proj", "attn_k", (width, width), "required"),
        Module("self_attn.v_proj", "attn_v", (width, width), "required"),
        Module("self_attn.out_proj", "attn_out", (width, width), "required"),
        Module("layer_norm2", "ln2", (width,), "required"),
        Module("mlp.fc1", "ffn_up", (inner, width), "required"),
        Module("mlp.fc2", "ffn_down", (width, inner), "required"),
    ]
    yield from layers(config.num_hidden_layers, "vision_model.encoder.layers", "v.blk", layer)
    yield Module("vision_model.post_layernorm", "v.post_ln", (width,), "required")
    yield Module(
        "connector.modality_projection.proj", "mm.model.fc", (text_width, width * scale_factor**2)
    )
