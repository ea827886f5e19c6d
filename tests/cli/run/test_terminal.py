"""The chat, typed into a real pseudo-terminal."""

import re

import pytest

from stoker.cli.run.history import ChatRecords
from stoker.kvcache.callers import CONVERSATION_HEADER
from stoker.models.store import Store
from stoker.settings import load_settings
from tests.support.chatting import Terminal, done, said, scripted_server
from tests.support.commands import stoker
from tests.support.conversations import files, text

UP, ALT_ENTER, CTRL_C, CTRL_D, CTRL_G = "\x1b[A", "\x1b\r", "\x03", "\x04", "\x07"


def last_chat():
    return ChatRecords(load_settings().paths, recording=False).resume(None)


@pytest.fixture
def server(monkeypatch):
    with scripted_server() as running:
        monkeypatch.setenv("STOKER_HOST", running.url)
        yield running


def asked(server):
    return [request["messages"][-1]["content"] for request in server.requests]


@pytest.mark.full
def test_ctrl_c_stops_a_real_reply_and_the_chat_with_a_file_goes_on_and_is_saved(models):
    with Terminal("run", models["chat"].weights[0], "--temperature", "0") as terminal:
        terminal.prompt()
        terminal.type("Write a very long story about a dragon.\r")
        terminal.expect(r"(?s)\?2004l.*\w+ \w+ \w+ ")
        terminal.type(CTRL_C)
        assert "Stopped." in terminal.prompt()
        terminal.say("/set parameter num_predict 16")
        assert "is a reranker" in terminal.say(f"/load {models['rerank'].weights[0]}")
        assert "Paris" in terminal.say("What is the capital of France?")
        assert "Created new model" in terminal.say("/save mine")
        terminal.leave(CTRL_D)
    assert [message.role for message in last_chat().messages] == ["user", "assistant"] * 2
    saved = Store(load_settings().paths).find("mine").instructions
    assert (len(saved.messages), saved.parameters) == (4, {"temperature": 0, "num_predict": 16})


@pytest.mark.full
def test_a_chat_that_outgrows_its_context_is_cut_and_told_once(models):
    options = ("--temperature", "0", "--ctx-size", "256", "--max-tokens", "4")
    with Terminal("run", models["chat"].weights[0], *options) as terminal:
        terminal.prompt()
        assert "truncated" not in terminal.say("apple " * 150)
        assert "/set parameter num_ctx N" in terminal.say("pear " * 100)
        assert "truncated" not in terminal.say("Go on.")
        terminal.say("/set parameter num_ctx 512")
        terminal.say("/set verbose")
        shown = terminal.say(UP * 3)
        assert int(re.search(r"prompt eval count: +(\d+)", shown)[1]) > 256
        terminal.leave()
    chat = last_chat()
    assert [message.text for message in chat.messages[4::2]] == ["Go on."] * 2


def test_messages_of_several_lines(server):
    with Terminal("run", "scripted") as terminal:
        terminal.prompt()
        terminal.say('"""one\r\r/bye\r"""')
        terminal.say(f"two{ALT_ENTER}lines")
        terminal.say("\x1b[200~pasted\r\n\ttext\x1b[201~")
        terminal.say("/etc/hosts is a path")
        terminal.leave()
    assert asked(server) == ["one\n\n/bye", "two\nlines", "pasted\n\ttext", "/etc/hosts is a path"]


def test_commands(server):
    with Terminal("run", "scripted") as terminal:
        terminal.prompt()
        assert "/save MODEL" in terminal.say("/help")
        assert "/set parameter NAME VALUE" in terminal.say("/? set")
        assert "/show license" in terminal.say("/show")
        assert "Ctrl-G" in terminal.say("/? shortcuts")
        assert "Unknown command '/set nonsense'" in terminal.say("/set nonsense")
        assert "range of 0 to 1" in terminal.say("/se\tpa\ttop_p 40")
        terminal.say("/set format json")
        terminal.say("/set think high")
        terminal.say('/set system """Be\rbrief."""')
        terminal.say('/set parameter stop "a b" c')
        terminal.say("First")
        terminal.say("/set noformat")
        terminal.say("/set nothink")
        terminal.say("/set nohistory")
        terminal.say("/clear")
        terminal.type(f"dropped{CTRL_C}")
        terminal.prompt()
        terminal.say("Second")
        terminal.leave()
    request = server.requests[-1]
    assert [message["content"] for message in request["messages"]] == ["Be\nbrief.", "Second"]
    assert request["options"] == {"top_p": 40, "stop": ["a b", "c"]}
    assert [(r["format"], r["think"]) for r in server.requests] == [("json", "high"), (None, False)]
    first, second = server.request_headers
    assert (first["Cache-Control"], second["Cache-Control"]) == (None, "no-store")
    assert server.deleted == [f"/stoker/conversations/{first[CONVERSATION_HEADER]}"]
    assert first[CONVERSATION_HEADER] != second[CONVERSATION_HEADER]
    assert last_chat() is None


@pytest.mark.full
def test_clear_deletes_the_record_and_the_snapshot_of_a_resumed_chat(models, home):
    for seed in (1, 2):
        stoker("run", models["chat"].weights[0], text(seed), "--max-tokens", 1)
    kept, _ = sorted(files(home, "*.json"), key=lambda file: file.stat().st_mtime)
    with Terminal("run", "--continue") as terminal:
        terminal.prompt()
        assert "Warning" not in terminal.say("/clear")
        terminal.leave()
    assert files(home, "*.json") == [kept]
    recorded = "".join(file.read_text() for file in (home / "chats").iterdir())
    assert (text(1) in recorded, text(2) in recorded) == (True, False)


def test_wrapping_the_editor_and_what_the_server_reports(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_EDITOR", "sed -i s/draft/edited/")
    server.reply = [said("word " * 10), done()]
    server.headers = {"X-Stoker-Truncated": "7", "X-Stoker-Ignored": "num_gpu"}
    with Terminal("run", "scripted", columns=40) as terminal:
        terminal.prompt()
        terminal.type(f"a draft{CTRL_G}")
        terminal.expect("a edited")
        shown = terminal.say("")
        assert "word " * 7 + "word\r\nword word\r\n" in shown
        assert ("see 7 of its tokens" in shown, "ignored num_gpu" in shown) == (True, True)
        terminal.say("/set nowordwrap")
        shown = terminal.say("Again")
        assert ("word " * 10 in shown, "Warning" in shown) == (True, False)
        server.headers["X-Stoker-Truncated"] = "9"
        assert "see 9 of its tokens" in terminal.say("Again")
        terminal.leave()
    assert asked(server)[0] == "a edited"


def test_a_resumed_chat_recalls_its_input_and_keeps_the_prompt_off_redirected_output(
    server, tmp_path
):
    with Terminal("run", "scripted") as terminal:
        terminal.prompt()
        terminal.say("Remember me")
        terminal.leave()
    with (tmp_path / "out").open("w") as out, Terminal("run", "--continue", stdout=out) as terminal:
        assert "Remember me" in terminal.prompt()
        terminal.say(UP)
        terminal.leave()
    assert asked(server) == ["Remember me"] * 2
    assert len(server.requests[-1]["messages"]) == 3
    assert (tmp_path / "out").read_text() == "Fine.\n"
