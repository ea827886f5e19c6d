"""The real agents, started by `stoker launch`, call a tool and use its result."""

import os
import re

import pytest

from tests.support.agents import agent_folder, offline_user, shortening_proxy
from tests.support.commands import stoker
from tests.support.granite import granite_gguf
from tests.support.server import serving

pytestmark = pytest.mark.full

TASK = "What is the secret word? Run the command `cat secret.txt` to find it."
ARGUMENTS = {
    "claude": ("--print", TASK, "--allowedTools", "Bash"),
    "codex": ("exec", "--skip-git-repo-check", TASK),
    "opencode": ("run", TASK),
}


@pytest.fixture(scope="module")
def granite():
    with serving("-m", granite_gguf(), "-c", 20480, "--temp", 0) as running:
        yield running


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_tool_round_trip(name, granite, tmp_path, monkeypatch):
    env = offline_user(tmp_path / "user", agent_folder(name))
    for variable in list(os.environ):
        if variable.startswith(("ANTHROPIC_", "CLAUDE", "CODEX_", "OPENAI_", "OPENCODE_", "PWD")):
            monkeypatch.delenv(variable)
    (tmp_path / "secret.txt").write_text("heron\n")
    with shortening_proxy(granite) as proxy:
        address = ("--port", proxy.server_port)
        result = stoker("launch", name, *address, "--", *ARGUMENTS[name], env=env, cwd=tmp_path)
    assert "heron" in result.stdout, result.stderr
    assert "Warning" not in result.stderr
    assert {body["model"] for _, body in proxy.requests} == {"granite.gguf"}
    # The server also takes what the agent really sent, with all its tools.
    for route, body in proxy.requests:
        counting = "count_tokens" if route == "/v1/messages" else "input_tokens"
        assert granite.call(f"{route}/{counting}", body).status == 200
    turns = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+) generated", granite.log)
    (first, _), (_, cached) = turns[-2:]
    assert int(cached) >= int(first)
