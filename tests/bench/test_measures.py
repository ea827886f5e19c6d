import os
import sys
from dataclasses import replace
from subprocess import PIPE, Popen
from types import SimpleNamespace

import psutil
import pytest

from stoker.bench.bandwidth import bytes_per_token, cache_bytes, read_speed
from stoker.bench.memory import cached_share, resident_once
from stoker.bench.servers import scratch_folder
from stoker.bench.workloads.warm import twin_of
from stoker.gguf.header import ModelFacts
from stoker.gguf.model import model_facts
from stoker.hardware import Cpu, Hardware
from stoker.settings import load_settings
from stoker.units import MIB

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")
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


@linux_only
def test_the_readers_of_memory_share_no_processor(monkeypatch):
    given = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: given.append(own))
    read_speed(Hardware("linux", "x64", Cpu("A CPU", 2, frozenset()), 8 * MIB, 4 * MIB, ()))
    assert sorted(given) == [[0, 4], [1, 5]]


def test_a_twin_differs_in_one_byte_of_its_header(models, tmp_path):
    original = models["chat"].weights[0]
    (twin,) = twin_of(models["chat"], tmp_path).weights
    with original.open("rb") as ours, twin.open("rb") as theirs:
        assert sum(a != b for a, b in zip(ours.read(MIB), theirs.read(MIB), strict=True)) == 1
        assert ours.read() == theirs.read()
    assert model_facts([twin]) == model_facts([original])


@linux_only
def test_the_page_cache_is_seen(tmp_path):
    written, hole = tmp_path / "written", tmp_path / "hole"
    written.write_bytes(b"x" * MIB)
    hole.touch()
    os.truncate(hole, 3 * MIB)
    assert cached_share([written, hole]) == 0.25
    assert cached_share([]) is None


@linux_only
def test_a_file_that_two_processes_map_counts_once(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"x" * 64 * MIB)
    script = (
        "import mmap, sys; file = open(sys.argv[1]); "
        "mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); mapped.find(b'y'); "
        "print(flush=True); sys.stdin.read()"
    )
    command, pipes = [sys.executable, "-c", script, path], {"stdin": PIPE, "stdout": PIPE}
    with Popen(command, **pipes) as one, Popen(command, **pipes) as two:
        assert one.stdout.readline() and two.stdout.readline()
        assert 64 * MIB < resident_once(map(psutil.Process, (one.pid, two.pid))) < 112 * MIB


@linux_only
@pytest.mark.parametrize(
    "listed",
    [
        ["0-2", "2-6", "6-9"],
        ["0-2", "2-4", "2-5", "2-6", "6-9"],
        ["0-2", "2-4", "4-5", "0-6", "6-9"],
    ],
    ids=["still", "growing", "merged"],
)
def test_a_region_that_is_listed_again_counts_once(listed):
    def region(addr):
        start, end = map(int, addr.split("-"))
        return SimpleNamespace(addr=addr, path="[anon]", rss=end - start, anonymous=end - start)

    process = SimpleNamespace(memory_maps=lambda **_: map(region, listed))
    assert resident_once([process]) == 9


def test_only_a_dead_runs_scratch_folder_is_swept():
    settings = load_settings()
    with scratch_folder(settings) as live:
        (dead := live.with_name("stoker-bench-dead")).mkdir()
        (dead / "lock").touch()
        with scratch_folder(settings):
            assert (live.exists(), dead.exists()) == (True, False)
    assert not live.exists()
