"""Real programs from conda-forge, installed once and kept between runs."""

import shutil
import subprocess

import pytest

from tests.support.models import TEST_CACHE


def conda_program(name, package, version):
    prefix = TEST_CACHE / f"{package}-{version}"
    if not (prefix / "bin" / name).exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"micromamba is not on PATH, so conda-forge's {package} is not to be had")
        command = ["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*command, f"{package}={version}=cpu*"], check=True, capture_output=True)
    return prefix / "bin" / name
