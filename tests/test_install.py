"""The ways to install stoker, each into a new environment and with no compiler on the path."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.engine.kernels import on_offer
from tests.support.requests import CAPITAL

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def only_git(tmp_path, monkeypatch):
    (folder := tmp_path / "path").mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(folder))
    for name in ("PYTHONPATH", "CC", "CXX"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("source", ["editable", "wheel", "git"])
def test_it_installs_and_answers(source, models, only_git, tmp_path, home):
    kernels = on_offer(is_wanted=True)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    pip, stoker = tmp_path / "env/bin/pip", tmp_path / "env/bin/stoker"
    wanted = ["--editable", "./clone"] if source == "editable" else [f"git+{ROOT.as_uri()}"]
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "./clone", cwd=tmp_path)
        wanted = list(tmp_path.glob("stoker-*.whl"))
        assert kernels.are_stock or wanted[0].stem.endswith(platform.machine())
    run(pip, "install", *wanted, cwd=tmp_path)
    command = (stoker, "run", models["chat"].weights[0], "--temperature", "0")
    assert "Paris" in run(*command, "--max-tokens", "20", CAPITAL, cwd=tmp_path)
    (embedded,) = json.loads(run(stoker, "engine", "list", "--json", cwd=tmp_path))["engines"]
    assert embedded["kernels"] == vars(kernels)
    (log,) = (home / "logs").glob("launch-*.log")
    assert kernels.are_stock or f"stoker kernels: running {tmp_path}" in log.read_text()
