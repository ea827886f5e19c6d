"""A gateway and real nodes in one process. Without Ray, the nodes can differ."""

import asyncio
import contextlib
import copy
import json
import logging
from dataclasses import replace

import aiohttp
import pytest

from benchmarks.dialects import DIALECTS, WHOLE
from benchmarks.tiny_model import write_tiny_model
from stoker import __version__
from stoker.cluster.fleet import Fleet
from stoker.cluster.gateway import as_gateway, as_node
from stoker.cluster.node import Node
from stoker.cluster.wire import ClusterOptions, Deployment, Roster
from stoker.engine.registry import Engines
from stoker.errors import UnavailableError
from stoker.scheduler.runtime import Runtime
from stoker.server.config import read_command_line
from stoker.server.serve import running
from stoker.settings import load_settings
from stoker.units import MIB
from tests.support.clusters import NODE
from tests.support.commands import stoker
from tests.support.server import wait_until

CHAT = DIALECTS["ollama chat"]


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


@contextlib.asynccontextmanager
async def cluster_of(memory_by_node):
    """The gateway's URL, and the tasks that are the nodes."""
    settings = load_settings()
    config = read_command_line(("-t", "1"), {}, settings, Engines(settings).current())
    fleet, nodes, lives = Fleet("private"), [], {}

    async def rosters():
        yield Roster(len(nodes), tuple(node.contact for node in nodes))

    async with contextlib.AsyncExitStack() as stack:
        for name, memory in memory_by_node.items():
            own = as_node(replace(config, settings=replace(settings, max_memory=memory)), "private")
            nodes.append(
                Node(Deployment("test", ClusterOptions(), own, __version__), name, "127.0.0.1")
            )
            lives[name] = asyncio.create_task(nodes[-1].run())
            stack.push_async_callback(cancel, lives[name])
        stack.push_async_callback(fleet.close, 0)
        await asyncio.to_thread(wait_until, lambda: all(node.contact.url for node in nodes))
        await fleet.follow(rosters())
        members = list(fleet._nodes.values())
        await asyncio.to_thread(wait_until, lambda: all(member.is_ready for member in members))
        server = await stack.enter_async_context(running(as_gateway(config, fleet), None, ()))
        yield server.address.url, lives


def test_a_node_that_is_too_small_or_gone_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.cluster.node.log", logging.getLogger("a node's own"))
    stoker("import", write_tiny_model(tmp_path / "tiny.gguf"), "tiny")
    headers = {"X-Api-Key": stoker("key", "create", "ann").stdout.strip()}
    body = CHAT.body("tiny", "Hello", 3, stream=True)

    async def scenario():
        async with (
            cluster_of({"small": MIB, "first": None, "second": None}) as (url, lives),
            aiohttp.ClientSession(url, headers=headers) as client,
        ):
            assert (await (await client.get("/stoker/key")).json())["name"] == "ann"
            for name in ("first", "second"):
                reply = await client.post(CHAT.path, json=body)
                assert (CHAT.ending(await reply.text()), reply.headers[NODE]) == (WHOLE, name)
                await cancel(lives[name])
            reply = await client.post(CHAT.path, json=body)
            assert "STOKER_MAX_MEMORY" in CHAT.ending(await reply.text())

    asyncio.run(scenario())


