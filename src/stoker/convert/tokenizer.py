"""Translates a checkpoint's tokenizer into GGUF metadata: its vocabulary and its special tokens.

llama.cpp has three algorithms for them: byte-level BPE, SentencePiece BPE and WordPiece.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from gguf import TokenType

from stoker.convert.config import CheckpointConfig, TokenIds
from stoker.convert.files import NotBuiltInError, check_downloaded, damaged, missing, unsupported
from stoker.convert.tokenizer_files import (
    SENTENCEPIECE,
    TOKENIZER,
    WORD_LIST,
    TokenizerFiles,
    TokenizerJson,
    TokenizerStep,
    VocabPiece,
    flatten,
    read_sentencepiece,
    template_metadata,
)
from stoker.convert.writer import Metadata, Value, prefixed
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

_WORD_START = "\u2581"
# BERT's tokenizer takes these when its settings name no others.
_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_BERT_STEPS = ("BertNormalizer", "BertPreTokenizer", "Lowercase", "StripAccents", "NFC", "NFD")

# Control tokens that their authors often leave unmarked, such as Qwen's <|fim_prefix|>.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ADDED_SCORE = -1000.0
_UNUSED_SCORE = -10000.0

# "seperator" is llama.cpp's spelling.
_KEYS = {"unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# The engine ends a reply at these, whatever the header says. It drops `</s>` and `<|end|>` from
# its list for some vocabularies, so those need a place.
_KNOWN_ENDS = frozenset({
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>"),
})  # fmt: skip


@dataclass(frozen=True)
class _Vocabulary:
    model: str
    """llama.cpp's name for the algorithm."""
    pieces: list[VocabPiece]
    options: Mapping[str, Value | None]


def tokenizer_metadata(
    files: TokenizerFiles, config: CheckpointConfig, generation: TokenIds
) -> Metadata:
    special: Mapping[str, Value | None]
    if config.family.architecture == "bert":
        vocabulary = _wordpiece_vocabulary(files, config.text.vocab_size)
        special = _wordpiece_special_tokens(files, vocabulary)
    else:
        vocabulary = _decoder_vocabulary(files, config.text.vocab_size)
        special = _decoder_special_tokens(files, vocabulary, config.token_ids, generation)
    values = {
        "model": vocabulary.model,
        "tokens": [piece.text for piece in vocabulary.pieces],
        "token_type": [int(piece.type) for piece in vocabulary.pieces],
        "clean_spaces": files.settings.clean_up_tokenization_spaces,
        **vocabulary.options,
        **special,
    }
    return prefixed("tokenizer.ggml", values) | template_metadata(files)


def spacing_notes(files: TokenizerFiles, metadata: Metadata) -> Iterator[str]:
    """Names the rules for spaces beside added tokens that the engine does not follow."""
    if metadata["tokenizer.ggml.model"] == "bert":  # WordPiece has no tokens for spaces.
        return
    if stripping := [t.content for t in files.added.values() if t.lstrip or t.rstrip]:
        yield f"The engine keeps the spaces beside {stripping[0][:40]!r}; transformers drops them."
    steps = flatten(files.pipeline.pre_tokenizer if files.pipeline else None)
    is_first_only = any(step.prepend_scheme == "first" for step in steps)
    if is_first_only and metadata.get("tokenizer.ggml.add_space_prefix"):
        yield "The engine adds a space after each special token; transformers does not."


def _wordpiece_special_tokens(files: TokenizerFiles, vocabulary: _Vocabulary) -> dict[str, Value]:
    numbers = _numbers(vocabulary)
    found = {
        role: numbers[text]
        for role, usual in _BERT_TOKENS.items()
        if (text := files.named_token(role) or usual) in numbers
    }
    if lacking := sorted({"cls", "sep", "unk"} - found.keys()):
        raise InputError(
            f"The tokenizer in {files.folder} has no {lacking[0]} token. Download the model again."
        )
    return {
        **{f"{key}_token_id": found[role] for role, key in _KEYS.items() if role in found},
        "bos_token_id": found["cls"],
        "eos_token_id": found["sep"],
        "add_bos_token": True,
        "add_eos_token": True,
        # The engine joins a query and a document with the end token, and would add this one too.
        "add_sep_token": False,
    }


def _decoder_special_tokens(
    files: TokenizerFiles, vocabulary: _Vocabulary, config: TokenIds, generation: TokenIds
) -> Mapping[str, Value | None]:
    numbers = _numbers(vocabulary)

    def named(role: str) -> int | None:
        return numbers.get(files.named_token(role) or "")

    def valid(*candidates: int | None) -> list[int]:
        size = len(vocabulary.pieces)
        return list(dict.fromkeys(n for n in candidates if n is not None and 0 <= n < size))

    leading, trailing = _added_by_template(files)
    declared = config.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    stops = declared if isinstance(declared, list) else [declared]
    ends = valid(numbers.get(trailing or ""), named("eos"), *stops)
    starts = valid(numbers.get(leading or ""), named("bos"), config.bos_token_id)
    if files.pipeline and files.pipeline.post_processor:
        adds_start, adds_end = leading is not None, trailing is not None
    else:
        chosen = files.settings.add_bos_token
        adds_start = vocabulary.model == "llama" if chosen is None else chosen
        adds_end = bool(files.settings.add_eos_token)
    return {
        **{f"{key}_token_id": named(role) for role, key in _KEYS.items()},
        "padding_token_id": next(iter(valid(named("pad"), config.pad_token_id)), None),
        "bos_token_id": next(iter(starts), None),
        **_placed_ends(ends, vocabulary),
        "add_bos_token": adds_start,
        "add_eos_token": adds_end,
    }


