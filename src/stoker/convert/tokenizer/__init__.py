"""Translates a checkpoint's vocabulary, special tokens and chat templates into GGUF metadata."""

from collections.abc import Iterator, Mapping

from stoker.convert.config import CheckpointConfig, TokenIds
from stoker.convert.files import unsupported
from stoker.convert.tensors import Metadata, Value, prefixed
from stoker.convert.tokenizer.files import TokenizerFiles, flatten, template_metadata
from stoker.convert.tokenizer.vocabulary import (
    BERT_TOKENS,
    Vocabulary,
    decoder_vocabulary,
    wordpiece_vocabulary,
)
from stoker.errors import InputError

# "seperator" is llama.cpp's spelling.
_KEYS = {"unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# The engine ends a reply at these, whatever the header says. It drops `</s>` and `<|end|>` from
# its list for some vocabularies, so those need a place.
_KNOWN_ENDS = frozenset({
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>"),
})  # fmt: skip


def tokenizer_metadata(
    files: TokenizerFiles, config: CheckpointConfig, generation: TokenIds
) -> Metadata:
    special: Mapping[str, Value | None]
    if config.family.architecture == "bert":
        vocabulary = wordpiece_vocabulary(files, config.text.vocab_size)
        special = _wordpiece_special_tokens(files, vocabulary)
    else:
        vocabulary = decoder_vocabulary(files, config.text.vocab_size)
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


def _wordpiece_special_tokens(files: TokenizerFiles, vocabulary: Vocabulary) -> dict[str, Value]:
    numbers = _numbers(vocabulary)
    found = {
        role: numbers[text]
        for role, usual in BERT_TOKENS.items()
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
    files: TokenizerFiles, vocabulary: Vocabulary, config: TokenIds, generation: TokenIds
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


def _placed_ends(ends: list[int], vocabulary: Vocabulary) -> dict[str, int]:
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


def _numbers(vocabulary: Vocabulary) -> dict[str, int]:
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
