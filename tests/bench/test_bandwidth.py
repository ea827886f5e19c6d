"""The arithmetic of the predicted speed. Its accuracy takes a quiet machine to measure."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stoker.bench import bandwidth
from stoker.bench.bandwidth import bytes_per_token, cache_bytes, read_speed
from stoker.engine.info import Device
from stoker.engine.registry import Engines
from stoker.gguf.header import ModelFacts
from stoker.hardware import Cpu, Hardware
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.planning import DENSE_8B, MOE_35B, Planner, card, computer

RAM, CARD = 50e9, 1000e9
DENSE = {"token_embd.weight": 1000, "blk.0.attn_q.weight": 20, "blk.0.ffn_up.weight": 300}
EXPERTS = {"expert_count": 8, "expert_used_count": 2}


@pytest.mark.parametrize(
    ("tensors", "hparams", "expected"),
    [
        ({}, {}, 1320),
        ({"output.weight": 700}, {}, 1020),
        ({"blk.0.ffn_up_exps.weight": 8000, "blk.0.ffn_up_shexp.weight": 5}, EXPERTS, 3325),
        ({"blk.1.attn_q.weight": 20}, {"block_count": 2, "nextn_predict_layers": 1}, 1320),
        ({"v.blk.0.attn_q.weight": 50, "per_layer_token_embd.weight": 9000}, {}, 1320),
    ],
    ids=["tied", "untied", "experts", "mtp", "unread"],
)
def test_bytes_per_token(tensors, hparams, expected):
    facts = ModelFacts("llama", "generation", 0, 0, "", None, {"block_count": 1, **hparams})
    assert bytes_per_token(replace(facts, tensors=DENSE | tensors)) == expected


@pytest.mark.parametrize(
    ("architecture", "hparams", "cells"),
    [("llama", {}, 6 * 3000), ("gemma3", {"attention.sliding_window": 512}, 5 * 512 + 3000)],
    ids=["full", "windows"],
)
def test_a_token_reads_the_cache_that_it_attends_to(architecture, hparams, cells):
    shape = {"block_count": 6, "embedding_length": 512, "attention.head_count": 8}
    shape |= {"attention.head_count_kv": 2, **hparams}
    facts = ModelFacts(architecture, "generation", 0, 0, "", None, shape)
    assert cache_bytes(facts, 3000) == cells * 2 * (64 + 64) * 2
    assert cache_bytes(facts, 0) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these calls")
def test_the_readers_of_memory_share_no_processor(monkeypatch):
    given = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: given.append(own))
    read_speed(Hardware("linux", "x64", Cpu("A CPU", 2, frozenset()), 8 * MIB, 4 * MIB, ()))
    assert sorted(given) == [[0, 4], [1, 5]]


@pytest.fixture(scope="module")
def plan():
    return Planner(Engines(load_settings()).current())


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(is_crowded=False, measurements=0)

    def measure(*_):
        state.measurements += 1
        return RAM

    monkeypatch.setattr(bandwidth, "read_speed", measure)
    monkeypatch.setattr(bandwidth, "cpus_left_by_others", lambda: state)
    monkeypatch.setattr(bandwidth, "memory_bandwidths", lambda: {"known": CARD})
    monkeypatch.setattr("stoker.hardware.usable_cores", lambda: 8)
    return state


def predict(launch, gpu="known"):
    engine = replace(launch.engine, devices=(Device("CUDA0", gpu, 1, 1),))
    return bandwidth.SpeedPredictor(load_settings().paths).predict(replace(launch, engine=engine))


def rate(launch):
    return predict(launch).tokens_per_second


def test_a_cpu_reaches_part_of_the_bandwidth_and_reads_only_a_tokens_experts(plan, machine):
    dense, experts = plan(DENSE_8B, computer(64)), plan(MOE_35B, computer(64))
    assert 0.5 < rate(dense) * bytes_per_token(DENSE_8B) / RAM < 0.75
    assert rate(experts) > rate(dense) > 2 * rate(plan(DENSE_8B, computer(64), "-t 2"))
    assert str(predict(dense)) == "about 8.0 tokens/s"


@pytest.mark.parametrize("model", [DENSE_8B, MOE_35B], ids=["dense", "experts"])
def test_each_part_that_moves_to_a_card_makes_it_faster(plan, machine, model):
    on_cpu = rate(plan(model, computer(64)))
    split, whole = (predict(plan(model, computer(64, card(gib)))) for gib in (4, 48))
    assert 1.2 * on_cpu < split.tokens_per_second < whole.tokens_per_second / 2
    assert whole.tokens_per_second == pytest.approx(CARD / whole.bytes_per_token)
    assert str(split).startswith("up to")


def test_nothing_is_predicted_without_a_basis(plan, machine):
    assert predict(plan(DENSE_8B, computer(64, card(24))), gpu="unknown") is None
    assert predict(plan(replace(DENSE_8B, kind="embedding"), computer(64))) is None
    assert predict(plan(DENSE_8B, computer(2), preset={"LOAD_GUARD": "off"})) is None


def test_only_a_quiet_machines_bandwidth_is_kept(plan, machine, home):
    launch, machine.is_crowded = plan(DENSE_8B, computer(64)), True
    predict(launch)
    machine.is_crowded = False
    assert predict(launch) == predict(launch)
    assert machine.measurements == 2
    (home / "cache/bandwidth.json").write_text("{")
    predict(launch)
    assert machine.measurements == 3
