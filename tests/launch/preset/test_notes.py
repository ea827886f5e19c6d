"""Each note of the preset rules has a case of the project's own, which needs no recording."""

from dataclasses import replace

import pytest

from stoker.launch.flags import words_of
from stoker.launch.plan import as_option
from stoker.launch.preset.inputs import DraftFile, Listener
from stoker.units import GIB
from tests.launch.preset.test_golden_notes import CODES
from tests.launch.preset.test_rules import DENSE, HELP, HYBRID, MTP, OLD_HYBRID, SHAPE, planned

OLD = {"help": ""}
NO_HEADER = {"header": None}
NO_KV_HEADS = {"header": replace(DENSE, hparams=SHAPE | {"attention.head_count_kv": 0})}
EXTERNAL = {"is_external": True}
PRIVATE = {"listener": Listener("127.0.0.1", "1", slot_folder="/s")}
RECURRENT = {"header": replace(HYBRID, hparams=HYBRID.hparams | {"ssm.state_size": 0})}
EXPERTS = {"header": replace(DENSE, hparams=SHAPE | {"expert_count": 8})}
TENSOR = "SPLIT_MODE=tensor"


def without(flag):
    return {"help": HELP.replace(flag, "")}


def drafted_by(shape):
    return {"draft": DraftFile("/d", shape)}


