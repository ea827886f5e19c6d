import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.download.http import NO_HEADERS, NetworkError, StatusError, fetch, request, with_retries
from stoker.download.transfer import download
from stoker.errors import StokerError
from stoker.notes import Progress
from tests.support.hub import FileHost, serving, sha256

DATA = random.Random(0).randbytes(3 * 2**20)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr("stoker.download.http.RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(FileHost({"file": DATA})) as host:
        yield host
        host.resume.set()


@pytest.fixture
def get(host, tmp_path):
    def get(path="file", headers=NO_HEADERS, **options):
        def send(url, more):
            return request(url, {**headers, **more})

        reports = []
        options = {"sha256": sha256(DATA), "size": len(DATA), "get": send, **options}
        url = f"{host.url}/{path}"
        download(url, tmp_path / "file", task="t", on_progress=reports.append, **options)
        assert (tmp_path / "file").read_bytes() == DATA
        assert not (tmp_path / "file.partial").exists()
        return reports

    return get


def ranges(host):
    return [r.headers.get("Range") for r in host.requests]


def test_reports_progress_and_does_not_download_twice(host, get):
    reports = get(size=None)
    assert reports[-1] == Progress("t", len(DATA), len(DATA), digest=f"sha256:{sha256(DATA)}")
    get()
    assert len(host.requests) == 1


def test_resumes_for_as_long_as_each_try_adds_something(host, get):
    host.faults = ["cut"] * 6
    get()
    assert ranges(host) == [None] + [f"bytes={len(DATA) - (len(DATA) >> n)}-" for n in range(1, 7)]


def test_keeps_all_that_came_before_a_stall(host, get, monkeypatch):
    monkeypatch.setattr("stoker.download.http.STALL_SECONDS", 1.0)
    host.faults = ["stall"]
    get()
    assert ranges(host)[-1] == f"bytes={len(DATA) // 2}-"


def test_starts_again_when_the_server_has_no_ranges(host, get):
    host.faults = ["cut", "no-ranges"]
    get()
    assert len(host.requests) == 2


def test_does_not_join_parts_without_a_checksum(host, get, tmp_path):
    (tmp_path / "file.partial").write_bytes(b"of another file")
    host.faults = ["cut"]
    get(sha256=None, size=None)
    assert ranges(host) == [None, None]


@pytest.mark.parametrize("size", [None, len(DATA)])
@pytest.mark.parametrize("left", [b"damaged", DATA, DATA + b"more"], ids=len)
def test_recovers_from_whatever_an_earlier_run_left(get, tmp_path, left, size):
    (tmp_path / "file.partial").write_bytes(left)
    get(size=size)


@pytest.mark.parametrize(
    ("faults", "size", "named"),
    [(["corrupt"], len(DATA), "fails its checksum"), ([], 10, "10 bytes"), ([], 10**8, "bytes")],
)
def test_a_wrong_file_is_discarded(host, get, tmp_path, faults, size, named):
    host.faults = faults
    with pytest.raises(StokerError, match=named):
        get(size=size)
    assert not (tmp_path / "file").exists()
    assert not (tmp_path / "file.partial").exists()


def test_retries_only_what_may_pass(host, get):
    with pytest.raises(StatusError, match="/absent answered 404"):
        get("absent?Signature=secret")
    assert len(host.requests) == 1
    host.faults = [503] * 4
    with pytest.raises(StatusError, match="Try again later"):
        get()
    host.faults = [503, 429, 502]
    get()


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("9" * 5000, 60), ("Wed, 21 Oct 2015 07:28:00 GMT", 0)],
    ids=["seconds", "huge", "date"],
)
def test_waits_as_long_as_the_server_asks_within_a_limit(host, header, seconds):
    pauses = []

    def refuse():
        raise StatusError(host.url, 429, {"Retry-After": header}, b"", is_relayed=False)

    with pytest.raises(StatusError):
        with_retries(refuse, pause=pauses.append)
    assert pauses == [seconds] * 3


def test_credentials_stay_with_their_host(host, get):
    with serving(FileHost({"file": DATA})) as other:
        host.files |= {"first": "/second", "second": f"{other.url}/file"}
        get("first", headers={"authorization": "Bearer secret"})
    assert [r.headers.get("authorization") for r in host.requests] == ["Bearer secret"] * 2
    assert ["secret" in str(r.headers) for r in other.requests] == [False]


def test_a_bad_token_is_not_quoted(get):
    with pytest.raises(StokerError, match="does not allow") as caught:
        get(headers={"Authorization": "Bearer secret\nX-Other: 1"})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("start", ["http://", "ftp://", ""])
def test_a_login_in_an_address_is_not_quoted(start):
    with pytest.raises(StokerError, match=rf"{start}127\.0\.0\.1:0/a") as caught:
        fetch(f"{start}me:secret@127.0.0.1:0/a", limit=1)
    assert "secret" not in str(caught.value)


def test_goes_through_the_proxy(host, get, monkeypatch):
    with serving(FileHost({"file": DATA})) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        get()
    assert ([r.path for r in proxy.requests], host.requests) == ([f"{host.url}/file"], [])


def test_two_downloads_of_one_file_take_turns(host, get):
    with ThreadPoolExecutor(2) as pool:
        for result in [pool.submit(get), pool.submit(get)]:
            result.result()
    assert len(host.requests) == 1


def test_fetch_is_bounded_and_names_a_server_that_is_gone(host):
    with serving(FileHost({"file": DATA})) as other:
        assert fetch(f"{other.url}/file", limit=len(DATA)) == DATA
        with pytest.raises(StokerError, match="sent over"):
            fetch(f"{other.url}/file", limit=1000)
    with pytest.raises(NetworkError, match=r"refused.*Check the network"):
        fetch(f"{other.url}/file", limit=1000)


def test_only_http_is_fetched(tmp_path):
    (tmp_path / "local").write_text("text")
    with pytest.raises(StokerError, match="not an http"):
        fetch((tmp_path / "local").as_uri(), limit=1000)


@pytest.mark.parametrize("then", ["hangs up", "drains"])
def test_an_upload_stops_at_an_early_answer(then):
    class Redirecting(FileHost):
        def answer(self, handler):
            handler.reply(307, headers={"Location": "/elsewhere"})
            while then == "drains" and handler.rfile.read(len(DATA)):
                pass

    def body():
        for _ in range(100):
            next(sent)
            yield DATA
            time.sleep(0.02)

    sent, headers = itertools.count(), {"Content-Length": str(100 * len(DATA))}
    with (
        serving(Redirecting()) as host,
        request(host.url, headers, method="PATCH", body=body(), proxy_loopback=False) as response,
    ):
        assert (response.status, response.headers["Location"]) == (307, "/elsewhere")
    assert next(sent) < 100


def test_a_socks_proxy_matters_only_if_it_is_named_for_http(get, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:0")
    monkeypatch.setenv("http_proxy", "socks5://me:secret@127.0.0.1:0")
    with pytest.raises(StokerError, match=r"^socks5://127\S+ is not an HTTP proxy. Set HTTP_PROXY"):
        get()
    monkeypatch.setenv("http_proxy", "")
    get()
