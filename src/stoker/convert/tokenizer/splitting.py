"""Which of llama.cpp's pre-tokenizers splits text as a byte-level BPE's tokenizer.json does."""

from stoker.convert.documents import unsupported
from stoker.convert.tokenizer.files import Pipeline, Step, flatten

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


def is_byte_level(pipeline: Pipeline) -> bool:
    return any(step.type == "ByteLevel" for step in flatten(pipeline.pre_tokenizer))


def pre_tokenizer_name(pipeline: Pipeline) -> str:
    """A wrong name would load and quietly degrade every answer, so there is no default."""
    for step in flatten(pipeline.normalizer):
        if step.type != "NFC":
            raise unsupported(f"a byte-level tokenizer with the normaliser {step.type[:40]!r}")
    steps = [step for step in flatten(pipeline.pre_tokenizer) if not _only_maps_bytes(step)]
    name = _NAMES.get((tuple(map(_pattern, steps)), bool(pipeline.model.ignore_merges)))
    if name is None:
        raise unsupported("this tokenizer, which splits text in a way that it does not know")
    return name


def _only_maps_bytes(step: Step) -> bool:
    return step.type == "ByteLevel" and not step.use_regex and not step.add_prefix_space


def _pattern(step: Step) -> str | None:
    if step.type == "ByteLevel" and not step.add_prefix_space:
        return _GPT2
    if step.type == "Digits" and step.individual_digits:
        return _DIGIT
    if step.type == "Split" and (step.behavior, step.invert) == ("Isolated", False):
        return step.pattern.get("Regex")
    return None
