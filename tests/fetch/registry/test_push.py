import hashlib
import tracemalloc
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

import pytest

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.fetch.pull import push_model
from stoker.gguf.model import find_shards
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.commands import stoker
from tests.support.ggufs import model, shards, write_files
from tests.support.hub import serving, sha256
from tests.support.registry import Proxy, digest
from tests.support.transfers import Reports, large_model, pull, push, store, stored

PART = 8 * MIB


def pulled_elsewhere(name, monkeypatch, tmp_path):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "elsewhere"))
    return pull(name)


def test_pushes_with_ollamas_statuses_and_only_once(registry):
    pushed = stored(f"{registry.host}/me/model:v1", model())

    push(pushed.name, reports := Reports())

    blobs = store().export(pushed.name).blobs
    assert reports.statuses == [
        "retrieving manifest",
        *(f"pushing {blob.digest[7:19]}" for blob in blobs),
        "pushing manifest",
    ]
    assert {p.digest: p.completed for p in reports if p.digest} == {b.digest: b.size for b in blobs}
    assert sha256(registry.manifest("me/model", "v1")) == pushed.manifest_digest
    registry.exchanges.clear()
    push(pushed.name.upper())
    assert [x.method for x in registry.exchanges] == ["HEAD", "HEAD", "PUT"]


def test_shards_make_the_round_trip(registry, tmp_path, monkeypatch):
    name = f"{registry.host}/me/model"
    stoker("import", write_files(tmp_path, shards("m"))[0], name)
    assert "pushing manifest" in stoker("push", "--insecure", name).stderr
    pushed = store().find(name)

    pulled = pulled_elsewhere(name, monkeypatch, tmp_path)

    assert pulled.id == pushed.id
    assert [p.read_bytes() for p in find_shards(pulled.weights[0])] == list(shards("m").values())


def test_an_empty_layer_is_pushed(registry):
    pulled = pull(registry.publish("me/model", {"model": model(), "license": b""}))
    store().copy(pulled.name, f"{registry.host}/me/copy")
    registry.fail("POST", "mount=", *[403] * 3)
    push(f"{registry.host}/me/copy")
    assert registry.manifest("me/copy") == registry.manifest("me/model")
    assert len(registry.seen("PATCH", "")) == 2


def test_blobs_are_mounted_from_the_repository_they_came_from(guarded):
    pulled = pull(guarded.publish("library/base", {"model": model()}))
    store().copy(pulled.name, f"{guarded.host}/me/copy")
    store().remove(pulled.name)
    push(f"{guarded.host}/me/copy")
    assert guarded.manifest("me/copy") == guarded.manifest("library/base")
    assert guarded.seen("PATCH", "") == []


def test_a_mount_that_the_registry_cannot_make_becomes_an_upload(registry):
    stored(f"{registry.host}/me/never-pushed", model())
    push(stored(f"{registry.host}/me/model", model()).name)
    assert len(registry.seen("POST", "from=me%2Fnever-pushed")) == len(registry.seen("PATCH", ""))
    assert digest(model()).encode() in registry.manifest("me/model")


@pytest.mark.parametrize("fault", ["cut", pytest.param("stall", marks=pytest.mark.full), 503, 429])
def test_a_fault_costs_only_its_part(registry, monkeypatch, tmp_path, fault):
    monkeypatch.setattr("stoker.download.http.STALL_SECONDS", 3.0)
    name = stored(f"{registry.host}/me/model", large_model()).name
    registry.fail("PATCH", "", None, fault)
    push(name)
    starts = [int(x.headers["Content-Range"].split("-")[0]) for x in registry.seen("PATCH", "")]
    assert starts == [0, PART, PART, 2 * PART, 0]
    assert pulled_elsewhere(name, monkeypatch, tmp_path).weights[0].read_bytes() == large_model()


@pytest.mark.parametrize(
    ("method", "fault"), [("PATCH", "mute"), ("PATCH", 404), ("PUT", "mute"), ("POST", 500)]
)
def test_a_lost_answer_or_session_is_made_good(registry, monkeypatch, tmp_path, method, fault):
    name = stored(f"{registry.host}/me/model", model()).name
    registry.fail(method, "/uploads/", fault)
    push(name)
    assert pulled_elsewhere(name, monkeypatch, tmp_path).weights[0].read_bytes() == model()


