"""`stoker tune` from the command line to the next plan. Only made-up speeds are asserted."""

import json
import signal
import subprocess
from dataclasses import replace

import psutil
import pytest
from click.testing import CliRunner

from stoker import hardware
from stoker.bench.trials import TrialResult
from stoker.bench.tune import tuner
from stoker.cli import main
from stoker.engine.registry import Engines
from stoker.settings import load_settings
from tests.support.commands import STOKER, stoker
from tests.support.engines import write_program
from tests.support.server import serving, wait_until

PHASES = ("prefill", "decode", "repetition", "concurrency")


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*words):
    return json.loads(run(words[0], "--json", *words[1:]).stdout)


def tuned(*flags):
    options = report("plan", "smol", *flags)["options"]
    return {o["flag"]: (*o["values"], o["reason"]) for o in options if o["source"] == "tuned"}


def notes(result):
    return {note["code"]: note["text"] for note in result["notes"]}


def add_engine(folder, name):
    command = " ".join(Engines(load_settings()).get("embedded").command)
    script = write_program(
        folder / name / "llama-server", f'#!/bin/sh\n# {name}\nexec {command} "$@"\n'
    )
    run("engine", "add", script, name)
    return script


@pytest.fixture
def smol(models):
    run("import", models["chat"].weights[0], "smol")


@pytest.fixture
def made_up_speeds(smol, monkeypatch):
    """A micro-batch of 16 halves the speed. Two engines triple it, and one of them writes junk."""

    async def run_trial(launch, work, logs, *, seconds, seed):
        speed = 5000 if launch.config.micro_batch == 16 else 10_000
        speed *= 3 if launch.engine.name in ("fast", "broken") else 1
        return TrialResult(dict.fromkeys(PHASES, speed), can_copy=launch.engine.name != "broken")

    monkeypatch.setattr(tuner, "run_trial", run_trial)


RECOVERED = {"--ubatch-size": ("512", "measured 2.00x as fast")}


def test_a_bad_start_is_recovered_stored_and_forgotten(made_up_speeds, home, monkeypatch):
    assert report("tune", "smol")["changes"] == []
    assert not (home / "tuning").exists()
    assert "2.00x as fast" in run("tune", "smol", "--", "-ub", "16").stdout
    assert tuned() == RECOVERED
    assert tuned("-ub", "64") == tuned("--ram", "64G") == {}
    found = hardware.detect()
    with monkeypatch.context() as patch:
        other = replace(found, cpu=replace(found.cpu, name="another"))
        patch.setattr(hardware, "detect", lambda: other)
        assert tuned() == {}
    assert report("tune", "smol", "--reset")["removed"] == 1
    assert tuned() == {}


@pytest.mark.parametrize(
    ("setting", "left"),
    [("UBATCH=16", {}), ("EXTRA_ARGS=-ub 16 --seed 1", {"EXTRA_ARGS": "--seed 1"})],
)
@pytest.mark.full
def test_a_stored_setting_is_replaced_only_on_request(made_up_speeds, setting, left):
    before = report("config", "smol", "CTX=4096", setting)["settings"]
    result = report("tune", "smol")
    assert (result["changes"], report("config", "smol")["settings"]) == ([], before)
    assert "--overrule" in notes(result)["setting-slower"]
    assert report("tune", "smol", "--overrule")["changes"] == ["--ubatch-size 512"]
    assert report("config", "smol")["settings"] == {"CTX": "4096", **left}
    assert tuned() == RECOVERED


@pytest.mark.full
def test_a_better_engine_is_used_unless_one_is_named(made_up_speeds, tmp_path, monkeypatch):
    add_engine(tmp_path, "broken")
    fast = add_engine(tmp_path, "fast")
    result = report("tune", "smol", "--", "-ub", "16")
    assert result["changes"] == ["--ubatch-size 512", "engine fast"]
    assert "not sane" in result["candidates"][1]["reason"]
    assert (report("plan", "smol")["engine"], tuned()) == ("fast", RECOVERED)
    with monkeypatch.context() as patch:
        patch.setenv("STOKER_ENGINE", "embedded")
        assert (report("plan", "smol")["engine"], tuned()) == ("embedded", {})
    fast.write_text(fast.read_text() + "# upgraded\n")
    assert report("plan", "smol")["engine"] == "embedded"


@pytest.mark.full
def test_a_profile_stays_until_the_last_name_goes_and_damage_stops_no_launch(made_up_speeds, home):
    run("tune", "smol", "--", "-ub", "16")
    run("cp", "smol", "twin")
    run("rm", "twin")
    (profile,) = home.glob("tuning/*/profile-*.json")
    for text in ("{", '{"format": 99}'):
        profile.write_text(text)
        assert str(profile) in notes(report("plan", "smol"))["profile-unreadable"]
    run("rm", "smol")
    assert not list(home.glob("tuning/*"))


@pytest.mark.parametrize("words", [("--budget", "soon"), ("--budget", "0"), ("other",)])
def test_wrong_usage(words):
    assert words[-1] in run("tune", "smol", *words, status=2).stderr


@pytest.mark.full
def test_traffic_is_counted_without_its_text(smol, home):
    def ask(server, **more):
        body = {"messages": [{"role": "user", "content": "Zanzibar"}], "max_tokens": 3, **more}
        return server.call("/v1/chat/completions", body).json["usage"]

    with serving("-m", "smol", env={"STOKER_TRAFFIC": "off"}) as server:
        ask(server)
    assert not (home / "tuning").exists()
    with serving("-m", "smol") as server:
        usage = ask(server)
        ask(server, ignore_eos=True)
    (path,) = home.glob("tuning/*/traffic.json")
    (reply,) = json.loads(path.read_text())["replies"]
    assert reply["read_tokens"] == usage["prompt_tokens"]
    assert reply["written_tokens"] == usage["completion_tokens"]
    assert all(isinstance(value, int | float) for value in reply.values())


@pytest.mark.full
def test_real_trials_leave_no_traffic_and_no_snapshots(smol, home):
    result = json.loads(stoker("tune", "smol", "--json", "--budget", "20s").stdout)
    assert set(result["before"]) == set(PHASES)
    assert result["candidates"]
    assert all(candidate["verdict"] != "failed" for candidate in result["candidates"])
    assert not list(home.glob("tuning/*/traffic.json"))
    assert "smol" not in run("cache", "list").stdout


@pytest.mark.full
def test_an_engine_that_hangs_ends_with_the_budget(smol, tmp_path):
    script = add_engine(tmp_path, "hung")
    hang = 'case "$*" in *engine.sock*) trap "" TERM; sleep 600 ;; esac\nexec'
    script.write_text(script.read_text().replace("exec", hang))
    result = stoker("tune", "smol", "--budget", "5", env={"STOKER_ENGINE": "hung"}, status=1)
    assert "Raise --budget" in result.stderr


def test_ctrl_c_leaves_nothing(smol, home):
    def engines():
        children = psutil.Process(process.pid).children(recursive=True)
        return children if list(home.glob("logs/trials/*.log")) else []

    with subprocess.Popen([*STOKER, "tune", "smol"], stderr=subprocess.PIPE, text=True) as process:
        try:
            started = wait_until(engines)
            assert "Another" in run("tune", "smol", status=1).stderr
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not psutil.wait_procs(started, timeout=10)[1]
    assert not (home / "tuning").exists()
