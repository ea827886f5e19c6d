"""The rules that no recorded case reaches, and what holds for every preset."""

import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance.planner import run_rules
from stoker.engine.info import Device
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import model_facts
from stoker.launch.architectures import Hparams
from stoker.launch.config import Source
from stoker.launch.flags import split_words, words_of
from stoker.launch.plan import as_option
from stoker.launch.preset.inputs import (
    DraftFile,
    Listener,
    PresetFacts,
    state_size,
)
from stoker.launch.preset.keys import KEYS
from stoker.units import GIB
from tests.support.ggufs import gguf

HELP = (
    "--load-mode --reasoning --fit-target --no-kv-unified --cache-ram --slot-save-path "
    "--ctx-checkpoints --checkpoint-min-step --no-reasoning-preserve --spec-type draft-simple "
    "draft-mtp --spec-draft-n-max --spec-draft-sampling probabilistic --spec-ngram-mod-n-match "
    "{none,layer,row,tensor}"
)
SHAPE = {
    "block_count": 32,
    "context_length": 131072,
    "attention.key_length": 128,
    "attention.value_length": 128,
    "attention.head_count_kv": 8,
}
DENSE = ModelFacts("llama", "generation", 131072, 0, "", None, SHAPE)
HYBRID = replace(
    DENSE,
    architecture="qwen35",
    hparams=SHAPE | {"full_attention_interval": 4},
    tensors={"blk.32.nextn.eh_proj.weight": 0},
)
CARDS = (Device("CUDA0", "", 25_000, 0), Device("CUDA1", "", 15_000, 0))
MACHINE = PresetFacts(
    "/m.gguf",
    DENSE,
    8 * GIB,
    help=HELP,
    engine_build=12000,
    ram_mib=65536,
    ram_free_mib=60000,
    gpus=2,
    vram_mib=40_000,
    devices=CARDS,
    listener=Listener("0.0.0.0", "8080"),
)
UNKNOWN = PresetFacts("/m", listener=MACHINE.listener)
OLD_HYBRID = {"header": HYBRID, "engine_build": 10863}
TIGHT_RAM = {"model_bytes": 100 * GIB}
MTP = {"header": HYBRID}


def planned(preset, environ=None, **facts):
    keys = dict(word.split("=", 1) for word in shlex.split(preset))
    return run_rules(keys, environ or {}, replace(MACHINE, **facts))


@pytest.mark.parametrize(
    ("preset", "facts", "flag", "value"),
    [
        ("", {"threads": 4}, "-t", "4"),
        ("EXTRA_ARGS='-Cr 0-3'", {"threads": 4}, "-t", None),
        ("EXTRA_ARGS='--threads=5 --poll-batch 1'", {}, "-tb", "5"),
        ("", {"help": "--n-gpu-layers N, 'auto' or 'all'"}, "-ngl", "auto"),
        ("", {"help": "--n-gpu-layers" + " " * 400 + "'auto'"}, "-ngl", "999"),
        ("", OLD_HYBRID, "--checkpoint-min-step", "2048"),
        ("", OLD_HYBRID | {"engine_build": 10864}, "--checkpoint-min-step", None),
        ("", OLD_HYBRID | {"engine_build": 0}, "--checkpoint-min-step", None),
        ("", OLD_HYBRID | {"model_bytes": 45 * GIB}, "--checkpoint-min-step", None),
        ("CTX_CHECKPOINTS=0", OLD_HYBRID, "--checkpoint-min-step", None),
        ("PARALLEL=3", OLD_HYBRID, "--checkpoint-min-step", None),
        ("PARALLEL=3 CTX_CHECKPOINTS=25", OLD_HYBRID, "--checkpoint-min-step", "2048"),
        ("SPLIT_MODE=Tensor", {}, "-ts", "63,38"),
        ("SPLIT_MODE=tensor EXTRA_ARGS='-dev CUDA1,CUDA0'", {}, "-ts", "38,63"),
        ("SPLIT_MODE=tensor NGL=33", {}, "-ngl", "all"),
        ("SPLIT_MODE=tensor NGL=32", {}, "-ngl", "32"),
        ("SPLIT_MODE=tensor", {"projector_bytes": 24 * GIB}, "-sm", None),
        ("CTX=0", {}, "--cache-ram", "19660"),
        ("CTX=0 EXTRA_ARGS='-ot a=CUDA0,b=CPU_REPACK'", {}, "--cache-ram", None),
        ("CTX=0 EXTRA_ARGS='-nkvo --kv-offload'", {}, "--cache-ram", "19660"),
        ("CTX=0 EXTRA_ARGS='-ncmoe 4 -ncmoe 0'", {}, "--cache-ram", None),
        ("", {"listener": Listener("[::1]", "1", slot_folder="/s")}, "--slot-save-path", "/s"),
        ("CACHE_RAM=0", {"listener": Listener("", "1", "k", "/s")}, "--slot-save-path", None),
        ("SPEC=ngram NGL=8", {}, "--spec-type", None),
        ("SPEC=ngram NGL=8 OP_OFFLOAD_MIN_BATCH=65", {}, "--spec-type", None),
        ("SPEC=ngram NGL=8 OP_OFFLOAD_MIN_BATCH=66", {}, "--spec-type", "ngram-mod"),
        ("SPEC=mtp SPEC_SAMPLING=probabilistic", MTP, "--spec-draft-sampling", "probabilistic"),
        ("SPEC=mtp MODEL_DRAFT=d", MTP, "--spec-type", None),
        ("SPEC=mtp MODEL_DRAFT=d", {"draft": DraftFile("/d", DENSE)}, "-md", "/d"),
    ],
)
def test_options(preset, facts, flag, value):
    values = [
        o.values[0] for o in map(as_option, planned(preset, **facts).choices) if o.flag == flag
    ]
    assert values == ([] if value is None else [value])


