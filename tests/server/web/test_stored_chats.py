import json
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import adjust, converse

FIRST = Path(__file__).parents[2] / "data/formats/1/browser.json"
STORE = """async ({preferences, chats}) => {
    for (const [key, value] of Object.entries(preferences))
        localStorage.setItem(key, JSON.stringify(value));
    const opening = indexedDB.open("stoker:/", 1);
    opening.onupgradeneeded = () => {
        const store = opening.result.createObjectStore("chats", {keyPath: "id"});
        for (const chat of chats) store.put(chat);
    };
    await new Promise(resolve => opening.onsuccess = resolve);
    opening.result.close();
}"""


def test_what_an_earlier_release_kept_in_the_browser_opens(page, server):
    page.goto(f"{server.url}/health")
    page.evaluate(STORE, json.loads(FIRST.read_text()))
    page.goto(server.url)
    page.get_by_role("link", name="Hi there").click()
    expect(page.locator(".turn .reply")).to_contain_text("Hello.")
    expect(page.locator(".turn")).to_contain_text("20 of 31 prompt tokens cached")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_text("Thoughts").click()
    expect(page.locator(".thinking")).to_contain_text("A greeting.")

    expect(page.get_by_text("This chat's model, base, is no longer available")).to_be_visible()
    page.get_by_role("textbox", name="Message").fill("More")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    page.get_by_role("combobox", name="Model").select_option("chat:latest")
    adjust(page, reply_limit=2)
    with page.expect_request("**/api/chat") as sent:
        converse(page, "More")
    body = sent.value.post_data_json
    assert [m["content"] for m in body["messages"]] == ["Be brief.", "Hi there", "Hello.", "More"]
    assert body["options"] == {"temperature": 0.5, "num_predict": 2}
    page.reload()
    expect(page.locator(".asked")).to_have_text(["Hi there", "More"])
