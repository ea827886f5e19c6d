import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import adjust, chromium
from tests.support.registry import running_registry
from tests.support.server import serving

PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test can start an event loop."""
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A test fails if its page throws, breaks its own policy or asks another host for anything."""
    faults, hosts = [], set()
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        context.on("weberror", lambda thrown: faults.append(thrown.error.stack))
        context.on("console", lambda x: "Security Policy" in x.text and faults.append(x.text))
        yield context.new_page()
    assert not faults
    assert len(hosts) <= 1


@pytest.fixture
def chat(page, server):
    page.goto(server.url)
    page.get_by_role("combobox", name="Model").select_option("chat:latest")
    adjust(page, temperature=0, reply_limit=8, for_new_chats=True)
    return page


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("library")) as registry:
        yield registry


@pytest.fixture(scope="session")
def served_home(models_home, tmp_path_factory):
    home = tmp_path_factory.mktemp("page")
    subprocess.run(["cp", "-al", models_home / "models", home], check=True)
    return home


@pytest.fixture(scope="session")
def server(served_home, library):
    """Serves a copy of the stored models, and pulls from `library`."""
    with serving(env={"STOKER_HOME": served_home, "STOKER_REGISTRY": library.url}) as running:
        yield running
