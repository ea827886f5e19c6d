"""`stoker.load`, as programs use it."""

import asyncio
import json
import logging
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import openai
import psutil
import pytest

import stoker
from tests.support import hub
from tests.support.chatting import ending, event, piece, scripted_server
from tests.support.granite import granite_gguf
from tests.support.server import serving, wait_until

FRANCE = "What is the capital of France?"


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_idle(server):
    return not any(s["is_processing"] for s in server.call("/slots?model=tiny").json)


@pytest.fixture
def real(models_home, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(models_home))


@pytest.fixture
def stored(tiny_home, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tiny_home))


def test_importing_stoker_imports_nothing_else():
    code = "import sys; old = set(sys.modules); import stoker; print(*set(sys.modules) - old)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["stoker"]


def test_the_public_names_exist_and_no_others():
    assert all(getattr(stoker, name) and name in dir(stoker) for name in stoker.__all__)
    assert not hasattr(stoker, "Connector")


def test_a_private_server_chats_streams_follows_a_schema_and_ends_with_the_block(real):
    before = descendants()
    with stoker.load("chat", num_ctx=512) as model:
        started = descendants() - before
        reply = model.chat(FRANCE, temperature=0, max_tokens=8)
        assert "Paris" in reply.text
        assert (reply.finish_reason, reply.completion_tokens) == ("length", 8)
        turns = [
            {"role": "user", "content": FRANCE},
            reply.message,
            {"role": "user", "content": "And of Italy?"},
        ]
        pieces = list(stream := model.stream(turns, temperature=0, max_tokens=8))
        assert len(pieces) > 1
        assert "Rome" in "".join(pieces) == stream.reply.text
        schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
        assert json.loads(model.chat(FRANCE, schema=schema).text)["city"] == "Paris"
        with pytest.raises(stoker.ContextFullError, match="512"):
            model.chat("word " * 600)

        with openai.OpenAI(base_url=f"{model.url}/v1", api_key="any") as other:
            assert [served.id for served in other.models.list()] == [model.name]
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(urljoin(model.url, "/v1/models"))
        with refusal.value as response:
            assert model.url.rpartition("/")[2] not in response.read().decode()
    assert started
    assert all(map(is_gone, started))
    with pytest.raises(stoker.StokerError, match="closed"):
        model.chat(FRANCE)


def test_embeddings_and_scores_come_in_the_order_given(real):
    with stoker.load("embed") as model:
        cat, kitten, tax = model.embed(["a cat", "a kitten", "income tax"])
        assert model.embed("a cat") == pytest.approx(cat, abs=0.01)
        assert model.embed([]) == []
    near, far = (sum(a * b for a, b in zip(cat, v, strict=True)) for v in (kitten, tax))
    assert near > far + 0.3
    with stoker.load("rerank") as model:
        wrong, right = model.rerank(FRANCE, ["Bees make honey.", "Paris is France's capital."])
    assert right > wrong


@pytest.mark.full
@pytest.mark.parametrize("name", ["embed", "rerank"])
def test_a_running_server_loads_any_kind_of_model_at_once(models_home, monkeypatch, name):
    with serving(env={"STOKER_HOME": models_home}) as server:
        monkeypatch.setenv("STOKER_HOST", server.url)
        with stoker.load(name, num_ctx=256):
            assert len(server.call("/api/ps").json["models"]) == 1


def test_a_missing_model_is_pulled_inside_a_running_loop_as_in_a_notebook(tiny, monkeypatch):
    async def cell():
        with stoker.load("hf.co/some/tiny") as model:
            return model.chat("Hi", max_tokens=3)

    with hub.serving(hub.FileHost()) as cdn, hub.serving(hub.Hub(cdn)) as host:
        host.push("some/tiny", {"tiny-F32.gguf": tiny.read_bytes()})
        monkeypatch.setenv("HF_ENDPOINT", host.url)
        assert asyncio.run(cell()).completion_tokens == 3


def test_a_running_server_is_joined_shared_by_threads_and_left_running(joined):
    with stoker.load("tiny") as model, ThreadPoolExecutor(4) as pool:
        assert model.url == joined.url
        replies = pool.map(lambda limit: model.chat("Hi", max_tokens=limit), range(1, 9))
        assert [reply.completion_tokens for reply in replies] == list(range(1, 9))
    assert [loaded["name"] for loaded in joined.call("/api/ps").json["models"]] == ["tiny:latest"]


