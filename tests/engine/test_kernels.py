"""Which CPU kernels an engine runs, what stoker says of them, and the way back to stock ones."""

import json
import os
import shlex
import shutil
import signal
import subprocess

import pytest

from benchmarks.dialects import WHOLE
from benchmarks.tiny_model import write_tiny_model
from stoker.doctor.machine import diagnose_machine
from stoker.engine import build
from stoker.engine import kernels as offers
from stoker.engine.environment import KERNEL_LIBRARY
from stoker.engine.info import Kernels
from stoker.engine.programs import embedded_program
from stoker.engine.registry import Engines
from stoker.hardware import cpu
from stoker.kernels.libraries import library_of
from stoker.settings import load_settings
from tests.faults.clients import CHAT, ENDLESS, ask
from tests.support.commands import stoker
from tests.support.engines import NO_GPUS, fake_server, listed, write_program
from tests.support.server import serving

OURS = offers.on_offer(is_wanted=True)
pytestmark = pytest.mark.skipif(OURS.are_stock, reason=OURS.reason)
LIBRARY = str(library_of(OURS.name))
OFF = {"STOKER_KERNELS": "off"}
AT_A_LOAD = 'case "$*" in *--alias*) {} ;; esac'
DIE_WITH_KERNELS = f'[ -z "${KERNEL_LIBRARY}" ] || kill -ILL $$'
LOSE_THE_LIBRARY = f'[ -z "${KERNEL_LIBRARY}" ] || {KERNEL_LIBRARY}=/absent.so'


@pytest.fixture
def weights(tmp_path):
    return write_tiny_model(tmp_path / "tiny.gguf")


def wrapped(folder, first):
    """The variables that choose the embedded engine, behind a line of shell."""
    script = f'#!/bin/sh\n{first}\nexec {shlex.join(embedded_program().command)} "$@"\n'
    return {"STOKER_ENGINE": str(write_program(folder / "llama-server", script))}


def planned(weights, env=None):
    return json.loads(stoker("plan", weights, "--json", env=env).stdout)


def runs_ours(server):
    (engine,) = server.engines()
    return any(mapped.path == LIBRARY for mapped in engine.memory_maps())


def failure(server):
    (model,) = server.call("/stoker/ps").json["models"]
    (note,) = (note for note in model["notes"] if note["code"] == "kernels-failed")
    assert note["severity"] == "warning"
    return note["text"]


def test_the_embedded_engine_runs_them_and_says_so(weights):
    with serving("-m", weights) as server:
        assert ask(server) == WHOLE
        assert runs_ours(server)
        assert offers.read_report(server.engine_log) == OURS


def test_off_is_stock_whatever_the_environment_names(weights):
    with serving("-m", weights, env={**OFF, KERNEL_LIBRARY: LIBRARY}) as server:
        assert ask(server) == WHOLE
        assert not runs_ours(server)


@pytest.mark.parametrize(
    ("env", "kernels"), [({}, OURS), (OFF, Kernels(reason="STOKER_KERNELS is off"))]
)
def test_plan_list_and_doctor_name_them(weights, env, kernels):
    env = env | NO_GPUS
    assert planned(weights, env)["kernels"] == listed(env)["embedded"]["kernels"] == vars(kernels)
    assert str(kernels) in stoker("plan", weights, env=env).stdout
    assert kernels.name in stoker("engine", "list", env=env).stdout.split()
    found = diagnose_machine(load_settings(os.environ | env), is_serving=True)
    assert found.facts["CPU kernels"] == str(kernels)


def test_a_cpu_that_lacks_their_instructions_is_not_offered_them(monkeypatch):
    monkeypatch.setattr(cpu, "describe", lambda: ("old", frozenset({"AVX"})))
    assert offers.on_offer(is_wanted=True) == Kernels(
        reason="stoker's need a CPU with AVX2, F16C, FMA"
    )