# For each code: a preset that gets the note, and how its machine differs from MACHINE.
CASES = {
    "threads-limited": ("", {"threads": 4}),
    "threads-invalid": ("THREADS=many", {}),
    "threads-batch-invalid": ("THREADS_BATCH=many", {}),
    "batch-threads-all": ("EXTRA_ARGS='--poll-batch 1'", {}),
    "reasoning-unsupported": ("REASONING=off", OLD),
    "reasoning-preserve-invalid": ("REASONING_PRESERVE=maybe", {}),
    "reasoning-preserve-unsupported": ("REASONING_PRESERVE=on", OLD),
    "reasoning-preserve-overridden": (
        "REASONING_PRESERVE=on EXTRA_ARGS=--no-reasoning-preserve",
        {},
    ),
    "direct-io-unsupported": ("EXTRA_ARGS='-lm dio'", OLD),
    "cache-ram-auto": ("CTX=0", {}),
    "cache-ram-invalid": ("CACHE_RAM=lots", {}),
    "cache-ram-unsupported": ("CACHE_RAM=100", OLD),
    "cache-reuse": ("EXTRA_ARGS='--cache-reuse 256'", {}),
    "context-shift": ("EXTRA_ARGS=--context-shift", {}),
    "context-shift-default": ("", {"help": "--no-context-shift"}),
    "kv-lossy": ("KV_TYPE=q4_0", {}),
    "kv-slightly-lossy": ("KV_TYPE=q8_0", {}),
    "kv-bf16": ("KV_TYPE=bf16", {}),
    "ctx-checkpoints-invalid": ("CTX_CHECKPOINTS=few", {}),
    "ctx-checkpoints-unsupported": ("CTX_CHECKPOINTS=8", OLD),
    "ckpt-min-step-invalid": ("CKPT_MIN_STEP=short", {}),
    "ckpt-min-step-unsupported": ("CKPT_MIN_STEP=512", OLD),
    "checkpoint-step-auto": ("", OLD_HYBRID),
    "hybrid-old-build": ("", OLD_HYBRID | OLD),
    "hybrid-ram": ("", RECURRENT | {"model_bytes": 50 * GIB}),
    "side-slot": ("SIDE_SLOT=on", {}),
    "side-slot-external": ("SIDE_SLOT=on", EXTERNAL),
    "side-slot-parallel": ("SIDE_SLOT=on PARALLEL=3", {}),
    "side-slot-overridden": ("SIDE_SLOT=on EXTRA_ARGS='-np 3'", {}),
    "side-slot-unsupported": ("SIDE_SLOT=on", OLD),
    "side-slot-context": ("SIDE_SLOT=on CTX=0", {}),
    "side-slot-unknown-vram": ("SIDE_SLOT=on", {"vram_mib": 0}),
    "side-slot-unknown-model": ("SIDE_SLOT=on", NO_HEADER),
    "side-slot-unknown-state": ("SIDE_SLOT=on", NO_KV_HEADS),
    "side-slot-vram": ("SIDE_SLOT=on CTX=131072", {}),
    "slot-persist-external": ("SLOT_PERSIST=on", EXTERNAL),
    "slot-persist-unsupported": ("SLOT_PERSIST=on", OLD),
    "slot-persist-overridden": ("SLOT_PERSIST=on EXTRA_ARGS='--slot-save-path /t'", PRIVATE),
    "slot-persist-no-folder": ("SLOT_PERSIST=on", {}),
    "slot-persist-speculation": ("SLOT_PERSIST=on SPEC=ngram", PRIVATE),
    "slot-persist-public": ("SLOT_PERSIST=on", {"listener": Listener("::", "1", slot_folder="/s")}),
    "slot-persist-weights-on-cpu": ("SLOT_PERSIST=on NGL=8", PRIVATE),
    "ngl-auto": ("NGL=999", {}),
    "experts-by-hand": ("EXTRA_ARGS='-ot exps=CPU'", EXPERTS),
    "fit-target": ("FIT_TARGET=2048", {}),
    "fit-target-raised": ("FIT_TARGET=100", {}),
    "fit-target-invalid": ("FIT_TARGET=wide", {}),
    "fit-target-unsupported": ("FIT_TARGET=2048", OLD),
    "fit-target-overridden": ("FIT_TARGET=2048 EXTRA_ARGS='--fit-target 1'", {}),
    "fit-target-context": ("FIT_TARGET=2048 CTX=0", {}),
    "fit-target-fit-disabled": ("FIT_TARGET=2048 NGL=8", {}),
    "split-mode-invalid": ("SPLIT_MODE=diagonal", {}),
    "tensor-mode": (TENSOR, {}),
    "tensor-mode-hybrid": (TENSOR, RECURRENT),
    "tensor-mode-external": (TENSOR, EXTERNAL),
    "tensor-mode-unsupported": (TENSOR, OLD),
    "tensor-mode-overridden": (f"{TENSOR} EXTRA_ARGS='-sm row'", {}),
    "tensor-mode-flash-attention": (f"{TENSOR} EXTRA_ARGS='-fa off'", {}),
    "tensor-mode-cache-type": (f"{TENSOR} KV_TYPE=q8_0", {}),
    "tensor-mode-override": (f"{TENSOR} EXTRA_ARGS='-ot a=CUDA0'", {}),
    "tensor-mode-kv-on-cpu": (f"{TENSOR} EXTRA_ARGS=-nkvo", {}),
    "tensor-mode-unknown-model": (TENSOR, NO_HEADER),
    "tensor-mode-architecture": (TENSOR, {"header": replace(DENSE, architecture="mamba")}),
    "tensor-mode-layers": (f"{TENSOR} NGL=8", {}),
    "tensor-mode-context": (f"{TENSOR} CTX=0", {}),
    "tensor-mode-side-slot": (f"{TENSOR} SIDE_SLOT=on", {}),
    "tensor-mode-unknown-cards": (TENSOR, {"devices": ()}),
    "tensor-mode-unknown-state": (TENSOR, NO_KV_HEADS),
    "tensor-mode-vram": (TENSOR, {"model_bytes": 36 * GIB}),
    "launch-queues": ("CUDA_LAUNCH_QUEUES=2x", {}),
    "launch-queues-auto": ("NGL=all", {}),
    "cuda-launch-queues-invalid": ("CUDA_LAUNCH_QUEUES=9x", {}),
    "graph-opt": ("CUDA_GRAPH_OPT=on", {}),
    "graph-opt-attention": ("CUDA_GRAPH_OPT=on EXTRA_ARGS='-ot attn_q=CUDA1'", {}),
    "cuda-graph-opt-invalid": ("CUDA_GRAPH_OPT=maybe", {}),
    "offload-threshold": ("OP_OFFLOAD_MIN_BATCH=128", {}),
    "op-offload-min-batch-invalid": ("OP_OFFLOAD_MIN_BATCH=big", {}),
    "draft-is-model": ("MODEL_DRAFT=m", {"draft": DraftFile(is_main_model=True)}),
    "draft-unused": ("SPEC=ngram MODEL_DRAFT=d", drafted_by(DENSE)),
    "spec-invalid": ("SPEC=turbo", {}),
    "spec-overridden": ("SPEC=mtp EXTRA_ARGS='-md /d'", MTP),
    "spec-synthetic": ("EXTRA_ARGS='--spec-synth-len 2'", {}),
    "spec-draft": ("SPEC=mtp", MTP),
    "spec-draft-unplaced": ("SPEC=mtp NGL=all", MTP),
    "spec-draft-missing": ("SPEC=mtp MODEL_DRAFT=d", {}),
    "spec-draft-kind": (
        "SPEC=mtp MODEL_DRAFT=d",
        drafted_by(replace(DENSE, architecture="eagle3")),
    ),
    "spec-unknown-model": ("SPEC=mtp", NO_HEADER),
    "spec-no-head": ("SPEC=mtp", {}),
    "spec-unsupported": ("SPEC=mtp", MTP | OLD),
    "spec-old-build": ("SPEC=auto", OLD_HYBRID),
    "spec-failed-before": ("SPEC=auto", MTP | {"speculation_failure": "it crashed"}),
    "spec-n-max-invalid": ("SPEC=mtp SPEC_N_MAX=long", MTP),
    "spec-sampling-invalid": ("SPEC=mtp SPEC_SAMPLING=wild", MTP),
    "spec-sampling-auto": ("SPEC=auto SPEC_SAMPLING=probabilistic", MTP),
    "spec-sampling-unsupported": (
        "SPEC=mtp SPEC_SAMPLING=probabilistic",
        MTP | without("probabilistic"),
    ),
    "spec-sampling-stateful": (
        "SPEC=mtp SPEC_SAMPLING=probabilistic EXTRA_ARGS='--mirostat 2'",
        MTP,
    ),
    "spec-ngram": ("SPEC=ngram", {}),
    "spec-ngram-hybrid": ("SPEC=ngram", RECURRENT),
    "spec-ngram-only": ("SPEC=mtp+ngram", {}),
    "spec-ngram-unsupported": ("SPEC=ngram", OLD),
    "spec-draft-flag": ("SPEC=ngram EXTRA_ARGS='--spec-draft-n-max 4'", {}),
    "spec-weights-on-cpu": ("SPEC=ngram NGL=8", {}),
    "spec-head-unused": ("SPEC=ngram", MTP),
    "spec-tuning-unused": ("SPEC=ngram SPEC_N_MAX=4", {}),
}


