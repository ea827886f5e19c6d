"""The arithmetic of the predicted speed. Its accuracy takes a quiet machine to measure."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from stoker.bench import bandwidth
from stoker.bench.bandwidth import bytes_per_token
from stoker.engine.info import Device
from stoker.engine.registry import Engines
from stoker.settings import load_settings
from tests.support.planning import DENSE_8B, MOE_35B, Planner, card, computer

RAM, CARD = 50e9, 1000e9


@pytest.fixture(scope="module")
def plan():
    return Planner(Engines(load_settings()).current())


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(is_crowded=False, measurements=0)

    def read_speed(*_):
        state.measurements += 1
        return RAM

    monkeypatch.setattr(bandwidth, "read_speed", read_speed)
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
