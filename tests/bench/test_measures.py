import os
import sys
from subprocess import PIPE, Popen
from types import SimpleNamespace

import psutil
import pytest

from stoker.bench.memory import cached_share, resident_once
from stoker.bench.servers import scratch_folder
from stoker.bench.workloads.warm import twin_of
from stoker.gguf.model import model_facts
from stoker.settings import load_settings
from stoker.units import MIB

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")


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