@pytest.mark.parametrize(
    ("preset", "facts", "code"),
    [
        ("SPLIT_MODE=tensor EXTRA_ARGS=-bs", {}, "tensor-mode-backend-sampling"),
        ("SPLIT_MODE=tensor SPEC=turbo", {}, "tensor-mode-speculation"),
        ("SPLIT_MODE=tensor EXTRA_ARGS='-dev CUDA0'", {}, "tensor-mode-one-card"),
        ("SPLIT_MODE=tensor EXTRA_ARGS='-dev CUDA0,CUDA7'", {}, "tensor-mode-unknown-cards"),
        ("SPLIT_MODE=tensor", {"devices": (Device("Vulkan0", "", 9, 0),)}, "tensor-mode-not-cuda"),
        ("SPLIT_MODE=tensor CUDA_GRAPH_OPT=on", {}, "graph-opt-split"),
        ("SIDE_SLOT=oui", {"environ": {"LLAMA_ARG_CTX_SIZE": "1"}}, "side-slot-overridden"),
        ("SIDE_SLOT=oui NGL=32", {}, "side-slot-weights-on-cpu"),
        ("SPEC=auto NGL=all", MTP, "spec-fit-disabled"),
        ("SPEC=auto EXTRA_ARGS='-dev CUDA0'", MTP, "spec-devices"),
        ("SPEC=auto CTX=0", MTP, "spec-context"),
        ("SPEC=auto", MTP | {"projector": "/p"}, "spec-projector"),
        ("SPEC=auto", {"header": replace(HYBRID, architecture="qwen4exp")}, "spec-architecture"),
        (
            "SPEC=mtp SPEC_SAMPLING=probabilistic EXTRA_ARGS='--samplers top_k;adaptive-p'",
            MTP,
            "spec-sampling-stateful",
        ),
    ],
)
def test_refusals(preset, facts, code):
    assert code in [note.code for note in planned(preset, **facts).notes]


@pytest.mark.parametrize(
    ("preset", "facts", "codes"),
    [
        ("", TIGHT_RAM, []),
        ("EXTRA_ARGS=--mlock", TIGHT_RAM, ["load-guard-refused"]),
        ("EXTRA_ARGS='-lm none'", TIGHT_RAM | {"help": ""}, ["load-guard-refused"]),
        ("EXTRA_ARGS=--mlock LOAD_GUARD=off", TIGHT_RAM, ["load-guard-tight"]),
        ("EXTRA_ARGS=--mlock", TIGHT_RAM | {"vram_mib": 0}, ["load-guard-tight"]),
        ("EXTRA_ARGS=--mlock", {"model_bytes": 92 * GIB}, ["load-guard-tight"]),
        ("EXTRA_ARGS=--mlock", {"model_bytes": 60 * GIB}, []),
        (
            "EXTRA_ARGS='-lm dio'",
            {"model_bytes": 60 * GIB, "has_unified_memory": True},
            ["load-guard-refused"],
        ),
    ],
)
def test_the_load_guard(preset, facts, codes):
    assert [n.code for n in planned(preset, **facts).notes if "load" in n.code] == codes


