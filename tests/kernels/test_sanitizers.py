"""The property tests run again on kernels that report overruns and undefined behaviour."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.kernels.libraries import compile_library
from tests.support.ggml import RUNNABLE

SANITIZERS = ("-O1", "-g1", "-w", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
TESTS = [Path(__file__).with_name(name) for name in ("test_attention.py", "test_matmul.py")]


def runtime(name):
    found = subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
    if not Path(found).is_absolute():
        pytest.skip(f"g++ has no {name}.")
    return found


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("g++"), reason="Zig has no AddressSanitizer.")
@pytest.mark.parametrize("instructions", RUNNABLE, ids=lambda each: each.name)
def test_the_kernels_stay_inside_their_tensors(instructions, tmp_path):
    variables = {
        # Python is not linked to the C++ library, whose functions the sanitizer wraps at start.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TESTED_KERNELS": str(tmp_path),
    }
    compile_library(instructions, tmp_path / instructions.library.name, ["g++"], SANITIZERS)
    # A report ends the process, so pytest must not hold back the output.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xqs",
        "--tb=short",
        "-k",
        instructions.name,
        *TESTS,
    ]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr
    assert "skipped" not in run.stdout
