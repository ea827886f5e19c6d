"""Offloading on a real Vulkan build of llama.cpp, with Mesa's software device as the GPU."""

import json
import os
import re

import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.engine.log import read_placement
from tests.support.commands import stoker
from tests.support.conversations import Conversation
from tests.support.engines import write_program
from tests.support.releases import release_server, tarball
from tests.support.server import serving
from tests.support.vulkan import faulty_card, software_gpu

pytestmark = [pytest.mark.full, pytest.mark.timeout(4200)]
GPU = "Vulkan0"
SHORT = {"prompt": "The capital of France is", "n_predict": 2, "temperature": 0}
NVIDIA_SMI = '#!/bin/sh\n[ "$1" ] && echo "0, 8192, 8000, 7.5, T4" || echo "CUDA Version: 12.4"\n'


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return software_gpu() | faulty_card(tmp_path_factory.mktemp("card"))


@pytest.fixture
def tiny(tmp_path):
    return write_tiny_model(tmp_path / "tiny.gguf")


def status(server):
    (model,) = json.loads(stoker("ps", "--json", env={"STOKER_HOST": server.url}).stdout)["models"]
    return model


def assert_as_estimated(server):
    """The runtime's own allowance is left out, since no buffer shows it."""
    planned = {device["name"]: device for device in server.call("/stoker/plan").json["devices"]}
    estimate = planned[GPU]["total"] - planned[GPU]["overhead"]
    held = read_placement(server.engine_log).buffers[GPU]
    print(f"estimate {estimate / 2**20:.1f} MiB, buffers {held / 2**20:.1f} MiB")
    assert estimate == pytest.approx(held, rel=0.1)


def test_the_first_run_fetches_an_engine_and_runs_on_it(env, tiny, tmp_path, monkeypatch):
    tools = write_program(tmp_path / "bin/nvidia-smi", NVIDIA_SMI).parent
    archive = tarball({"llama-server": f'#!/bin/sh\nexec {env["STOKER_ENGINE"]} "$@"'.encode()})
    fresh = env | {"STOKER_ENGINE": "", "PATH": f"{tools}:{os.environ['PATH']}"}
    with release_server(monkeypatch) as releases:
        releases.publish("b9000", {}, {"llama-b9000-bin-ubuntu-vulkan-x64.tar.gz": archive})
        with serving("-m", tiny, env=fresh) as server:
            assert re.search("Using the engine installed-b9000-vulkan .* for the T4", server.log)
            assert status(server)["is_fully_offloaded"]


def test_a_model_that_fits_is_wholly_on_the_gpu(env, models):
    with serving("-m", models["chat"].weights[0], "--require-gpu", env=env) as server:
        assert "Paris" in server.call("/completion", SHORT).json["content"]
        assert re.search("100% GPU.*31/31", stoker("ps", env={"STOKER_HOST": server.url}).stdout)
        (listed,) = server.call("/api/ps").json["models"]
        assert listed["size"] == listed["size_vram"] > 0
        assert_as_estimated(server)


def test_a_small_card_gets_some_of_the_layers(env, models):
    with serving("-m", models["chat"].weights[0], env=env | {"CARD_MIB": 900}) as server:
        assert "Paris" in server.call("/completion", SHORT).json["content"]
        assert 0 < status(server)["gpu_layers"] < 31
        assert "% CPU/GPU" in stoker("ps", env={"STOKER_HOST": server.url}).stdout
        assert_as_estimated(server)


def test_experts_leave_a_small_card_before_any_layer_does(env, tmp_path):
    model = write_tiny_model(tmp_path / "experts.gguf", experts=256)
    with serving("-m", model, "-c", 16384, env=env | {"CARD_MIB": 805}) as server:
        assert server.call("/completion", SHORT).json["content"].isalpha()
        loaded = status(server)
        assert (loaded["gpu_layers"], loaded["is_fully_offloaded"]) == (3, False)
        assert re.search("cpu-moe", server.engine_log.partition("\n")[0])
        assert_as_estimated(server)


def test_a_conversation_is_restored_into_the_gpu(env, tiny):
    resident, restored = Conversation(1, words=80), Conversation(1, words=80)
    with serving("-m", tiny, env=env | {"STOKER_CACHE": "off"}) as server:
        resident.turn(server)
        cached = resident.turn(server)
    for expected in (0, cached):
        with serving("-m", tiny, "--require-gpu", env=env) as server:
            assert restored.turn(server) == expected
    assert cached > 256
    assert restored.messages == resident.messages


def test_a_lost_device_leaves_the_model_on_the_cpu_with_a_warning(env, tiny, tmp_path):
    fault = tmp_path / "fault"
    with serving("-m", tiny, env=env | {"CARD_FAULT": fault}) as server:
        assert server.call("/completion", SHORT).status == 200
        assert status(server)["gpu_layers"] == 3
        fault.touch()
        assert server.call("/completion", SHORT).status == 200
        assert "lost its GPU" in server.log
        loaded = status(server)
        assert loaded["gpu_layers"] == 0
        assert "cpu-fallback" in [note["code"] for note in loaded["notes"]]


def test_a_required_gpu_that_is_lost_fails_requests_until_it_is_back(env, tiny, tmp_path):
    fault, body = tmp_path / "fault", SHORT | {"model": "tiny"}
    stoker("import", tiny, "tiny")
    with serving("--require-gpu", env=env | {"CARD_FAULT": fault}) as server:
        assert server.call("/completion", body).status == 200
        fault.touch()
        assert "A GPU is required" in server.call("/completion", body).error
        fault.unlink()
        assert server.call("/completion", body).status == 200
        assert status(server)["gpu_layers"] == 3
