"""Recognises, by their headers, the GGUF files that llama.cpp would fail on or serve wrongly.

Ollama converted many models before llama.cpp had settled on a layout for them, and translates those
files as it loads them (`llama/compat` in its source). Its own tests for that are broader than
these, since a needless translation is harmless and a needless refusal is not.

A BERT cross-encoder must tell query tokens from document tokens, but llama.cpp gives every token
the same type. A reranker that stoker converted therefore has a second copy of each token for the
query, spelled as `query_word` does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.gguf.header import Header, Skipped, read_header
from stoker.models.model import Model

_VISION_PREFIXES = ("v.", "mm.", "model.vision_tower.")
_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
# A caseless letter that no normalisation changes, found in one manuscript.
_MARK = "\ua66e"


@dataclass(frozen=True)
class _Marker:
    cause: str
    shows: Callable[[Header], bool]


def _has_tensor(header: Header, *prefixes: str) -> bool:
    return any(tensor.name.startswith(prefixes) for tensor in header.tensors)


def _has_key(header: Header, *keys: str) -> bool:
    architecture = header.text("general.architecture")
    return any(f"{architecture}.{key}" in header.metadata for key in keys)


def _rows(header: Header, name: str) -> int | None:
    return next((t.shape[-1] for t in header.tensors if t.name == name and t.shape), None)


def _tensors(*prefixes: str) -> _Marker:
    return _Marker("it has tensors under Ollama's names", lambda h: _has_tensor(h, *prefixes))


def _keys(*keys: str) -> _Marker:
    return _Marker("it has settings under Ollama's names", lambda h: _has_key(h, *keys))


def _lacks(key: str) -> _Marker:
    return _Marker(f"it lacks the setting {key}", lambda h: not _has_key(h, key))


def _has_spare_tokens(header: Header) -> bool:
    tokens, rows = header.metadata.get("tokenizer.ggml.tokens"), _rows(header, "token_embd.weight")
    return isinstance(tokens, Skipped) and rows is not None and tokens.length > rows


def _has_unequal_embeddings(header: Header) -> bool:
    rows = {_rows(header, "token_embd.weight"), _rows(header, "per_layer_token_embd.weight")}
    return None not in rows and len(rows) > 1


def _has_character_map_as_text(header: Header) -> bool:
    value = header.metadata.get("tokenizer.ggml.precompiled_charsmap")
    if isinstance(value, tuple):
        return any(isinstance(item, str) for item in value)
    return isinstance(value, Skipped) and value.holds_strings


_OWN_ARCHITECTURE = _Marker("its architecture has a name that only Ollama uses", lambda _: True)
_ENCODERS_INSIDE = _Marker(
    "its vision or audio tensors are inside the model's file",
    lambda header: _has_tensor(header, *_VISION_PREFIXES, "a."),
)
_BARE_TIME_STEP = _Marker(
    "it has tensors under Ollama's names",
    lambda header: any(tensor.name.endswith(".ssm_dt") for tensor in header.tensors),
)
_QWEN35 = (
    _tensors("mtp."),
    _BARE_TIME_STEP,
    _keys("ssm.v_head_reordered", "rope.mrope_interleaved"),
)
_GEMMA3 = (
    _keys("rope.global.freq_base", "rope.local.freq_base"),
    _lacks("attention.layer_norm_rms_epsilon"),
    _Marker("it has more tokens than embeddings", _has_spare_tokens),
)
_GEMMA3N = (_Marker("its two tables of embeddings differ in length", _has_unequal_embeddings),)
_GEMMA4 = (
    _Marker("it names the wrong tokenizer", lambda h: h.text("tokenizer.ggml.model") == "llama"),
)
_LFM2 = (
    _Marker(
        "it has tensors under Ollama's names",
        lambda h: _has_tensor(h, "output_norm.") and not _has_tensor(h, "token_embd_norm."),
    ),
)
_MISTRAL3 = (_keys("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),)


@dataclass(frozen=True)
class _Family:
    architecture: str
    name: str
    markers: tuple[_Marker, ...] = ()
    """Any one is enough, as are vision or audio tensors inside."""
    example: str = ""
    """A repository on Hugging Face with one size of it."""


_FAMILIES = (
    _Family("gemma3", "Gemma 3", _GEMMA3, "ggml-org/gemma-3-4b-it-GGUF"),
    _Family("gemma3n", "Gemma 3n", _GEMMA3N, "ggml-org/gemma-3n-E4B-it-GGUF"),
    _Family("gemma4", "Gemma 4", _GEMMA4),
    _Family("gptoss", "gpt-oss", (_OWN_ARCHITECTURE,), "ggml-org/gpt-oss-20b-GGUF"),
    _Family("qwen25vl", "Qwen2.5-VL", (_OWN_ARCHITECTURE,), "ggml-org/Qwen2.5-VL-7B-Instruct-GGUF"),
    _Family("qwen3vl", "Qwen3-VL", (_lacks("rope.dimension_sections"),)),
    _Family("qwen3vlmoe", "Qwen3-VL", (_lacks("rope.dimension_sections"),)),
    _Family("qwen35", "Qwen3.5", _QWEN35),
    _Family("qwen35moe", "Qwen3.5", _QWEN35),
    _Family("qwen3next", "Qwen3-Next", (_BARE_TIME_STEP,)),
    _Family("mistral3", "this Mistral model", _MISTRAL3),
    _Family("llama4", "Llama 4"),
    _Family("lfm2", "LFM2", _LFM2),
    _Family("olmo3", "Olmo 3", (_OWN_ARCHITECTURE,)),
    _Family("glm4moelite", "GLM-4.7-Flash", (_OWN_ARCHITECTURE,)),
    _Family("glmocr", "GLM-OCR", (_OWN_ARCHITECTURE,)),
    _Family("deepseekocr", "DeepSeek-OCR", (_OWN_ARCHITECTURE,)),
    _Family("nemotron_h_omni", "Nemotron 3 Omni", (_OWN_ARCHITECTURE,)),
    _Family(
        "nemotron_h_moe",
        "Nemotron 3",
        (_tensors("mtp.", "blk.0.ffn_latent_in", "blk.1.ffn_latent_in"),),
    ),
    _Family(
        "laguna",
        "Laguna",
        (_keys("rope.swa.dimension_count", "rope.swa.freq_base"), _tensors("blk.0.attn_g.")),
    ),
    _Family(
        "bert",
        "this embedding model",
        (_Marker("its tokenizer's character map is stored as text", _has_character_map_as_text),),
    ),
)
# Ollama files this under the architecture of Gemma 3, so it has to be told apart first.
_EMBEDDING_GEMMA = _Family(
    "gemma3", "EmbeddingGemma", (_tensors("dense.0."),), "ggml-org/embeddinggemma-300M-GGUF"
)


def patch_needed(model: Model) -> str | None:
    """Returns why only Ollama's engine can read the model and what to pull instead, or None."""
    try:
        shards = list(map(read_header, model.weights))
        projector = read_header(model.projector) if model.projector else None
    except InputError:
        return None  # Whoever launches it names that fault.
    return ollama_form(model.name, shards, projector)


