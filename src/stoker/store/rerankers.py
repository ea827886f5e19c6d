"""BERT cross-encoders that rank wrongly, here or on other servers, told by their headers."""

from collections.abc import Sequence
from pathlib import Path

from stoker.errors import InputError
from stoker.facts.model import Model
from stoker.facts.rerank import marks_queries
from stoker.gguf import Header, read_header

_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"


def check_reranker(model: Model) -> None:
    """Raises InputError for a file that lacks what its scores depend on."""
    header = read_header(model.weights[0])
    if header.text("general.architecture") == "bert" and (lack := _lack(header, model.weights)):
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


def _lack(header: Header, shards: Sequence[Path]) -> str | None:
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
