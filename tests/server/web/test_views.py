"""The models, the charts and the doctor, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from stoker.models.store import Store
from stoker.settings import load_settings
from tests.support import ggufs
from tests.support.faults import OLD_DRIVER, ON_THE_CPU
from tests.support.ollama_stores import OllamaFolder
from tests.support.requests import CAPITAL, user
from tests.support.server import serving

VIEWS = ("Chat", "Models", "Activity", "Doctor")
LOG = "\n".join((f"{OLD_DRIVER} <b>!</b>", *ON_THE_CPU))


@pytest.mark.full
def test_a_loaded_model_whose_name_is_gone_can_be_unloaded(page, server, served_home):
    server.call("/api/create", {"model": "gone", "from": "chat", "system": "Hm.", "stream": False})
    server.call("/stoker/stop", {"model": "chat"})
    server.call("/props?model=gone")
    Store(load_settings({"STOKER_HOME": str(served_home)}).paths).remove("gone")
    page.goto(f"{server.url}/#models")
    page.get_by_role("button", name="Unload gone").click()
    expect(page.get_by_role("button", name="Unload gone")).to_have_count(0)
    assert "gone" not in server.call("/stoker/ps").text


def test_a_model_is_pulled_with_progress_and_deleted_after_a_question(page, server, library):
    library.publish("library/fresh", {"model": ggufs.model(elements=2**20)})
    library.fail("GET", "fresh/blobs/", *["stall"] * 2)
    page.goto(f"{server.url}/#models")
    box = page.get_by_role("textbox", name="Model to pull")
    box.fill("absent")
    box.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("has no library/absent:latest. Check the")
    box.fill("ollama run fresh")
    box.press("Enter")
    expect(page.get_by_role("progressbar", name="Pulling fresh")).to_be_visible()
    expect(page.locator(".pull").last).to_contain_text(re.compile(r"B of [\d.]+ (Mi)?B"))
    page.reload()
    expect(page.get_by_role("progressbar", name="Pulling fresh")).to_be_visible()
    expect(page.locator(".pull")).to_have_count(1)
    library.resume.set()

    card = page.get_by_role("article", name="fresh")
    card.get_by_role("button", name="Load").click()
    expect(card.get_by_role("alert")).to_be_visible()  # It has a header, and no weights.
    card.get_by_role("button", name="Delete").click()
    page.keyboard.press("Enter")  # Cancel has the focus.
    assert "fresh" in server.call("/api/tags").text
    card.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(card).to_have_count(0)
    assert "fresh" not in server.call("/api/tags").text


def test_a_model_is_planned_loaded_and_unloaded(page, server):
    page.goto(f"{server.url}/#models")
    card = page.get_by_role("article", name="embed")
    card.get_by_text("Plan and memory").click()
    expect(card.get_by_role("img", name=re.compile(r"RAM: [\d.]+ MiB of"))).to_be_visible()
    options = server.call("/stoker/plan?model=embed").json["options"]
    reasons = [option["reason"].replace("`", "") for option in options]
    expect(card.locator(".reason")).to_have_text(reasons)
    assert "embed" not in server.call("/stoker/ps").text

    card.get_by_role("button", name="Load").click()
    expect(card.locator(".live")).to_contain_text("Holds")
    assert "embed" in server.call("/stoker/ps").text
    card.get_by_role("button", name="Unload").click()
    expect(card.locator(".state")).to_be_empty()
    assert "embed" not in server.call("/stoker/ps").text


@pytest.mark.full
def test_models_that_share_weights_count_their_memory_once(page, server):
    page.goto(f"{server.url}/#models")
    page.get_by_role("article", name="chat").wait_for()
    server.call("/api/copy", {"source": "chat", "destination": "twin"})
    server.call("/api/create", {"model": "kin", "from": "chat", "system": "Hm.", "stream": False})
    server.call("/stoker/stop", {"model": "chat"})
    cards = page.get_by_role("article", name=re.compile("chat|twin|kin"))
    expect(cards.locator(".state")).to_have_text([""] * 3)
    page.get_by_role("article", name="kin").get_by_role("button", name="Load").click()
    expect(cards.locator(".state")).to_have_text(["Loaded"] * 3)
    expect(cards.filter(has_text="Holds")).to_have_count(1)
    expect(cards.filter(has_text="shares the engine that is loaded as kin")).to_have_count(2)
    for name in ("twin", "kin"):
        server.call("/api/delete", {"model": name}, method="DELETE")
    expect(cards).to_have_count(1)


def test_an_outages_errors_go_when_it_ends(page, server):
    page.goto(f"{server.url}/#models")
    card = page.get_by_role("article", name="rerank")
    card.wait_for()
    page.route("**/*", lambda route: route.abort())
    card.get_by_role("button", name="Load").click()
    card.get_by_text("Plan and memory").click()
    expect(card.get_by_role("alert")).to_have_count(2)
    expect(page.locator(".banner")).to_contain_text("The server does not answer")
    page.unroute_all()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(card.locator(".choices")).to_be_visible()


@pytest.mark.full
def test_what_deleting_does_and_why_a_model_is_damaged(page, home, tmp_path):
    theirs = OllamaFolder(tmp_path / "ollama")
    theirs.name("theirs/latest")
    theirs.name("unreadable/latest", theirs.manifest(("model", b"GGUF?")))
    with serving(env={"OLLAMA_MODELS": theirs.root}) as server:
        server.call("/api/copy", {"source": "theirs", "destination": "mine"})
        for blob in (home / "models/blobs").iterdir():
            blob.unlink()
        page.goto(f"{server.url}/#models")
        unreadable = page.get_by_role("article", name="unreadable")
        expect(unreadable.get_by_role("alert")).to_contain_text("is truncated")
        mine = page.get_by_role("article", name="mine")
        expect(mine.get_by_role("alert")).to_contain_text("mine:latest cannot be used")
        expect(mine.get_by_role("button")).to_have_count(1)
        for verb, name, said in [
            ("Delete", "mine", "leave the server's disk"),
            ("Hide", "theirs", "frees no space"),
            ("Hide", "unreadable", "frees no space"),
        ]:
            page.get_by_role("button", name=f"{verb} {name}").click()
            expect(page.get_by_role("dialog")).to_contain_text(said)
            page.get_by_role("dialog").get_by_role("button", name=verb).click()
            expect(page.get_by_role("article", name=name)).to_have_count(0)
        assert theirs.blob_path(ggufs.model()).exists()


@pytest.mark.full
def test_an_empty_store_offers_the_recommended_models(page):
    with serving() as server:
        page.route("**/api/pull", lambda route: route.fulfill(body='{"error": "Not now"}\n'))
        with page.expect_response("**/stoker/recommend") as answer:
            page.goto(f"{server.url}/#models")
        names = [model["name"] for model in answer.value.json()["models"] if model["fits"]]
        expect(page.get_by_role("article")).to_have_count(len(names))
        with page.expect_request("**/api/pull") as sent:
            page.get_by_role("article").first.get_by_role("button", name="Pull").click()
        assert sent.value.post_data_json == {"model": names[0]}


def test_on_a_phone_new_chat_closes_the_list_and_names_are_short(page, server):
    name = "hf.co/HuggingFaceTB/SmolLM2-135M:Q8_0"
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{server.url}/#chat/new")
    page.get_by_role("button", name="Earlier chats").click()
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_role("textbox", name="Message")).to_be_visible()
    server.call("/api/copy", {"source": "chat", "destination": name})
    page.evaluate("dispatchEvent(new Event('focus'))")
    option = page.get_by_role("option", name="SmolLM2")
    expect(option).to_have_text("SmolLM2-135M:Q8_0")
    server.call("/api/delete", {"model": name}, method="DELETE")


@pytest.mark.full
def test_the_charts_follow_another_clients_requests(page, server):
    page.goto(f"{server.url}/#activity")
    for _ in range(2):
        body = {"model": "chat", "messages": user(CAPITAL), "max_tokens": 4}
        assert server.call("/v1/chat/completions", body).status == 200
    for name in (r"Writing speed: [\d.,]+ tokens", "Queue: 0 waiting", r"Cache hits: [1-9]\d? %"):
        expect(page.get_by_role("img", name=re.compile(name))).to_be_visible()

    hits = page.get_by_role("figure").filter(has_text="Cache hits").locator("figcaption b")
    page.reload()
    before = hits.inner_text()
    assert server.call("/api/embed", {"model": "embed", "input": "word " * 200}).status == 200
    server.call("/stoker/stop", {"model": "embed"})
    expect(page.get_by_role("figure").first).to_contain_text("embed")
    expect(hits).to_have_text(before)


def test_the_doctor_checks_the_machine_and_reads_logs(page, server):
    page.goto(f"{server.url}/#doctor")
    expect(page.get_by_role("region", name="This machine")).to_contain_text("embedded")
    panel = page.get_by_role("region", name="A log")
    panel.get_by_role("textbox").fill(LOG)
    panel.get_by_role("button", name="Diagnose").click()
    expect(panel.locator(".finding.fault samp").first).to_have_text(LOG.splitlines()[0])
    found = panel.locator(".finding").all_inner_texts()

    def drop(data):
        files = page.evaluate_handle(
            """bytes => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([Uint8Array.from(bytes)], "saved.log"));
                return transfer;
            }""",
            list(data),
        )
        panel.dispatch_event("drop", {"dataTransfer": files})
        expect(panel).to_contain_text("saved.log")

    drop(LOG.replace("\n", "\r\n").encode("utf-16"))
    assert panel.locator(".finding").all_inner_texts() == found
    drop(b"Dear diary")
    expect(panel.locator(".finding")).to_have_count(0)
    expect(panel.locator(".healthy")).to_have_count(0)


def test_every_view_fits_a_phone_and_is_reached_by_keyboard(page, server):
    page.set_viewport_size({"width": 340, "height": 640})
    page.goto(f"{server.url}/#models")
    page.get_by_role("article", name="chat").get_by_text("Plan and memory").press("Enter")
    page.locator(".choices").wait_for()
    page.get_by_role("navigation").get_by_role("link", name="Chat").focus()
    for view in VIEWS[1:]:
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page).to_have_title(f"{view} · stoker")
        assert_fits(page)
    page.get_by_role("navigation").get_by_role("link", name="Chat").press("Enter")
    expect(page.get_by_role("textbox", name="Message")).to_be_focused()
    assert_fits(page)


def assert_fits(page):
    for part in page.locator("html, main > :visible").all():
        assert part.evaluate("node => node.scrollWidth <= node.clientWidth")


@pytest.mark.parametrize("system", ["light", "dark"])
def test_the_theme_follows_the_system_until_it_is_switched(page, server, system):
    def is_dark():
        colour = page.locator("body").evaluate("node => getComputedStyle(node).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.emulate_media(color_scheme=system)
    page.goto(server.url)
    assert is_dark() == (system == "dark")
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    assert is_dark() != (system == "dark")


def test_it_works_under_a_name_on_the_local_network(page, server):
    page.goto(server.url.replace("127.0.0.1", "attic.local") + "/#doctor")
    expect(page.get_by_role("region", name="This machine")).to_contain_text("embedded")