def test_each_option_says_who_chose_it():
    sources = {as_option(c).flag: c.source for c in planned("CTX=4096", threads=2).choices}
    assert [sources[f] for f in ("-c", "-t", "-b")] == [Source.PRESET, Source.RULE, Source.DEFAULT]


def test_an_inherited_variable_is_left_alone():
    assert planned("").env == {"CUDA_SCALE_LAUNCH_QUEUES": "4x"}
    assert planned("CUDA_LAUNCH_QUEUES=2x", variables={"CUDA_SCALE_LAUNCH_QUEUES": "1x"}).env == {}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" a\tb\r\nc ", ["a", "b", "c"]),
        (r"-m C:\new\m.gguf", ["-m", r"C:\new\m.gguf"]),
        ("""a"b c"d '"' "" ''""", ["ab cd", '"', "", ""]),
        ("a 'never closed", ["a", "never closed"]),
    ],
)
def test_words(text, words):
    assert split_words(text) == words


@given(st.lists(st.text()))
def test_stored_words_are_read_back_without_loss(words):
    assert split_words(shlex.join(words)) == words


VALUES = st.sampled_from(["on", "auto", "tensor", "mtp", "ngram", "0", "-1", "2", "99"]) | st.text()
EXTRA = st.sampled_from(["-c 0", "-ngl 0", "-ot a=CPU", "-dev CUDA0", "-np 2", "-t 0", "-ts 1,0"])
PRESETS = st.dictionaries(st.sampled_from(sorted(set(KEYS) - {"EXTRA_ARGS"})), VALUES, max_size=8)
MACHINES = st.sampled_from(
    [
        MACHINE,
        replace(MACHINE, **OLD_HYBRID),
        replace(MACHINE, header=replace(DENSE, hparams={})),
        UNKNOWN,
    ]
)


@given(PRESETS, st.lists(EXTRA), MACHINES)
def test_any_preset_gives_each_setting_once_with_its_reason(preset, extra, facts):
    choices = run_rules(preset | {"EXTRA_ARGS": " ".join(extra)}, {}, facts).choices
    assert words_of(map(as_option, choices))[:3] == ["-m", facts.model, "-c"]
    assert len(choices) == len({choice.setting for choice in choices})
    assert all(choice.reason for choice in choices)


@given(PRESETS, MACHINES, st.sampled_from(["SIDE_SLOT=on", "SLOT_PERSIST=on", "SPLIT_MODE=tensor"]))
def test_a_refused_key_leaves_the_plan_as_it_was(preset, facts, assignment):
    name, value = assignment.split("=")
    preset = {k: v for k, v in preset.items() if k not in ("SIDE_SLOT", "SPLIT_MODE", name)}
    before, after = run_rules(preset, {}, facts), run_rules(preset | {name: value}, {}, facts)
    is_refused = any(f"{name} is refused" in n.text.replace("=tensor", "") for n in after.notes)
    assert is_refused == ((after.choices, after.env) == (before.choices, before.env))


def test_the_state_of_a_file(tmp_path):
    keys = {
        "block_count": 3,
        "embedding_length": 512,
        "attention.head_count": 8,
        "attention.head_count_kv": [0, 2, 0],
        "ssm.state_size": 16,
        "ssm.inner_size": 8,
    }
    metadata = {"general.architecture": "jamba"} | {f"jamba.{k}": v for k, v in keys.items()}
    (tmp_path / "m.gguf").write_bytes(gguf(metadata, [("blk.3.nextn.eh_proj.weight", 0)]))
    header = model_facts([tmp_path / "m.gguf"])
    assert header.has_mtp_head
    # One layer has two heads of 64 keys and values, and two keep a state of 16 by 8.
    size = state_size(Hparams("jamba", header.hparams), "f16", "f32")
    assert size == (2 * 64 * (2 + 4), 2 * 4 * 16 * 8)
