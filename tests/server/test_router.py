"""A server used as llama-server is: as a router, and with one model."""

import json
import socket
import sys

import pytest

from benchmarks.tiny_model import write_tiny_model
from tests.support.access import CHATS, chat_for, refusal
from tests.support.commands import stoker
from tests.support.server import serving, wait_until

INI = """\
[*]
c = 256
[long]
model = {folder}/a.gguf
c = 512
alias = large
load-on-startup = true
[brief]
model = {folder}/b/weights.gguf
keep-alive = 0.2
tags = small, quick
[any name]
model = {folder}/a.gguf
[org/repo:F16]
c = 768
[gone]
model = {folder}/gone.gguf
[broken]
model = {folder}/a.gguf
lora = {folder}/missing
"""
ORIGIN = "https://chat.example"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    for seed, name in enumerate(
        ("a.gguf", "b/weights.gguf", ".cache/models--org--repo/snapshots/0/x-F16.gguf")
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_tiny_model(folder / name, seed)
    (folder / "models.ini").write_text(INI.format(folder=folder))
    return folder


@pytest.fixture(scope="module")
def router(folder):
    with serving(
        *("--models-dir", folder, "--models-preset", folder / "models.ini"),
        *("--no-models-autoload", "--cors-origins", ORIGIN, "--models-max", 0),
        env={
            "STOKER_HOME": folder / ".home",
            "LLAMA_CACHE": folder / ".cache",
            "OLLAMA_ORIGINS": "*",
        },
    ) as server:
        yield server


def listing(server, path="/models"):
    return {row["id"]: row for row in server.call(path).json["data"]}


def wait_for(server, name, state):
    wait_until(lambda: listing(server)[name]["status"]["value"] == state)


def context_of(server, query):
    return server.call(f"/props?model={query}").json["default_generation_settings"]["n_ctx"]


def test_the_three_sources_are_listed_once_each(router):
    sources = {name: row["source"] for name, row in listing(router).items()}
    presets = dict.fromkeys(("long", "brief", "any name", "org/repo:F16", "broken"), "preset")
    assert sources == {"a": "models_dir", "b": "models_dir", **presets}
    assert {row["name"] for row in router.call("/api/tags").json["models"]} == sources.keys()
    assert "The model [gone] cannot be served" in router.log
    assert "gone.gguf" in router.call("/tokenize", {"model": "gone", "content": "a"}).error
    props = router.call("/props").json
    assert (props["models_autoload"], props["max_instances"]) == (False, 0)


def test_a_section_lists_its_aliases_and_tags(router):
    rows = listing(router)
    assert (rows["long"]["aliases"], rows["long"]["tags"]) == (["large"], [])
    assert (rows["brief"]["aliases"], rows["brief"]["tags"]) == ([], ["small", "quick"])


def test_a_section_configures_its_model_under_every_name(router):
    wait_for(router, "long", "loaded")
    assert [context_of(router, name) for name in ("long", "large", "LONG:latest")] == [512] * 3
    assert context_of(router, "hf.co/org/repo&autoload=true") == 768
    assert router.call("/models/unload", {"model": "org/repo:F16"}).json["success"]
    assert listing(router)["org/repo:F16"]["status"] == {"value": "unloaded"}


def test_ollamas_routes_take_any_name_that_is_listed(router):
    assert router.call("/api/show", {"model": "any name"}).status == 200
    assert router.call("/api/show", {"model": "no such name"}).status == 400
    assert router.call("/api/show", {"model": "long:latest:local"}).status == 200


def test_a_model_serves_only_between_its_load_and_its_unload(router):
    asked = {"model": "b", "prompt": "a", "max_tokens": 1}
    assert "POST /models/load" in router.call("/v1/completions", asked).error
    with router.open("/models/sse") as stream:
        loading = router.call("/models/load", {"model": "b", "extra_args": []})
        assert (loading.json, loading.headers["X-Stoker-Ignored"]) == (
            {"success": True},
            "extra_args",
        )
        assert router.call("/v1/completions", asked).status == 200
        assert context_of(router, "b") == 256
        assert router.call("/models/unload", {"model": "b"}).status == 200
        events = (json.loads(line[6:]) for line in stream if line.startswith(b"data: "))
        states = (event["data"]["status"] for event in events if event["model"] == "b")
        assert [next(states) for _ in range(3)] == ["loading", "loaded", "unloaded"]
    assert router.call("/v1/completions", asked).status == 400
    assert router.call("/models/load", {"model": "nothing"}).status == 404


def test_a_model_has_its_own_keep_alive(router):
    asked = {"model": "brief", "content": "a"}
    assert router.call("/tokenize?autoload=true", asked).status == 200
    wait_until(lambda: listing(router)["brief"]["status"] == {"value": "unloaded"}, 30)
    router.call("/models/load", {"model": "brief"})
    wait_until(lambda: listing(router)["brief"]["status"] == {"value": "unloaded"}, 30)


def test_a_failed_load_is_listed_and_spares_the_other_sections_of_its_file(router):
    wait_for(router, "long", "loaded")
    router.call("/models/load", {"model": "broken"})
    wait_for(router, "broken", "unloaded")
    assert listing(router)["broken"]["status"]["failed"]
    for headers, sees_paths in (({}, True), ({"X-Forwarded-For": "192.0.2.7"}, False)):
        status = router.call("/v1/models/broken", headers=headers).json["status"]
        assert ("missing" in status["error"]) == sees_paths
        assert ("gone.gguf" in router.call("/v1/models/gone", headers=headers).error) == sees_paths
    router.call("/models/unload", {"model": "broken"})
    assert listing(router)["long"]["status"] == {"value": "loaded"}


@pytest.mark.parametrize("path", CHATS)
def test_only_a_manager_is_told_why_its_own_request_could_not_load_a_model(router, folder, path):
    asked = (f"{path}?autoload=true", chat_for(path, "broken", stream=path != CHATS[0]))
    whole = router.call(*asked)
    assert str(folder) in whole.text
    hidden = refusal(router.call(*asked, {"X-Forwarded-For": "192.0.2.7"}), path, whole.status)
    assert hidden == "Cannot load broken. Whoever manages the server can see the cause."


def test_a_reload_unloads_what_has_changed_and_a_fault_changes_nothing(router, folder):
    wait_for(router, "long", "loaded")
    file, text = folder / "models.ini", INI.format(folder=folder)
    file.write_text(text + "ctx = 1")
    assert "line 21" in router.call("/models?reload=1").error
    assert listing(router)["long"]["status"] == {"value": "loaded"}
    file.write_text(text.replace("c = 512", "c = 1024"))
    assert listing(router, "/models?reload=1")["long"]["status"] == {"value": "unloaded"}
    file.write_text(text)
    router.call("/models?reload=1")
    router.call("/models/load", {"model": "long"})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": ORIGIN}, 200),
        ({"Origin": ORIGIN, "Host": "chat.example"}, 200),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Host": "other.example"}, 403),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 403),
    ],
)
def test_only_the_listed_origins_may_call(router, headers, status):
    assert router.call("/props", headers=headers).status == status