def test_a_stored_response_outlives_the_node_that_wrote_it(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.cluster.node.log", logging.getLogger("a node's own"))
    stoker("import", write_tiny_model(tmp_path / "tiny.gguf"), "tiny")

    async def scenario():
        async with (
            cluster_of({"first": None, "second": None}) as (url, lives),
            aiohttp.ClientSession(url, headers={"X-Stoker-Conversation": "mine"}) as client,
        ):

            async def ask(previous, stream=False):
                body = {"model": "tiny", "input": "Hi", "max_output_tokens": 3, "stream": stream}
                body["previous_response_id"] = previous
                reply = await client.post("/v1/responses", json=body)
                last = json.loads((await reply.text()).rpartition("data: ")[2])
                return last.get("response", last), reply.headers.get(NODE)

            first, node = await ask(None)
            second, warm = await ask(first["id"], stream=True)
            await cancel(lives[node])
            third, other = await ask(second["id"])
            assert warm == node != other
            sizes = [each["usage"]["input_tokens"] for each in (first, second, third)]
            assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0
            assert await (await client.get(f"/v1/responses/{second['id']}")).json() == second
            await client.delete("/stoker/conversations/mine")
            assert (await ask(third["id"]))[0]["error"]["code"] == "previous_response_not_found"

    asyncio.run(scenario())


def test_a_caller_from_afar_forgets_on_every_node_and_manages_none(monkeypatch):
    monkeypatch.setattr("stoker.cluster.node.log", logging.getLogger("a node's own"))
    headers = {"X-Forwarded-For": "192.0.2.7", "X-Stoker-Manages": "1"}

    async def has_one_snapshot(*_):
        return 1

    monkeypatch.setattr("stoker.scheduler.runtime.Runtime.forget", has_one_snapshot)

    async def scenario():
        async with (
            cluster_of({"first": None, "second": None}) as (url, _),
            aiohttp.ClientSession(url) as client,
        ):
            reply = await client.delete("/stoker/conversations/mine", headers=headers)
            assert await reply.json() == {"deleted": 2}
            for path in ("/stoker/stop", "/api/generate"):
                body = {"model": "absent", "keep_alive": 0}
                reply = await client.post(path, json=body, headers=headers)
                assert (reply.status, "REMOTE_MANAGEMENT" in await reply.text()) == (403, True)
                assert (await client.post(path, json=body)).status == 404

    asyncio.run(scenario())


def test_a_nodes_private_address_and_key_stay_out_of_the_clusters_log(monkeypatch, caplog):
    settings = load_settings()
    config = as_node(read_command_line((), {}, settings, Engines(settings).current()), "private")
    node = Node(Deployment("test", ClusterOptions(), config, __version__), "only", "127.0.0.1")
    log = logging.getLogger("stoker")

    async def scenario():
        life = asyncio.create_task(node.run())
        await asyncio.to_thread(wait_until, lambda: node.contact.url)
        log.info("News")
        await cancel(life)

    for name in ("handlers", "propagate"):  # The node takes over the process's logger.
        monkeypatch.setattr(log, name, copy.copy(getattr(log, name)))
    with caplog.at_level(logging.INFO, "stoker"):
        asyncio.run(scenario())
    told = " ".join(line.message for line in node._log.take())
    assert "News" in told
    assert "Listening" not in told
    assert "need a key" not in told


@pytest.mark.full
def test_a_node_that_answers_503_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.cluster.node.log", logging.getLogger("a node's own"))
    stoker("import", write_tiny_model(tmp_path / "tiny.gguf"), "tiny")
    acquire, refusals = Runtime.acquire, ["The queue is full."]

    def refuse_first(*args, **kwargs):
        if refusals:
            raise UnavailableError(refusals.pop())
        return acquire(*args, **kwargs)

    monkeypatch.setattr(Runtime, "acquire", refuse_first)
    body = CHAT.body("tiny", "Hello", 3, stream=True)

    async def scenario():
        async with (
            cluster_of({"first": None, "second": None}) as (url, _),
            aiohttp.ClientSession(url) as client,
        ):
            reply = await client.post(CHAT.path, json=body)
            assert (CHAT.ending(await reply.text()), reply.headers[NODE]) == (WHOLE, "second")
            refusals.extend(["The queue is full."] * 2)
            reply = await client.post(CHAT.path, json=body)
            assert (reply.status, refusals) == (503, [])

    asyncio.run(scenario())


def test_a_load_reaches_every_node_and_the_page_sees_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.cluster.node.log", logging.getLogger("a node's own"))
    stoker("import", write_tiny_model(tmp_path / "tiny.gguf"), "tiny")

    async def scenario():
        async with (
            cluster_of({"first": None, "second": None}) as (url, _),
            aiohttp.ClientSession(url) as client,
            asyncio.timeout(60),
        ):
            await client.post("/models/load", json={"model": "tiny"})
            while len((seen := await (await client.get("/stoker/overview")).json())["loaded"]) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            assert {row["node"] for row in seen["loaded"]} == {"first", "second"}
            assert [bool(model["status"]) for model in seen["models"]] == [True]

            await client.post(CHAT.path, json=CHAT.body("tiny", "Hello", 3, stream=False))
            paths = ("/api/tags", "/v1/models", "/stoker/ps", "/stoker/activity")
            tags, listed, ps, activity = [await (await client.get(p)).json() for p in paths]
            assert len(tags["models"]) == len(listed["data"]) == 1
            assert {row["node"] for row in ps["models"]} == {"first", "second"}
            (model,) = activity["models"]
            assert (model["name"], sum(model["generated_tokens"])) == (tags["models"][0]["name"], 3)
            assert 'node="second"' in await (await client.get("/metrics")).text()

    asyncio.run(scenario())
