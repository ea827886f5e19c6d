import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.dialects import CUT, DIALECTS
from benchmarks.soak import Vitals, leaks


@pytest.mark.full
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "benchmarks.soak", "--requests", "600"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_verdict_sees_a_kilobyte_a_request_a_descriptor_and_a_process():
    idle = Vitals(0, 0, 60_000_000, 0, 16, 0)
    samples = [replace(idle, resident_bytes=1000 * n) for n in range(500, 10_001, 500)]
    assert list(leaks(idle, [idle] * 20, idle)) == []
    assert len(list(leaks(idle, samples, replace(idle, descriptors=17, processes=1)))) == 3


@pytest.mark.parametrize("text", ["", 'data: {"stop": false}\n\n', 'data: {"stop": tr'])
def test_a_stream_that_just_ends_is_seen(text):
    assert DIALECTS["llama-server"].ending(text) == CUT
