from dataclasses import replace

import pytest

from stoker.bench.report import Sample, TimedRequest, fairness_notes
from stoker.bench.workloads import choose_workloads
from stoker.bench.workloads.steady import first_token_ms, total_rate

REQUEST = TimedRequest(
    sent=10,
    first_token=12,
    finished=17,
    prompt_tokens=100,
    cached_tokens=3,
    reply_tokens=51,
    read_whole_prompt=True,
)


def workload(name):
    return choose_workloads([name])[0]


def test_scores():
    assert REQUEST.decode_rate == 10
    assert replace(REQUEST, drafted_tokens=30).decode_rate == 4
    assert REQUEST.prefill_rate == 50
    slower = replace(REQUEST, finished=20, reply_tokens=9)
    assert total_rate([REQUEST.since(10), slower.since(10)]) == 6
    assert first_token_ms([REQUEST.since(10)]) == 2000
    assert first_token_ms([REQUEST.since(7)]) == 5000


def samples(*values, **changes):
    return [Sample(value, [replace(REQUEST, **changes)]) for value in values]


def test_rates_are_divided_and_times_subtracted_with_stoker_first():
    taken = {"stoker": samples(20, 40), "peer": samples(10, 20)}
    assert workload("prose").result(taken).series[1].ratio.value == pytest.approx(2)
    assert workload("cold-start").result(taken).series[1].difference.value == 15


def test_sooner_is_the_peers_wait_over_stokers():
    taken = {"stoker": samples(2, 4), "peer": samples(20, 40)}
    assert workload("restart").result(taken).series[1].sooner.value == pytest.approx(10)


def test_warm_workloads_are_chosen_only_when_asked():
    default, warm = choose_workloads([]), choose_workloads(["Warm"])
    assert len(warm) == 5
    assert not set(default) & set(warm)
    assert {*default, *warm} < set(choose_workloads(["all"]))


@pytest.mark.parametrize(
    ("changes", "codes"),
    [
        ({}, []),
        ({"read_whole_prompt": False}, ["prompt-skipped"]),
        ({"prompt_tokens": 90}, ["prompt-differs"]),
        ({"reply_tokens": 20}, ["reply-differs"]),
        ({"drafted_tokens": 1}, ["drafted"]),
    ],
)
def test_unequal_work_is_noted(changes, codes):
    result = workload("edit").result({"stoker": samples(1, 2), "peer": samples(1, 2, **changes)})
    assert [note.code for note in fairness_notes([result])] == codes


@pytest.mark.parametrize(
    ("cached", "codes"), [(70, []), (3, ["not-cached"] * 2), (None, ["not-cached"] * 2)]
)
def test_a_follow_up_must_come_from_the_cache(cached, codes):
    taken = samples(1, 2, cached_tokens=cached, read_whole_prompt=False)
    names = ("follow-up", "deep-decode")
    results = [workload(name).result({"stoker": taken, "peer": taken}) for name in names]
    assert [note.code for note in fairness_notes(results)] == codes
