"""`serve -m` with a key and a prefix, whose model has HTML in its name and in its reply."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import say
from tests.support.faults import engine_that_waits_for
from tests.support.server import serving

KEY = "s3cret"
NAME = "<img src=x onerror=alert(1)>"
HTML = "<script>alert(2)</script><img src=x>"
REPLY = f"{HTML} **bold** ![cat](http://a.test/c.png)"
TEMPLATE = Path(__file__).parents[2] / "data/tools-and-thinking.jinja"


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.mark.full
def test_from_the_key_to_a_reply(page, models, tmp_path):
    gate = tmp_path / "gate"
    said = json.dumps(f"<i>hm</i>\n</think>\n\n{REPLY}")
    flags = ("-m", models["chat"].weights[0], "-c", 512, "--alias", NAME, "--api-key", KEY)
    flags += ("--api-prefix", "/llm", "--chat-template-file", TEMPLATE)
    flags += ("--grammar", f"root ::= {said}")
    env = {"STOKER_ENGINE": engine_that_waits_for(gate)}
    with serving(*flags, env=env, wait=False) as server:
        page.goto(f"{server.url}/llm")
        unlock(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        unlock(page, KEY)
        expect(page.get_by_text("The model is loading. You can write")).to_be_visible()
        expect(page.get_by_role("link", name=f"Loading {NAME}")).to_be_visible()
        assert server.call("/llm/").status == 503

        gate.touch()
        turn = say(page, HTML)
        expect(turn.locator(".speed")).to_be_visible()
        expect(turn.locator(".asked")).to_have_text(HTML)
        expect(turn.locator(".reply")).to_have_text(f"{HTML} bold Image: cat")
        expect(turn.locator("footer")).to_contain_text(NAME)
        turn.get_by_text("Thoughts").click()
        expect(turn.get_by_text("<i>hm</i>")).to_be_visible()

        page.reload()  # The tab keeps the key.
        page.get_by_role("link", name="Activity").click()
        expect(page.get_by_role("figure").first.get_by_role("listitem")).to_have_text(NAME)
        page.get_by_role("link", name="Models", exact=True).click()
        card = page.get_by_role("article", name=NAME)
        expect(card.get_by_role("heading")).to_have_text(NAME)
        expect(card.get_by_role("listitem").filter(has_text="-c 512")).to_contain_text("you")
        expect(page.get_by_role("button", name="Pull")).to_be_hidden()
        expect(card.get_by_role("button")).to_have_count(0)
        assert page.locator("body :is(script, img:not(.logo))").count() == 0
        assert KEY not in page.evaluate("JSON.stringify(localStorage)")

        for path in ("plan", "activity", "doctor/log", "doctor/machine"):
            body = b"log" if "doctor" in path else None
            assert server.call(f"/llm/stoker/{path}", body).status == 401
    page.get_by_role("link", name="Doctor").click()
    expect(page.locator(".banner")).to_contain_text("The server does not answer")