def _placed_ends(ends: list[int], vocabulary: _Vocabulary) -> dict[str, int]:
    """Assigns stop tokens to GGUF's three keys, preferring those the engine does not know."""
    if len(ends) > len(_END_KEYS):
        ends = ends[:1] + [n for n in ends[1:] if vocabulary.pieces[n].text not in _KNOWN_ENDS]
    if unplaced := ends[len(_END_KEYS) :]:
        text = vocabulary.pieces[unplaced[0]].text
        raise InputError(
            "stoker cannot convert a model with so many stop tokens: GGUF has places for "
            f"{len(_END_KEYS)}, and a reply would run past {text[:40]!r}. "
            "Shorten `eos_token_id` in generation_config.json in a copy of the folder and import "
            "that, or use a GGUF of this model."
        )
    return dict(zip(_END_KEYS, ends, strict=False))


def _numbers(vocabulary: _Vocabulary) -> dict[str, int]:
    return {piece.text: number for number, piece in enumerate(vocabulary.pieces) if piece.text}


def _added_by_template(files: TokenizerFiles) -> tuple[str | None, str | None]:
    """Returns the tokens that the post-processor puts before and after a text."""
    for step in flatten(files.pipeline.post_processor if files.pipeline else None):
        if step.type == "TemplateProcessing" and step.single:
            tokens = [piece.special.id if piece.special else None for piece in step.single]
            if any(tokens[1:-1]):
                raise unsupported("a tokenizer that adds several tokens to one end of a text")
            return tokens[0], tokens[-1]
        if step.type not in ("ByteLevel", "TemplateProcessing"):
            raise unsupported(f"a tokenizer with the post-processor {step.type[:40]!r}")
    return None, None


def _decoder_vocabulary(files: TokenizerFiles, size: int) -> _Vocabulary:
    pipeline = files.pipeline
    if pipeline and any(step.type == "ByteLevel" for step in flatten(pipeline.pre_tokenizer)):
        return _byte_level(files, pipeline, size)
    if (files.folder / SENTENCEPIECE).exists():
        model = read_sentencepiece(files.folder / SENTENCEPIECE)
        return _sentencepiece(files, enumerate(model.pieces), model.adds_space, size)
    if pipeline is None:
        raise missing(files.folder / TOKENIZER)
    if not pipeline.model.byte_fallback:
        raise unsupported("a tokenizer that is neither byte-level BPE nor SentencePiece BPE")
    return _sentencepiece(files, _scored_by_merges(pipeline), _adds_space(pipeline), size)


def _wordpiece_vocabulary(files: TokenizerFiles, size: int) -> _Vocabulary:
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
    special = {files.named_token(role) or usual for role, usual in _BERT_TOKENS.items()}
    pieces = (
        (number, VocabPiece(word, 0, TokenType.CONTROL) if word in special else _word_piece(word))
        for number, word in words
    )
    options = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
    return _Vocabulary("bert", _complete(files, pieces, size), options)


def _pre_tokenizer_name(pipeline: TokenizerJson) -> str:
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
    return VocabPiece(
        word[2:] if word.startswith("##") else _WORD_START + word, 0, TokenType.NORMAL
    )


def _byte_level(files: TokenizerFiles, pipeline: TokenizerJson, size: int) -> _Vocabulary:
    name = _pre_tokenizer_name(pipeline)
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
    return _Vocabulary("gpt2", _complete(files, pieces, size), options)


def _sentencepiece(
    files: TokenizerFiles, numbered: Iterable[tuple[int, VocabPiece]], adds_space: bool, size: int
) -> _Vocabulary:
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
    return _Vocabulary("llama", pieces, options)


def _scored_by_merges(pipeline: TokenizerJson) -> Iterable[tuple[int, VocabPiece]]:
    """The engine joins the pair whose result scores highest, so an earlier merge scores more."""
    ranks: dict[str, int] = {}
    for merge in pipeline.model.merges:
        joined = merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)
        ranks.setdefault(joined, len(ranks))
    for number, text in _numbered(pipeline):
        kind = TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL
        yield number, VocabPiece(text, -float(ranks.get(text, len(ranks))), kind)


def _adds_space(pipeline: TokenizerJson) -> bool:
    return any(step.type == "Prepend" for step in flatten(pipeline.normalizer)) or any(
        step.type == "Metaspace"
        and step.prepend_scheme != "never"
        and step.add_prefix_space is not False
        for step in flatten(pipeline.pre_tokenizer)
    )


def _numbered(pipeline: TokenizerJson) -> list[tuple[int, str]]:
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
            text = token.content.replace(_WORD_START, " ")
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
