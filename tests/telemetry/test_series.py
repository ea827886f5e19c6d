"""/metrics and /stoker/activity against what the real engine told the clients."""

import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.conversations import Conversation, text
from tests.support.debian import unpacked
from tests.support.monitoring import Scrape, request_line
from tests.support.requests import user
from tests.support.server import serving, wait_until

CHAT = "/v1/chat/completions"
NAME = "chat:latest"
SHORT = {"model": "chat", "max_tokens": 5, "ignore_eos": True}
ENDLESS = {
    "model": "chat",
    "prompt": "Count:",
    "ignore_eos": True,
    "n_predict": 900,
    "stream": True,
}
TOKENS = ("stoker_prompt_tokens_total", "stoker_generated_tokens_total")


def growth(server, model=NAME):
    before = Scrape(server)
    return lambda name, **labels: (
        Scrape(server).value(name, model=model, **labels)
        - before.value(name, model=model, **labels)
    )


def activity(server):
    return {model["name"]: model for model in server.call("/stoker/activity").json["models"]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user("Hi")}),
        (CHAT, {"messages": user("Hi"), "n": 3}),
        (CHAT, {"messages": user("Hi"), "logprobs": True}),
        ("/v1/completions", {"prompt": ["One two", "Three"], "n": 2}),
    ],
)
def test_tokens_are_those_that_the_client_was_told(server, path, body):
    grown = growth(server)
    usage = server.call(path, SHORT | body).json["usage"]
    assert [grown(name) for name in TOKENS] == [usage["prompt_tokens"], usage["completion_tokens"]]
    assert grown("stoker_requests_total", route=path, status="200") == 1
    assert grown("stoker_time_to_first_token_seconds_count") == 1
    assert grown("stoker_decode_tokens_per_second_count") == 1


def test_a_stream_is_counted_once_and_shows_timings_only_as_asked(server):
    grown, body = growth(server), SHORT | {"prompt": "One two", "stream": True}
    *parts, last = server.call("/completion", body | {"return_progress": True}).events
    assert [grown(name) for name in TOKENS] == [last["tokens_evaluated"], 5]
    assert not any("timings" in part for part in parts)
    events = server.call("/completion", body | {"timings_per_token": True}).events
    assert all("timings" in event for event in events)


def test_a_cut_prompt_and_an_embedding_are_counted(server):
    grown, embedded = growth(server), growth(server, "embed:latest")
    options = {"num_ctx": 64, "num_predict": 1}
    reply = server.call(
        "/api/generate", {"model": "chat", "prompt": text(1), "options": options, "truncate": True}
    )
    assert grown("stoker_truncated_prompts_total") == 1
    assert grown("stoker_truncated_tokens_total") == int(reply.headers["X-Stoker-Truncated"])
    reply = server.call("/api/embed", {"model": "embed", "input": ["A cat.", "Two dogs."]}).json
    assert embedded("stoker_prompt_tokens_total") == reply["prompt_eval_count"] > 0


def test_misses_hits_and_restores_are_told_apart(server):
    grown, conversation = growth(server), Conversation(7)
    cached = conversation.turn(server)
    assert (grown("stoker_cache_misses_total"), grown("stoker_cache_hits_total")) == (1, 0)
    server.call("/stoker/stop", {"model": "chat"})
    assert (grown("stoker_unloads_total"), grown("stoker_evictions_total")) == (1, 0)
    cached += conversation.turn(server)
    assert (grown("stoker_cache_restores_total"), grown("stoker_cache_hits_total")) == (1, 1)
    assert grown("stoker_cached_tokens_total") == cached
    line = request_line(server, conversation.reply.headers["X-Request-Id"])
    assert grown("stoker_restored_tokens_total") == int(line["restored_tokens"]) > 320


