"""The chat, typed into a real pseudo-terminal."""

import pytest

from stoker.client.records import ChatRecords
from stoker.settings import load_settings
from tests.support.chatting import Terminal, scripted_server

UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"


def last_chat():
    return ChatRecords(load_settings().paths, recording=False).resume(None)


@pytest.fixture
def server(monkeypatch):
    with scripted_server() as running:
        monkeypatch.setenv("STOKER_HOST", running.url)
        yield running


def asked(server):
    return [request["messages"][-1]["content"] for request in server.requests]


def test_ctrl_c_stops_a_real_reply_and_the_chat_goes_on(models):
    with Terminal("run", models["chat"].weights[0], "--temperature", "0") as terminal:
        terminal.prompt()
        terminal.type("Write a very long story about a dragon.\r")
        terminal.expect(r"(?s)\?2004l.*\w+ \w+ \w+ ")
        terminal.type(CTRL_C)
        assert "Stopped." in terminal.prompt()
        terminal.say("/set parameter num_predict 16")
        assert "Paris" in terminal.say("What is the capital of France?")
        terminal.leave(CTRL_D)
    assert [message.role for message in last_chat().messages] == ["user", "assistant"] * 2


def test_a_chat_that_outgrows_its_context_loses_nothing(models):
    options = ("--temperature", "0", "--ctx-size", "256")
    with Terminal("run", models["chat"].weights[0], *options) as terminal:
        terminal.prompt()
        shown = terminal.say("apple " * 200 + "Now write a very long story about a dragon.")
        assert "the context is full" in shown
        terminal.say("/set parameter max_tokens 4")
        assert "the context holds 256" in terminal.say("Go on with the story.")
        assert len(last_chat().messages) == 2
        terminal.say("/set parameter num_ctx 512")
        assert "Error" not in terminal.say(UP + UP)
        terminal.leave()
    chat = last_chat()
    assert (chat.messages[2].text, chat.context_size) == ("Go on with the story.", 512)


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
        assert "/set parameter NAME VALUE" in terminal.say("/?")
        assert "There is no command" in terminal.say("/nonsense")
        assert "from 0 to 1" in terminal.say("/set parameter top_p 40")
        terminal.say('/set system """Be\rbrief."""')
        terminal.say('/set parameter stop "a b" c')
        terminal.say("First")
        terminal.say("/clear")
        terminal.type(f"dropped{CTRL_C}")
        terminal.prompt()
        terminal.say("Second")
        terminal.leave()
    request = server.requests[-1]
    assert [message["content"] for message in request["messages"]] == ["Be\nbrief.", "Second"]
    assert request["stop"] == ["a b", "c"]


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
