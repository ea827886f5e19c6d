"""A checkpoint's tokenizer as GGUF metadata."""

from collections.abc import Iterator, Mapping

from stoker.convert.config import Config, TokenIds
from stoker.convert.tensors import Metadata, Value, prefixed
from stoker.convert.tokenizer.files import TokenizerFiles, flatten, template_metadata
from stoker.convert.tokenizer.special import decoder_special_tokens, wordpiece_special_tokens
from stoker.convert.tokenizer.vocabulary import decoder_vocabulary, wordpiece_vocabulary


def tokenizer_metadata(files: TokenizerFiles, config: Config, generation: TokenIds) -> Metadata:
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
