"""The workloads that start their own servers, on the real small model. No speed is asserted."""

import json

import pytest

from benchmarks.tiny_model import write_tiny_model
from tests.support.commands import stoker

TINY = ("--conversation-tokens", "320", "--turn-tokens", "320", "--system-tokens", "300")
SMALL_CONTEXT = ("--", "--ctx-size", "2048")


def bench(models, workloads, *more, env=None):
    asked = ("--against", "llama-server", "--workload", workloads, "--rounds", "2", *TINY, *more)
    result = stoker("bench", models["chat"].weights[0], *asked, "--json", *SMALL_CONTEXT, env=env)
    report = json.loads(result.stdout)
    return report, {r["workload"]: r["series"] for r in report["results"]}, result.stderr


def requests_of(series):
    return [request for sample in series["samples"] for request in sample["requests"]]


def check_restored(series, tokens):
    ours, theirs = map(requests_of, series)
    assert [r["prompt_tokens"] for r in ours] == [r["prompt_tokens"] for r in theirs]
    assert ours[0]["prompt_tokens"] == pytest.approx(tokens, abs=30)
    assert all(r["prompt_tokens"] - r["cached_tokens"] < 64 for r in ours)
    assert all(r["cached_tokens"] == 0 for r in theirs)
    sooner = series[1]["sooner"]
    assert 0 < sooner["low"] < sooner["value"] < sooner["high"]


@pytest.mark.full
def test_a_restart_leaves_the_users_own_state_alone(models, home):
    report, results, said = bench(models, "restart,unload")
    check_restored(results["restart"], 320)
    assert [series["server"] for series in results["unload"]] == ["stoker"]
    assert [note["code"] for note in report["notes"]] == ["no-router"]
    assert "restart, unload will take about" in said
    assert 0 <= results["restart"][0]["samples"][0]["page_cache"]["snapshots"] <= 1
    left = {path.relative_to(home).parts[:2] for path in home.rglob("*") if path.is_file()}
    left = {parts for parts in left if parts[0] not in ("logs", "engine-advice")}
    assert left == {("cache", "engine-probes")}
    # Advice depends on the machine, and is marked as shown only if the user saw it.
    assert (home / "engine-advice").exists() == ("stoker engine install" in said)


@pytest.mark.full
def test_every_warm_workload_against_the_router(models, built_engine):
    report, results, _ = bench(models, "warm", env={"STOKER_ENGINE": built_engine})
    assert list(results) == ["restart", "unload", "swap", "turns", "shared-prompt"]
    first = requests_of(results["restart"][0])[0]["prompt_tokens"]
    for name, tokens in {"unload": first + 80, "swap": first + 160, "turns": 320}.items():
        check_restored(results[name], tokens)
    check_restored(results["shared-prompt"], 320)
    assert [len(sample["requests"]) for sample in results["turns"][0]["samples"]] == [4, 4]
    assert report["notes"] == []


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--chat-template", "chatml")], ids=["tools", "as-text"])
def test_an_agent_is_warm_at_every_step(flags, tmp_path):
    asked = ("--against", "llama-server", "--workload", "agent", "--rounds", 2, "--json")
    model = write_tiny_model(tmp_path / "tiny.gguf")
    report = json.loads(stoker("bench", model, *asked, "--agent-tokens", 3000, "--", *flags).stdout)
    whole, restart = (each["series"] for each in report["results"])
    assert [len(sample["requests"]) for sample in whole[0]["samples"]] == [4, 4]
    assert all(r["prompt_tokens"] - r["cached_tokens"] < 200 for r in requests_of(whole[0]))
    assert [r["cached_tokens"] for r in requests_of(restart[1])] == [0, 0]
    assert all(total["median"] > last["median"] for total, last in zip(whole, restart, strict=True))
    assert report["notes"] == []


@pytest.mark.full
def test_a_cache_that_is_off_is_noted(models):
    report, _, _ = bench(models, "shared-prompt", env={"STOKER_CACHE": "off"})
    assert [note["code"] for note in report["notes"]] == ["not-restored"]


@pytest.mark.full
def test_memory_and_llama_benchs_tests(models):
    report, results, _ = bench(models, "memory,llama-bench", "--prompt-words", "16")
    assert all(series["median"] > report["model"]["size"] for series in results["memory"])
    assert results["memory"][1]["ratio"]["value"] > 1, results["memory"]
    assert {r["prompt_tokens"] for s in results["pp512"] for r in requests_of(s)} == {512}
    assert {r["reply_tokens"] for s in results["tg128"] for r in requests_of(s)} == {129}
    assert report["bandwidth"]["tokens_per_second"] == results["tg128"][0]["median"]
    assert report["notes"] == []


def test_the_second_model_must_be_another(models):
    weights = models["chat"].weights[0]
    result = stoker("bench", weights, "--second-model", weights, "--workload", "swap", status=2)
    assert "the first model again" in result.stderr
