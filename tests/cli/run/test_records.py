import json

import pytest

from stoker.cli.run import history
from stoker.cli.run.history import ChatRecords, RecordedChat, RecordKind
from stoker.client.model import ClientMessage
from stoker.errors import StokerError
from stoker.settings import load_settings


def opened(recording=True, kind=RecordKind.CHAT):
    return ChatRecords(load_settings().paths, recording=recording, kind=kind)


def chat_about(text, model="chat"):
    return RecordedChat(
        model, messages=[ClientMessage("user", text, ("AAAA",)), ClientMessage("assistant", "Yes")]
    )


def test_a_chat_comes_back_whole_and_is_private(home):
    chat = chat_about("é")
    chat.parameters = {"num_ctx": 512, "top_p": 0.5, "use_mmap": False, "stop": ("a", "b c")}
    chat.think, chat.reply_format, chat.keep_alive = "low", "json", -1
    opened().save(chat)
    assert opened().resume(None) == chat
    (file,) = (home / "chats").iterdir()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_last_chat_is_found_by_model_under_any_spelling():
    for text, model in (("1", "chat"), ("2", "chat:latest"), ("3", "other")):
        opened().save(chat_about(text, model))
    assert opened().resume(None).messages[0].text == "3"
    assert opened().resume("CHAT").messages[0].text == "2"
    assert opened().resume("absent") is None


def test_the_last_saved_wins_when_the_clock_goes_back(monkeypatch):
    opened().save(chat_about("first"))
    monkeypatch.setattr(history.time, "time_ns", lambda: 5)
    opened().save(chat_about("second"))
    assert opened().resume(None).messages[0].text == "second"


def test_two_processes_that_resume_one_chat_both_keep_their_turns(home):
    opened().save(chat_about("start"))
    resumed = [(each, each.resume(None)) for each in (opened(), opened())]
    for (each, chat), text in zip(resumed, "ab", strict=True):
        chat.messages.append(ClientMessage("user", text))
        each.save(chat)
    saved = [json.loads(file.read_text()) for file in sorted((home / "chats").iterdir())]
    assert [chat["messages"][-1]["text"] for chat in saved] == ["a", "b"]


def test_only_the_newest_chats_are_kept(home, monkeypatch):
    monkeypatch.setattr(history, "KEPT_CHATS", 3)
    for model in "abcde":
        opened().save(chat_about("hi", model))
    assert [model for model in "abcde" if opened().has_chat_with(model)] == ["c", "d", "e"]


def test_single_answers_push_out_no_chat_and_scripts_hide_none(monkeypatch):
    monkeypatch.setattr(history, "KEPT_CHATS", 2)
    opened().save(chat_about("real", "mine"))
    continued = opened(kind=RecordKind.SCRIPT)
    continued.save(continued.resume(None))
    for kind in (RecordKind.ANSWER, RecordKind.SCRIPT):
        runs = [opened(kind=kind) for _ in range(3)]
        pruned = [run.save(chat_about(kind.name)) for run in runs]
        assert pruned == [[], [], [runs[0].conversation]]
    assert opened().resume("mine").messages[0].text == "real"
    assert opened().resume(None).messages[0].text == "ANSWER"
    assert opened(kind=RecordKind.SCRIPT).resume(None).messages[0].text == "SCRIPT"


def test_nothing_is_written_when_not_recording(home):
    silent = opened(recording=False)
    silent.save(chat_about("secret"))
    silent.add_input("secret")
    assert not home.exists()


@pytest.mark.parametrize(("content", "message"), [("{", "damaged"), ('{"format": 99}', "Upgrade")])
def test_an_unreadable_record_is_named(home, content, message):
    opened().save(chat_about("hi"))
    next((home / "chats").iterdir()).write_text(content)
    with pytest.raises(StokerError, match=message):
        opened().resume(None)
