"""Transfers that a server makes: through its routes, and for `serve -m`."""

import json

import pytest

from stoker.models.names import parse_name
from tests.support.commands import stoker
from tests.support.ggufs import model
from tests.support.registry import digest
from tests.support.server import serving
from tests.support.transfers import large_model, store


def test_a_model_is_pulled_and_pushed_through_the_routes(registry):
    name, twin = registry.publish("me/model", {"model": model()}), f"{registry.host}/me/twin"
    with serving() as server:
        lines = server.call("/api/pull", {"model": name, "insecure": True}).lines
        assert [line["status"] for line in lines[-2:]] == ["writing manifest", "success"]
        assert any(x.get("digest") == digest(model()) and x.get("completed") for x in lines)
        stoker("cp", name, twin, "--host", server.url)
        pushed = stoker("push", "--insecure", twin, "--host", server.url)
    assert pushed.stderr.endswith("pushing manifest\nsuccess\n")
    assert registry.manifest(parse_name(twin).repository) == registry.manifest("me/model")


def test_a_shutdown_ends_a_pull_with_an_error_and_the_next_goes_on(registry):
    weights = large_model()
    name = registry.publish("me/model", {"model": weights})
    registry.fail("GET", digest(weights), "stall")
    with serving() as server, server.open("/api/pull", {"model": name, "insecure": True}) as reply:
        while not json.loads(reply.readline()).get("completed"):
            pass
        server.process.terminate()
        assert "server is stopping" in json.loads(reply.read().splitlines()[-1])["error"]
    registry.exchanges.clear()
    stoker("pull", "--insecure", name)
    assert store().find(name).weights[0].read_bytes() == weights
    assert sum(x.moved for x in registry.seen("GET", digest(weights))) < len(weights)


@pytest.mark.full
def test_serve_pulls_the_model_that_it_is_given(registry, models):
    registry.publish("library/small", {"model": models["embed"].weights[0].read_bytes()})
    env = {"STOKER_REGISTRY": registry.url}
    stoker("serve", "-m", "small", "--offline", env=env, status=1)
    assert registry.exchanges == []
    refusal = stoker("serve", "-m", "smal", env=env, status=1).stderr
    assert all(part in refusal for part in ("'smal:latest' not found", "file does not exist"))
    with serving("-m", "small", env=env) as server:
        assert server.call("/api/embed", {"model": "small", "input": "Hi"}).status == 200
