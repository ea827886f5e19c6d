"""A GGUF file, from its header to what `show` prints and `plan` decides."""

import json
import struct
import zlib
from random import Random

import msgspec

from fuzz.models import LLAMA, check_plan, gguf_file
from fuzz.target import TESTS, Target, accepted, scratch
from stoker.describe import metadata_of
from stoker.gguf import header
from stoker.gguf.model import model_facts

_ROWS = list(map(json.loads, (TESTS / "data/architectures.jsonl").read_text().splitlines()))
_KEYS = sorted({key for row in _ROWS for key in row["hparams"]} | {"expert_count", "pooling_type"})
_ODD = (0, 1, -1, 3, 2000, 2**31, 2**32 - 1, 2**64 - 1, 0.5, True, "a", [0], [1, -1, 0], ["a"])
_VOCABULARY = {"tokenizer.ggml.tokens": list("abcdefgh"), "tokenizer.ggml.scores": [0.1] * 8}

# So that a small file takes the paths of a large one.
header.LONGEST_KEPT_ARRAY, header.LONGEST_KEPT_STRING = 6, 40


def _check(data: bytes) -> None:
    path = scratch("model.gguf", data)
    read = header.read_header(path)
    assert read.data_offset <= len(data) or not read.tensors
    encoded = header.encoded_metadata(path)
    copy = b"GGUF" + struct.pack("<IQQ", 3, 0, len(encoded)) + b"".join(encoded.values())
    copied = accepted(lambda: header.read_header(scratch("copy.gguf", copy)))
    assert _comparable(copied) == _comparable(read)
    msgspec.json.encode(metadata_of(data.hex(), (path,), verbose=True))
    choice = zlib.crc32(data)
    preset = {"CTX": "4096"} if choice % 8 else {}  # Choosing a context is slow.
    check_plan(model_facts([path]), preset, gpus=choice % 3)


def _comparable(read: header.Header) -> str:
    """Returns a form of the value in which NaN equals itself."""
    values = read.metadata.items()
    return repr({k: v.length if isinstance(v, header.Skipped) else v for k, v in values})


def _odd_model(_: bytes, dice: Random) -> bytes:
    row = dice.choice(_ROWS)
    keys = dice.choices(dice.choice([_KEYS, list(row["hparams"])]), k=dice.randint(1, 3))
    odd = {key: dice.choice(_ODD) for key in keys}
    return gguf_file(row["architecture"], row["hparams"] | odd, {})


TARGET = Target(
    _check,
    seeds=[
        gguf_file("llama", LLAMA, _VOCABULARY | {"tokenizer.chat_template": "{{ a }}" * 9}),
        gguf_file("bert", {"pooling_type": 4}, {"split.count": 1, "general.file_type": 15}),
    ],
    words=["general.alignment", "general.type", "adapter", "split.no", "split.tensors.count"],
    mutate=_odd_model,
    share_of_bytes=0.7,
)
