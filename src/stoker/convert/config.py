"""Parses config.json, and refuses what the engine would compute in another way."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import gguf
import msgspec

from stoker.convert.files import NotBuiltInError, unsupported
from stoker.errors import InputError

Section = TypeVar("Section")

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]
Weight = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]
VocabularySize = Annotated[int, msgspec.Meta(ge=1, le=2**21)]
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
# "dynamic" changes nothing within the trained context.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_DEFAULT_WINDOW = 4096
# llama.cpp's converter names any other method only once it has the weights.
_READ_BY_LLAMA_CPP = ("bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")
_TASK = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)$")
# Families that llama.cpp runs under another name than transformers gives them.
_RENAMED = frozenset({
    *("cohere", "deepseekv2", "deepseekv3", "distilbert", "granitemoehybrid", "mixtral", "olmo3"),
    *("phi", "qwen25vl", "roberta", "xlmroberta"),
})  # fmt: skip


@dataclass(frozen=True)
class ModelFamily:
    architecture: str
    """llama.cpp's name for the architecture."""
    task: Literal["generate", "embed", "rerank"] = "generate"
    vision: bool = False
    has_window: bool = False
    """Whether `sliding_window` applies without `use_sliding_window`."""


_FAMILIES = {
    "LlamaForCausalLM": ModelFamily("llama"),
    "LLaMAForCausalLM": ModelFamily("llama"),
    "LlamaModel": ModelFamily("llama", "embed"),
    "MistralForCausalLM": ModelFamily("llama", has_window=True),
    "MistralModel": ModelFamily("llama", "embed", has_window=True),
    "Qwen2ForCausalLM": ModelFamily("qwen2"),
    "Qwen2Model": ModelFamily("qwen2", "embed"),
    "Qwen3ForCausalLM": ModelFamily("qwen3"),
    "Qwen3Model": ModelFamily("qwen3", "embed"),
    "BertModel": ModelFamily("bert", "embed"),
    "BertForMaskedLM": ModelFamily("bert", "embed"),
    "BertForSequenceClassification": ModelFamily("bert", "rerank"),
    "Idefics3ForConditionalGeneration": ModelFamily("llama", vision=True),
    "SmolVLMForConditionalGeneration": ModelFamily("llama", vision=True),
}


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Weight | None = None
    mscale_all_dim: Weight | None = None
    truncate: bool = True
    # With these, each kind of layer has settings of its own.
    full_attention: Any = None
    sliding_attention: Any = None

    @property
    def kind(self) -> str:
        return (self.rope_type or self.type or "default").lower()


class DecoderConfig(msgspec.Struct):
    """The defaults match transformers', which leaves them out of a nested config."""

    vocab_size: VocabularySize = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool | None = None
    is_causal: bool | None = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    original_max_position_embeddings: Count | None = None
    sliding_window: Annotated[int, msgspec.Meta(lt=2**31)] | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    @property
    def context_length(self) -> int:
        """The usable context. It ends at a sliding window, which the engine does not apply."""
        if self.layer_types is None:
            slides = self.max_window_layers < self.num_hidden_layers
        else:
            slides = "sliding_attention" in self.layer_types
        window = self.sliding_window or 0
        if self.use_sliding_window and slides and window > 0:
            return min(window, self.max_position_embeddings)
        return self.max_position_embeddings

    @property
    def original_context_length(self) -> int | None:
        """The context before RoPE scaling. transformers prefers the outer of the two keys."""
        return self.original_max_position_embeddings or self.rope.original_max_position_embeddings

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope()

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class BertConfig(msgspec.Struct):
    vocab_size: VocabularySize = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str | None = None
    id2label: dict[Any, str] | None = None
    is_decoder: bool | None = None


class VisionConfig(msgspec.Struct):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"
    scale_factor: Count = 2
    """How many image patches, along each side, are merged into one token. It is a top-level key."""


