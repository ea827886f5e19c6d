"""Chromium under Playwright: the one on PATH, or else Debian's."""

import contextlib
import os
import re
import shutil

from playwright.sync_api import sync_playwright

from tests.support.debian import unpacked

_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.local 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def find_chromium():
    """Returns the program, and the variables that it needs."""
    if found := shutil.which("chromium") or shutil.which("chromium-browser"):
        return found, {}
    root = unpacked("chromium", with_libraries=True)
    folders = {str(path.parent) for path in root.rglob("lib*.so*")}
    return root / "usr/lib/chromium/chromium", {"LD_LIBRARY_PATH": ":".join(sorted(folders))}


@contextlib.contextmanager
def chromium():
    """It can reach loopback only, also under names that end in .test or .local."""
    program, variables = find_chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=_QUIET, env={**os.environ, **variables}
        )
        with contextlib.closing(browser):
            yield browser


def adjust(page, *, for_new_chats=False, **values):
    """Sets the chat settings that are named by their labels, such as `reply_limit=8`."""
    page.get_by_role("button", name="Chat settings").click()
    page.get_by_label("Begin new chats").set_checked(for_new_chats)
    for name, value in values.items():
        label = re.compile(f"^{name.replace('_', '.')}", re.IGNORECASE)
        page.get_by_role("dialog").get_by_label(label).fill(str(value))
    page.get_by_role("button", name="Save").click()
    page.get_by_role("dialog").wait_for(state="detached")


def say(page, text):
    """Returns the turn that this begins."""
    page.get_by_role("combobox", name="Model").wait_for()
    page.get_by_role("button", name="Send", exact=True).wait_for()
    earlier = page.locator(".turn").count()
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn").nth(earlier)


def converse(page, *texts):
    """Says each text, and waits for its whole reply."""
    for text in texts:
        say(page, text).locator("footer .figures").wait_for()


def act_on_chat(page, verb):
    """Presses a button of the open chat's row in the list."""
    row = page.get_by_role("listitem").filter(has=page.locator("[aria-current=true]"))
    row.hover()
    row.get_by_role("button", name=f"{verb} the chat").click()


def delete_chat(page):
    act_on_chat(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()


def attach(page, name, kind, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach").click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})
