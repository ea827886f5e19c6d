"""What a served model's log and speed show reaches `run`, `ps` and the server's log, once."""

import json
import os
from types import SimpleNamespace

import pytest

from stoker.doctor import live
from tests.support.commands import stoker
from tests.support.conda import conda_program
from tests.support.engines import NO_GPUS
from tests.support.faults import OLD_DRIVER, ON_THE_CPU, ON_THE_GPU, engine_with_a_gpu
from tests.support.server import serving

HELLO = ("--max-tokens", 2, "Hello")


def notes(server):
    return {note["code"]: note for note in server.call("/stoker/notes").json["notes"]}


def warnings(server):
    return [code for code, note in notes(server).items() if note["severity"] == "warning"]


def write(server, count):
    for seed in range(count):
        body = {"prompt": "Once", "n_predict": 20, "ignore_eos": True, "seed": seed}
        assert server.call("/completion", body).status == 200


@pytest.mark.full
def test_a_drop_in_speed_is_told_once_and_everywhere(models, home):
    with serving("-m", models["chat"].weights[0], "-a", "chat", env=NO_GPUS) as server:
        write(server, 3)
        assert not warnings(server)
        (path,) = home.glob("tuning/*/speeds.json")
        record = json.loads(path.read_text())
        assert "Once" not in path.read_text()
        for sample in record["samples"]:
            sample["pass_seconds"] /= 1000
            sample["setup"]["engine"] = "quick"
        path.write_text(json.dumps(record))
        write(server, 3)
        told = "What changed: engine from quick to embedded"
        shown = stoker("run", "chat", *HELLO, env={"STOKER_HOST": server.url}).stderr
        assert told in shown
        assert told in server.call("/stoker/ps").text
        write(server, 1)
        assert sum(told in note["text"] for note in notes(server).values()) == 1
        path.write_text("{")
        write(server, 1)
        assert told not in server.call("/stoker/notes").text, "a damaged history begins again"
        # On a busy machine it is first told as information.
        levels = [line.split()[2] for line in server.log.splitlines() if told in line]
        assert levels in (["WARNING"], ["INFO"], ["INFO", "WARNING"])


def test_a_rule_that_breaks_fails_no_load(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(live, "runs_in", lambda *_: int("a bad number"))
    (path := tmp_path / "launch.log").write_text("main: loading model\n")
    log = SimpleNamespace(path=path, startup=path.read_text)
    assert live.notes_after_load(None, log, has_fallen_back=False) == []
    assert live.cause_of_failure(None, log) is None
    assert f"could not read {path}" in caplog.text


@pytest.mark.full
def test_too_many_threads_are_told_before_the_first_request(models):
    threads = 2 * os.cpu_count() + 2
    with serving("-m", models["chat"].weights[0], "-a", "chat", "-t", threads) as server:
        text = notes(server)["cpu-oversubscribed"]["text"]
        assert str(threads) in text
        env = {"STOKER_HOST": server.url}
        assert stoker("run", "chat", *HELLO, env=env).stderr.count(text) == 1
        assert stoker("ps", env=env).stderr.count(text) == 1
        assert server.log.count(text) == 1
        assert 'code="cpu-oversubscribed"' in server.call("/metrics").text
        refusal = stoker("run", "chat", "--require-gpu", *HELLO, env=env, status=1)
        assert "runs chat on the CPU" in refusal.stderr
        assert not refusal.stdout


@pytest.mark.full
def test_a_fall_to_the_cpu_and_its_cause_are_one_warning_or_a_refusal(models, tmp_path):
    env = {"STOKER_ENGINE": engine_with_a_gpu(tmp_path, OLD_DRIVER, *ON_THE_CPU)}
    model = models["chat"].weights[0]
    with serving("-m", model, env=env) as server:
        assert warnings(server) == ["cpu-fallback"]
        text = notes(server)["cpu-fallback"]["text"]
        assert "meant for CUDA0" in text
        assert "Upgrade the NVIDIA driver" in text
    refusal = stoker("run", model, *HELLO, env={**env, "STOKER_REQUIRE_GPU": 1}, status=1)
    assert "A GPU is required" in refusal.stderr
    assert "Upgrade the NVIDIA driver" in refusal.stderr
    assert not refusal.stdout


@pytest.mark.full
def test_a_model_on_the_gpu_is_served_and_a_plan_for_the_cpu_is_not(models, tmp_path):
    env = {"STOKER_ENGINE": engine_with_a_gpu(tmp_path, *ON_THE_GPU)}
    model = models["chat"].weights[0]
    with serving("-m", model, "-a", "chat", "--require-gpu", env=env) as server:
        assert stoker(
            "run", "chat", "--require-gpu", *HELLO, env={"STOKER_HOST": server.url}
        ).stdout
        assert not warnings(server)
    refusal = stoker("serve", "-m", model, "-ngl", 0, "--require-gpu", env=env, status=1)
    assert "The settings ask for that" in refusal.stderr


def test_a_server_that_requires_a_gpu_does_not_start_without_one():
    refusal = stoker("serve", "--require-gpu", env=NO_GPUS, status=1)
    assert "The engine embedded finds none" in refusal.stderr


def test_a_failed_load_names_its_cause(models, tmp_path):
    data = models["chat"].weights[0].read_bytes()
    head = data[: 2**16].replace(b"llama", b"zebra")
    (tmp_path / "zebra.gguf").write_bytes(head + data[2**16 :])
    error = stoker("run", tmp_path / "zebra.gguf", *HELLO, status=1).stderr
    assert "`stoker engine install` downloads the newest engine" in error


@pytest.mark.full
def test_conda_forges_9222_is_known_by_its_missing_simd(models):
    env = {"STOKER_ENGINE": conda_program("llama-server", "llama.cpp", "9222")}
    with serving("-m", models["chat"].weights[0], env=env) as server:
        assert warnings(server) == ["cpu-no-simd"]