class TokenIds(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class _TopLevel(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None
    quantization_config: dict[str, Any] | None = None
    # MLX's spelling.
    quantization: Any = None
    is_encoder_decoder: bool | None = None
    per_layer_config: Any = None
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None
    scale_factor: Count = 2


@dataclass(frozen=True)
class CheckpointConfig:
    family: ModelFamily
    text: DecoderConfig | BertConfig
    token_ids: TokenIds
    vision: VisionConfig | None


def parse_config(document: Mapping[str, Any]) -> CheckpointConfig:
    top_level = _section(document, _TopLevel)
    family = _family(top_level)
    text = {**document, **(top_level.text_config or {})}
    return CheckpointConfig(
        family,
        _bert(text, family) if family.architecture == "bert" else _decoder(text, family),
        _section(text, TokenIds),
        _vision(top_level) if family.vision else None,
    )


def _section(document: Mapping[str, Any], kind: type[Section]) -> Section:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"config.json is not valid: {error}. Download it again.") from error


def _family(top_level: _TopLevel) -> ModelFamily:
    if not top_level.architectures:
        raise InputError(
            "config.json names no architecture, so this is no language model that stoker can "
            "convert. Check the repository or the folder."
        )
    name = top_level.architectures[0]
    if top_level.is_encoder_decoder and name.endswith("ForConditionalGeneration"):
        what = f"{name[:80]!r}, since llama-server runs no encoder-decoder model"
        raise unsupported(what, llama_cpp_runs_it=False)
    runs = name in _FAMILIES or _is_in_llama_cpp(name)
    if top_level.quantization_config or top_level.quantization:
        method = str((top_level.quantization_config or {}).get("quant_method", "unnamed method"))
        refusal = NotBuiltInError if method in _READ_BY_LLAMA_CPP else unsupported
        what = f"a checkpoint that is already quantised ({method[:40]!r})"
        raise refusal(what, llama_cpp_runs_it=runs)
    if name not in _FAMILIES:
        raise NotBuiltInError(
            f"the architecture {name[:80]!r} (it converts Llama, Mistral, Qwen2, Qwen3, BERT "
            "and SmolVLM)",
            llama_cpp_runs_it=runs,
        )
    if top_level.per_layer_config:
        raise unsupported("a model whose layers have settings of their own")
    inner = (top_level.text_config or {}).get("model_type", "llama")
    if inner not in ("llama", "vllama3"):
        raise NotBuiltInError(f"a vision model built on {str(inner)[:40]!r}")
    return _FAMILIES[name]


def _is_in_llama_cpp(architecture: str) -> bool:
    """Tells by the name, so a family that llama.cpp has may be missed."""
    known = {re.sub("[-_]", "", name) for name in gguf.MODEL_ARCH_NAMES.values()} - {"clip"}
    return _TASK.sub("", architecture).replace("_", "").lower() in known | _RENAMED


def _decoder(document: Mapping[str, Any], family: ModelFamily) -> DecoderConfig:
    defaults: dict[str, Any] = {"head_dim": 128} if family.architecture == "qwen3" else {}
    config = _section({**defaults, **document, **_window(document, family)}, DecoderConfig)
    if others := set(config.layer_types or ()) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"a model with layers of the type {min(others)[:40]!r}")
    if config.rope.full_attention or config.rope.sliding_attention:
        raise unsupported("a model with rope settings for each type of layer")
    if config.rope.kind == "yarn" and not config.rope.truncate:
        raise unsupported("YaRN scaling without `truncate`")
    _check_activation(config.hidden_act, ("silu", "swish"))
    if config.rope.kind not in _ROPE_TYPES:
        raise unsupported(f"the rope scaling {config.rope.kind[:40]!r}")
    if (config.rope.partial_rotary_factor or config.partial_rotary_factor or 1) != 1:
        raise unsupported("a model with partial rotary embeddings")
    if config.head_size % 2 or not config.head_size or config.num_attention_heads % config.kv_heads:
        raise unsupported("attention heads of these sizes")
    heads_fill_width = config.head_size * config.num_attention_heads == config.hidden_size
    if family.architecture == "qwen2" and not heads_fill_width:
        raise unsupported("a Qwen2 model whose head_dim is not hidden_size / num_attention_heads")
    return config


def _window(document: Mapping[str, Any], family: ModelFamily) -> dict[str, Any]:
    """Returns the sliding window in Qwen's keys. Mistral's is always on, and Llama has none."""
    window = {"sliding_window": document.get("sliding_window", _DEFAULT_WINDOW)}
    if family.architecture != "llama":
        return window
    if family.has_window:
        return window | {"use_sliding_window": True, "max_window_layers": 0}
    return {"sliding_window": None}


def _bert(document: Mapping[str, Any], family: ModelFamily) -> BertConfig:
    config = _section(document, BertConfig)
    _check_activation(config.hidden_act, _GELU)
    if config.position_embedding_type not in (None, "absolute"):
        raise unsupported("a BERT model without absolute positions")
    if config.is_decoder:
        raise unsupported("a BERT model that is a decoder")
    if config.hidden_size % config.num_attention_heads:
        raise unsupported("attention heads of these sizes")
    # transformers leaves id2label out when it is the default pair.
    labels = len(config.id2label) if config.id2label else 2
    if family.task == "rerank" and labels != 1:
        raise unsupported(f"a classifier with {labels} labels (a reranker has one)")
    return config


def _vision(top_level: _TopLevel) -> VisionConfig:
    given = {**(top_level.vision_config or {}), "scale_factor": top_level.scale_factor}
    config = _section(given, VisionConfig)
    _check_activation(config.hidden_act, _GELU)
    return config


def _check_activation(name: str, computed_by_engine: tuple[str, ...]) -> None:
    if name not in computed_by_engine:
        raise unsupported(f"this architecture with the activation {name[:40]!r}")
