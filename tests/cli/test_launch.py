"""`stoker launch` on real servers, with a script in the agent's place."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.tiny_model import write_tiny_model
from stoker.cli.agents import AGENTS, Backend, warnings
from stoker.cli.using import AGENT_NAMES
from stoker.inference.messages import repaired
from stoker.inference.request import Message
from tests.support.chatting import Terminal
from tests.support.commands import stoker
from tests.support.engines import write_program
from tests.support.server import serving, wait_until

NO_AUTO_MODE = ["--settings", '{"disableAutoMode": "disable"}']
# It asks as Claude Code would, and then reports what it was told.
STAND_IN = f"""#!{sys.executable}
import json, os, signal, sys, urllib.request

env = os.environ
if "wait" in sys.argv:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    print("waiting", os.getpid(), flush=True)
    signal.sigwait([signal.SIGINT])
system, messages = "Keep files tidy. " * 80, [dict(role="user", content=sys.argv[-1])]
body = dict(model=env["ANTHROPIC_MODEL"], system=system, messages=messages, max_tokens=1)
headers = dict(Authorization="Bearer " + env["ANTHROPIC_AUTH_TOKEN"])
url = env["ANTHROPIC_BASE_URL"] + "/v1/messages"
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
usage = json.load(urllib.request.urlopen(request))["usage"]
context = int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
print(json.dumps(dict(usage, url=url, context=context, arguments=sys.argv[1:])))
sys.exit(7)
"""


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    programs = write_program(tmp_path / "bin/claude", STAND_IN).parent
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    return write_tiny_model(tmp_path / "tiny.gguf")


def backend(folder, context=50_000, capabilities=("completion", "tools")):
    return Backend("http://127.0.0.1:9", "the-key", "the/model:tag", context, capabilities, folder)


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_each_agent_is_told_everything_and_the_key_only_in_a_variable(name, tmp_path):
    setup = AGENTS[name].setup(backend(tmp_path))
    public = " ".join([*setup.arguments, *(path.read_text() for path in tmp_path.iterdir())])
    told = " ".join([public, *setup.variables.values()])
    assert all(fact in told for fact in ("127.0.0.1:9", "the/model:tag", "50000", "the-key"))
    assert "the-key" not in public
    assert tuple(AGENTS) == AGENT_NAMES


@pytest.mark.parametrize(
    ("name", "context", "capabilities", "codes"),
    [
        ("claude", 32768, ["tools"], []),
        ("claude", 8192, [], ["no-tools", "small-context"]),
        ("qwen", 20000, ["tools"], ["small-context"]),
        ("aider", 8192, [], []),
    ],
)
def test_warnings(name, context, capabilities, codes, tmp_path):
    notes = warnings(AGENTS[name], backend(tmp_path, context, capabilities))
    assert [note.code for note in notes] == codes


def test_claude_codes_list_of_skills_comes_before_the_task():
    task, skills = Message("user", "Fix it."), Message("system", "Skills.")
    billed = Message("system", "x-anthropic-billing-header: cc_version=2.1.358.38f; Rules.")
    rules, reply = Message("system", "Rules."), Message("assistant", "Done.")
    opening = [rules, Message("user", "Skills."), task]
    assert repaired([billed, task, skills]) == opening
    assert repaired([billed, task, skills, reply, task, skills]) == [*opening, reply, task, skills]
    assert repaired([rules, task, skills]) == [rules, task, skills]


def test_what_is_missing_is_named(tiny, tmp_path):
    said = stoker("launch", "codex", env={"PATH": tmp_path}, status=1).stderr
    assert "`npm install -g @openai/codex`" in said
    assert "None of your models can call tools" in stoker("launch", "claude", status=1).stderr


def test_a_private_server_keeps_the_prompt_for_the_next_launch(tiny, tmp_path):
    def launch(*arguments):
        env = {"HOME": tmp_path / "user", "http_proxy": "http://127.0.0.1:1", "no_proxy": "a.test"}
        result = stoker("launch", "claude", "--model", tiny, "--", *arguments, env=env, status=7)
        return json.loads(result.stdout)

    first, second = launch("--model", "a b"), launch("Another task")
    assert (first["arguments"], first["context"]) == ([*NO_AUTO_MODE, "--model", "a b"], 32768)
    assert second["cache_read_input_tokens"] > first["input_tokens"] - 32
    assert not (tmp_path / "user").exists()


def test_the_printed_command_runs_on_the_running_server(tiny):
    key = {"STOKER_API_KEY": "secret-key"}
    with serving("-m", tiny, "-c", 8192, env=key, wait=False) as server:
        printed = stoker("launch", "claude", "--host", server.url, "--print", "it's", env=key)
        shell = subprocess.run(
            ["sh"], input=printed.stdout, env=os.environ | key, capture_output=True, text=True
        )
    assert "secret-key" not in printed.stdout
    assert "has a context of 8,192 tokens" in printed.stderr
    told = json.loads(shell.stdout)
    assert told["url"] == f"{server.url}/v1/messages"
    assert told["arguments"] == [*NO_AUTO_MODE, "it's"]


def test_a_warning_waits_for_an_answer_and_ctrl_c_is_then_the_agents(tiny, monkeypatch):
    monkeypatch.setenv("STOKER_CONTEXT_LENGTH", "4096")
    with Terminal("launch", "claude", "--model", tiny, "wait") as terminal:
        assert "has a context of 4,096 tokens" in terminal.expect("Start Claude Code anyway")
        terminal.type("y\r")
        terminal.expect("waiting")
        terminal.type("\x03")
        terminal.expect("output_tokens")
        assert terminal.process.wait(60) == 7


@pytest.mark.full
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_stoker_stops_and_goes_on_with_the_agent_and_takes_it_along(tiny, ending):
    with Terminal("launch", "claude", "--model", tiny, "wait") as terminal:
        agent = psutil.Process(int(terminal.expect(r"waiting \d+\s").split()[-1]))
        ours = psutil.Process(terminal.process.pid)
        agent.suspend()
        wait_until(lambda: ours.status() == psutil.STATUS_STOPPED)
        ours.resume()
        wait_until(lambda: agent.status() != psutil.STATUS_STOPPED)
        ours.send_signal(ending)
        assert terminal.process.wait(60) == (128 + ending if ending == signal.SIGTERM else -ending)
        assert not psutil.wait_procs([agent], 60)[1]
