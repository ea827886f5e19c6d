"""The chat, in Chromium, with real models."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import adjust, say
from tests.support.conversations import files, text
from tests.support.requests import CAPITAL, COLOUR
from tests.support.server import wait_until

PASTE = """(box, [data, type]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], "x", {type}));
    box.dispatchEvent(new ClipboardEvent("paste", {clipboardData, cancelable: true}));
}"""  # noqa: E501


@pytest.fixture
def chat(page, server):
    page.goto(server.url)
    page.get_by_role("combobox", name="Model").select_option("chat:latest")
    adjust(page, temperature=0, reply_limit=8)
    return page


def picture(colour, kind):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, kind)
    return file.getvalue()


def paste(page, data, kind):
    box = page.get_by_role("textbox", name="Message")
    box.evaluate(PASTE, [base64.b64encode(data).decode(), kind])


def test_a_chat_shows_speed_and_cached_tokens_and_survives_a_reload(chat):
    expect(chat.get_by_role("option")).to_have_count(2)  # No embedder, no reranker.
    first = say(chat, CAPITAL)
    expect(first.locator(".speed")).to_have_text(re.compile(r"[\d.,]+ tokens/s"))
    expect(first.locator(".reply")).to_contain_text("Paris")
    second = say(chat, "And of Italy?")
    expect(second).to_contain_text(re.compile(r"[1-9]\d of \d+ prompt tokens cached"))
    before = chat.locator(".turn").all_inner_texts()
    chat.get_by_role("textbox", name="Message").fill("Half a thou")
    chat.reload()
    expect(chat.locator(".turn")).to_have_count(2)
    assert chat.locator(".turn").all_inner_texts() == before
    expect(chat.get_by_role("textbox", name="Message")).to_have_value("Half a thou")

    chat.get_by_role("link", name="New chat").click()
    expect(chat.locator(".turn")).to_have_count(0)
    chat.get_by_role("link", name=CAPITAL).click()
    chat.get_by_role("button", name="Edit the message").click()
    expect(chat.get_by_role("textbox", name="Message")).to_have_value("And of Italy?")
    expect(chat.locator(".turn")).to_have_count(1)

    chat.get_by_role("button", name="Delete the chat").click()
    chat.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(chat.locator(".turn")).to_have_count(0)
    chat.reload()
    expect(chat.get_by_text("Your chats are kept in this browser")).to_be_visible()


def test_deleting_a_chat_deletes_its_snapshots_or_keeps_the_chat(chat, server, served_home):
    def snapshots():
        return {path for path in files(served_home) if path.is_file()}

    def delete():
        chat.get_by_role("button", name="Delete the chat").click()
        chat.get_by_role("dialog").get_by_role("button", name="Delete").click()

    before = snapshots()
    say(chat, text(1))
    server.call("/stoker/stop", {"model": "chat"})
    made = wait_until(lambda: snapshots() - before)
    chat.route("**/stoker/conversations/*", lambda route: route.abort(), times=1)
    delete()
    expect(chat.get_by_text("The chat is not deleted")).to_be_visible()
    delete()
    expect(chat.locator(".turn")).to_have_count(0)
    expect(chat.get_by_text("The chat is not deleted")).to_be_hidden()
    assert not snapshots() & made


def test_stopping_keeps_the_text_and_frees_the_slot(chat, server):
    adjust(chat, reply_limit=4000)
    turn = say(chat, "Write a very long story about a dragon.")
    expect(turn.locator(".reply")).to_contain_text(re.compile(r"\w+ \w+"))
    chat.get_by_role("button", name="Stop").click()
    expect(turn.locator("footer")).to_contain_text("Stopped")
    expect(turn.locator(".reply")).not_to_be_empty()
    wait_until(lambda: not any(m["slots_in_use"] for m in server.call("/stoker/ps").json["models"]))


def test_a_cut_prompt_and_a_cut_reply_say_so(chat):
    adjust(chat, context=128, reply_limit=2)
    for animals in ("cats", "dogs"):
        turn = say(chat, "Tell me about " + "very " * 60 + f"large {animals}.")
        expect(turn).to_contain_text("The reply met its limit")
    expect(turn).to_contain_text(re.compile(r"did not see \d{2} tokens"))


def test_a_failed_turn_shows_why_and_can_be_tried_again(chat):
    chat.route("**/api/chat", lambda route: route.abort(), times=1)
    turn = say(chat, CAPITAL)
    expect(turn.get_by_role("alert")).to_contain_text("The server does not answer")
    turn.get_by_role("button", name="Try again").click()
    expect(turn.locator(".reply")).to_contain_text("Paris")
    expect(chat.locator(".turn")).to_have_count(1)


def test_a_stream_that_breaks_off_is_not_taken_for_a_whole_reply(chat):
    line = '{"message": {"content": "Par"}, "done": false}\n'
    chat.route("**/api/chat", lambda route: route.fulfill(body=line))
    turn = say(chat, CAPITAL)
    expect(turn.get_by_role("alert")).to_contain_text("broke off")
    expect(turn.locator(".reply")).to_have_text("Par")


def test_images_are_attached_pasted_and_seen(chat):
    paste(chat, picture("red", "PNG"), "image/png")
    expect(chat.get_by_role("alert")).to_contain_text("chat cannot see images")
    chat.get_by_role("combobox", name="Model").select_option("vision:latest")
    paste(chat, b"no picture", "image/png")
    expect(chat.get_by_role("alert")).to_contain_text("no image that this browser can read")

    with chat.expect_file_chooser() as chooser:
        chat.get_by_role("button", name="Attach images").click()
    blue = {"name": "blue.png", "mimeType": "image/png", "buffer": picture("blue", "PNG")}
    chooser.value.set_files(blue)
    chat.get_by_role("button", name="Remove image 1").click()
    paste(chat, picture("red", "WEBP"), "image/webp")
    expect(chat.get_by_role("img", name="Image 1")).to_be_visible()
    turn = say(chat, COLOUR)
    expect(turn.locator(".reply")).to_contain_text("red", ignore_case=True)
    expect(turn.get_by_role("img", name="An attached image")).to_have_count(1)