def test_an_engine_without_a_loader_is_stock_and_its_user_is_told_once(tmp_path):
    fake_server(tmp_path)
    said = [stoker("engine", "use", tmp_path, "--force", env=NO_GPUS).stderr for _ in range(2)]
    assert ["`stoker engine use embedded`" in each for each in said] == [True, False]
    assert listed()["added-b7000"]["kernels"] == vars(offers.NO_LOADER)


def test_a_conversation_saved_with_them_is_restored_without(weights):
    body = CHAT.body("tiny", "A long story. " * 150, 100, stream=False)
    for env in ({}, OFF):
        with serving("-m", weights, env=env) as server:
            reply = server.call(CHAT.path, body).json
    assert reply["timings"]["cache_n"] > 300


@pytest.mark.parametrize(("number", "blames"), [(signal.SIGSEGV, True), (signal.SIGKILL, False)])
def test_a_fault_while_serving_brings_stock_kernels(weights, number, blames):
    with serving("-m", weights) as server:
        with server.open(CHAT.path, CHAT.body("tiny", "Hi", ENDLESS, stream=True)) as stream:
            server.engines()[0].send_signal(number)
            assert number.name in CHAT.ending(stream.read().decode())
        assert ask(server) == WHOLE
        assert runs_ours(server) != blames
        assert ("It runs on stock kernels" in server.log) == blames
        if blames:
            assert "SIGSEGV" in failure(server)
    assert planned(weights)["kernels"]["name"] == ("stock" if blames else OURS.name)


@pytest.mark.parametrize(
    ("mishap", "said"), [(DIE_WITH_KERNELS, "SIGILL"), (LOSE_THE_LIBRARY, "/absent.so")]
)
def test_a_load_that_fails_with_them_goes_on_without_and_remembers(weights, tmp_path, mishap, said):
    env = wrapped(tmp_path, AT_A_LOAD.format(mishap))
    with serving("-m", weights, env=env) as server:
        assert ask(server) == WHOLE
        assert said in failure(server)
        assert not runs_ours(server)
    plan = planned(weights, env)
    assert (plan["env"], "--spec-type" in plan["args"]) == ({}, True)
    assert "kernels-failed" in [note["code"] for note in plan["notes"]]


def test_they_are_not_blamed_for_a_load_that_dies_without_them_too(weights, tmp_path):
    env = wrapped(tmp_path, 'case "$*" in *--spec-type*) kill -SEGV $$ ;; esac')
    with serving("-m", weights, env=env) as server:
        assert ask(server) == WHOLE
    assert planned(weights, env)["kernels"] == vars(OURS)


def test_an_engine_that_cannot_even_be_probed_with_them_is_stock(tmp_path):
    engine = Engines(load_settings(os.environ | wrapped(tmp_path, DIE_WITH_KERNELS))).current()
    assert engine.simd
    assert engine.kernels == Kernels(reason="the engine dies as it loads stoker's")


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("cc")), reason="needs cmake and cc")
def test_the_loader_reaches_a_program_whose_source_does_not_know_it(tmp_path):
    (tmp_path / "main.c").write_text("int main(int count, char **words) { return count; }")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.14)\n"
        "project(llama.cpp C)\n"
        "add_executable(llama-server main.c)\n"
    )
    options = [f"-D{name}={value}" for name, value in build._LOADER.items()]
    for words in (["-B", "out", *options], ["--build", "out"]):
        subprocess.run(["cmake", *words], cwd=tmp_path, check=True)

    def report(env):
        program = [tmp_path / "out/llama-server", "--flag"]
        result = subprocess.run(program, env=env, capture_output=True, text=True)
        assert result.returncode == len(program)
        return offers.read_report(result.stderr)

    assert report({}) is None
    assert "/absent.so" in report({KERNEL_LIBRARY: "/absent.so"}).reason
    assert "ggml" in report({KERNEL_LIBRARY: LIBRARY}).reason


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_a_built_engine_runs_them(built_engine, weights):
    with serving("-m", weights, env={"STOKER_ENGINE": built_engine}) as server:
        assert ask(server) == WHOLE
        assert offers.read_report(server.engine_log) == OURS
