"""A checkpoint's tokenizer as GGUF metadata."""

from collections.abc import Mapping
from pathlib import Path

from stoker.convert.config import Config, TokenIds
from stoker.convert.tensors import Metadata, Value, prefixed
from stoker.convert.tokenizer.files import read_tokenizer_files
from stoker.convert.tokenizer.special import decoder_special_tokens, wordpiece_special_tokens
from stoker.convert.tokenizer.templates import template_metadata
from stoker.convert.tokenizer.vocabulary import decoder_vocabulary, wordpiece_vocabulary


def tokenizer_metadata(folder: Path, config: Config, generation: TokenIds) -> Metadata:
    files = read_tokenizer_files(folder)
    special: Mapping[str, Value | None]
    if config.family.architecture == "bert":
        vocabulary = wordpiece_vocabulary(files, config.text.vocab_size)
        special = wordpiece_special_tokens(files, vocabulary)
    else:
        vocabulary = decoder_vocabulary(files, config.text.vocab_size)
        special = decoder_special_tokens(files, vocabulary, config.token_ids, generation)
    values = {
        "model": vocabulary.model,
        "tokens": [piece.text for piece in vocabulary.pieces],
        "token_type": [int(piece.type) for piece in vocabulary.pieces],
        "clean_spaces": files.settings.clean_up_tokenization_spaces,
        **vocabulary.options,
        **special,
    }
    return prefixed("tokenizer.ggml", values) | template_metadata(files)
