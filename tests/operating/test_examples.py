"""Runs the `console` examples of the README and the first steps. `...` stands for any text."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support import hub
from tests.support.models import REPOSITORIES, safetensors_folder
from tests.support.server import serving

ROOT = Path(__file__).parents[2]


def examples(page):
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", (ROOT / page).read_text())
    found = re.findall(r"(?m)^\$ (.*\n(?:    .*\n)*)((?:[^$\n].*\n)*)", "".join(blocks))
    assert found, page
    return [(command.strip(), output) for command, output in found]


def pattern(expected):
    return ".*".join(map(re.escape, " ".join(expected.split()).split("...")))


def test_the_examples_print_what_the_manual_shows(tmp_path):
    files = {path.name: path.read_bytes() for path in safetensors_folder("chat").iterdir()}
    with ExitStack() as stack:
        mirror = stack.enter_context(hub.serving(hub.Hub(hub.FileHost())))
        stack.enter_context(hub.serving(mirror.cdn))
        mirror.push(REPOSITORIES["chat"], files)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | {"HF_ENDPOINT": mirror.url, "PATH": path}
        for command, expected in [*examples("README.md"), *examples("docs/first-steps.md")]:
            if command == "stoker serve &":
                env["STOKER_HOST"] = stack.enter_context(serving()).url
                continue
            result = subprocess.run(
                command.replace("localhost:11434", env["STOKER_HOST"]),
                shell=True,
                env=env,
                cwd=tmp_path,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, (command, result.stdout, result.stderr)
            assert re.fullmatch(pattern(expected), " ".join(result.stdout.split())), command
