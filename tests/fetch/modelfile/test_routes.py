"""The management routes, through Ollama's Python client and through stoker's own commands."""

import hashlib
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from stoker.models.store import Store
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.commands import stoker
from tests.support.ggufs import gguf, model, projector, write_files
from tests.support.server import serving

TOOLS_TEMPLATE = "{{ .Tools }}{{ range .Messages }}{{ .Content }}{{ end }}"


@pytest.fixture(scope="module")
def served_home(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def server(served_home):
    with serving(env={"STOKER_HOME": served_home}) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def base(client, tmp_path_factory):
    metadata = {
        "general.architecture": "llama",
        "general.name": "Base",
        "llama.context_length": 2048,
        "llama.epsilon": 1e-5,
        "tokenizer.chat_template": "{{ messages }}",
        "tokenizer.ggml.tokens": [f"t{number}" for number in range(5000)],
    }
    files = {"m.gguf": gguf(metadata), "mmproj.gguf": projector()}
    paths = write_files(tmp_path_factory.mktemp("base"), files)
    client.create("base", files={path.name: client.create_blob(path) for path in paths})
    return "base"


def names(client):
    return [entry.model for entry in client.list().models]


def test_create_show_copy_and_delete(server, client, base):
    steps = client.create(
        "Me/Made",
        from_=base,
        template=TOOLS_TEMPLATE,
        system="One\r\ntwo",
        license=["A", "B"],
        parameters={"top_p": 40, "stop": ["\r\n"]},
        messages=[{"role": "user", "content": "Hi"}],
        stream=True,
    )
    statuses = [step.status for step in steps]
    warning = "warning: top_p is 40, outside its range of 0 to 1."
    assert (statuses[-1], warning in statuses, warning[9:] in server.log) == ("success", True, True)
    shown = client.show("me/made")
    assert (shown.template, shown.license) == (TOOLS_TEMPLATE, "A\nB")
    assert shown.parameters.split() == ["stop", '"\\n"', "top_p", "40"]
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert (shown.details.parent_model, shown.details.family) == ("base:latest", "llama")
    assert 'SYSTEM "One\ntwo"\n' in shown.modelfile

    assert client.copy("me/made", "twin").status == "success"
    twin, made = client.list().models[:2]
    assert (twin.model, made.model, twin.digest) == ("twin:latest", "Me/Made:latest", made.digest)
    assert client.delete("twin").status == "success"
    assert "twin:latest" not in names(client)


def test_show_gives_the_header(server, base):
    shown = server.call("/api/show", {"name": base}).json
    assert shown["template"] == "{{ messages }}"
    assert shown["model_info"] == {
        "general.architecture": "llama",
        "general.parameter_count": 64,
        "llama.context_length": 2048,
        "llama.epsilon": 1e-5,
        "tokenizer.ggml.tokens": None,
    }
    assert shown["tensors"] == [{"name": "token_embd.weight", "type": "F32", "shape": [64]}]
    assert shown["projector_info"]["general.architecture"] == "clip"

    asked = {"model": base, "verbose": True, "system": "Other"}
    shown = server.call("/api/show", asked, {"User-Agent": "GitHubCopilotChat/0.26"}).json
    assert shown["model_info"]["tokenizer.ggml.tokens"][-1] == "t4999"
    assert (shown["model_info"]["general.basename"], shown["system"]) == (base, "Other")
    assert "general.basename" not in server.call("/api/show", {"model": base}).json["model_info"]


ZEROS = f"sha256:{'0' * 64}"
REFUSALS = [
    ("show", {}, 400, "model is required"),
    ("show", {"model": "absent"}, 404, "model 'absent' not found"),
    ("copy", {"source": "absent", "destination": "b"}, 404, 'model "absent" not found'),
    ("copy", {"source": "base", "destination": "a b"}, 400, 'destination "a b" is invalid'),
    ("delete", {"model": "absent"}, 404, "model 'absent' not found"),
    ("pull", {"model": "a b"}, 400, "invalid model name"),
    ("push", {}, 400, "model is required"),
    ("blobs/md5:0", b"x", 400, "invalid digest format"),
    (f"blobs/{ZEROS}", b"x", 400, "digest mismatch"),
    ("create", b"", 400, "missing request body"),
    ("create", {"model": "x"}, 400, "neither 'from' or 'files' was specified"),
    ("create", {"model": "x", "from": "base", "template": "{{"}, 400, "template error"),
    ("create", {"model": "x", "from": "base", "parameters": {"seed": "1"}}, 400, 'option "seed"'),
    ("create", {"model": "x", "files": {"../m.gguf": ZEROS}}, 400, "file path must be relative"),
    ("create", {"model": "x", "from": "base", "adapters": {"a/..": ZEROS}}, 400, "file path must"),
    ("create", {"model": "x", "from": "base", "draft_quantize": "q8_0"}, 400, "--draft-quantize"),
    ("create", {"model": "x", "from": "base", "quantize": "q9", "info": {}}, 400, "stoker cannot"),
    ("create", {"model": "x", "files": {"m.gguf": ZEROS}}, 400, "m.gguf (sha256:0"),
]


@pytest.mark.parametrize(("route", "body", "status", "error"), REFUSALS)
def test_refusals(server, base, route, body, status, error):
    reply = server.call(f"/api/{route}", body, method="DELETE" if route == "delete" else "POST")
    assert (reply.status, reply.json["error"][: len(error)]) == (status, error)


def test_a_caller_names_no_file_and_no_flag(server, served_home, base, tmp_path):
    [path] = map(str, write_files(tmp_path, {"m.gguf": model(9)}))
    for fields in (
        {"from": path},
        {"files": {"m.gguf": path}},
        {"from": base, "adapters": {"a.gguf": path}},
        {"from": base, "draft_files": {"d.gguf": path}},
    ):
        assert server.call("/api/create", {"model": "guarded", **fields}).status == 400
    wishes = {"EXTRA_ARGS": "--swa-full", "mmproj": path, "--lora": path}
    body = {"model": "guarded", "from": base, "parameters": wishes, "settings": wishes}
    lines = server.call("/api/create", body).lines
    assert sum(line["status"].startswith("warning: ") for line in lines) == 4
    made = Store(load_settings({"STOKER_HOME": str(served_home)}).paths).find("guarded")
    assert (made.settings, made.instructions.parameters) == ({}, {})


def test_a_blob_may_be_larger_than_any_other_body(server):
    data = bytes(101 * MIB)
    path = f"/api/blobs/sha256:{hashlib.sha256(data).hexdigest()}"
    assert server.call(path, method="HEAD").status == 404
    assert [server.call(path, data).status for _ in range(2)] == [201, 200]
    assert server.call(path, method="HEAD").status == 200


def test_a_listing_survives_a_damaged_model(client, served_home, base, tmp_path):
    [path] = write_files(tmp_path, {"m.gguf": model(7)})
    digest = client.create_blob(path)
    client.create("hurt", files={"m.gguf": digest})
    blob = next(served_home.glob(f"models/blobs/*{digest[7:]}"))
    blob.chmod(0o600)
    blob.write_bytes(bytes(len(model())))
    assert "base:latest" in names(client)
    with pytest.raises(ollama.ResponseError) as raised:
        client.show("hurt")
    assert raised.value.status_code == 500
    assert client.delete("hurt").status == "success"


def test_ps_and_removing_a_loaded_model(server, served_home, client, models):
    files = {"e.gguf": client.create_blob(models["embed"].weights[0])}
    env = {"STOKER_HOME": served_home, "STOKER_HOST": server.url}
    for remove in (client.delete, lambda name: stoker("rm", name, env=env)):
        client.create("loaded", files=files)
        client.copy("loaded", "alias")
        client.embed("LOADED", "Hi", keep_alive="1h")
        client.copy("loaded", "spare")
        client.delete("alias")
        (running,) = client.ps().models
        assert (running.name, running.details.family) == ("loaded:latest", "bert")
        assert (running.digest, running.size_vram) == (client.list().models[0].digest, 0)
        assert timedelta(minutes=50) < running.expires_at - datetime.now(UTC) <= timedelta(hours=1)
        remove("loaded")
        assert client.ps().models == []


def test_the_commands_act_on_a_server_that_is_named(server, client, home, tmp_path):
    def remotely(*args, **options):
        return stoker(*args, "--host", server.url, cwd=tmp_path, **options)

    write_files(tmp_path, {"m.gguf": model(3), "Modelfile": b"FROM m.gguf\nSYSTEM Far"})
    assert "copying file sha256:" in remotely("create", "far").stderr
    remotely("cp", "far", "farther")
    assert remotely("show", "farther", "--system").stdout == "Far"
    rows = remotely("list", "far").stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["NAME", "farther:latest", "far:latest"]
    assert remotely("rm", "far", "far", status=1).stdout == "deleted 'far'\n"
    refused = remotely("create", "x", "-f", "-", input="FROM far\nPRESET CTX=512", status=2)
    assert "cannot be sent to a server" in refused.stderr
    assert "farther:latest" in names(client)
    assert not list(home.glob("models/blobs/*"))


def test_a_server_for_one_model_describes_it_and_changes_nothing(models):
    with serving("-m", models["embed"].weights[0], "-a", "only") as server:
        for route in ("tags", "ps"):
            (entry,) = server.call(f"/api/{route}").json["models"]
            assert (entry["name"], entry["details"]["family"]) == ("only", "bert")
        assert server.call("/api/show", {"model": "any"}).json["capabilities"] == ["embedding"]
        refusal = server.call("/api/copy", {"source": "only", "destination": "other"})
        assert (refusal.status, "without -m" in refusal.json["error"]) == (403, True)


def test_a_store_that_cannot_be_written_gives_an_error_without_its_path(home):
    write_files(home, {"models/locks": b"a file in the way"})
    with serving() as server:
        for route, body, method in (
            ("copy", {"source": "a", "destination": "b"}, "POST"),
            ("delete", {"model": "a"}, "DELETE"),
            (f"blobs/{ZEROS}", b"x", "POST"),
            ("create", {"model": "a", "files": {"m.gguf": ZEROS}}, "POST"),
        ):
            reply = server.call(f"/api/{route}", body, method=method)
            assert (reply.status, "cannot use its files" in reply.text) == (500, True)
            assert str(home) not in reply.text
        assert str(home / "models/locks") in server.log
