"""A preset is read back as `stoker config` prints it, and leads to a plan or to a refusal."""

import shlex

from fuzz.models import LLAMA, check_plan, gguf_file, stub_engine
from fuzz.mutators import text_mutator
from fuzz.target import Target, accepted, scratch
from stoker.files import decode_text
from stoker.gguf.model import model_facts
from stoker.launch.flags import read_flags, split_words
from stoker.launch.preset.file import format_preset, parse_preset
from stoker.launch.preset.keys import KEYS

_HEADER = model_facts([scratch("m.gguf", gguf_file("llama", LLAMA | {"expert_count": 4}, {}))])
_FLAGS = read_flags(stub_engine().help)
_SEEDS = [
    b"# A comment\nMODEL='a b.gguf'\nexport CTX=8192\nKV_TYPE=q8_0\nTEMP=0,2\nNGL=all\nPORT=1\n",
    b"PARALLEL=2\nBATCH=512\nUBATCH=64\nTHREADS=2\nFIT_TARGET=1024,2048\nSPLIT_MODE=tensor\n",
    b"SPEC=auto\nSPEC_N_MAX=4\nCACHE_RAM=auto\nSIDE_SLOT=on\nSLOT_PERSIST=on\nCTX_CHECKPOINTS=4\n",
    b"REASONING=on\nREASONING_BUDGET=9\nCUDA_VISIBLE_DEVICES=0,1\nCUDA_LAUNCH_QUEUES=4x\n",
    b'EXTRA_ARGS=-c 4096 -np 2 -ub 32 -b 64 -fa on --alias "a b" --cache-ram=100 -t 2 -ctk f16\n',
    b"EXTRA_ARGS=-ngl 1 -ts 1,2 -mg 1 -ncmoe 1 -ot 'blk\\.1=CPU' -dev CUDA0 -fitt 512 -sm none\n",
    b"EXTRA_ARGS=--spec-type ngram-simple --spec-draft-n-max 3 -ctxcp 2 --no-mmap --swa-full\n",
]
_WORDS = [
    *(f"\n{name}={value}\n" for name in KEYS for value in ("on", "1")),
    *(f" {flag.names[0]}{' 1' * flag.arity} " for flag in _FLAGS),
    *("off", "auto", "none", " # ", "\xa0", *"\"'=,.- "),
]


def _check(data: bytes) -> None:
    preset, _ = parse_preset(decode_text(data, "preset"), "preset")
    assert accepted(lambda: parse_preset(format_preset(preset), "preset"))[0] == preset
    words = split_words(preset.get("EXTRA_ARGS", ""))
    assert split_words(shlex.join(words)) == words
    check_plan(_HEADER, preset, gpus=len(data) % 3)


TARGET = Target(_check, _SEEDS, _WORDS, text_mutator(_SEEDS, _WORDS))
