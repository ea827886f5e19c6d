"""Real programs from conda-forge, installed once and kept between runs."""

import shutil
import subprocess

import pytest

from tests.support.models import TEST_CACHE, filling_cache


def conda_program(name, package, version):
    prefix = TEST_CACHE / f"{package}-{version}"
    with filling_cache(prefix.name):
        if not (prefix / "bin" / name).exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"conda-forge's {package} takes micromamba, which is not on PATH")
            command = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge"]
            subprocess.run([*command, f"{package}={version}=cpu*"], check=True, capture_output=True)
    return prefix / "bin" / name
