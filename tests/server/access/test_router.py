"""Walks the router of a running server, so that no route can be added unguarded."""

import asyncio
import re
import tempfile
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web

from stoker.engine.registry import Engines
from stoker.server.config import read_command_line
from stoker.server.serve import running
from stoker.settings import load_settings
from tests.support.access import bearer, key_file, new_key, refusal

PUBLIC = {"GET /", "GET /health", "GET /v1/health", "GET /stoker/page/{name}"}
MANAGING = {
    *(f"POST /api/{verb}" for verb in ("create", "copy", "pull", "push")),
    *("DELETE /api/delete", "GET /api/blobs/{digest}", "POST /api/blobs/{digest}"),
    *("DELETE /api/user/keys/{key}", "GET /slots", "POST /lora-adapters", "POST /stoker/stop"),
    *("GET /stoker/recommend", "POST /models/unload"),
    *("GET /stoker/plan", "POST /stoker/doctor/log", "POST /stoker/doctor/machine"),
    "POST /added-without-a-row",
}
REACHED = 299


@web.middleware
async def instead_of_the_handler(request, handler):
    return web.Response(status=REACHED)


async def statuses(words, prefix, callers):
    """For each route, what each of the callers gets."""
    apps = []

    def extend(app):
        app.router.add_post(f"{prefix}/added-without-a-row", instead_of_the_handler)
        app.middlewares.append(instead_of_the_handler)
        apps.append(app)

    settings = load_settings()
    config = read_command_line(words, {}, settings, Engines(settings).current())
    async with (
        running(replace(config, extend=extend), None, ()) as server,
        aiohttp.ClientSession(server.address.url) as session,
    ):
        await server.ready.wait()
        found = {}
        for route in apps[0].router.routes():
            path, got = route.resource.canonical, []
            for headers in callers:
                asked = session.request(route.method, re.sub("{.*}", "x", path), headers=headers)
                async with asked as response:
                    got.append(response.status)
            found[route.method, path.removeprefix(prefix) or "/"] = got
        return found


@pytest.mark.parametrize("prefix", ["", pytest.param("/llm", marks=pytest.mark.full)])
def test_every_route_but_health_and_the_page_needs_a_key(home, prefix):
    revoked = new_key(home, "gone", manages=True)
    key_file(home).revoke("gone")
    strangers = [{}, bearer("wrong"), {"X-Api-Key": ""}, bearer(revoked)]
    strangers.append(bearer(key_file(home).keys()[0].sha256))
    user, admin = new_key(home, "user"), new_key(home, "admin", manages=True)
    callers = [*strangers, bearer(user), {"X-Api-Key": user}, bearer(admin), bearer("given")]

    words = ["--api-key", "given", *(["--api-prefix", prefix] if prefix else [])]
    found = asyncio.run(statuses(words, prefix, callers))

    names = {route: " ".join(route).replace("HEAD", "GET") for route in found}
    assert set(names.values()) > PUBLIC | MANAGING | {"POST /api/chat", "GET /metrics"}
    for route, got in found.items():
        stranger = REACHED if names[route] in PUBLIC else 401
        inferring = 403 if names[route] in MANAGING else REACHED
        assert got == [stranger] * len(strangers) + [inferring] * 2 + [REACHED] * 2, route


def keyless_managers(callers):
    """Those who reach the managing routes. All of them must reach every other route."""
    found = asyncio.run(statuses([], "", callers))
    manages = [status == REACHED for status in found["DELETE", "/api/delete"]]
    for route, got in found.items():
        is_managing = " ".join(route).replace("HEAD", "GET") in MANAGING
        assert got == [403 if is_managing and not each else REACHED for each in manages], route
    return [caller for caller, each in zip(callers, manages, strict=True) if each]


OWN_PAGE = {"Host": "localhost:1", "Origin": "http://localhost:1"}
OTHER_PAGE = {"Host": "localhost:1", "Origin": "http://localhost:3000"}
PROXIED = {"X-Forwarded-For": "127.0.0.1"}


def test_without_a_key_no_proxy_and_no_page_that_is_not_named_manages(monkeypatch):
    monkeypatch.setenv("OLLAMA_ORIGINS", "*,https://*.named.test")
    managers = [{}, OWN_PAGE, {"Origin": "https://a.named.test"}, {"Origin": "tauri://localhost"}]
    pages = [OTHER_PAGE, {"Origin": "https://any.test"}, {"Origin": "file://"}]
    proxies = [PROXIED, OWN_PAGE | {"Forwarded": "for=x"}, bearer("any") | {"X-Real-IP": "::1"}]
    assert keyless_managers(managers + pages + proxies) == managers


@pytest.mark.parametrize("is_allowed", [False, True])
def test_without_a_key_another_machine_manages_only_by_the_setting(monkeypatch, is_allowed):
    monkeypatch.setattr(web.BaseRequest, "remote", "192.0.2.7")
    monkeypatch.setenv("STOKER_REMOTE_MANAGEMENT", str(is_allowed))
    callers = [{}, OWN_PAGE, PROXIED]
    assert keyless_managers([*callers, OTHER_PAGE]) == (callers if is_allowed else [])


def test_a_key_manages_from_anywhere(team, keys):
    headers = bearer(keys["admin"]) | PROXIED | OTHER_PAGE
    assert team.call("/api/delete", {"model": "absent"}, headers, "DELETE").status == 404


def test_the_refusal_names_the_way_out(unloaded):
    for path, body in (("/api/pull", {}), ("/api/generate", {"model": "chat", "keep_alive": 0})):
        for headers, step in ((PROXIED, "STOKER_REMOTE_MANAGEMENT=on"), (OTHER_PAGE, "ORIGINS")):
            assert step in refusal(unloaded.call(path, body, headers), path, 403)


def test_a_unix_socket_manages_and_a_rebound_name_or_a_silent_proxy_does_not():
    async def manages(host, version=aiohttp.HttpVersion11, **headers):
        settings = load_settings()
        config = read_command_line(["--host", host], {}, settings, Engines(settings).current())
        async with running(config, None, ()) as server:
            connector = aiohttp.UnixConnector(host) if server.address.is_socket else None
            url = "http://any" if connector else f"http://127.0.0.1:{server.address.port}"
            async with aiohttp.ClientSession(url, connector=connector, version=version) as session:
                return (await (await session.get("/stoker/key", headers=headers)).json())["manages"]

    with tempfile.TemporaryDirectory() as folder:
        assert asyncio.run(manages(f"{folder}/s.sock"))
    # 127.1 is loopback to the kernel, but stoker treats it as an address on the network.
    assert asyncio.run(manages("127.1"))
    assert not asyncio.run(manages("127.1", Host="rebound.test"))
    assert not asyncio.run(manages("127.1", aiohttp.HttpVersion10))


def test_only_a_holder_learns_which_routes_there_are(team, keys):
    for path, body, status in (("/absent", None, 404), ("/health", b"{}", 405)):
        assert team.call(path, body).status == 401
        assert team.call(path, body, bearer(keys["user"])).status == status
