import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from stoker.download.http import CHUNK_BYTES
from stoker.download.transfer import bytes_kept
from stoker.errors import StokerError
from tests.support.commands import STOKER
from tests.support.hub import sha256
from tests.support.registry import digest
from tests.support.server import wait_until
from tests.support.transfers import Reports, large_model, pull, store

STREAMS = 4


@pytest.fixture
def weights():
    return large_model()


@pytest.fixture
def name(registry, weights):
    return registry.publish("me/model", {"model": weights})


def moved(proxy, weights):
    return sum(exchange.moved for exchange in proxy.seen("GET", digest(weights)))


def kept(home, weights):
    return sum(bytes_kept(folder / sha256(weights)) for folder in home.glob("models/work/*"))


def test_cuts_and_refusals_cost_no_byte_twice(registry, name, weights):
    registry.fail("GET", "/manifests/", 503, "cut", "corrupt")
    registry.fail("GET", digest(weights), 429, "cut", 502, "cut", "mute", *["cut"] * 8, 500)
    assert pull(name).weights[0].read_bytes() == weights
    assert moved(registry, weights) == len(weights)


def test_a_stalled_range_is_asked_for_again(registry, name, weights, monkeypatch):
    monkeypatch.setattr("stoker.download.http.STALL_SECONDS", 1.0)
    registry.fail("GET", digest(weights), None, "stall")
    assert pull(name).weights[0].read_bytes() == weights


def test_ranges_are_in_flight_together(registry, name, weights):
    registry.fail("GET", digest(weights), *["stall"] * STREAMS)

    def release_when_all_wait(progress):
        if len(registry.seen("GET", digest(weights))) == STREAMS:
            registry.resume.set()

    assert pull(name, release_when_all_wait).weights[0].read_bytes() == weights
    assert len(registry.seen("GET", digest(weights))) == STREAMS


def test_a_registry_without_ranges_is_asked_once(registry, name, weights):
    registry.fail("GET", digest(weights), *["no-ranges"] * STREAMS)
    assert pull(name).weights[0].read_bytes() == weights
    assert moved(registry, weights) == len(weights)


def test_progress_holds_when_such_a_registry_starts_again(registry, name, weights):
    def cut_after(count):
        return lambda handler: handler.reply(200, weights[:count], {"Content-Length": len(weights)})

    registry.fail("GET", digest(weights), cut_after(9_000_001), cut_after(10), "no-ranges")
    assert pull(name).weights[0].read_bytes() == weights


def test_an_expired_address_is_signed_again(registry, name, weights):
    registry.redirects = True
    registry.storage.fail("GET", digest(weights), "cut", 403, None, 403)
    assert pull(name).weights[0].read_bytes() == weights
    addresses = [exchange.path for exchange in registry.storage.seen("GET", digest(weights))]
    assert len(addresses) == len(registry.seen("GET", digest(weights))) == STREAMS + 3


def test_endless_redirects_end(registry, name, weights):
    def to_itself(handler):
        handler.reply(307, headers={"Location": handler.path})

    registry.fail("GET", digest(weights), *[to_itself] * 11)
    with pytest.raises(StokerError, match="redirects over 10 times"):
        pull(name)


def test_a_corrupt_blob_is_never_stored(registry, name, weights, home):
    registry.fail("GET", digest(weights), None, "corrupt")
    mismatch = f"^digest mismatch, file must be downloaded again: want {digest(weights)}, got sha"
    with pytest.raises(StokerError, match=mismatch):
        pull(name)
    assert (store().models(), list(home.glob("models/blobs/*")), kept(home, weights)) == ([], [], 0)
    assert pull(name).weights[0].read_bytes() == weights


def test_a_pull_that_gave_up_is_continued(registry, name, weights, monkeypatch):
    monkeypatch.setenv("STOKER_MAX_TRANSFER_STREAMS", "1")
    registry.fail("GET", digest(weights), "cut", *[503] * 3)
    with pytest.raises(StokerError, match=r"^503: .*Try again later"):
        pull(name)
    monkeypatch.setenv("STOKER_MAX_TRANSFER_STREAMS", "3")
    assert pull(name).weights[0].read_bytes() == weights
    assert moved(registry, weights) == len(weights)


def test_resumes_after_a_kill(registry, name, weights, home, monkeypatch):
    registry.fail("GET", digest(weights), *["stall"] * STREAMS)
    arrived = len(weights) // 2 - STREAMS * CHUNK_BYTES
    with subprocess.Popen([*STOKER, "pull", "--insecure", name]) as process:
        try:
            wait_until(lambda: kept(home, weights) >= arrived)
        finally:
            process.kill()
    assert store().models() == []
    registry.exchanges.clear()
    free = SimpleNamespace(free=len(weights) - arrived + 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)

    assert pull(name, reports := Reports()).weights[0].read_bytes() == weights

    assert moved(registry, weights) <= len(weights) - arrived
    assert reports[1].completed >= arrived


def test_stops_during_a_stall_when_told_to(registry, name, weights):
    registry.fail("GET", digest(weights), "stall")

    def leave(progress):
        if registry.stalled.is_set() and progress.completed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pull(name, leave)
    registry.exchanges.clear()
    assert pull(name).weights[0].read_bytes() == weights
    assert moved(registry, weights) < len(weights)


@pytest.mark.parametrize("second", ["me/model", "me/other"])
def test_two_pulls_of_one_blob_both_show_it_and_fetch_it_once(registry, name, weights, second):
    registry.publish("me/other", {"model": weights, "system": b"Another"})
    registry.fail("GET", digest(weights), "stall")
    has_shown = threading.Event()

    def show(progress):
        if progress.digest == digest(weights) and progress.completed:
            has_shown.set()

    with ThreadPoolExecutor(2) as pool:
        pulls = [pool.submit(pull, name)]
        assert registry.stalled.wait(60)
        pulls.append(pool.submit(pull, f"{registry.host}/{second}", show))
        assert has_shown.wait(60)
        registry.resume.set()
        assert all(pulled.result().weights[0].read_bytes() == weights for pulled in pulls)
    assert len(registry.seen("GET", digest(weights))) == STREAMS
