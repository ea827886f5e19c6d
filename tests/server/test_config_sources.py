"""What a preset, a request or a stored model asks for reaches the running server, or is named."""

import asyncio
import itertools
import json
import shutil
from dataclasses import replace

import aiohttp
import psutil
import pytest

from stoker.engine.registry import Engines
from stoker.models.store import Store
from stoker.server.serve import private_server
from stoker.settings import load_settings
from tests.support.access import bearer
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
    # The limit keeps the size of the prompt cache from following the machine's free memory.
    return {"STOKER_HOME": tmp_path_factory.mktemp("home"), "STOKER_MAX_MEMORY": "2GiB"}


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


def test_a_private_server_loads_with_its_first_options_and_reloads_for_others(models, home):
    async def engine_after(client, **options):
        chat = {"model": "any", "messages": user("Hi"), "options": {"num_predict": 1, **options}}
        async with client.post("/api/chat", json=chat) as reply:
            await reply.read()
            assert (reply.status, reply.headers.get("X-Stoker-Ignored")) == (200, None)
        return engine()

    def engine():
        (found,) = (p for p in psutil.Process().children() if str(weights) in p.cmdline())
        words = found.cmdline()
        return found.pid, next(b for a, b in itertools.pairwise(words) if a in ("-t", "--threads"))

    async def scenario():
        settings, first = load_settings(), {"num_ctx": 256, "num_thread": 1}
        async with (
            private_server(settings, Engines(settings).current(), model, first) as endpoint,
            aiohttp.ClientSession(endpoint.url, headers=bearer(endpoint.api_key)) as client,
        ):
            loaded = engine()
            assert await engine_after(client, **first) == loaded
            assert (loaded[1], (await engine_after(client, num_thread=2))[1]) == ("1", "2")

    weights = home / "own.gguf"
    home.mkdir(exist_ok=True)
    weights.symlink_to(models["chat"].weights[0])
    model = replace(models["chat"], weights=(weights,))
    asyncio.run(scenario())
