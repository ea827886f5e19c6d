"""The real Ollama on the other side of a registry, and as the client of a stoker that transfers."""

import pytest

from tests.support.commands import stoker
from tests.support.ggufs import model, shards, write_files
from tests.support.hub import FileHost, Hub, sha256
from tests.support.hub import serving as serving_files
from tests.support.ollama import real_ollama
from tests.support.server import serving
from tests.support.transfers import large_model, pull, push, store

pytestmark = pytest.mark.full

MODELFILE = b'FROM ./m.gguf\nSYSTEM Be brief.\nTEMPLATE "{{ .Prompt }}"\nPARAMETER top_k 3\n'


def digests(server):
    return {entry["name"]: entry["digest"] for entry in server.call("/api/tags").json["models"]}


def transfer(server, verb, name):
    lines = server.call(f"/api/{verb}", {"model": name, "insecure": True}).lines
    return list(dict.fromkeys(line.get("status") or line["error"] for line in lines))


def test_each_pulls_what_the_other_pushed(guarded, ollama, tmp_path):
    guarded.redirects = True
    write_files(tmp_path, {"m.gguf": large_model(), "Modelfile": MODELFILE})
    ours, theirs = (f"{guarded.host}/me/{owner}:v1" for owner in ("stoker", "ollama"))
    with real_ollama(tmp_path / "ollama") as server:
        stoker("create", ours, cwd=tmp_path)
        push(ours)
        ollama(server, "pull", "--insecure", ours)
        assert server.call("/api/show", {"model": ours}).json["system"] == "Be brief."
        ollama(server, "create", theirs, cwd=tmp_path)
        ollama(server, "push", "--insecure", theirs)
        # Ollama's push drops its manifest's last newline, so even there the ID changes on a pull.
        ollama(server, "pull", "--insecure", theirs)
        known = digests(server)
    assert known[ours] == store().find(ours).manifest_digest
    store().remove(ours)
    pulled = pull(theirs)
    assert (pulled.manifest_digest, pulled.instructions.system) == (known[theirs], "Be brief.")


def test_both_servers_stream_the_same_statuses(guarded, tmp_path):
    guarded.redirects = True
    name = guarded.publish("me/model", {"model": model(), "system": b"Be brief."})
    steps = [("pull", name), ("pull", name), ("push", name), ("pull", f"{name}-absent")]
    with real_ollama(tmp_path / "ollama") as theirs, serving() as ours:
        for step in steps:
            assert transfer(ours, *step) == transfer(theirs, *step)
        guarded.publish("me/model", {"model": model(), "system": b"Be long."})
        assert transfer(ours, "pull", name) == transfer(theirs, "pull", name)


def test_ollamas_command_pulls_and_pushes_through_stoker(guarded, ollama):
    guarded.publish("library/model", {"model": large_model()})
    with serving_files(FileHost()) as cdn, serving_files(Hub(cdn)) as hub:
        hub.push("Org/Repo", shards("m-Q8_0"))
        with serving(env={"STOKER_REGISTRY": guarded.url, "HF_ENDPOINT": hub.url}) as server:
            shown = ollama(server, "pull", "model").stderr
            shown += ollama(server, "pull", "hf.co/Org/Repo:Q8_0").stderr
            for data in (large_model(), *shards("m").values()):
                assert f"pulling {sha256(data)[:12]}: 100%" in shown
            ollama(server, "push", f"{guarded.host}/me/absent", status=1)
            ollama(server, "cp", "hf.co/Org/Repo:Q8_0", name := f"{guarded.host}/me/shards:latest")
            assert "find your model" in ollama(server, "push", "--insecure", name).stdout
            assert sha256(guarded.manifest("me/shards")) == digests(server)[name]
            guarded.tokens.users = []
            assert "not authorized" in ollama(server, "push", "--insecure", name, status=1).stderr