@pytest.mark.parametrize("code", CASES)
def test_a_note_is_given_once_for_its_cause(code):
    preset, facts = CASES[code]
    assert [note.code for note in planned(preset, **facts).notes].count(code) == 1


def test_a_plain_preset_gets_no_note():
    assert planned("CTX=4096 NGL=8").notes == ()


def test_every_note_of_the_recorded_launches_has_a_case():
    assert set(CODES) <= set(CASES)


@pytest.mark.parametrize(
    ("preset", "facts", "words"),
    [
        ("KV_TYPE=q8_0 KV_TYPE_V=q4_0", {}, "-ctk q8_0 -ctv q4_0"),
        ("REASONING=off", {}, "--reasoning off"),
        ("REASONING_PRESERVE=off", {}, "--no-reasoning-preserve"),
        ("SIDE_SLOT=on CTX=4096", {}, "-c 8192"),
        ("FIT_TARGET=100,2048", {}, "--fit-target 1024,2048"),
        ("SPEC=mtp SPEC_N_MAX=4", MTP, "--spec-draft-n-max 4"),
        ("SPEC=mtp+ngram", MTP, "--spec-type draft-mtp,ngram-mod"),
    ],
)
def test_an_honoured_key_reaches_the_command_line(preset, facts, words):
    line = " ".join(words_of(map(as_option, planned(preset, **facts).choices)))
    assert f" {words} " in f"{line} "
