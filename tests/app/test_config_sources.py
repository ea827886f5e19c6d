"""What a preset, a request or a stored model asks for reaches the running server, or is named."""

import json
import shutil

import pytest

from stoker.models.store import Store
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.requests import user
from tests.support.server import serving


@pytest.fixture(scope="module")
def preset(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("preset") / "small.env"
    path.write_text(f"MODEL={models['chat'].weights[0]}\nCTX=256\nTHREADS=1\nTRUNCATE=on\n")
    return path


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"STOKER_HOME": tmp_path_factory.mktemp("home")}


@pytest.fixture(scope="module")
def server(preset, env):
    with serving("--preset", preset, env=env) as running:
        yield running


def test_truncate_in_a_preset_file_shortens_a_long_message(server):
    chat = {"messages": user("Count the sheep. " * 200), "max_tokens": 1}
    reply = server.call("/v1/chat/completions", chat)
    assert reply.status == 200, reply.text
    assert int(reply.headers["X-Stoker-Truncated"]) > 0
    assert server.call("/v1/chat/completions", chat | {"truncate": False}).status == 400


def test_a_server_of_one_model_names_the_launch_options_that_it_ignores(server):
    (engine,) = server.engines()
    options = {"num_gpu": 3, "num_thread": 2, "num_predict": 1}
    chat = {"model": "any", "messages": user("Hi"), "options": options, "shift": True}
    reply = server.call("/api/chat", chat)
    assert reply.status == 200, reply.text
    assert set(reply.headers["X-Stoker-Ignored"].split(", ")) == {"num_gpu", "num_thread", "shift"}
    assert server.engines() == [engine]


def test_plan_prints_the_command_line_that_runs(server, preset, env):
    (engine,) = server.engines()
    planned = json.loads(stoker("plan", "--preset", preset, "--json", env=env).stdout)["args"]
    assert engine.cmdline()[:-1] == [*planned, "--host"]  # The last word is its socket.


def test_a_model_whose_flags_no_longer_parse_is_still_listed(models_home, home):
    shutil.copytree(models_home / "models", home / "models")
    store = Store(load_settings().paths)
    store.change_settings("chat", {"EXTRA_ARGS": "--ctx-size many 'unclosed"}, reset=False)
    with serving() as server:
        assert "chat:latest" in [row["name"] for row in server.call("/api/tags").json["models"]]
        assert "chat:latest" in [row["id"] for row in server.call("/v1/models").json["data"]]
        assert server.call("/v1/models/chat").status == 200
        assert server.call("/api/show", {"model": "chat"}).status == 200
        refused = server.call("/v1/chat/completions", {"model": "chat", "messages": user("Hi")})
        assert "EXTRA_ARGS" in refused.error
    assert "chat" in stoker("list").stdout
    assert "EXTRA_ARGS" in stoker("config", "chat").stdout