def test_leaving_a_stream_stops_the_reply(joined):
    with stoker.load("tiny") as model:
        stream = model.stream("Hi")  # This model never ends a reply.
        next(stream)
        assert not is_idle(joined)
        del stream
        wait_until(lambda: is_idle(joined), 10)


def test_mistakes_raise_stokers_errors(joined, tmp_path):
    with pytest.raises(stoker.InputError, match="absent"):
        stoker.load(tmp_path / "absent.gguf")
    with pytest.raises(stoker.InputError, match="num_ctx"):
        stoker.load("tiny", num_ctx="large")
    with stoker.load("tiny") as model:
        with pytest.raises(stoker.InputError, match=r"'temprature'.*temperature"):
            model.chat("Hi", temprature=0)
        with pytest.raises(stoker.InputError, match="JSON"):
            model.chat("Hi", schema=dict)
        with pytest.raises(stoker.ServerError, match="temperature"):
            next(model.stream("Hi", temperature="hot"))


def test_tool_calls_are_put_together_and_can_be_sent_back(monkeypatch, caplog):
    def call(index, **function):
        named = {"id": f"c{index}"} if "name" in function else {}
        part = {"index": index, "function": function, **named}
        return event(choices=[{"delta": {"tool_calls": [part]}}])

    reply = [
        piece("Hm.", "reasoning_content"),
        call(0, name="weather", arguments='{"city":'),
        call(1, name="time"),
        call(0, arguments='"Oslo"}'),
        ending("tool_calls"),
    ]
    tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
    with scripted_server(reply) as server:
        monkeypatch.setenv("STOKER_HOST", server.url)
        server.headers = {"X-Stoker-Ignored": "think"}
        with stoker.load("scripted", num_ctx=512) as model:
            stream = model.stream("Hi", system="Be brief.", tools=tools, think=True)
            assert (list(stream), stream.reply.thinking) == ([], "Hm.")
            assert stream.reply.tool_calls == [
                stoker.ToolCall("c0", "weather", {"city": "Oslo"}),
                stoker.ToolCall("c1", "time", {}),
            ]
            server.reply = [reply[1], ending("length")]
            with pytest.raises(stoker.StokerError, match="max_tokens"):
                model.chat([stream.reply.message])
    first, second = server.requests
    assert (first["tools"], first["messages"][0]["content"]) == (tools, "Be brief.")
    sent = second["messages"][0]["tool_calls"][0]
    assert (sent["id"], json.loads(sent["function"]["arguments"])) == ("c0", {"city": "Oslo"})
    assert ("stoker", logging.WARNING, "The server ignored think.") in caplog.record_tuples


@pytest.mark.full
def test_a_real_model_calls_a_tool_and_uses_its_result():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "get_weather", "description": "A city's weather", "parameters": parameters}
    options = {"tools": [{"type": "function", "function": function}], "temperature": 0}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with stoker.load(granite_gguf()) as model:
        reply = model.chat(messages, **options)
        (call,) = reply.tool_calls
        assert (call.name, call.arguments) == ("get_weather", {"city": "Oslo"})
        messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "17 °C"}]
        assert "17" in model.chat(messages, max_tokens=24, **options).text


_PROGRAM = """
import os, sys, time, stoker
model = stoker.load("tiny")
next(stream := model.stream("Hi"))
if not (worker := os.fork()):
    os.close(1), os.close(2), time.sleep(60), os._exit(0)
print(worker, flush=True)
if input() == "drop":
    del model, stream
    input()
"""


@pytest.mark.parametrize(
    "end", ["kill", *(pytest.param(end, marks=pytest.mark.full) for end in ("exit", "drop"))]
)
def test_no_process_is_left_by_a_program_that_forked_and_never_closed(stored, end):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", _PROGRAM]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as program:
        worker = psutil.Process(int(program.stdout.readline()))
        try:
            started = descendants(program.pid) - {worker}
            assert started
            if end == "kill":
                program.kill()
            else:
                print(end, file=program.stdin, flush=True)
            wait_until(lambda: all(map(is_gone, started)), 30)
            assert program.communicate("\n", timeout=30)[1] == ""
            assert program.returncode == (-9 if end == "kill" else 0)
        finally:
            worker.kill()
            program.kill()
