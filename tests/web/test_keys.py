"""The page, for a caller that may not manage."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.access import new_key
from tests.support.server import serving


def test_behind_a_proxy_the_page_says_how_to_manage(page, server):
    page.set_extra_http_headers({"X-Forwarded-For": "192.0.2.7"})
    page.goto(f"{server.url}/#models")
    expect(page.get_by_text("STOKER_REMOTE_MANAGEMENT=on")).to_be_visible()
    expect(page.get_by_role("button", name="Pull")).to_be_hidden()


@pytest.mark.full
def test_the_page_offers_only_what_the_key_may_do(page, home, models_home):
    inferring, managing = new_key(home, "ana"), new_key(home, "bob", manages=True)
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
