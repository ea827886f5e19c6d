"""The real Ollama, as a server to compare with and as a client. Tests that use it are `full`."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.conda import conda_program
from tests.support.server import Server, wait_until


def _program():
    return conda_program("ollama", "ollama", "0.24.0")


def _environment(home, **variables):
    named = {name: str(value) for name, value in variables.items()}
    # Nothing listens on port 0, so a missing name cannot be pulled from a real registry.
    offline = {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": "http://127.0.0.1:0"}
    return {**os.environ, "HOME": str(home), **offline, **named}


@contextlib.contextmanager
def real_ollama(store, **variables):
    """`ollama serve` on a free loopback port, with its models in the folder `store`."""
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("wb") as log:
        env = _environment(home, OLLAMA_HOST="127.0.0.1:0", OLLAMA_MODELS=store, **variables)
        with subprocess.Popen([_program(), "serve"], env=env, stdout=log, stderr=log) as process:
            server = Server("", process, Path(log.name))
            try:
                address = wait_until(lambda: re.search(r"Listening on ([\d.:]+)", server.log))
                server.url = f"http://{address[1]}"
                server.call("/")
                yield server
            finally:
                process.terminate()


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    """Runs the real `ollama` command against a server, and checks its exit status."""
    program, home = _program(), tmp_path_factory.mktemp("ollama-user")

    def run(server, *args, status=0, input="", cwd=None):
        result = subprocess.run(
            [program, *map(str, args)],
            env=_environment(home, OLLAMA_HOST=server.url),
            input=input,
            capture_output=True,
            text=True,
            timeout=300,
            cwd=cwd,
        )
        assert result.returncode == status, result.stderr
        return result

    return run
