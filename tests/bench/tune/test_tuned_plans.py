"""Tuned values in a plan, and the candidates for one, on machines that are only described."""

from dataclasses import replace

import pytest

from stoker.bench.tune.search import TrafficMix
from stoker.bench.tune.setups import candidates
from stoker.engine.registry import Engines
from stoker.launch.config import ModelConfig, Source
from stoker.launch.flags import parse_words, read_flags
from stoker.launch.plan import as_option
from stoker.launch.planner import plan_launch
from stoker.launch.sources import from_flags
from stoker.settings import load_settings
from stoker.units import GIB
from tests.support.planning import (
    DENSE_8B,
    DENSE_32B,
    RTX_3060_LAPTOP,
    RTX_5090,
    card,
    codes,
    computer,
    config_for,
    launch_facts,
)

# The embedded engine has no GPU flags. These lines are as llama-server prints them.
GPU_HELP = """
-dev,  --device <dev1,dev2,..>          comma-separated list of devices to use for offloading
-ts,   --tensor-split N0,N1,N2,...      fraction of the model to offload to each GPU
--op-offload, --no-op-offload           whether to offload host tensor operations to device
"""
CPU = computer(32)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    settings = load_settings({"STOKER_HOME": str(tmp_path_factory.mktemp("probe"))})
    embedded = Engines(settings).current()
    engine = replace(embedded, help=embedded.help + GPU_HELP)

    def plan(tuned, machine=CPU, header=DENSE_8B, line="", preset=None, shrink=False, **more):
        options = parse_words(tuned.split(), read_flags(engine.help))
        tuned = from_flags(options, Source.TUNED, read_flags(engine.help)).choices
        facts = launch_facts(engine, header, machine, **more)
        facts = replace(facts, engine=replace(facts.engine, devices=facts.machine.devices))
        return plan_launch(config_for(engine, line, preset).add(*tuned), facts, shrink=shrink)

    return plan


def tuned_words(launch):
    return " ".join(
        sorted(" ".join((o.flag, *o.values)) for o in launch.options if o.source == "tuned")
    )


def tried(launch, **shares):
    found = candidates(launch, (8, 16), TrafficMix(), shares or {"prefill": 1, "decode": 2})
    return [" ".join(as_option(candidate.choice).words) for candidate in found]


def test_tuned_values_replace_automatic_ones_and_count_in_the_memory(plan):
    launch, plain = plan("--threads 6 --ubatch-size 1024 --spec-type none"), plan("")
    assert tuned_words(launch) == "--spec-type none --threads 6 --ubatch-size 1024"
    assert launch.config.prefill_threads == 8
    assert not launch.config.has(ModelConfig.ngram_length)
    assert launch.use.compute > plain.use.compute
    assert (launch.padded_context, launch.slots) == (plain.padded_context, plain.slots)


@pytest.mark.parametrize(
    ("tuned", "line", "preset"),
    [
        ("--threads 6 --threads-batch 16", "-t 2", {}),
        ("--threads 6 --threads-batch 16", "", {"THREADS": "2"}),
        ("--flash-attn off", "-ctv q8_0", {}),
        ("--no-repack", "--repack", {}),
        ("--spec-type ngram-simple --spec-ngram-simple-size-m 31", "", {"SPEC": "off"}),
        ("--device none", "-ngl 10", {}),
        ("--device CUDA0", "", {"CUDA_VISIBLE_DEVICES": "1"}),
        ("--device CUDA7", "", {}),
    ],
)
def test_what_the_user_set_wins(plan, tuned, line, preset):
    terms = {"machine": computer(32, card(24)), "line": line, "preset": preset}
    assert plan(tuned, **terms) == plan("", **terms)


@pytest.mark.parametrize(
    ("tuned", "terms"),
    [
        ("--ubatch-size 2048", {"machine": computer(32, RTX_3060_LAPTOP)}),
        ("--flash-attn off", {"machine": computer(32, RTX_3060_LAPTOP), "line": "-c 4608"}),
        ("--ubatch-size 1024", {"shrink": True}),
        ("--spec-ngram-simple-size-m 31", {"line": "-np 128"}),
        ("--device CUDA1", {"machine": computer(64, RTX_5090, card(8, 1)), "header": DENSE_32B}),
    ],
)
def test_a_value_that_no_longer_fits_is_left_out_with_a_note(plan, tuned, terms):
    launch, plain = plan(f"{tuned} --threads 8", **terms), plan("", **terms)
    assert tuned_words(launch) == "--threads 8"
    assert tuned in codes(launch)["tuned-value-unused"].text
    assert (launch.padded_context, launch.devices) == (plain.padded_context, plain.devices)


def test_a_tuned_placement_moves_the_model(plan):
    machine = computer(64, card(48), card(40, 1))
    assert "--device CUDA0,CUDA1" in tried(plan("", machine))
    assert tried(plan("", machine))[0] == "--device CUDA1"
    ram, first, second = plan("--device CUDA1", machine).devices
    assert (first.use.weights, second.use.weights > 4 * GIB > ram.use.weights) == (0, True)


def test_candidates_suit_where_the_model_is(plan):
    def flags(machine, header=DENSE_8B):
        return {words.split()[0] for words in tried(plan("", machine, header))}

    batches = {"--ubatch-size", "--batch-size", "--flash-attn", "--spec-type"}
    on_cpu = {*batches, "--threads", "--threads-batch", "--no-repack"}
    assert flags(CPU) == on_cpu
    assert flags(computer(32, RTX_5090)) == batches
    split = flags(computer(64, RTX_3060_LAPTOP), DENSE_32B)
    assert split == {*on_cpu, "--device", "--no-op-offload"}


def test_flash_attention_stays_on_where_the_kernels_run_it(plan):
    assert "--flash-attn off" in tried(plan(""))
    assert "--flash-attn off" not in tried(plan("", kernels="avx2"))


def test_the_phase_that_takes_the_time_is_tuned_first(plan):
    assert tried(plan(""), prefill=9, decode=1)[0] == "--threads-batch 16"
    assert tried(plan(""), prefill=1, decode=9)[0] == "--threads 6"