def test_several_models_have_labelled_engine_series_and_a_third_evicts_one(server):
    for model in ("embed", "chat"):
        server.call("/tokenize", {"model": model, "content": "Hi"})
    server.call(CHAT, SHORT | {"messages": user("Hi")})
    scrape, grown = Scrape(server), growth(server, "embed:latest")
    assert scrape.value("llamacpp:tokens_predicted_total", model=NAME) >= 5
    assert 'llamacpp:requests_processing{model="embed:latest"}' in scrape.text
    assert scrape.text.count("# TYPE llamacpp:requests_processing ") == 1
    alone = Scrape(server, "?model=chat")
    assert re.search(r"^llamacpp:requests_processing 0", alone.text, re.MULTILINE)
    assert alone.label_values("model") == {NAME}
    server.call("/rerank", {"model": "rerank", "query": "Cats", "documents": ["A cat."]})
    assert grown("stoker_evictions_total") == 1
    assert Scrape(server).value("stoker_prompt_tokens_total", model="rerank:latest") > 0
    assert "llamacpp" not in Scrape(server, "?model=embed").text
    assert (grown("stoker_loads_total"), grown("stoker_model_loaded")) == (0, -1)


def test_scrapes_keep_no_model_loaded(server):
    server.call("/api/generate", {"model": "chat", "keep_alive": 0.5})
    wait_until(lambda: "llamacpp" not in Scrape(server, "?model=chat").text)


def test_callers_cannot_add_labels(server):
    for name in ("chat", "CHAT", "Chat:Latest", "registry.ollama.ai/library/chat", "no-such"):
        server.call("/tokenize", {"model": name, "content": "Hi"})
    for path in ("/no-such", "/v1/models/no-such", "/metrics?model=no-such"):
        assert server.call(path).status == 404
    scrape = Scrape(server)
    assert scrape.label_values("model") <= {"", NAME, "embed:latest", "rerank:latest"}
    assert "no-such" not in scrape.text
    assert scrape.value("stoker_requests_total", model="", route="/tokenize", status="404") == 1


def test_promtool_accepts_the_own_series(server):
    server.call(CHAT, SHORT | {"messages": user("Hi")})
    promtool = shutil.which("promtool") or unpacked("prometheus") / "usr/bin/promtool"
    own = re.sub(r"(?m)^(# \w+ )?llamacpp:.*\n", "", Scrape(server).text)
    assert "stoker_time_to_first_token_seconds_bucket" in own
    result = subprocess.run(
        [promtool, "check", "metrics"], input=own, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_activity_moves_during_a_reply(server):
    server.call(CHAT, SHORT | {"messages": user("Hi")})
    before = sum(activity(server)[NAME]["generated_tokens"])
    with server.open("/completion", ENDLESS) as stream:
        for _ in range(20):
            stream.readline()
        now = activity(server)[NAME]
    assert sum(now["generated_tokens"]) >= before + 10
    assert now["running"][-1] == 1
    assert any(now["decode_rate"][-30:])
    wait_until(lambda: not Scrape(server).value("stoker_requests_running"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_one_model_has_plain_engine_series_and_a_busy_engine_holds_up_no_scrape(env):
    with serving("-m", "chat", "--parallel", 1, env=env) as server, ThreadPoolExecutor() as threads:
        server.call(CHAT, SHORT | {"messages": user("Hi"), "model": "anything"})
        scrape = Scrape(server)
        assert "\nllamacpp:tokens_predicted_total 5\n" in scrape.text
        assert scrape.value("stoker_generated_tokens_total") == 5
        assert scrape.value("stoker_loads_total") == scrape.value("stoker_model_loaded") == 1
        (engine,) = server.engines()
        engine.send_signal(signal.SIGSTOP)
        try:
            calls = [
                threads.submit(server.call, "/completion", SHORT | {"prompt": p}) for p in "abc"
            ]
            wait_until(lambda: Scrape(server).value("stoker_requests_queued") == 2)
            assert "\nllamacpp:tokens_predicted_total 5\n" in Scrape(server).text
        finally:
            engine.send_signal(signal.SIGCONT)
        assert [call.result().status for call in calls] == [200] * 3
        scrape = Scrape(server)
        assert (
            scrape.value("stoker_requests_queued") == scrape.value("stoker_requests_running") == 0
        )
        assert scrape.value("stoker_generated_tokens_total") == 20


def test_the_server_starts_without_importing_the_library():
    code = "import sys, stoker.server.app; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
