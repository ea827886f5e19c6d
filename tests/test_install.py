"""The two ways to install stoker outside its checkout, each into a new environment."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.requests import CAPITAL

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_answers(source, models, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip = tmp_path / "env/bin/pip"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
    wanted = next(tmp_path.glob("stoker-*.whl"), f"git+{ROOT.as_uri()}")
    run(pip, "install", wanted, cwd=tmp_path)
    command = (tmp_path / "env/bin/stoker", "run", models["chat"].weights[0], "--temperature", "0")
    assert "Paris" in run(*command, "--max-tokens", "20", CAPITAL, cwd=tmp_path)
