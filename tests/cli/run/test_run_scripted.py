"""`stoker run` against a scripted server: what it sends, and replies no small model gives."""

import itertools
import json
import shlex
import subprocess

import pytest
from click.testing import CliRunner
from PIL import Image

from stoker.cli import main
from stoker.cli.run.history import PIPED_MARK
from stoker.cli.stdin import MAX_INPUT_BYTES
from stoker.kvcache.callers import CONVERSATION_HEADER
from tests.support.chatting import Terminal, done, said, scripted_server
from tests.support.commands import STOKER, stoker

RUN = [*STOKER, "run", "scripted"]


@pytest.fixture
def server(monkeypatch):
    with scripted_server() as running:
        monkeypatch.setenv("STOKER_HOST", running.url)
        yield running


def contents(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def test_output_holds_only_the_answer(server):
    thinking = said("Let me see.", "thinking")
    server.reply = [thinking, said("\x1b["), said("31mRed"), said("\x1b[0m é"), done()]
    result = stoker("run", "scripted", "--think", "Why?", env={"PYTHONIOENCODING": "ascii"})
    assert result.stdout == "\x1b[31mRed\x1b[0m é\n"
    assert "Let me see." in result.stderr
    assert "\x1b" not in result.stderr
    assert contents(server) == ["Why?"]
    assert server.requests[-1]["think"] is True
    assert stoker("run", "scripted", "--hidethinking", "Why?").stderr == ""


def test_a_reply_is_filtered_only_for_a_terminal(server):
    written = "a,b\r\n\u202bמה\u202c\x0c\x1b]0;title\x07end\n"
    server.reply = [said(written), done()]
    redirected = subprocess.run([*RUN, "Hi"], input=b"", capture_output=True, timeout=60)
    assert redirected.stdout == written.encode()
    with Terminal("run", "scripted", "Hi") as terminal:
        assert terminal.expect("end").endswith("\ufffdמה\ufffd\ufffdend")


def test_json_gives_the_whole_reply_and_a_schema_may_be_a_file(server, tmp_path):
    schema = {"enum": ["café"]}
    (tmp_path / "Schema.json").write_text(json.dumps(schema, ensure_ascii=False), "utf-16")
    server.reply = [said("Hm.", "thinking"), said('"caf'), said('é"'), done(eval_count=3)]
    result = stoker("run", "scripted", "--json", "--format", "Schema.json", "Hi", cwd=tmp_path)
    reply = json.loads(result.stdout)
    assert reply["message"] == {"role": "assistant", "content": '"café"', "thinking": "Hm."}
    assert (reply["done_reason"], reply["eval_count"], result.stderr) == ("stop", 3, "")
    stoker("run", "--continue", "More")
    assert contents(server) == ["Hi", '"café"', "More"]
    assert [request["format"] for request in server.requests] == [schema, schema]
    assert "--json prints one answer" in stoker("run", "scripted", "--json", status=2).stderr


def test_a_reply_that_breaks_off_is_an_error(server):
    server.reply = [said("Half")]
    result = stoker("run", "scripted", "Hi", status=1)
    assert (result.stdout, "broke off" in result.stderr) == ("Half\n", True)


def test_a_closed_pipe_ends_quietly(server):
    server.reply = itertools.repeat(said("line\n"), 100_000)
    command = f"{shlex.join(RUN)} Hi </dev/null | head -1"
    result = subprocess.run(command, shell=True, capture_output=True, timeout=60)
    assert (result.stdout, result.stderr) == (b"line\n", b"")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_piped_text_is_read_however_it_was_saved(server, encoding):
    data = "café\r\n  two\r\n".encode(encoding)
    subprocess.run([*RUN, "Sum", "up."], input=data, check=True, timeout=60)
    assert contents(server) == ["café\n  two\n\nSum up."]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"not text"),
        (b"a" * (MAX_INPUT_BYTES + 1), b"limit of 16.0 MiB"),
        (b" \n", b"nothing to answer"),
    ],
    ids=["binary", "huge", "blank"],
)
def test_unusable_input_is_refused(server, data, message):
    result = subprocess.run(RUN, input=data, capture_output=True, timeout=60)
    assert (result.returncode, message in result.stderr, server.requests) == (2, True, [])


def test_input_that_the_caller_holds_open_is_waited_for_unless_it_is_declined(server):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, "Hi", "--no-stdin"], **pipes) as process:
        assert process.wait(60) == 0
    with subprocess.Popen([*RUN, "Hi"], **pipes) as process:
        assert "Waiting for standard input. --no-stdin" in process.stderr.readline()
        process.communicate("late")
    assert contents(server) == ["late\n\nHi"]