def ollama_form(name: str, shards: Sequence[Header], projector: Header | None) -> str | None:
    """Works like `patch_needed`, from the headers alone."""
    first, *others = shards
    header = replace(first, tensors=sum((shard.tensors for shard in others), first.tensors))
    family = _family(header)
    cause = next(
        (marker.cause for marker in (_ENCODERS_INSIDE, *family.markers) if marker.shows(header)), ""
    )
    if not cause and projector and _lacks_projector_type(projector):
        cause = "its projector does not say what type it is"
    if not cause:
        return None
    example = f", such as hf.co/{family.example}" if family.example else ""
    return (
        f"{name} is in a form that only Ollama's patched engine reads: {cause}. Pull a GGUF "
        f"of {family.name} that was made for llama.cpp, with `stoker pull hf.co/ORG/REPO`{example}."
    )


def _family(header: Header) -> _Family:
    architecture = header.text("general.architecture")
    if architecture == _EMBEDDING_GEMMA.architecture and _has_tensor(header, "dense.0."):
        return _EMBEDDING_GEMMA
    known = (family for family in _FAMILIES if family.architecture == architecture)
    return next(known, _Family(architecture, "the same model"))


def _lacks_projector_type(projector: Header) -> bool:
    """Recognises the projectors of the first LLaVA files."""
    has_type = _has_key(projector, "projector_type", "vision.projector_type")
    return projector.metadata.get("clip.has_vision_encoder") is True and not has_type


def query_word(token: int) -> str:
    return f"{_MARK}{token}"


def tokenize_request(query: str) -> dict[str, object]:
    """Returns a body for /tokenize, whose first word shows if the model has query tokens."""
    return {"content": f"{query_word(0)} {query}", "with_pieces": True}


def marked_query(query: str, tokens: Sequence[Mapping[str, Any]]) -> str:
    """Spells the query in query tokens, given /tokenize's reply. Other models get it as it is."""
    if not tokens or str(tokens[0]["piece"]).strip() != query_word(0):
        return query
    return " ".join(query_word(token["id"]) for token in tokens[1:])


def marks_queries(template: str) -> bool:
    """Returns whether a GGUF with this rerank template has query tokens."""
    return template.startswith(_MARK)


def check_reranker(model: Model) -> None:
    """Raises InputError for a file that lacks what its scores depend on."""
    header = read_header(model.weights[0])
    if header.text("general.architecture") == "bert" and (
        lack := _reranker_defect(header, model.weights)
    ):
        raise InputError(
            f"{model.name} would rank wrongly: this GGUF of a BERT cross-encoder {lack}. Have "
            "stoker convert the original safetensors, with `stoker pull hf.co/ORG/REPO` (such as "
            "hf.co/cross-encoder/ms-marco-MiniLM-L6-v2) or `stoker import FOLDER NAME`."
        )


def check_shareable(model: Model) -> None:
    """Raises InputError for a file that only stoker serves rightly."""
    if marks_queries(read_header(model.weights[0]).text(_RERANK_TEMPLATE)):
        raise InputError(
            f"{model.name} is a BERT cross-encoder that stoker converted, and any other server "
            "would load it and rank wrongly, so it is not pushed. On the other machine, `stoker "
            "pull` or `stoker import` the original safetensors."
        )


def _reranker_defect(header: Header, shards: Sequence[Path]) -> str | None:
    names = {t.name for shard in (header, *map(read_header, shards[1:])) for t in shard.tensors}
    if names.isdisjoint(("cls.weight", "cls.output.weight")):
        return None
    if "cls.weight" not in names:
        return "lacks the pooling layer, which llama.cpp's converter drops"
    # RoBERTa and XLM-R have other tokenizers, which give every token the first type.
    has_types = (
        header.text("tokenizer.ggml.model") == "bert"
        and header.integer("tokenizer.ggml.token_type_count") > 1
    )
    if has_types and not marks_queries(header.text(_RERANK_TEMPLATE)):
        return "tells query from document by token types, which llama.cpp does not have"
    return None
