"""Saved reports, and the pages that are made of them."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from stoker.bench.render import save_json
from stoker.bench.report import (
    BenchReport,
    ModelUsed,
    PageCache,
    Sample,
    ServerUsed,
    Sizes,
    TimedRequest,
)
from stoker.bench.workloads import choose_workloads
from stoker.hardware import Cpu, Hardware
from tests.support.commands import stoker

RESTART, PROSE, PP512 = choose_workloads(["restart,prose,pp512"])
REQUEST = TimedRequest(0, 1, 2, 3000, 2980, 16, True)
MODEL = ModelUsed("small", "llama", 1_711_376_384, "Q4_K_M", 1_055_609_344)


def report(workload, ours, theirs, *, peer="peer", date="2026-01-01T00:00:00+00:00", model=MODEL):
    cache = PageCache(1, 0.5) if workload == RESTART else None
    taken = {"stoker": ours, peer: theirs}
    samples = {name: [Sample(v, [REQUEST], cache) for v in taken[name]] for name in taken}
    return BenchReport(
        format=1,
        version="1.0",
        date=date,
        hardware=Hardware("linux", "x64", Cpu("A CPU", 2, frozenset({"AVX2"})), 8, 4, ()),
        model=model,
        second_model=None,
        servers=[ServerUsed(name, "openai") for name in taken],
        sizes=Sizes(64, 384, 3000, 1500, 2000),
        results=[workload.result(samples)],
        bandwidth=None,
        footprint=None,
        notes=[],
    )


def sources(folder, *reports):
    return [f"--from={save_json(each, folder)}" for each in reports]


def test_reports_are_joined_and_the_newer_result_stays(tmp_path):
    newer = report(RESTART, [2, 2], [40, 40], date="2026-02-01T00:00:00+00:00")
    others = report(RESTART, [9, 9], [9, 9]), report(PP512, [59, 61], [60, 60])
    shown = stoker("bench", *sources(tmp_path, newer, *others), "--output", tmp_path).stdout
    page = (tmp_path / "bench.md").read_text()
    assert "| 2.00 s | 40.00 s | **20.0 times sooner** (20.0 to 20.0) |" in page
    assert "first token at 3,000 tokens" in page
    assert "the weights wholly, the snapshots as little as 50%" in page
    table = [
        "| model                          |       size |     params | backend    | server       |"
        "            test |                  t/s |",
        "| ------------------------------ | ---------: | ---------: | ---------- | ------------ |"
        " --------------: | -------------------: |",
        "| llama 1.7B Q4_K_M              | 1006.71 MiB |     1.71 B |            | stoker       |"
        "           pp512 |         60.00 ± 1.41 |",
    ]
    assert "\n".join(table) in page
    assert "\n".join(table) in shown
    assert len(list(tmp_path.glob("*.json"))) == 3


def test_the_users_text_stays_text(tmp_path):
    odd = report(
        PROSE, [2, 2], [1, 1], peer="<b>a|b\x1b&\n*c*", model=replace(MODEL, name="[x](y)")
    )
    stoker("bench", *sources(tmp_path, odd), "--output", tmp_path)
    page = (tmp_path / "bench.md").read_text()
    assert r"| \<b\>a\|b \& \*c\* |" in page
    assert page.startswith(r"# \[x\](y) (Q4_K_M)")
    texts = list(ElementTree.parse(tmp_path / "bench.svg").getroot().itertext())
    assert {"<b>a|b & *c*", "2.00x"} <= set(texts)


def test_a_report_that_powershell_saved_is_read(tmp_path):
    path = save_json(report(PROSE, [2, 2], [1, 1]), tmp_path)
    path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert "2.00x" in stoker("bench", "--from", path).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "Upgrade stoker"),
        ({"results": 3}, "not a benchmark's report"),
        ({"results": []}, "lacks servers, results or samples"),
        ({"model": {**vars(MODEL), "name": "other"}}, "another model, engine or machine"),
    ],
)
def test_an_unusable_report_is_refused(tmp_path, changes, message):
    good = save_json(report(PROSE, [2, 2], [1, 1]), tmp_path)
    (bad := tmp_path / "bad.json").write_text(json.dumps(json.loads(good.read_text()) | changes))
    assert message in stoker("bench", "--from", good, "--from", bad, status=2).stderr


@pytest.mark.parametrize("arguments", [(), ("model", "--from", "bench.json")])
def test_either_a_model_or_a_report(arguments):
    assert "either a MODEL" in stoker("bench", *arguments, status=2).stderr
