"""Clients that leave or stop reading, and a server that is stopped under them."""

import contextlib
import http.client
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.dialects import DIALECTS, WHOLE
from tests.faults.clients import CHAT, ENDLESS, ask, sent, streams_in_every_dialect
from tests.support.requests import CITY_SCHEMA
from tests.support.server import wait_until

pytestmark = pytest.mark.usefixtures("tiny")

NATIVE = DIALECTS["llama-server"]
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": CITY_SCHEMA}}


def bulky(tokens, stream):
    """About 20 kB a token."""
    return NATIVE.body("tiny", "Hi", tokens, stream=stream) | {"n_probs": 260}


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def test_a_hundred_clients_leave_while_queued_or_streaming(start):
    kinds = itertools.cycle(itertools.product(DIALECTS.values(), (True, False)))
    with start("-np", 8, "-kvu") as server:
        with contextlib.ExitStack() as clients:
            for dialect, stream in itertools.islice(kinds, 100):
                body = dialect.body("tiny", "Hi", ENDLESS, stream=stream)
                clients.enter_context(sent(server, dialect.path, body))
            wait_until(
                lambda: [(m["slots_in_use"], m["waiting"]) for m in server.loaded()] == [(8, 92)]
            )
            wait_until(server.engine_is_busy)
        wait_until(lambda: server.log.count("status=499") == 100)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dialect", "fields"),
    [(CHAT, {"logprobs": True, "tools": [TOOL]}), (NATIVE, {"response_fields": ["content"]})],
)
def test_an_unstreamed_reply_stops_with_its_client_while_others_go_on(start, dialect, fields):
    def busy():
        return sum(slot["is_processing"] for slot in server.call("/slots?model=tiny").json)

    other = CHAT.body("tiny", "Hi", ENDLESS, stream=True)
    body = dialect.body("tiny", "Hi", ENDLESS, stream=False) | fields
    with start("-np", 2, STOKER_SPEC="off") as server, sent(server, CHAT.path, other):
        with sent(server, dialect.path, body):
            wait_until(lambda: busy() == 2)
        wait_until(lambda: busy() == 1, 5)


@pytest.mark.full
@pytest.mark.parametrize("stream", [True, False])
def test_a_reader_that_stalls_is_disconnected_and_a_slow_one_is_not(start, stream):
    with start(STOKER_CLIENT_TIMEOUT=1, STOKER_SPEC="off") as server:
        with sent(server, NATIVE.path, bulky(800, stream)) as client:
            wait_until(lambda: "read nothing for 1 s" in server.log)
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                response_on(client).read()
        with sent(server, NATIVE.path, bulky(800, stream)) as client:
            response, parts = response_on(client), []
            while part := response.read(2**16 if len(parts) < 25 else 2**20):
                parts.append(part)
                time.sleep(0.1)
        assert NATIVE.ending(b"".join(parts).decode()) == WHOLE


@pytest.mark.full
def test_a_stream_that_is_far_ahead_of_its_reader_frees_its_slot_and_says_so(start):
    with (
        start(STOKER_SPEC="off") as server,
        sent(server, NATIVE.path, bulky(ENDLESS, True) | {"n_probs": 100}) as client,
    ):
        response = response_on(client)
        wait_until(lambda: not server.loaded()[0]["slots_in_use"])
        assert "unread" in NATIVE.ending(response.read().decode())


@pytest.mark.full
def test_sigterm_under_load_answers_every_client(start):
    with start("-np", 8, "-kvu") as server, ThreadPoolExecutor(50) as threads:
        with streams_in_every_dialect(server) as endings:
            dialects = itertools.islice(itertools.cycle(DIALECTS.values()), 50)
            others = [threads.submit(ask, server, dialect, ENDLESS) for dialect in dialects]
            wait_until(lambda: server.loaded()[0]["waiting"] == 49)
            server.process.terminate()
        said = {*endings.values(), *(reply.result() for reply in others)}
        assert said == {"The server is shutting down. Try again shortly."}
        assert server.process.wait(30) == 0
