"""The page, for a caller that may not manage."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.access import new_key
from tests.support.browser import adjust, say
from tests.support.commands import stoker
from tests.support.server import serving


def test_behind_a_proxy_the_page_says_how_to_manage(page, server):
    page.set_extra_http_headers({"X-Forwarded-For": "192.0.2.7"})
    page.goto(f"{server.url}/#models")
    expect(page.get_by_text("STOKER_REMOTE_MANAGEMENT=on")).to_be_visible()
    expect(page.get_by_role("button", name="Pull")).to_be_hidden()
    expect(page.get_by_role("link", name="Doctor")).to_be_hidden()
    page.goto(f"{server.url}/#doctor")
    expect(page.get_by_text("The doctor is for those who may manage")).to_be_visible()


@pytest.mark.full
def test_the_page_offers_only_what_the_key_may_do(page, home, models_home):
    inferring, managing = new_key(home, "ana", rate=1), new_key(home, "bob", manages=True)
    subprocess.run(["cp", "-al", models_home / "models", home], check=True)
    with serving() as server:
        page.goto(f"{server.url}/#models")
        page.get_by_label("API key").fill(inferring)
        page.keyboard.press("Enter")
        card = page.get_by_role("article", name="chat")
        expect(card).to_be_visible()
        expect(card.get_by_role("button")).to_have_count(0)
        expect(page.get_by_role("button", name="Pull")).to_be_hidden()

        page.get_by_role("button", name="Use another key").click()
        page.get_by_label("API key").fill(managing)
        page.keyboard.press("Enter")
        expect(card.get_by_role("button", name="Load")).to_be_visible()
        expect(page.get_by_role("button", name="Pull")).to_be_visible()
        expect(page.get_by_role("link", name="Doctor")).to_be_visible()

        page.get_by_role("button", name="Forget the key").click()
        page.get_by_role("button", name="Forget", exact=True).click()
        page.get_by_label("API key").wait_for()
        assert managing not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        page.get_by_label("API key").fill(managing)
        page.keyboard.press("Enter")
        page.get_by_role("dialog").wait_for(state="detached")

        stoker("key", "revoke", "bob")
        page.get_by_label("API key").fill(inferring)
        page.keyboard.press("Enter")
        expect(card.get_by_role("button")).to_have_count(0)
        expect(page.get_by_role("link", name="Doctor")).to_be_hidden()

        card.get_by_role("link", name="Chat").click()
        adjust(page, reply_limit=4)
        turn = say(page, "Hello")  # The key's one request a minute. Rendering is free.
        expect(turn.locator(".speed")).to_be_visible()
        expect(turn.locator(".reply > :not(.unparsed)").first).to_be_visible()
