"""The parts of Hugging Face's tokenizer files that a conversion reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stoker.convert.documents import read_json, read_optional_json

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
SENTENCEPIECE = "tokenizer.model"
WORD_LIST = "vocab.txt"

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Reference(msgspec.Struct):
    id: str


class TemplatePiece(msgspec.Struct):
    special: _Reference | None = msgspec.field(name="SpecialToken", default=None)


class Step(msgspec.Struct):
    """A normaliser, pre-tokenizer or post-processor, or a sequence of them."""

    type: str
    normalizers: list["Step"] = []
    pretokenizers: list["Step"] = []
    processors: list["Step"] = []
    pattern: dict[str, str] = {}
    behavior: str | None = None
    invert: bool = False
    use_regex: bool = True
    add_prefix_space: bool | None = None
    prepend_scheme: str | None = None
    individual_digits: bool = False
    lowercase: bool | None = None
    handle_chinese_chars: bool | None = None
    strip_accents: bool | None = None
    single: list[TemplatePiece] = []


def flatten(step: Step | None) -> Iterator[Step]:
    if step and step.type == "Sequence":
        for inner in (*step.normalizers, *step.pretokenizers, *step.processors):
            yield from flatten(inner)
    elif step:
        yield step


class Model(msgspec.Struct):
    # A Unigram model's vocabulary is a list.
    vocab: dict[str, TokenId] | list[Any]
    type: str | None = None
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool | None = None
    ignore_merges: bool | None = None
    continuing_subword_prefix: str | None = None


class Pipeline(msgspec.Struct):
    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class Settings(msgspec.Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    cls_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    do_lower_case: bool | None = True
    do_basic_tokenize: bool | None = None
    tokenize_chinese_chars: bool | None = None
    word_tokenizer_type: str | None = None
    strip_accents: bool | None = None
    added_tokens_decoder: dict[TokenId, AddedToken] = {}
    chat_template: str | list[NamedTemplate] | None = None


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    pipeline: Pipeline | None
    settings: Settings
    special_tokens: Settings
    added: dict[int, AddedToken]

    def named_token(self, role: str) -> str | None:
        token = getattr(self.settings, f"{role}_token") or getattr(
            self.special_tokens, f"{role}_token"
        )
        return token.content if isinstance(token, AddedToken) else token


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    pipeline = read_json(folder / TOKENIZER, Pipeline) if (folder / TOKENIZER).exists() else None
    settings = read_optional_json(folder / SETTINGS, Settings)
    plain = read_optional_json(folder / ADDED_TOKENS, dict[str, TokenId])
    added = {number: AddedToken(text) for text, number in plain.items()}
    added |= {token.id: token for token in (pipeline.added_tokens if pipeline else ())}
    added |= settings.added_tokens_decoder
    special_tokens = read_optional_json(folder / SPECIAL_TOKENS, Settings)
    return TokenizerFiles(folder, pipeline, settings, special_tokens, added)
