import json
import shutil
from types import SimpleNamespace

import pytest

from stoker.errors import InputError, NotFoundError, StokerError
from stoker.gguf.model import find_shards
from stoker.models.verification import verify
from tests.support.commands import stoker
from tests.support.ggufs import model, projector, shards, write_files
from tests.support.hub import contents, sha256
from tests.support.registry import CONFIG, digest, manifest_of
from tests.support.transfers import Reports, large_model, pull, store

LAYERS = {
    "model": model(1),
    "projector": projector(),
    "system": b"Be brief.",
    "params": b'{"top_k": 3}',
    "license": [b"", b"Free", b"Free"],
}


def answer_with(document):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return lambda handler: handler.reply(200, body)


def test_pulls_every_layer_with_ollamas_statuses_and_id(registry, home):
    name = registry.publish("me/model:v1", LAYERS)

    pulled = pull(name, reports := Reports())

    blobs = [model(1), projector(), b"Be brief.", b'{"top_k": 3}', b"", b"Free", CONFIG]
    assert reports.statuses == [
        "pulling manifest",
        *(f"pulling {sha256(data)[:12]}" for data in blobs),
        *("verifying sha256 digest", "writing manifest"),
    ]
    ends = {p.digest: (p.completed, p.total) for p in reports if p.digest}
    assert ends == {digest(data): (len(data), len(data)) for data in blobs}
    assert pulled.manifest_digest == sha256(registry.manifest("me/model", "v1"))
    assert (pulled.weights[0].read_bytes(), pulled.projector.read_bytes()) == tuple(blobs[:2])
    assert (pulled.instructions.system, pulled.instructions.parameters["top_k"]) == ("Be brief.", 3)
    assert (store().find(name), list((home / "models/work").iterdir())) == (pulled, [])


def test_the_command_pulls_a_bare_name_from_the_mirror(registry):
    registry.publish("library/model", LAYERS)
    env = {"STOKER_REGISTRY": f"{registry.url}/"}
    result = stoker("pull", "model", env=env)
    assert "Pulled model:latest" in result.stdout
    assert result.stderr.endswith("writing manifest\nsuccess\n")
    refusal = stoker("pull", "absent", env=env, status=1).stderr
    assert "pull model manifest: file does not exist. " in refusal
    assert "has no library/absent:latest. Check the name" in refusal


def test_an_update_fetches_only_what_changed(registry):
    name = registry.publish("me/model", LAYERS)
    pull(name)
    registry.exchanges.clear()
    pull(name, reports := Reports())
    assert "removing unused layers" not in reports.statuses
    registry.publish("me/model", LAYERS | {"system": b"Be long."})

    assert pull(name, reports).instructions.system == "Be long."

    assert [x.path[-71:] for x in registry.seen("GET", "/blobs/")] == [digest(b"Be long.")]
    assert reports[-1].task == "removing unused layers"


def test_what_ollama_has_is_neither_downloaded_nor_touched(registry, tmp_path, monkeypatch):
    name = registry.publish("me/model", {"model": model(1)})
    files = {f"blobs/sha256-{sha256(data)}": data for data in (model(1), CONFIG)}
    files[f"manifests/{registry.host}/me/model/latest"] = registry.manifest("me/model")
    write_files(tmp_path / "ollama", files)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    before = contents(tmp_path / "ollama")

    assert pull(name).origin == "store"
    other = pull(registry.publish("me/other", {"model": model(1), "system": b"New"}))

    assert other.weights[0].read_bytes() == model(1)
    assert [x.path[-71:] for x in registry.seen("GET", "/blobs/")] == [digest(b"New")]
    assert contents(tmp_path / "ollama") == before
    shutil.rmtree(tmp_path / "ollama")
    assert store().find(name).weights[0].read_bytes() == model(1)


@pytest.mark.parametrize("content", [model(1), b"Be brief."], ids=["weights", "text"])
def test_a_pull_repairs_what_verify_found(registry, content):
    name = registry.publish("me/model", {"model": model(1), "system": b"Be brief."})
    pull(name)
    blob = store().own.blobs.path(sha256(content))
    blob.write_bytes(content[:-1] + b"!")
    [verdict] = verify(store(), name, Reports())
    assert f"`stoker pull {name}` repairs it" in verdict.detail
    pull(name)
    assert blob.read_bytes() == content
    assert [verdict.state for verdict in verify(store(), None, Reports())] == ["ok"]


def test_pulls_shards(registry):
    parts = list(shards("m").values())
    pulled = pull(registry.publish("me/model", {"model": parts}))
    assert [path.read_bytes() for path in find_shards(pulled.weights[0])] == parts


@pytest.mark.parametrize("streams", [1, 2, 4])
@pytest.mark.parametrize("redirects", [False, True])
def test_a_blob_is_fetched_once_in_as_many_ranges_as_streams(
    registry, monkeypatch, streams, redirects
):
    monkeypatch.setenv("OLLAMA_MAX_TRANSFER_STREAMS", str(streams))
    registry.redirects = redirects
    pulled = pull(registry.publish("me/model", {"model": large_model()}))
    assert pulled.weights[0].read_bytes() == large_model()
    served = (registry.storage if redirects else registry).seen("GET", digest(large_model()))
    assert (len(served), sum(x.moved for x in served)) == (streams, len(large_model()))


