"""Models, machines and settings whose plans are recorded in tests/data/plans.jsonl.

`python -m tests.support.plan_matrix` records them again, after a change that is meant.
"""

import itertools
import json
import shlex
from dataclasses import replace
from pathlib import Path

from stoker.engine.registry import Engines
from stoker.errors import StokerError
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.planning import (
    DENSE_8B,
    DENSE_32B,
    MOE_35B,
    RTX_3060_LAPTOP,
    Planner,
    card,
    computer,
)

RECORDING = Path(__file__).parents[1] / "data" / "plans.jsonl"
MODELS = {
    "8b": DENSE_8B,
    "32b": DENSE_32B,
    "moe": MOE_35B,
    "head": replace(
        DENSE_8B,
        hparams={**DENSE_8B.hparams, "nextn_predict_layers": 1},
        tensors={**DENSE_8B.tensors, "blk.31.nextn.eh_proj.weight": 18 * MIB},
        tensor_types={**DENSE_8B.tensor_types, "blk.31.nextn.eh_proj.weight": "Q4_K"},
    ),
    "embedder": replace(DENSE_8B, kind="embedding"),
}
MACHINES = {
    "8G": computer(8),
    "64G": computer(64),
    "laptop": computer(64, RTX_3060_LAPTOP),
    "24G card": computer(128, card(24)),
    "two cards": computer(64, card(16), card(12, 1)),
}
# Flags, then a preset's keys in capitals, and variables.
SETTINGS = [
    *("", "-c 8192", "--ctx-size=0", "-np 2", "-np 2 -kvu", "-np -1", "--no-kv-unified"),
    *("-ctk Q8_0 -ctv q8_0 -c 65536", "-fa off", "-b 256 -ub 1024", "-t 3 --poll-batch 1"),
    *("-ngl 20", "-ngl all", "-ngl auto", "--cpu-moe", "-ncmoe 10", "-ot exps=CPU", "-nkvo"),
    *("-dev none", "-dev CUDA1", "-ts 3,1", "-sm none -mg 1", "-sm row", "-fitt 2048"),
    *("--mlock", "--no-mmap", "--mlock --no-mmap", "-lm none", "--no-repack", "--swa-full"),
    *("--spec-type ngram-mod", "--draft-max 8", "--reasoning deepseek", "-rea high"),
    *("--embedding --pooling last", "--temp 0.2 --seed 7 --rope-scale 2", "--context-shift"),
    *("--kv-unified-per-slot 4096", "--cache-ram 0", "-c 9999999", "-c 8k", "--no-such-flag"),
    *("CTX=16384 KV_TYPE=q8_0 TEMP=0.2", "CTX=4096 -c 8192", "PARALLEL=2 BATCH=4096 UBATCH=2048"),
    *("NGL=999", "NGL=auto", "NGL=10 THREADS=2 THREADS_BATCH=4", "FIT_TARGET=512"),
    *("CTX=8192 SIDE_SLOT=on", "CTX=8192 SPLIT_MODE=tensor", "SIDE_SLOT=on", "SPLIT_MODE=tensor"),
    *("SPEC=off", "SPEC=auto", "SPEC=mtp SPEC_N_MAX=5", "SPEC=ngram", "SPEC=mtp+ngram"),
    *("REASONING=on REASONING_EFFORT=low", "REASONING=off REASONING_PRESERVE=on"),
    *("CACHE_RAM=1024 CTX_CHECKPOINTS=4", "LOAD_GUARD=off CTX=131072", "SLOT_PERSIST=on"),
    *("CUDA_GRAPH_OPT=on OP_OFFLOAD_MIN_BATCH=128", "CTX=4096 'EXTRA_ARGS=-c 2048 --mlock'"),
    *("LLAMA_ARG_CTX_SIZE=4096", "LLAMA_ARG_CTX_SIZE=4096 CTX=8192", "LLAMA_ARG_N_PARALLEL=3"),
    *("LLAMA_ARG_NO_KV_OFFLOAD=1", "LLAMA_ARG_CACHE_TYPE_K=q8_0 KV_TYPE_V=q4_0"),
]
_ONE_IN = 7
"""Of all combinations, to keep the test quick."""


def cases():
    return list(itertools.product(SETTINGS, MODELS, MACHINES))[::_ONE_IN]


def outcome(planner, setting, model, machine):
    words = shlex.split(setting)
    pairs = dict(word.split("=", 1) for word in words if word[0].isupper() and "=" in word)
    line = " ".join(word for word in words if word.partition("=")[0] not in pairs)
    environ = {name: pairs.pop(name) for name in list(pairs) if name.startswith("LLAMA_")}
    try:
        plan = planner(MODELS[model], MACHINES[machine], line, pairs, environ)
    except StokerError as error:
        return {"error": str(error)}
    return {
        "options": "; ".join(sorted(" ".join((o.flag, *o.values, o.source)) for o in plan.options)),
        "env": dict(plan.env),
        "notes": sorted(note.code for note in plan.notes),
        "sizes": [plan.padded_context, plan.slots, plan.largest_context, plan.growth_limit],
        "memory": [device.use.total for device in plan.devices],
    }


if __name__ == "__main__":
    planner = Planner(Engines(load_settings({})).get("embedded"))
    lines = (json.dumps([*case, outcome(planner, *case)]) + "\n" for case in cases())
    RECORDING.write_text("".join(lines))
