"""Builds llama.cpp's vocabulary for byte-level BPE, SentencePiece BPE and WordPiece."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gguf import TokenType

from stoker.convert.files import NotBuiltInError, check_downloaded, damaged, missing, unsupported
from stoker.convert.tensors import Value
from stoker.convert.tokenizer.files import (
    SENTENCEPIECE,
    TOKENIZER,
    WORD_LIST,
    Pipeline,
    TokenizerFiles,
    TokenizerStep,
    VocabPiece,
    flatten,
    read_sentencepiece,
)
from stoker.errors import InputError
from stoker.files import read_text

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_CASED_WORD = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
)
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join((_WORD, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE))
_QWEN2 = "|".join((_WORD, _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE))
_TEKKEN = "|".join((_CASED_WORD, _DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE))

# The patterns applied in turn, and whether a word in the vocabulary skips the merges.
_NAMES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_TEKKEN,), True): "tekken",
}

SPACE = "\u2581"
# BERT's tokenizer takes these when its settings name no others.
BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_BERT_STEPS = ("BertNormalizer", "BertPreTokenizer", "Lowercase", "StripAccents", "NFC", "NFD")

# Control tokens that their authors often leave unmarked, such as Qwen's <|fim_prefix|>.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ADDED_SCORE = -1000.0
_UNUSED_SCORE = -10000.0


def is_byte_level(pipeline: Pipeline) -> bool:
    return any(step.type == "ByteLevel" for step in flatten(pipeline.pre_tokenizer))


def pre_tokenizer_name(pipeline: Pipeline) -> str:
    """Names the llama.cpp pre-tokenizer that splits text as tokenizer.json does.

    There is no default, since a wrong name would load and quietly degrade every answer.
    """
    for step in flatten(pipeline.normalizer):
        if step.type != "NFC":
            raise NotBuiltInError(f"a byte-level tokenizer with the normaliser {step.type[:40]!r}")
    steps = [step for step in flatten(pipeline.pre_tokenizer) if not _only_maps_bytes(step)]
    name = _NAMES.get((tuple(map(_pattern, steps)), bool(pipeline.model.ignore_merges)))
    if name is None:
        raise NotBuiltInError("this tokenizer, which splits text in a way that it does not know")
    return name


@dataclass(frozen=True)
class Vocabulary:
    model: str
    """llama.cpp's name for the algorithm."""
    pieces: list[VocabPiece]
    options: Mapping[str, Value | None] = field(default_factory=dict)


def decoder_vocabulary(files: TokenizerFiles, size: int) -> Vocabulary:
    pipeline = files.pipeline
    if pipeline and is_byte_level(pipeline):
        return _byte_level(files, pipeline, size)
    if (files.folder / SENTENCEPIECE).exists():
        model = read_sentencepiece(files.folder / SENTENCEPIECE)
        return _sentencepiece(files, enumerate(model.pieces), model.adds_space, size)
    if pipeline is None:
        raise missing(files.folder / TOKENIZER)
    if not pipeline.model.byte_fallback:
        raise unsupported("a tokenizer that is neither byte-level BPE nor SentencePiece BPE")
    return _sentencepiece(files, _scored_by_merges(pipeline), _adds_space(pipeline), size)


def wordpiece_vocabulary(files: TokenizerFiles, size: int) -> Vocabulary:
    lowercase, strip_accents = files.settings.do_lower_case, files.settings.strip_accents
    if pipeline := files.pipeline:
        words = _numbered(pipeline)
        if pipeline.model.continuing_subword_prefix != "##":
            raise unsupported("a BERT model whose tokenizer is not WordPiece")
        steps = list(flatten(pipeline.normalizer))
        lowercase = any(step.lowercase or step.type == "Lowercase" for step in steps)
        choices = [step.type == "StripAccents" or step.strip_accents for step in steps]
        strip_accents = next((choice for choice in reversed(choices) if choice is not None), None)
    elif (files.folder / WORD_LIST).exists():
        check_downloaded(files.folder / WORD_LIST)
        words = list(enumerate(read_text(files.folder / WORD_LIST).rstrip("\n").split("\n")))
    else:
        raise missing(files.folder / TOKENIZER)
    if not _splits_as_bert(files):
        raise unsupported("a WordPiece tokenizer that prepares text in another way than BERT's")
    special = {files.named_token(role) or usual for role, usual in BERT_TOKENS.items()}
    pieces = (
        (number, VocabPiece(word, 0, TokenType.CONTROL) if word in special else _word_piece(word))
        for number, word in words
    )
    options = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
    return Vocabulary("bert", _complete(files, pieces, size), options)


def _only_maps_bytes(step: TokenizerStep) -> bool:
    return step.type == "ByteLevel" and not step.use_regex and not step.add_prefix_space