def test_goes_on_from_the_byte_that_the_registry_reports(registry, monkeypatch, tmp_path):
    """Docker's registry drops a session after half a part. Others keep it, as this proxy does."""
    name = stored(f"{registry.host}/me/model", model()).name

    def keep_the_start(handler):
        start = handler.rfile.read(len(model()))[:100]
        _, headers, _ = registry.call("PATCH", handler.path, start, {"Host": registry.host})
        status = {"Range": headers["Range"], "Location": headers["Location"]}
        registry.fail("GET", "/uploads/", lambda handler: handler.reply(204, b"", status))

    registry.fail("PATCH", "", keep_the_start)
    push(name)
    assert registry.seen("PATCH", "")[1].headers["Content-Range"] == f"100-{len(model()) - 1}"
    assert pulled_elsewhere(name, monkeypatch, tmp_path).weights[0].read_bytes() == model()


@pytest.mark.parametrize(
    ("faults", "named"),
    [(["corrupt"], "^400: .*digest did not match"), ([503] * 4, "^503: .*Try again later")],
)
def test_no_manifest_follows_a_blob_that_failed(registry, faults, named):
    name = stored(f"{registry.host}/me/model", model()).name
    registry.fail("PATCH", "", *faults)
    with pytest.raises(StokerError, match=named):
        push(name)
    assert registry.seen("PUT", "/manifests/") == []


def test_a_redirected_manifest_is_not_taken_for_stored(registry):
    name = stored(f"{registry.host}/me/model", model()).name
    moved = {"Location": "https://127.0.0.1:0/v2/"}
    registry.fail("PUT", "/manifests/", lambda handler: handler.reply(308, headers=moved))
    with pytest.raises(StokerError, match=r"redirects to https://127\.0\.0\.1:0"):
        push(name)


def test_stops_during_a_stall_when_told_to(registry):
    name = stored(f"{registry.host}/me/model", model()).name
    registry.fail("PATCH", "", "stall")

    def leave(progress):
        if registry.stalled.is_set():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        push(name, leave)
    assert registry.seen("PUT", "") == []


def test_memory_does_not_grow_with_the_blob(registry):
    name = stored(f"{registry.upstream}/me/model", large_model()).name
    push(stored(f"{registry.upstream}/me/warm-up", model()).name)
    tracemalloc.start()
    try:
        push(name)
        assert tracemalloc.get_traced_memory()[1] < PART / 2
    finally:
        tracemalloc.stop()


def test_says_what_cannot_be_pushed():
    with pytest.raises(NotFoundError, match="'absent:latest' not found"):
        push("absent", reports := Reports())
    assert reports.statuses == ["retrieving manifest", "couldn't retrieve manifest"]
    with pytest.raises(InputError, match="Hugging Face takes no pushes"):
        push(stored("hf.co/Org/Repo", model()).name)
    with pytest.raises(InputError, match=r"^insecure protocol http"):
        push_model("http://127.0.0.1:0/me/model", load_settings(), ignore_progress)
    with pytest.raises(StokerError, match=r"Cannot reach .*refused"):
        push(stored("me/model", model()).name)


@dataclass
class ObjectStore(Proxy):
    """With `redirect` and `complete`, plays the part of Ollama's registry that Docker's lacks."""

    parts: dict = field(default_factory=dict)
    etags: list = field(default_factory=list)

    def serve(self, handler, exchange, fault):
        length = int(handler.headers["Content-Length"])
        self.parts[int(exchange.path.split("/")[1])] = handler.rfile.read(length)
        handler.reply(200)

    def redirect(self, handler):
        start = handler.headers["Content-Range"].split("-")[0]
        assert handler.headers["X-Redirect-Uploads"] == "1"
        headers = {"Location": f"{self.url}/{start}/", "Docker-Upload-Location": handler.path}
        handler.reply(307, headers=headers)

    def complete(self, registry, handler):
        self.etags += parse_qs(urlsplit(handler.path).query)["etag"]
        registry.put_blob("me/model", b"".join(data for _, data in sorted(self.parts.items())))
        handler.reply(201)


@pytest.mark.parametrize(("fault", "offers"), [(503, 3), (403, 6)])
def test_parts_go_straight_to_the_object_store_when_redirected(guarded, fault, offers):
    name = stored(f"{guarded.host}/me/model", large_model()).name
    with serving(ObjectStore()) as objects:
        guarded.fail("PATCH", "", *[objects.redirect] * offers)
        guarded.fail("PUT", "/uploads/", lambda handler: objects.complete(guarded, handler))
        objects.fail("PUT", f"/{2 * PART}/", fault)
        push(name)
    parts = (large_model()[start : start + PART] for start in range(0, 3 * PART, PART))
    joined = b"".join(hashlib.md5(part).digest() for part in parts)
    assert objects.etags == [f"{hashlib.md5(joined).hexdigest()}-3"]
    assert not any("Authorization" in exchange.headers for exchange in objects.exchanges)
    assert digest(large_model()).encode() in guarded.manifest("me/model")