def test_piped_input_is_kept_nowhere_and_its_answer_can_be_continued(server, home):
    stoker("run", "scripted", "Sum up.", input="hunter2")
    assert not any(b"hunter2" in file.read_bytes() for file in home.rglob("*.json"))
    assert "no longer sees" in stoker("run", "--continue", "Shorter.").stderr
    assert contents(server) == [f"{PIPED_MARK}\n\nSum up.", "Fine.", "Shorter."]
    first, second = server.request_headers
    assert (first["Cache-Control"], second["Cache-Control"]) == ("no-store", None)
    assert first[CONVERSATION_HEADER] == second[CONVERSATION_HEADER]
    assert [request["truncate"] for request in server.requests] == [False, None]


def test_a_pruned_chat_is_forgotten_by_the_server(server, monkeypatch):
    monkeypatch.setattr("stoker.cli.run.history.KEPT_CHATS", 2)
    for _ in range(3):
        assert CliRunner().invoke(main, ["run", "scripted", "Hi", "--no-stdin"]).exit_code == 0
    oldest = server.request_headers[0][CONVERSATION_HEADER]
    assert server.deleted == [f"/stoker/conversations/{oldest}"]


def test_a_slow_pipeline_is_waited_for(server, tmp_path):
    writer = "for i in $(seq 600); do grep -qs Waiting log && break; sleep 0.1; done; echo late"
    command = f"({writer}) | {shlex.join(RUN)} Hi 2>log"
    subprocess.run(command, shell=True, cwd=tmp_path, check=True, timeout=90)
    assert contents(server) == ["late\n\nHi"]


def test_a_path_in_piped_text_opens_no_file(server, tmp_path):
    Image.new("RGB", (2, 2)).save(image := tmp_path / "private.png")
    stoker("run", "scripted", input=f"Describe {image}")
    assert contents(server) == [f"Describe {image}"]


@pytest.mark.full
def test_continue_brings_back_messages_images_and_settings(server, tmp_path):
    Image.new("RGB", (2, 2)).save(image := tmp_path / "a.png")
    settings = ("--system", "Be kind.", "--seed", "7", "--temperature", "0", "--format", "json")
    stoker("run", "scripted", "One", "--image", image, "--think=low", *settings)
    image.unlink()
    stoker("run", "scripted", "Aside", "--no-history")
    stoker("run", "scripted", "Aside", env={"OLLAMA_NOHISTORY": "1"})
    stoker("run", "--continue", "Two", "words")
    stoker("run", "--continue", "scripted", "Three", "--seed", "8")
    first, last = server.requests[0], server.requests[-1]
    assert contents(server)[2:] == ["Fine.", "Two words", "Fine.", "Three"]
    assert last["messages"][:2] == first["messages"]
    assert first["messages"][1]["images"][0].startswith("iVBOR")
    assert (first["think"], first["format"]) == ("low", "json")
    assert [r["options"] for r in (first, last)] == [{"temperature": 0, "seed": n} for n in (7, 8)]
    differing = {name for name in first | last if first[name] != last[name]}
    assert differing == {"messages", "options", "truncate"}


def test_switches_are_taken_as_ollama_spells_them(server):
    server.reply = [said("Fine."), done(eval_count=1)]
    flags = ("--truncate=false", "--think=false", "--verbose=true", "--insecure=false")
    result = stoker("run", "scripted", *flags, "--keepalive", "-1m", "--", "--verbose=false")
    request = server.requests[-1]
    assert (request["truncate"], request["think"], request["keep_alive"]) == (False, False, -1)
    assert (contents(server), "eval count" in result.stderr) == (["--verbose=false"], True)


def test_host_and_port_win_over_the_variable(server):
    address = ("--host", "127.0.0.1", "--port", server.server_port)
    result = stoker("run", "scripted", "Hi", *address, env={"STOKER_HOST": "127.0.0.2:0"})
    assert result.stdout == "Fine.\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 2, "Name a MODEL"),
        (("--continue", "Hi"), 1, "no chat to continue"),
        (("scripted", "Hi", "--temperature", "warm"), 2, "cannot be 'warm'"),
        (("scripted", "Hi", "--keepalive", "soon"), 2, "a duration such as"),
        (("scripted", "Hi", "--format", "yaml"), 2, "Give json, text or a JSON schema"),
        (("scripted", "Hi", "--image", "absent.png"), 2, "Cannot read absent.png"),
    ],
)
def test_wrong_usage(arguments, status, message):
    result = CliRunner().invoke(main, ["run", *arguments])
    assert (result.exit_code, message in result.stderr) == (status, True)
