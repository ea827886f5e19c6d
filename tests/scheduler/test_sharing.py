"""Several real models on one machine: eviction, `ps`, `stop`, retries and reloads."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import stoker
from tests.support.requests import user
from tests.support.server import serving, wait_until

CHAT = "/v1/chat/completions"
REQUESTS = {
    "chat": (CHAT, {"messages": user("Hi"), "max_tokens": 4}),
    "embed": ("/v1/embeddings", {"input": ["A cat.", "A dog."]}),
    "rerank": ("/v1/rerank", {"query": "cat", "documents": ["A cat.", "A dog."]}),
}


def ask(server, name, **fields):
    path, body = REQUESTS.get(name, REQUESTS["chat"])
    return server.call(path, {"model": name, **body, **fields})


def loaded(server):
    return server.call("/stoker/ps").json["models"]


@pytest.fixture
def own_chat(models):
    """`chat` and `twin`, two names of one file, in this test's own home."""
    for name in ("chat", "twin"):
        stoker("import", models["chat"].weights[0], name)


@pytest.mark.full
def test_sixteen_clients_mix_three_models_under_a_budget_for_two(models_home):
    env = {"STOKER_HOME": models_home}
    sizes = [
        json.loads(stoker("plan", name, "-c", 512, "--json", env=env).stdout)["memory"]["total"]
        for name in REQUESTS
    ]
    budget = sum(sizes) - min(sizes) // 2
    with serving("-c", 512, env=env | {"STOKER_MAX_MEMORY": f"{budget}B"}) as server:

        def client(number):
            for turn in range(4):
                reply = ask(server, list(REQUESTS)[(number + turn) % 3])
                assert reply.status == 200, reply.text
                yield len(loaded(server))

        with ThreadPoolExecutor(16) as threads:
            counts = list(threads.map(lambda number: max(client(number)), range(16)))
        assert max(counts) == 2
        assert "Unloading" in server.log


def test_what_cannot_fit_is_refused_and_evicts_nothing(models_home):
    env = {"STOKER_HOME": models_home, "STOKER_MAX_MEMORY": "400M"}
    with serving("-c", 65536, env=env) as server:
        assert ask(server, "embed").status == 200
        refusal = ask(server, "chat")
        assert (refusal.status, "--ctx-size" in refusal.error) == (507, True), refusal.text
        assert [model["name"] for model in loaded(server)] == ["embed"]


def test_ps_and_stop(models_home):
    with serving("-c", 1024, env={"STOKER_HOME": models_home}) as server:
        env = {"STOKER_HOST": server.url}
        ask(server, "chat", ignore_eos=True)
        header, row = stoker("ps", env=env).stdout.splitlines()
        assert header.split()[:5] == ["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT"]
        for cell in ("chat", "100% CPU", "1024", "0/4", "tokens/s", "4 minutes from now"):
            assert cell in row
        endless = {"model": "chat", "messages": user("Hi"), "ignore_eos": True, "stream": True}
        with server.open(CHAT, endless | {"max_tokens": 100}) as stream:
            assert loaded(server)[0]["slots_in_use"] == 1
            stoker("stop", "chat", env=env)
            assert stream.read().endswith(b"data: [DONE]\n\n")
        assert json.loads(stoker("ps", "--json", env=env).stdout) == {"models": []}
        assert server.engines() == []
        assert "not found" in stoker("stop", "other", env=env, status=1).stderr


def test_ps_shows_the_buffers_that_the_engine_reports(models_home):
    with serving("-m", "vision", "-c", 512, "-lv", 4, env={"STOKER_HOME": models_home}) as server:
        (status,) = loaded(server)
        assert (list(status["weights"]), status["gpu_layers"]) == (["RAM"], 0)
        assert status["memory"]["RAM"] - status["weights"]["RAM"] > 180 * 2**20, "the projector"


def test_ps_without_a_server():
    assert "stoker serve" in stoker("ps", status=1).stderr


@pytest.mark.full
def test_only_a_change_that_needs_a_reload_gets_one(own_chat):
    stoker("config", "chat", "CTX=1024")
    with serving() as server:
        ask(server, "chat")
        stoker("config", "twin", "CTX=512", "TOP_K=3", "BATCH=2048")
        reply = server.call("/completion", {"model": "twin", "prompt": "Hi", "n_predict": 1}).json
        assert (reply["model"], reply["generation_settings"]["top_k"]) == ("twin", 3)
        assert server.log.count("Loading") == 1
        stoker("config", "twin", "CTX=2048")
        assert server.call("/props?model=twin").json["default_generation_settings"]["n_ctx"] == 2048


def test_a_full_queue_answers_503_with_retry_after(own_chat):
    endless = {"model": "chat", "messages": user("Hi"), "ignore_eos": True, "stream": True}
    with serving("-np", 1, env={"STOKER_MAX_QUEUE": 1}) as server, ThreadPoolExecutor() as threads:
        with server.open(CHAT, endless):
            waiting = threads.submit(ask, server, "chat")
            wait_until(lambda: loaded(server)[0]["waiting"])
            refusal = ask(server, "chat")
            assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert waiting.result().status == 200


@pytest.mark.full
def test_a_client_that_stops_reading_does_not_hold_the_model(own_chat):
    body = {"model": "chat", "prompt": "Hi", "n_predict": 100, "ignore_eos": True, "n_probs": 1000}
    with (
        serving("-c", 512) as server,
        server.open("/completion", body | {"stream": True}) as stream,
    ):
        wait_until(lambda: not loaded(server)[0]["slots_in_use"], 60)
        assert b'"stop":true' in stream.read()


@pytest.mark.full
def test_a_request_in_flight_survives_a_crash(own_chat):
    with serving("-c", 512) as server, ThreadPoolExecutor() as threads:
        ask(server, "chat")
        reply = threads.submit(ask, server, "chat", ignore_eos=True, max_tokens=100)
        wait_until(lambda: loaded(server)[0]["slots_in_use"])
        server.engines()[0].kill()
        assert reply.result().json["usage"]["completion_tokens"] == 100


@pytest.mark.parametrize(("failures", "status"), [(1, 200), (9, 500)])
@pytest.mark.full
def test_out_of_memory_is_retried_once_with_less(own_chat, tmp_path, failures, status):
    launches, engine = tmp_path / "launches", tmp_path / "llama-server"
    engine.write_text(f"""#!/bin/sh
case "$*" in *sha256-*)
  echo "$*" >> {shlex.quote(str(launches))}
  if [ $(wc -l < {shlex.quote(str(launches))}) -le {failures} ]; then
    echo "E ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer"; exit 1
  fi
esac
exec {shlex.quote(sys.executable)} -m stoker.engine.embedded "$@"
""")
    engine.chmod(0o755)
    with serving(env={"STOKER_ENGINE": engine}) as server:
        reply = ask(server, "chat")
        assert reply.status == status
        assert status == 200 or "failed to allocate buffer" in reply.error
    first, second = (line.split() for line in launches.read_text().splitlines())
    assert int(second[second.index("-c") + 1]) < int(first[first.index("-c") + 1])
