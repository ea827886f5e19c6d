"""`engine use` compares before it switches, and `engine rollback` goes back."""

import json
import math
import random
import re
import shlex
import sys

import pytest

from stoker.bench import upgrade
from stoker.bench.upgrade import Pair, is_settled, models_to_try, speed_fault
from stoker.engine.log import EngineLog
from stoker.engine.registry import Engines
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.conda import conda_program
from tests.support.engines import NO_GPUS, fake_server, write_program
from tests.support.releases import release_server

EMBEDDED = f"{shlex.quote(sys.executable)} -m stoker.engine.embedded"


def in_use():
    return Engines(load_settings()).current().name


def wrapper(folder, on_launch):
    """The embedded engine, which runs `on_launch` first when it is given a model to serve."""
    script = f'#!/bin/sh\ncase "$*" in *--alias*) {on_launch};; esac\nexec {EMBEDDED} "$@"\n'
    return write_program(folder / "llama-server", script)


def refusals(decode, prefill, noise):
    """The share of comparisons that end in one, with this much noise in each measurement."""
    generator, count = random.Random(0), 0

    def rates(*speeds):
        shaken = (speed * math.exp(generator.gauss(0, noise)) for speed in speeds)
        return dict(zip(("decode", "prefill"), shaken, strict=True))

    for _ in range(500):
        pairs = []
        while len(pairs) < upgrade._MOST_ROUNDS and not is_settled(pairs):
            pairs.append(Pair(rates(12, 60), rates(12 * decode, 60 * prefill)))
        count += bool(speed_fault(pairs, "old"))
    return count / 500


def test_noise_refuses_no_equal_engine_and_hides_no_slow_one():
    assert refusals(1, 1, noise=0.1) == 0
    assert refusals(1, 1, noise=0.2) <= 0.02
    assert refusals(9, 0.5, noise=0.2) <= 0.02  # Its whole turn is as fast.
    assert refusals(0.7, 1, noise=0.05) > 0.99
    assert refusals(0.5, 1, noise=0.2) > 0.97
    assert refusals(1, 0.25, noise=0.2) > 0.97
    assert refusals(35 / 149, 1, noise=0.2) == 1


def test_a_busy_machine_does_not_let_a_slow_engine_in():
    """Measured with conda-forge's 9222, which has half the speed, beside two busy processes."""
    ratios = 0.56, 0.59, 0.38, 0.57, 1.24, 1.85
    pairs = [Pair({"decode": 20}, {"decode": 20 * ratio}) for ratio in ratios]
    assert speed_fault(pairs, "old").startswith("seems slower than old")
    one_stall = [Pair({"decode": 20}, {"decode": speed}) for speed in (20, 2, 21, 19)]
    assert speed_fault(one_stall, "old") == ""


@pytest.mark.full
def test_an_equal_engine_is_taken_with_its_figures(models, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_KERNELS", "off")  # The wrapper cannot load them.
    engine, model = wrapper(tmp_path, ":"), models["chat"].weights[0]
    shown = stoker("engine", "use", engine, "--model", model).stdout
    assert re.search(r"decode +[\d.]+ tokens/s +[\d.]+ tokens/s +[\d.]+x\nprefill ", shown)
    assert f"Now using {in_use()}" in shown
    assert in_use() != "embedded"


@pytest.mark.parametrize(
    ("on_launch", "message"),
    [
        pytest.param(
            "echo 'error: no kernel image'; exit 1", "no kernel image", marks=pytest.mark.full
        ),
        ('set -- "$@" --rope-freq-base 2', "gives wrong output"),
    ],
)
@pytest.mark.full
def test_a_broken_engine_is_kept_but_needs_force(on_launch, message, models, tmp_path):
    stoker("engine", "add", wrapper(tmp_path, on_launch), "new")
    refused = stoker("engine", "use", "new", "--model", models["chat"].weights[0], status=1).stderr
    assert message in refused
    assert "`stoker engine use new --force`" in refused
    assert in_use() == "embedded"
    assert "was not compared" in stoker("engine", "use", "new", "--force").stderr
    assert in_use() == "new"


def test_an_engine_that_hangs_is_given_up(models, tmp_path, monkeypatch):
    monkeypatch.setattr(upgrade, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(upgrade, "_TIMES_AS_LONG", 0)
    settings = load_settings()
    engines = Engines(settings)
    rivals = engines.current(), engines.get(str(wrapper(tmp_path, "exec sleep 60")))
    comparison = upgrade.compare_engines(*rivals, [models["embed"]], settings, ignore_progress)
    assert comparison.fault.startswith("hangs or is far slower")


@pytest.mark.full
def test_an_install_that_cannot_serve_is_not_made_the_default(models, monkeypatch):
    with release_server(monkeypatch) as releases:
        releases.publish("b9000", {"ubuntu-x64": {}})
        asked = "engine", "install", "--model", models["embed"].weights[0]
        assert "It is kept" in stoker(*asked, env=NO_GPUS, status=1).stderr
        assert in_use() == "embedded"
        stoker(*asked, "--force", env=NO_GPUS)
    assert in_use() == "installed-b9000-cpu"


def test_what_cannot_be_compared_is_said(models, tmp_path):
    first, second = (fake_server(tmp_path / str(build), build=build) for build in (7000, 8000))
    assert "not found" in stoker("engine", "use", first, "--model", "absent", status=1).stderr
    assert "There is no model to run" in stoker("engine", "use", first).stderr
    said = stoker("engine", "use", second, "--model", models["embed"].weights[0]).stderr
    assert "added-b7000 cannot run" in said
    assert in_use() == "added-b8000"


def test_a_model_that_was_used_and_writes_text_is_preferred(models):
    settings = load_settings()
    engine = Engines(settings).current()
    for name in ("embed", "vision"):
        command = [*engine.command, "-m", str(models[name].weights[0])]
        EngineLog(settings.paths.logs).open(command).close()
    paths = [model.weights for model in models_to_try(settings, engine)]
    assert paths == [models["vision"].weights, models["embed"].weights]


def test_rollback_walks_back_through_the_choices(tmp_path, home):
    engines = Engines(load_settings())
    assert "No engine that works" in stoker("engine", "rollback", status=1).stderr
    for build in (7000, 8000, 9000, 9000):
        engines.use(str(fake_server(tmp_path / str(build), build=build)))
    stored = json.loads((home / "engine-in-use.json").read_text())
    earlier = ["added-b8000", "added-b7000", "embedded"]
    assert stored == {"format": 1, "name": "added-b9000", "earlier": earlier, "is_automatic": False}
    engines.remove("added-b8000")
    assert "Skipped added-b8000" in stoker("engine", "rollback").stderr
    assert in_use() == "added-b7000"
    assert "Now using embedded" in stoker("engine", "rollback").stdout
    stoker("engine", "rollback", status=1)


@pytest.mark.full
def test_conda_forges_9222_does_not_replace_the_embedded_engine(models, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY")  # With it both engines mostly wait for their threads.
    stoker("import", models["chat"].weights[0], "chat")
    stoker("engine", "add", conda_program("llama-server", "llama.cpp", "9222"), "conda")
    refused = stoker("engine", "use", "conda", status=1).stderr
    assert re.search("(clearly|far|seems) slower", refused)
    assert in_use() == "embedded"
    stoker("engine", "use", "conda", "--force")
    assert in_use() == "conda"
    stoker("engine", "rollback")
    assert in_use() == "embedded"
