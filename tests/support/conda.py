"""Real programs from conda-forge, installed once and kept between runs."""

import shutil
import subprocess

import pytest

from tests.support.models import TEST_CACHE, filling_cache


def conda_program(name, package, version):
    return conda_prefix(f"{package}-{version}", name, f"{package}={version}=cpu*") / "bin" / name


def conda_prefix(folder, program, *packages):
    prefix = TEST_CACHE / folder
    with filling_cache(folder):
        if not (prefix / "bin" / program).exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"conda-forge's {program} takes micromamba, which is not on PATH")
            command = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *packages]
            subprocess.run(command, check=True, capture_output=True)
    return prefix
