"""Which models a command acts on when a variable names a port of this machine."""

import socket

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.cli.arguments import locate
from stoker.client.endpoint import present_at
from stoker.settings import load_settings
from tests.support.ggufs import model, write_files
from tests.support.server import serving
from tests.support.transfers import store, stored


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result.output


def names():
    return sorted(found.name for found in store().models())


@pytest.fixture
def port(monkeypatch):
    """It is held, so that nothing else can listen there."""
    monkeypatch.delenv("STOKER_HOST")
    stored("m", model())
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_another_stores_server_is_asked_and_this_stores_is_not(home, tmp_path, monkeypatch):
    far = tmp_path / "far"
    stored("m", model())
    monkeypatch.setenv("STOKER_HOME", str(far))
    stored("m", model(1))
    with serving() as server:
        monkeypatch.delenv("STOKER_HOST")
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        assert '"origin": "store"' in run("list", "--json")

        monkeypatch.setenv("STOKER_HOME", str(home))
        run("cp", "m", "copy")
        run("rm", "m")
        assert "copy:latest" in run("list")
        assert names() == ["m:latest"]
        assert [m["name"] for m in server.call("/api/tags").json["models"]] == ["copy:latest"]
    assert not list(far.rglob("*.pid"))


@pytest.mark.parametrize(
    "words", ["rm m", "rm absent M", "cp other m", "create m", "pull m", "push m"]
)
def test_a_tunnel_that_is_down_costs_no_local_model(port, monkeypatch, words):
    stored("other", model(1))
    before = store().models()
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{port}")
    assert f"No server answers at http://127.0.0.1:{port}" in run(*words.split(), status=1)
    assert store().models() == before


def test_what_loses_nothing_needs_no_server(port, monkeypatch, tmp_path):
    monkeypatch.setenv("STOKER_HOST", f"127.0.0.1:{port}")
    [modelfile] = write_files(tmp_path, {"Modelfile": b"FROM m"})
    assert "this machine's models are used" in run("list")
    run("cp", "m", "copy")
    run("create", "made", "-f", modelfile)
    assert names() == ["copy:latest", "m:latest", "made:latest"]


def test_an_address_to_listen_on_needs_no_server(port, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", f"0.0.0.0:{port}")
    assert run("rm", "m") == "deleted 'm'\n"
    assert names() == []


def test_the_default_address_means_a_server_only_if_it_is_given(monkeypatch):
    monkeypatch.setattr("stoker.client.endpoint.is_listening", lambda _: True)
    monkeypatch.delenv("STOKER_HOST")
    assert locate(None, None)[1] is None
    monkeypatch.setenv("OLLAMA_HOST", "127.0.0.1:11434")
    assert locate(None, None)[1] is not None


def test_a_pid_file_counts_only_while_its_process_holds_the_port(port, monkeypatch):
    monkeypatch.setattr("stoker.client.endpoint.is_listening", lambda _: True)
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{port}")
    with present_at(load_settings().paths, port):
        assert locate(None, None)[1] is not None
