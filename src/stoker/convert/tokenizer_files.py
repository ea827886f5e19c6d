"""Reads Hugging Face's tokenizer files, SentencePiece models and chat templates."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from gguf import TokenType

from stoker.convert.files import (
    check_downloaded,
    damaged,
    read_json,
    read_optional_json,
    unsupported,
)
from stoker.convert.writer import Metadata
from stoker.files import read_text
from stoker.units import MIB, format_bytes

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
SENTENCEPIECE = "tokenizer.model"
WORD_LIST = "vocab.txt"

TokenId = Annotated[int, msgspec.Meta(ge=0)]

MAX_MODEL_BYTES = 32 * MIB

# Field numbers of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BPE = 3, 2
_ADD_DUMMY_PREFIX = 3

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
MORE_TEMPLATES = "additional_chat_templates"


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


class TokenizerStep(msgspec.Struct):
    """A normaliser, pre-tokenizer or post-processor, or a sequence of them."""

    type: str
    normalizers: list["TokenizerStep"] = []
    pretokenizers: list["TokenizerStep"] = []
    processors: list["TokenizerStep"] = []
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


def flatten(step: TokenizerStep | None) -> Iterator[TokenizerStep]:
    if step and step.type == "Sequence":
        for inner in (*step.normalizers, *step.pretokenizers, *step.processors):
            yield from flatten(inner)
    elif step:
        yield step


class TokenizerModel(msgspec.Struct):
    # A Unigram model's vocabulary is a list.
    vocab: dict[str, TokenId] | list[Any]
    type: str | None = None
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool | None = None
    ignore_merges: bool | None = None
    continuing_subword_prefix: str | None = None


class TokenizerJson(msgspec.Struct):
    model: TokenizerModel
    added_tokens: list[AddedToken] = []
    normalizer: TokenizerStep | None = None
    pre_tokenizer: TokenizerStep | None = None
    post_processor: TokenizerStep | None = None


class TokenizerConfig(msgspec.Struct):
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
    pipeline: TokenizerJson | None
    settings: TokenizerConfig
    special_tokens: TokenizerConfig
    added: dict[int, AddedToken]

    def named_token(self, role: str) -> str | None:
        token = getattr(self.settings, f"{role}_token") or getattr(
            self.special_tokens, f"{role}_token"
        )
        return token.content if isinstance(token, AddedToken) else token


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    pipeline = (
        read_json(folder / TOKENIZER, TokenizerJson) if (folder / TOKENIZER).exists() else None
    )
    settings = read_optional_json(folder / SETTINGS, TokenizerConfig)
    plain = read_optional_json(folder / ADDED_TOKENS, dict[str, TokenId])
    added = {number: AddedToken(text) for text, number in plain.items()}
    added |= {token.id: token for token in (pipeline.added_tokens if pipeline else ())}
    added |= settings.added_tokens_decoder
    special_tokens = read_optional_json(folder / SPECIAL_TOKENS, TokenizerConfig)
    return TokenizerFiles(folder, pipeline, settings, special_tokens, added)


@dataclass(frozen=True)
class VocabPiece:
    text: str
    score: float
    type: TokenType
    """SentencePiece and GGUF number the types alike."""


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[VocabPiece]
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    """Reads the few fields that llama.cpp needs, without the protobuf library."""
    check_downloaded(path)
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise damaged(path, f"it is over the limit of {format_bytes(MAX_MODEL_BYTES)}")
    pieces, trainer, normalizer = [], {}, {}
    try:
        for number, value in _fields(path.read_bytes()):
            if number == _PIECES:
                pieces.append(_piece(dict(_fields(value))))
            elif number == _TRAINER:
                trainer = dict(_fields(value))
            elif number == _NORMALIZER:
                normalizer = dict(_fields(value))
        if not pieces or not trainer:
            raise ValueError("incomplete")
    except (ValueError, LookupError, struct.error) as error:
        raise damaged(path, "it is not a whole SentencePiece model") from error
    if trainer.get(_MODEL_TYPE) != bytes([_BPE]):
        raise unsupported("a SentencePiece tokenizer that is not BPE")
    return SentencePieceModel(pieces, normalizer.get(_ADD_DUMMY_PREFIX) != b"\0")


class _TemplateFile(msgspec.Struct):
    chat_template: str | list[NamedTemplate] | None = None


def template_metadata(files: TokenizerFiles) -> Metadata:
    templates = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in _named(files).items()}
    metadata: Metadata = {}
    if default := templates.pop("default", None):
        metadata["tokenizer.chat_template"] = default
    if templates:
        metadata["tokenizer.chat_templates"] = sorted(templates)
    return metadata | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}


def _piece(fields: dict[int, bytes]) -> VocabPiece:
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    kind = TokenType(fields[_TYPE][0]) if _TYPE in fields else TokenType.NORMAL
    return VocabPiece(fields[_TEXT].decode(), score, kind)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each protobuf field's number and bytes. An integer below 128 is its own byte."""
    position = 0
    while position < len(message):
        key, start = _varint(message, position)
        if key & 7 == _VARINT:
            _, position = _varint(message, start)
        elif key & 7 == _LENGTH_DELIMITED:
            length, start = _varint(message, start)
            position = start + length
        else:
            position = start + _FIXED_SIZES[key & 7]
        if position > len(message) or key < 8:
            raise ValueError("not a field")
        yield key >> 3, message[start:position]


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("unfinished integer")


def _named(files: TokenizerFiles) -> dict[str, str]:
    folder = files.folder
    if (folder / TEMPLATE).exists():
        paths = {path.stem: path for path in sorted((folder / MORE_TEMPLATES).glob("*.jinja"))}
        paths["default"] = folder / TEMPLATE
        for path in paths.values():
            check_downloaded(path)
        return {name: read_text(path) for name, path in paths.items()}
    separate = read_optional_json(folder / TEMPLATE_JSON, _TemplateFile).chat_template
    found = separate or files.settings.chat_template or []
    if isinstance(found, str):
        return {"default": found}
    return {template.name: template.template for template in found}