def _pattern(step: TokenizerStep) -> str | None:
    if step.type == "ByteLevel" and not step.add_prefix_space:
        return _GPT2
    if step.type == "Digits" and step.individual_digits:
        return _DIGIT
    if step.type == "Split" and (step.behavior, step.invert) == ("Isolated", False):
        return step.pattern.get("Regex")
    return None


def _splits_as_bert(files: TokenizerFiles) -> bool:
    """The engine splits at spaces and punctuation, and around each Chinese character."""
    settings, pipeline = files.settings, files.pipeline
    if settings.word_tokenizer_type not in (None, "basic"):  # Japanese models name MeCab here.
        return False
    if pipeline is None:
        return False not in (settings.do_basic_tokenize, settings.tokenize_chinese_chars)
    steps = (*flatten(pipeline.normalizer), *flatten(pipeline.pre_tokenizer))
    return all(s.type in _BERT_STEPS and s.handle_chinese_chars is not False for s in steps)


def _word_piece(word: str) -> VocabPiece:
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
    return VocabPiece(word[2:] if word.startswith("##") else SPACE + word, 0, TokenType.NORMAL)


def _byte_level(files: TokenizerFiles, pipeline: Pipeline, size: int) -> Vocabulary:
    name = pre_tokenizer_name(pipeline)
    pieces = (
        (number, VocabPiece(text, 0, TokenType.NORMAL)) for number, text in _numbered(pipeline)
    )
    merges = [
        merge if isinstance(merge, str) else " ".join(merge) for merge in pipeline.model.merges
    ]
    if not merges:
        raise damaged(files.folder / TOKENIZER, "it has no merges")
    composes = any(step.type == "NFC" for step in flatten(pipeline.normalizer))
    options = {"pre": name, "merges": merges, "normalizer.nfc": composes or None}
    return Vocabulary("gpt2", _complete(files, pieces, size), options)


def _sentencepiece(
    files: TokenizerFiles, numbered: Iterable[tuple[int, VocabPiece]], adds_space: bool, size: int
) -> Vocabulary:
    pieces = _complete(files, numbered, size)
    # The engine looks a byte's token up without a check, and would stop at the first rare letter.
    if sum(piece.type == TokenType.BYTE for piece in pieces) < 256:
        raise unsupported("a SentencePiece tokenizer without a token for each byte")
    chosen = files.settings.add_prefix_space
    options: dict[str, Value] = {
        "pre": "default",
        "scores": [piece.score for piece in pieces],
        "add_space_prefix": adds_space if chosen is None else chosen,
    }
    return Vocabulary("llama", pieces, options)


def _scored_by_merges(pipeline: Pipeline) -> Iterable[tuple[int, VocabPiece]]:
    """The engine joins the pair whose result scores highest, so an earlier merge scores more."""
    ranks: dict[str, int] = {}
    for merge in pipeline.model.merges:
        joined = merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)
        ranks.setdefault(joined, len(ranks))
    for number, text in _numbered(pipeline):
        kind = TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL
        yield number, VocabPiece(text, -float(ranks.get(text, len(ranks))), kind)


def _adds_space(pipeline: Pipeline) -> bool:
    return any(step.type == "Prepend" for step in flatten(pipeline.normalizer)) or any(
        step.type == "Metaspace"
        and step.prepend_scheme != "never"
        and step.add_prefix_space is not False
        for step in flatten(pipeline.pre_tokenizer)
    )


def _numbered(pipeline: Pipeline) -> list[tuple[int, str]]:
    if not isinstance(pipeline.model.vocab, dict):
        raise unsupported("a model with a Unigram tokenizer")
    return [(number, text) for text, number in pipeline.model.vocab.items()]


def _complete(
    files: TokenizerFiles, numbered: Iterable[tuple[int, VocabPiece]], size: int
) -> list[VocabPiece]:
    """Returns one piece for each row of the embedding matrix, which is often padded."""
    pieces = dict(numbered)
    if not pieces or max(pieces) >= size:
        raise InputError(
            f"The tokenizer in {files.folder} has {max(pieces, default=-1) + 1} tokens, and the "
            f"model has {size}. Check that both come from the same model."
        )
    for number, token in files.added.items():
        if token.special or _LOOKS_SPECIAL.fullmatch(token.content):
            pieces[number] = VocabPiece(token.content, _ADDED_SCORE, TokenType.CONTROL)
        elif number not in pieces or pieces[number].type != TokenType.CONTROL:
            text = token.content.replace(SPACE, " ")
            pieces[number] = VocabPiece(text, _ADDED_SCORE, TokenType.USER_DEFINED)
    # The engine aborts on a text that occurs twice.
    seen: set[str] = set()
    complete = []
    for number in range(size):
        piece = pieces.get(number)
        if piece is None or piece.text in seen:
            piece = VocabPiece(f"[PAD{number}]", _UNUSED_SCORE, TokenType.UNUSED)
        seen.add(piece.text)
        complete.append(piece)
    return complete
