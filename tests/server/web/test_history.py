"""No turn is lost: to another tab, an edit, a retry or a failure."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import act_on_chat, adjust, attach, converse, delete_chat, say


class Echo:
    """Stands in for the model, so that a reply can fail or wait. It notes what it was sent."""

    def __init__(self, context):
        self.sent, self.held, self.next = [], [], None
        context.route("**/api/chat", self._handle)

    def _handle(self, route):
        fault, self.next = self.next, None
        self.sent.append(
            [message["content"] for message in route.request.post_data_json["messages"]]
        )
        if fault == "hold":
            self.held.append(route)
        else:
            self.answer(route, {"error": "It broke."} if fault == "break" else None)

    def answer(self, route, ending=None):
        lines = [
            {"message": {"content": f"Reply {len(self.sent)}"}},
            ending or {"message": {"content": ""}, "done": True},
        ]
        route.fulfill(body="".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.fixture
def echo(chat):
    return Echo(chat.context)


def second_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    other.locator(".turn").first.wait_for()
    return other


def expect_turns(page, *texts):
    expect(page.locator(".asked, .reply:not(:empty)")).to_have_text(texts)


def test_tabs_follow_each_other(chat, echo):
    converse(chat, "one")
    other = second_tab(chat)
    converse(chat, "two", "three")
    expect(other.locator("footer .figures")).to_have_count(3)
    converse(other, "four")
    assert echo.sent[-1] == ["one", "Reply 1", "two", "Reply 2", "three", "Reply 3", "four"]
    expect_turns(chat, *echo.sent[-1], "Reply 4")

    chat.get_by_role("button", name="Chat settings").click()
    adjust(other, system="Be brief.")
    chat.get_by_label("Seed").fill("3")
    chat.get_by_role("button", name="Save").click()
    chat.get_by_role("button", name="Switch between light and dark").click()
    expect(other.locator("html")).to_have_css("color-scheme", "dark")
    echo.next = "hold"
    with chat.expect_request("**/api/chat") as sent:
        turn = say(chat, "five")
    assert sent.value.post_data_json["messages"][0]["content"] == "Be brief."
    assert sent.value.post_data_json["options"]["seed"] == 3

    other.get_by_role("button", name="Stop").click()
    expect(turn).to_contain_text("Stopped")
    echo.next = "hold"
    say(chat, "six")
    delete_chat(other)
    expect(chat.locator(".turn")).to_have_count(0)
    chat.reload()
    expect(chat.get_by_text("Your chats are kept in this browser")).to_be_visible()


@pytest.mark.full
def test_a_tab_that_heard_nothing_erases_nothing(chat, echo):
    converse(chat, "one")
    chat.context.add_init_script("window.BroadcastChannel = class { postMessage() {} }")
    deaf = second_tab(chat)
    converse(chat, "two")
    say(deaf, "three")
    expect_turns(deaf, "one", "Reply 1", "two", "Reply 2", "three", "Reply 3")
    delete_chat(chat)
    expect(chat.locator(".turn")).to_have_count(0)
    say(deaf, "four")
    expect(deaf.get_by_text("Your chats are kept in this browser")).to_be_visible()


@pytest.mark.full
def test_a_reply_is_shown_as_stopped_when_its_tab_closes(chat, echo):
    echo.next = "hold"
    say(chat, "one").wait_for()
    other = second_tab(chat)
    other.get_by_role("button", name="Stop").wait_for()
    chat.close()
    expect(other.locator(".turn")).to_contain_text("Stopped")


def test_any_message_is_edited_in_place_and_nothing_goes_until_it_is_answered(chat, echo):
    converse(chat, "one", "two", "three")
    draft, edited = chat.get_by_role("textbox", name="Message"), chat.get_by_label("Edited text")
    draft.fill("A draft")
    pencil = chat.locator(".turn").nth(1).get_by_role("button", name="Edit the message")
    pencil.dblclick()
    expect(edited).to_have_value("two")
    expect(chat.get_by_text("Sending removes 1 later message.")).to_be_visible()
    edited.fill("scrapped")
    chat.get_by_role("button", name="Cancel").click()
    expect_turns(chat, "one", "Reply 1", "two", "Reply 2", "three", "Reply 3")

    pencil.click()
    edited.fill("second")
    echo.next = "break"
    edited.press("Enter")
    expect(chat.get_by_role("alert")).to_have_text("It broke. The chat is unchanged.")
    expect(chat.locator(".turn")).to_have_count(3)
    expect(edited).to_have_value("second")
    chat.get_by_role("button", name="Send the edit").click()
    expect_turns(chat, "one", "Reply 1", "second", "Reply 5")
    assert echo.sent[-1] == ["one", "Reply 1", "second"]
    expect(draft).to_have_value("A draft")


def test_a_retry_that_fails_or_is_stopped_keeps_the_old_answer(chat, echo):
    converse(chat, "one")
    again = chat.get_by_role("button", name="Try again")
    echo.next = "break"
    again.click()
    expect(chat.get_by_role("alert")).to_contain_text("It broke.")
    expect_turns(chat, "one", "Reply 1")
    echo.next = "hold"
    again.click()
    chat.get_by_role("button", name="Stop").click()
    expect_turns(chat, "one", "Reply 1")
    again.click()
    expect(chat.locator("footer .figures")).to_be_visible()
    expect_turns(chat, "one", "Reply 4")


def test_a_message_without_a_reply_is_sent_with_the_next(chat, echo):
    chat.route("**/api/chat", lambda route: route.abort(), times=1)
    converse(chat, "failed")
    echo.next = "hold"
    turn = say(chat, "stopped")
    chat.get_by_role("button", name="Stop").click()
    expect(turn).to_contain_text("Stopped")
    converse(chat, "answered", "next")
    assert echo.sent[-1][::2] == ["failed\n\nstopped\n\nanswered", "next"]


def test_a_double_click_on_send_does_not_stop_the_reply(chat, echo):
    echo.next = "hold"
    chat.get_by_role("textbox", name="Message").fill("one")
    with chat.expect_request("**/api/chat"):
        chat.get_by_role("button", name="Send").dblclick()
    expect(chat.get_by_role("button", name="Stop")).to_be_visible()
    echo.answer(echo.held.pop())
    expect_turns(chat, "one", "Reply 1")


@pytest.mark.full
def test_each_chat_has_its_own_draft_system_message_and_model(chat, echo):
    draft, picker = chat.get_by_role("textbox", name="Message"), chat.get_by_role("combobox")
    adjust(chat, system="Rhyme.")
    converse(chat, "first")
    draft.fill("For the first")
    attach(chat, "a.txt", "text/plain", b"a")
    chat.get_by_role("link", name="New chat").click()
    expect(draft).to_have_value("")
    expect(chat.locator(".attached")).to_be_hidden()
    picker.select_option("vision:latest")
    converse(chat, "second")
    assert echo.sent == [["Rhyme.", "first"], ["second"]]
    chat.get_by_role("link", name="first").click()
    expect(draft).to_have_value("For the first")
    expect(chat.locator(".attached")).to_have_text("a.txt")
    expect(picker).to_have_value("chat:latest")


@pytest.mark.full
def test_chats_are_searched_renamed_and_exported(chat, echo):
    converse(chat, "About cats")
    chat.get_by_role("link", name="New chat").click()
    expect(chat.locator(".turn")).to_have_count(0)
    converse(chat, "About dogs", "And wolves?")
    titles = chat.locator(".history li a")
    chat.get_by_role("searchbox").fill("WOLVES reply")
    expect(titles).to_have_text(["About dogs"])
    act_on_chat(chat, "Rename")
    chat.get_by_label("Title").fill("Canines")
    chat.keyboard.press("Enter")
    with chat.expect_download() as one:
        act_on_chat(chat, "Export")
    assert one.value.suggested_filename == "Canines.md"
    turns = "## You\n\nAbout dogs\n\n## chat:latest\n\nReply 2\n\n## You\n\nAnd wolves?"
    assert one.value.path().read_text() == f"# Canines\n\n{turns}\n\n## chat:latest\n\nReply 3\n"
    chat.reload()
    expect(titles).to_have_text(["Canines", "About cats"])
    with chat.expect_download() as every:
        chat.get_by_role("button", name="Export all").click()
    assert [len(x["turns"]) for x in json.loads(every.value.path().read_text())["chats"]] == [2, 1]


@pytest.mark.full
def test_without_storage_a_chat_goes_on_and_says_so(chat, echo):
    chat.evaluate("IDBObjectStore.prototype.put = function () { this.transaction.abort() }; 0")
    converse(chat, "one", "two")
    expect(chat.get_by_text("This browser cannot keep chats")).to_be_visible()
    expect_turns(chat, "one", "Reply 1", "two", "Reply 2")