def test_other_sites_get_the_page_but_no_permission(router):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert router.call("/", headers=link).status == 200
    preflight = router.call("/props", headers={"Origin": "http://localhost:1"}, method="OPTIONS")
    assert "Access-Control-Allow-Origin" not in preflight.headers
    assert router.call("/models/unload", {"model": "a"}, {"Host": "chat.example"}).status == 403


def test_an_alias_names_one_model(tmp_path):
    (tmp_path / "m.ini").write_text("[a]\nalias = b\n[b]\n")
    result = stoker("serve", "--port", 0, "--models-preset", tmp_path / "m.ini", status=2)
    assert "The alias b of [a] names [b] too" in result.stderr


def test_a_shorthand_that_would_replace_every_model_is_refused():
    result = stoker("serve", "--port", 0, "--gpt-oss-20b-default", "--offline", status=2)
    assert "Name its model with -hf" in result.stderr


@pytest.fixture(scope="module")
def single(folder):
    flags = (
        "-m",
        folder / "a.gguf",
        "-c",
        256,
        "--alias",
        "z,a",
        "--reverse-prompt",
        "",
        "--no-jinja",
    )
    env = {"STOKER_HOME": folder / ".home", "LLAMA_ARG_TIMEOUT": 5, "AIP_MODE": "PREDICTION"}
    legacy = ("--no-jinja", "--chat-template", "chatml")
    hosts = f"127.0.0.1,{folder}/s.sock" if sys.platform == "linux" else "127.0.0.1"
    with serving(*flags, "--host", hosts, "--no-models-autoload", *legacy, env=env) as server:
        yield server


def test_one_model_is_announced_under_its_first_alias_in_the_alphabet(single):
    with single.open("/models/sse") as stream:
        event = json.loads(stream.readline().removeprefix(b"data: "))
    assert (event["model"], event["data"]["status"], *listing(single)) == ("a", "loaded", "a")


def test_what_has_no_effect_is_named(single):
    for name in ("--no-models-autoload", "(LLAMA_ARG_TIMEOUT is set)", "AIP_MODE"):
        assert f"{name} has no effect" in single.log
    reply = single.call("/completion", {"prompt": "a", "n_predict": 2}, {"X-Conversation-Id": "x"})
    assert reply.headers["X-Stoker-Ignored"] == "X-Conversation-Id"


def test_an_empty_reverse_prompt_stops_nothing(single):
    assert len(single.call("/completion", {"prompt": "a", "n_predict": 4}).json["content"]) == 4


@pytest.mark.parametrize("constraint", [{"grammar": 'root ::= "a"'}, {"json_schema": {}}])
def test_a_constrained_reply_must_be_able_to_end(single, constraint):
    reply = single.call("/completion", {"prompt": "a", "ignore_eos": True, **constraint})
    assert (reply.status, reply.json["error"]["param"]) == (400, "ignore_eos")


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_schema_holds_with_a_sentencepiece_tokenizer(single, path):
    said = {"messages": [{"role": "user", "content": "a"}]} if "chat" in path else {"prompt": "a"}
    reply = single.call(path, {**said, "max_tokens": 9, "json_schema": {"const": 4200}}).json
    choice = reply.get("choices", [reply])[0]
    assert (choice.get("text") or choice.get("message", choice)["content"]) == "4200"


def test_a_schema_with_items_and_no_type_is_of_an_array(single):
    body = {"prompt": "a", "n_predict": 1, "json_schema": {"items": {"type": "integer"}}}
    assert single.call("/completion", body).json["content"] == "["


@pytest.mark.skipif(sys.platform != "linux", reason="The socket's path may be too long")
def test_it_listens_on_every_host(single, folder):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / "s.sock"))
        connection.sendall(b"GET /health HTTP/1.0\r\nHost: chat.example\r\n\r\n")
        assert b" 200 " in connection.recv(64)
    assert single.call("/health", headers={"Host": "chat.example"}).status == 403
