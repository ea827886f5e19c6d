"""Tiny tokenizers in the file formats of Qwen, Llama 3 and Mistral, the same on every machine."""

import functools
import re
import struct
from collections import Counter
from itertools import pairwise

CORPUS = (
    "The stoker feeds the fire, and the engine turns. It's 1234567 miles; we'll need 2048 tons.\n\n"
    "def reverse(items):\n    return items[::-1]  # the other way\n\n\n"
    "HelloWorld, naïve café: 你好, 世界! THE END... 100% (really) a/b/c\n"
)
_SPACE = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
QWEN_PATTERN = _WORD + r"\p{N}" + _SPACE
LLAMA3_PATTERN = _WORD + r"\p{N}{1,3}" + _SPACE
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_HIDDEN)
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


@functools.cache
def _learn_merges(words, count):
    words, merges = [list(word) for word in words], []
    while len(merges) < count:
        pair = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0][0]
        merges.append(pair)
        for word in words:
            for index in range(len(word) - 1):
                if tuple(word[index : index + 2]) == pair:
                    word[index : index + 2] = ["".join(pair)]
    return merges


def _added(contents, first):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": first + index, "content": content, "special": special, **flags}
        for index, (content, special) in enumerate(contents.items())
    ]


def _settings(added, **settings):
    listed = {str(token["id"]): {k: v for k, v in token.items() if k != "id"} for token in added}
    return {"added_tokens_decoder": listed, "clean_up_tokenization_spaces": False, **settings}


def template_processor(added, before=None, after=None):
    def pieces(sequence):
        start, end = ([{"SpecialToken": {"id": t, "type_id": 0}}] if t else [] for t in ends)
        return [*start, {"Sequence": {"id": sequence, "type_id": 0}}, *end]

    ends = (before, after)
    used = {
        token["content"]: {
            "id": token["content"],
            "ids": [token["id"]],
            "tokens": [token["content"]],
        }
        for token in added
        if token["content"] in ends
    }
    return {
        "type": "TemplateProcessing",
        "single": pieces("A"),
        "pair": pieces("A") + pieces("B"),
        "special_tokens": used,
    }


def _byte_level(pattern, contents, ignore_merges):
    # Merges cross every boundary but a space, so a wrong pre-tokenizer gives other tokens.
    words = re.findall(r" ?[^ ]+", CORPUS)
    merges = _learn_merges(tuple("".join(_LETTERS[b] for b in w.encode()) for w in words), 140)
    tokens = dict.fromkeys([*_LETTERS.values(), *map("".join, merges)])
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return {
        "version": "1.0",
        "added_tokens": _added(contents, len(tokens)),
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split, {**_BYTE_LEVEL, "use_regex": False}],
        },
        "post_processor": _BYTE_LEVEL,
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": ignore_merges,
            "byte_fallback": False,
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": [list(pair) for pair in merges],
        },
    }


def qwen_tokenizer():
    contents = dict.fromkeys(("<|endoftext|>", "<|im_start|>", "<|im_end|>"), True)
    contents |= dict.fromkeys(("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"), False)
    pipeline = _byte_level(QWEN_PATTERN, contents | {"<think>": False}, ignore_merges=False)
    settings = _settings(
        pipeline["added_tokens"],
        tokenizer_class="Qwen2Tokenizer",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=TEMPLATE,
    )
    pipeline["normalizer"] = {"type": "NFC"}
    return {"tokenizer.json": pipeline, "tokenizer_config.json": settings}


def llama3_tokenizer():
    start = "<|begin_of_text|>"
    contents = dict.fromkeys((start, "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"), True)
    pipeline = _byte_level(LLAMA3_PATTERN, contents, ignore_merges=True)
    added = pipeline["added_tokens"]
    processors = [_BYTE_LEVEL, template_processor(added, before=start)]
    pipeline["post_processor"] = {"type": "Sequence", "processors": processors}
    pipeline["model"]["merges"] = [" ".join(pair) for pair in pipeline["model"]["merges"]]
    settings = _settings(
        added, tokenizer_class="PreTrainedTokenizerFast", bos_token=start, eos_token="<|eot_id|>"
    )
    return {
        "tokenizer.json": pipeline,
        "tokenizer_config.json": settings,
        "chat_template.jinja": TEMPLATE.encode(),
    }


def mistral_tokenizer():
    words = tuple("▁" + word for word in CORPUS.split())
    merges = _learn_merges(words, 100)
    added = _added(dict.fromkeys(("<unk>", "<s>", "</s>", "[INST]"), True), 0)
    learned = dict.fromkeys([*map("".join, merges), *sorted(set("".join(words)))])
    pieces = [(token["content"], 0, 3 if token["id"] else 2) for token in added]
    pieces += [(f"<0x{byte:02X}>", 0, 6) for byte in range(256)]
    pieces += [(text, -rank, 1) for rank, text in enumerate(learned)]
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    pipeline = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "post_processor": template_processor(added, before="<s>"),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": "<unk>",
            "vocab": {piece[0]: number for number, piece in enumerate(pieces)},
            "merges": [" ".join(pair) for pair in merges],
        },
    }
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "x"}]
    return {
        "tokenizer.json": pipeline,
        "tokenizer.model": sentencepiece_model(pieces),
        "tokenizer_config.json": _settings(
            added, tokenizer_class="LlamaTokenizer", chat_template=templates, **named
        ),
    }


def sentencepiece_model(pieces, model_type=2):
    """Protocol buffers by hand: (text, score, type) pieces, the trainer and the normaliser."""

    def message(number, body):
        assert len(body) < 128
        return bytes([number << 3 | 2, len(body)]) + body

    encoded = [
        message(1, message(1, text.encode()) + struct.pack("<BfBB", 0x15, score, 0x18, kind))
        for text, score, kind in pieces
    ]
    byte_fallback, keep_whitespace = b"\x98\x02\x01", b"\x20\x00"
    trainer = message(2, bytes([0x18, model_type]) + byte_fallback)
    return b"".join(encoded) + trainer + message(3, message(1, b"identity") + keep_whitespace)