def test_ollamas_manifest_list_gives_the_build_for_llama_cpp(registry):
    builds = {"mlx": {"tensor": b"x"}, "ggml": {"model": model(1)}, "llamacpp": {"model": model(2)}}
    entries = []
    for runner, layers in builds.items():
        registry.publish(f"me/model:{runner}", layers)
        registry.put_blob("me/model", child := registry.manifest("me/model", runner))
        entries.append({"digest": digest(child), "runner": runner})
    registry.fail("GET", "/latest", *(answer_with({"manifests": entries[:n]}) for n in (3, 1)))
    assert pull(f"{registry.host}/me/model").weights[0].read_bytes() == model(2)
    with pytest.raises(StokerError, match=r"'mlx', and none for llama\.cpp"):
        pull(f"{registry.host}/me/model")


def test_an_oci_index_gives_its_first_manifest(registry):
    registry.publish("me/model:child", LAYERS)
    child = registry.manifest("me/model", "child")
    entry = {"mediaType": json.loads(child)["mediaType"], "digest": digest(child)}
    index = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json"}
    registry.put_manifest("me/model", "all", index | {"manifests": [entry | {"size": len(child)}]})
    assert pull(f"{registry.host}/me/model:all").weights[0].read_bytes() == model(1)


def with_layer(**changes):
    manifest = manifest_of({"model": model()})
    return manifest | {"layers": [*manifest["layers"], manifest["layers"][0] | changes]}


SYSTEM = "application/vnd.ollama.image.system"
BAD_MANIFESTS = {
    "is not a digest": with_layer(digest="sha256:../../../escaped"),
    "md5:0' is not a digest": with_layer(digest="md5:0"),
    "negative size": with_layer(size=-1),
    "two sizes": with_layer(size=1),
    "Expected `int`": with_layer(size=1e30),
    "Free some space": with_layer(digest=digest(b""), size=2**62),
    "system layer is over the limit": with_layer(mediaType=SYSTEM, digest=digest(b""), size=2**30),
    "over 1,000 layers": manifest_of({"model": [model()] * 1001}),
    "only for MLX": manifest_of({"tensor": b"x"}),
    "has no weights": {},
    "manifest is damaged": b"<html>Sign in",
    "sent over 4.0 MiB": b" " * (4 * 2**20 + 1),
    "which the registry does not have": {"manifests": [{"digest": digest(b"")}]},
}


def test_a_bad_manifest_is_refused_before_any_download(registry):
    for named, manifest in BAD_MANIFESTS.items():
        registry.fail("GET", "/manifests/latest", answer_with(manifest))
        with pytest.raises(StokerError, match=named):
            pull(f"{registry.host}/me/model")
    assert (registry.seen("GET", digest(model())), store().models()) == ([], [])


@pytest.mark.parametrize("error", [-1, 1])
def test_a_blob_of_another_size_is_refused(registry, error):
    name = registry.publish("me/model", {"model": model()})
    manifest = manifest_of({"model": model()})
    manifest["layers"][0]["size"] += error
    registry.fail("GET", "/manifests/", answer_with(manifest))
    with pytest.raises(StokerError, match="bytes that were announced"):
        pull(name)
    assert pull(name).weights[0].read_bytes() == model()


def test_space_for_all_blobs_is_checked_first(registry, monkeypatch):
    name = registry.publish("me/model", {"model": model(), "projector": projector()})
    free = len(model() + projector() + CONFIG) - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(StokerError, match=r"needs .* Free some space"):
        pull(name)
    assert registry.seen("GET", "/blobs/") == []


def test_plain_http_takes_insecure(registry):
    name = registry.publish("me/model", LAYERS)
    with pytest.raises(InputError, match=r"^insecure protocol http"):
        pull(f"http://{name}", insecure=False)
    assert registry.exchanges == []
    direct = name.replace(registry.host, registry.upstream)
    with pytest.raises(StokerError, match="without TLS, add --insecure"):
        pull(direct, insecure=False)
    assert pull(f"http://{name}").name == pull(f"https://{name}").name == name


def test_names_the_cause_when_there_is_nothing_to_pull(registry, monkeypatch):
    with pytest.raises(NotFoundError) as caught:
        pull(f"{registry.host}/me/absent")
    assert str(caught.value) == "pull model manifest: file does not exist"
    with pytest.raises(StokerError, match=r"^pull model manifest: Cannot reach .*refused"):
        pull("model")
    said = json.dumps({"errors": [{"code": "OLD", "message": "Too\x1b[2J old."}]}).encode()
    registry.fail("GET", "/manifests/", lambda handler: handler.reply(412, said))
    with pytest.raises(StokerError, match=r"^pull model manifest: 412: .*: Too \[2J old\. "):
        pull(f"{registry.host}/me/model")
    with pytest.raises(InputError, match="by its tag"):
        pull("model", revision="main")
    with pytest.raises(InputError, match="not a host's name"):
        pull("localhost:port/me/model")
    monkeypatch.setenv("STOKER_REGISTRY", "ftp://127.0.0.1:0")
    with pytest.raises(InputError, match="STOKER_REGISTRY is not"):
        pull("model", insecure=False)


def test_a_proxy_is_used_except_for_loopback(registry, monkeypatch):
    name = registry.publish("me/model", LAYERS)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", registry.url)
    assert pull("registry.invalid/me/model").weights[0].read_bytes() == model(1)
    assert registry.exchanges[0].path == "http://registry.invalid/v2/me/model/manifests/latest"
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:0")
    assert pull(name).name == name
