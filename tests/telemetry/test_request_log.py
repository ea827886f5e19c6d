"""One line for each request, and nothing in any log that a caller wrote."""

import json
import re
import socket

import pytest

from tests.support.monitoring import Scrape, request_line
from tests.support.requests import user
from tests.support.server import serving, wait_until

CHAT = "/v1/chat/completions"
ASK = {"model": "chat", "messages": user("Hi"), "max_tokens": 4, "ignore_eos": True}
ENDLESS = {
    "model": "chat",
    "prompt": "Count:",
    "ignore_eos": True,
    "n_predict": 900,
    "stream": True,
}
SECRET = "xyzzy"


def test_a_line_has_the_id_of_the_header_and_the_figures_of_the_reply(server):
    reply = server.call(CHAT, ASK)
    line, usage = request_line(server, reply.headers["X-Request-Id"]), reply.json["usage"]
    assert (line["route"], line["status"], line["model"]) == (CHAT, "200", "chat:latest")
    assert int(line["prompt_tokens"]) == usage["prompt_tokens"]
    assert int(line["generated_tokens"]) == usage["completion_tokens"]
    rate = reply.json["timings"]["predicted_per_second"]
    assert float(line["decode_rate"]) == pytest.approx(rate, abs=0.01)
    assert int(line["queue_ms"]) <= int(line["first_token_ms"]) <= int(line["total_ms"])


@pytest.mark.parametrize("given", ["a b", "status=200", "x" * 129, "é", ""])
def test_an_id_that_is_not_plain_is_replaced(server, given):
    reply = server.call(CHAT, {"model": "no-such"}, {"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{16}", reply.headers["X-Request-Id"])
    line = request_line(server, reply.headers["X-Request-Id"])
    assert (line["status"], line["error"], line.get("model")) == ("404", "not_found_error", None)


def test_a_client_that_leaves_is_logged_with_what_it_got(server):
    with server.open("/completion", ENDLESS, {"X-Request-Id": "trace-1"}) as stream:
        assert stream.headers["X-Request-Id"] == "trace-1"
        stream.readline()
    line = request_line(server, "trace-1")
    assert (line["status"], line["error"]) == ("499", "client_left")
    assert int(line["generated_tokens"]) > 0


def test_a_stream_that_fails_is_no_success(server):
    with server.open("/completion", ENDLESS, {"X-Request-Id": "trace-2"}) as stream:
        stream.readline()
        for engine in server.engines():
            engine.kill()
        assert b"cut off" in stream.read()
    assert request_line(server, "trace-2")["status"] == "500"
    assert Scrape(server).value("stoker_crashes_total", model="chat:latest") == 1


def test_polls_are_counted_but_logged_once(server):
    for _ in range(20):
        server.call("/api/version")
    assert server.log.count("route=/api/version") == 1
    assert Scrape(server).value("stoker_requests_total", route="/api/version") == 20


def test_no_log_holds_a_prompt_or_a_key_and_each_line_is_json(env):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f'"{SECRET}'}}
    calling = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, *user("Go on")]
    key = {"Authorization": f"Bearer {SECRET}-key"}
    flags = ("-m", "chat", "--api-key", f"{SECRET}-key", "--log-jsonl", "--reuse-port")
    with serving(*flags, env=env | {"STOKER_DEBUG": 1}) as server:

        def engine_log():
            return max((env["STOKER_HOME"] / "logs").glob("launch-*.log")).read_text()

        statuses = [
            server.call(path, body, headers).status
            for path, body, headers in [
                (f"{CHAT}?key={SECRET}", ASK | {"messages": user(SECRET), "model": SECRET}, key),
                (CHAT, ASK, {"Authorization": f"Bearer {SECRET}"}),
                (f"/{SECRET}", None, key),
                (f"/v1/models/{SECRET}", None, key),
                (CHAT, f'{{"messages": {SECRET}'.encode(), key),
                (CHAT, ASK | {"messages": calling}, key),
                ("/completion", {"prompt": "Hi", "grammar": f'root ::= (\n"{SECRET}'}, key),
            ]
        ]
        assert statuses == [200, 401, 404, 200, 400, 400, 400]
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as raw:
            raw.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {SECRET}\r\n\r\n".encode())
            assert b" 400 " in raw.recv(100)
        wait_until(lambda: "grammar:***" in engine_log() and SECRET not in engine_log())
        assert SECRET not in server.log
        lines = [json.loads(line) for line in server.log.splitlines()]
    requests = [line for line in lines if line["message"] == "request"]
    assert [line["status"] for line in requests if line["route"] != "/health"] == statuses
