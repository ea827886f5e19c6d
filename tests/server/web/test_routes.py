"""The page's routes, without a browser."""

import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.support.commands import stoker
from tests.support.server import serving

ROOT = Path(__file__).parents[3]
BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def test_only_browsers_get_the_page(server):
    for headers in ({}, {"Accept": "*/*"}, {"Accept": "application/json"}):
        assert server.call("/", headers=headers).text == "Ollama is running"
    page = server.call("/", headers=BROWSER)
    assert page.text.startswith("<!doctype html>")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize("name", ["absent.js", "../files.py", "%2e%2e/files.py", "chat", "%00"])
def test_nothing_but_the_pages_files_is_served(server, name):
    assert server.call(f"/stoker/page/{name}").status == 404


def test_no_webui_turns_it_off():
    with serving("--no-webui") as server:
        assert server.call("/", headers=BROWSER).text == "Ollama is running"
        assert server.call("/stoker/page/main.js").status == 404
        assert server.call("/stoker/doctor/machine", b"").status == 404


def test_the_plan_is_the_commands(server, models_home):
    printed = json.loads(
        stoker("plan", "rerank", "--json", env={"STOKER_HOME": models_home}).stdout
    )
    served = server.call("/stoker/plan?model=rerank").json
    assert served.keys() == printed.keys() - {"download_bytes", "speed"}
    assert served["memory"] == printed["memory"]


def test_only_stored_models_are_planned(server, models):
    assert server.call(f"/stoker/plan?model={models['chat'].weights[0]}").status in (400, 404)
    assert server.call("/stoker/plan").status == 400


def test_what_is_too_long_or_not_text_is_refused(server):
    long = server.call("/stoker/doctor/log", b"a" * (8 * 2**20 + 1))
    assert long.status == 413
    assert "stoker doctor FILE" in long.error
    binary = server.call("/stoker/doctor/log", b"GGUF\3\0\0\0" + bytes(64))
    assert binary.status == 400
    assert "not text" in binary.error


def test_rendering_is_bounded_and_seldom_logged(server):
    assert "over the limit of 1" in server.call("/stoker/markdown", b"a" * (2**20 + 1)).error
    for _ in range(3):
        assert server.call("/stoker/markdown", b"*a\xff*").json["blocks"] == [
            ["p", {}, ["em", {}, "a\N{REPLACEMENT CHARACTER}"]]
        ]
    assert server.log.count("route=/stoker/markdown status=200") <= 2


@pytest.mark.full
def test_a_slow_rendering_is_ended_and_holds_up_nobody(server):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.call, "/stoker/markdown", b"\\(" * 2**19)
        answers = 0
        while not wait([slow], timeout=0.1).done:
            answers += server.call("/health").status == 200
    assert "takes over 5 s" in slow.result().error
    assert answers > 5
    assert server.call("/stoker/markdown", b"a").json["blocks"] == [["p", {}, "a"]]


def test_a_public_name_is_the_pages_own_only_with_a_key():
    """Without one, it could be a stranger's name, rebound to this server."""

    def status(server, host, origin):
        headers = {"Host": host, "Origin": f"http://{origin}", "X-Api-Key": "k"}
        return server.call("/api/tags", headers=headers).status

    # 127.1 is loopback to the kernel, but stoker does not check the Host as it would there.
    with serving("--host", "127.1") as server:
        assert status(server, "192.168.1.5:80", "192.168.1.5:80") == 200
        assert status(server, "192.168.1.5:80", "192.168.1.6:80") == 403
        assert status(server, "llm.test", "llm.test") == 403
    with serving("--host", "127.1", "--api-key", "k") as server:
        assert status(server, "llm.test", "llm.test") == 200
        assert status(server, "llm.test", "other.test") == 403


@pytest.mark.full
def test_a_wheel_holds_the_page(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    [wheel] = tmp_path.glob("stoker-*.whl")
    paths = (ROOT / "src/stoker/server/web/static").rglob("*.*")
    wanted = {path.relative_to(ROOT / "src").as_posix() for path in paths}
    assert "stoker/server/web/static/index.html" in wanted
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
