"""The chat, in Chromium, with real models."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import adjust, attach, converse, delete_chat, say
from tests.support.conversations import files, text
from tests.support.requests import CAPITAL, COLOUR, user
from tests.support.server import wait_until

PASTE = """(box, [data, type]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], "x", {type}));
    box.dispatchEvent(new ClipboardEvent("paste", {clipboardData, cancelable: true}));
}"""  # noqa: E501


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
    expect(chat.locator(".unparsed")).to_have_count(0)
    before = chat.locator(".turn").all_text_contents()
    chat.get_by_role("textbox", name="Message").fill("Half a thou")
    chat.reload()
    expect(chat.locator(".turn")).to_have_text(before)
    expect(chat.get_by_role("textbox", name="Message")).to_have_value("Half a thou")

    chat.get_by_role("link", name="New chat").click()
    expect(chat.locator(".turn")).to_have_count(0)
    chat.get_by_role("link", name=CAPITAL).click()
    expect(chat.locator(".turn")).to_have_count(2)

    delete_chat(chat)
    expect(chat.locator(".turn")).to_have_count(0)
    chat.reload()
    expect(chat.get_by_text("Your chats are kept in this browser")).to_be_visible()


@pytest.mark.full
def test_deleting_a_chat_deletes_its_snapshots_or_keeps_the_chat(chat, server, served_home):
    def snapshots():
        return {path for path in files(served_home) if path.is_file()}

    before = snapshots()
    say(chat, text(1))
    server.call("/stoker/stop", {"model": "chat"})
    made = wait_until(lambda: snapshots() - before)
    chat.route("**/stoker/conversations/*", lambda route: route.abort(), times=1)
    delete_chat(chat)
    expect(chat.get_by_text("The chat is not deleted")).to_be_visible()
    delete_chat(chat)
    expect(chat.locator(".turn")).to_have_count(0)
    expect(chat.get_by_text("The chat is not deleted")).to_be_hidden()
    assert not snapshots() & made


@pytest.mark.full
def test_stopping_keeps_the_text_and_frees_the_slot(chat, server):
    adjust(chat, reply_limit=4000)
    turn = say(chat, "Write a very long story about a dragon.")
    expect(turn.locator(".reply")).to_contain_text(re.compile(r"\w+ \w+"))
    chat.get_by_role("button", name="Stop").click()
    expect(turn.locator("footer")).to_contain_text("Stopped")
    expect(turn.locator(".reply")).not_to_be_empty()
    wait_until(lambda: not any(m["slots_in_use"] for m in server.call("/stoker/ps").json["models"]))


@pytest.mark.full
def test_a_cut_prompt_and_a_cut_reply_say_so(chat):
    adjust(chat, context=128, reply_limit=2)
    for animals in ("cats", "dogs"):
        turn = say(chat, "Tell me about " + "very " * 60 + f"large {animals}.")
        expect(turn).to_contain_text("The reply met its limit")
    expect(turn).to_contain_text(re.compile(r"did not see \d{2} tokens"))


def test_a_failed_turn_shows_why_and_can_be_tried_again(chat):
    chat.route("**/api/chat", lambda route: route.abort(), times=1)
    turn = say(chat, CAPITAL)
    expect(turn.get_by_role("alert")).to_contain_text("The server could not be reached")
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

    attach(chat, "blue.png", "image/png", picture("blue", "PNG"))
    chat.get_by_role("button", name="Remove image 1").click()
    paste(chat, picture("red", "WEBP"), "image/webp")
    expect(chat.get_by_role("img", name="Image 1")).to_be_visible()
    turn = say(chat, COLOUR)
    expect(turn.locator(".reply")).to_contain_text("red", ignore_case=True)
    expect(turn.get_by_role("img", name="An attached image")).to_have_count(1)


@pytest.mark.full
def test_a_model_without_vision_is_sent_no_image(chat):
    picker = chat.get_by_role("combobox", name="Model")
    picker.select_option("vision:latest")
    paste(chat, picture("red", "PNG"), "image/png")
    chat.get_by_role("img", name="Image 1").wait_for()
    picker.select_option("chat:latest")
    say(chat, COLOUR)
    expect(chat.get_by_role("alert")).to_contain_text("chat cannot see images")
    expect(chat.get_by_role("textbox", name="Message")).to_have_value(COLOUR)

    picker.select_option("vision:latest")
    chat.route("**/api/chat", lambda route: route.abort(), times=1)
    converse(chat, COLOUR)
    picker.select_option("chat:latest")
    turn = say(chat, CAPITAL)
    expect(turn.locator(".speed")).to_be_visible()
    expect(turn).to_contain_text("chat cannot see images, so it answers without 1 image")


@pytest.mark.full
def test_a_text_file_is_attached_and_read(chat):
    attach(chat, "paper.pdf", "application/pdf", b"%PDF-1.7")
    expect(chat.get_by_role("alert")).to_contain_text("paper.pdf is neither an image nor text")
    attach(chat, "huge.log", "text/plain", b"a" * (2**20 + 1))
    expect(chat.get_by_role("alert")).to_contain_text("huge.log is over 1.0 MiB")
    attach(chat, "notes.md", "", "Grüße\r\n```\r\n".encode("utf-16"))
    chat.get_by_role("button", name="Remove notes.md").wait_for()
    with chat.expect_request("**/api/chat") as sent:
        converse(chat, "Sum it up.")
    [message] = sent.value.post_data_json["messages"]
    assert message["content"] == "notes.md:\n````\nGrüße\n```\n````\n\nSum it up."
    chat.reload()
    expect(chat.locator(".asked .file")).to_have_text("notes.md")


@pytest.mark.full
def test_top_p_and_the_seed_reach_the_model(chat):
    adjust(chat, temperature=2, top_p=0.95, seed=7)
    with chat.expect_request("**/api/chat") as sent:
        converse(chat, "Name a bird.")
    options = sent.value.post_data_json["options"]
    assert options == {"temperature": 2, "top_p": 0.95, "seed": 7, "num_predict": 8}
    expect(chat.locator(".speed")).to_be_visible()


@pytest.mark.full
def test_a_long_prompt_shows_the_progress_of_its_prefill(chat):
    turn = say(chat, f"{text(7)} " * 6)
    expect(turn).to_contain_text(re.compile(r"Reading the prompt: [\d,]+ of [\d,]+ tokens"))
    expect(turn.locator(".speed")).to_be_visible()


@pytest.mark.parametrize("template", ["", "{{ .Prompt }}"])
def test_only_a_client_that_asks_gets_the_prefills_progress(server, template):
    server.call("/api/create", {"model": "t", "from": "chat", "template": template})
    body = {"model": "t", "messages": user("Hello"), "options": {"num_predict": 2}}
    plain = server.call("/api/chat", body)
    first = server.call("/api/chat", body | {"_report_progress": True}).lines[0]
    server.call("/api/delete", {"model": "t"}, method="DELETE")
    assert "prompt_progress" not in plain.text
    assert first["prompt_progress"]["total"] == plain.lines[-1]["prompt_eval_count"]
