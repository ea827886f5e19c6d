"""Engines that die or hang, and those that are only slow."""

import asyncio
import contextlib
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.dialects import DIALECTS, WHOLE
from stoker.engine.log import EngineLog
from stoker.engine.process import EngineProcess
from stoker.engine.programs import embedded_program
from tests.faults.clients import CHAT, ENDLESS, ask, sent, streams_in_every_dialect
from tests.support.engines import write_program
from tests.support.server import wait_until

pytestmark = pytest.mark.usefixtures("tiny")

# Its HTTP threads live, as those of an engine that waits for a GPU or for a remote worker.
BLOCKED_ENGINE = """
import http.server, socketserver, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
socketserver.UnixStreamServer(sys.argv[-1], Handler).serve_forever()
"""
BUSY_ENGINE = """
import http.server, socketserver, sys, threading, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nllamacpp:n_decode_total %d" % BATCHES)
threading.Thread(target=socketserver.UnixStreamServer(sys.argv[-1], Handler).serve_forever).start()
while True:
    pass
"""


@pytest.mark.parametrize(
    ("number", "said"),
    [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "neither answered nor ran")],
)
def test_streams_end_with_an_error_and_waiting_requests_get_a_new_engine(start, number, said):
    with start("-np", 7, "-kvu", STOKER_HANG_TIMEOUT=1) as server, ThreadPoolExecutor(7) as threads:
        with streams_in_every_dialect(server) as endings:
            queued = [threads.submit(ask, server, dialect) for dialect in DIALECTS.values()]
            wait_until(lambda: server.loaded()[0]["waiting"] == len(queued))
            server.engines()[0].send_signal(number)
        assert [name for name, ending in endings.items() if said not in ending] == [], endings
        assert {reply.result() for reply in queued} == {WHOLE}


@pytest.mark.full
def test_kills_amid_short_requests_fail_none_without_a_word(start):
    """They find requests at every step: counting tokens, restoring, waiting for their turn."""
    endings = []

    def keep_asking(dialect, stream):
        while len(killed) < 4:
            endings.append(ask(server, dialect, 4, prompt=dialect.path * 40, stream=stream))

    killed = []
    with start("-np", 8, "-kvu") as server, ThreadPoolExecutor(14) as threads:
        clients = [
            threads.submit(keep_asking, d, s) for d in DIALECTS.values() for s in (False, True)
        ]
        try:
            while len(killed) < 4:
                goal = len(endings) + 40
                wait_until(lambda goal=goal: len(endings) > goal)
                killed.append(server.engines()[0].kill())
        finally:
            killed += [None] * 4
        for client in clients:
            client.result()
    assert {ending for ending in endings if "killed by SIGKILL" not in ending} == {WHOLE}


@pytest.mark.full
def test_an_engine_that_froze_while_idle_is_replaced_even_if_its_clients_give_up(start):
    with start(STOKER_HANG_TIMEOUT=1) as server:
        assert ask(server) == WHOLE
        server.engines()[0].suspend()
        assert ask(server, stream=True) == WHOLE
        server.engines()[0].suspend()
        with sent(server, CHAT.path, CHAT.body("tiny", "Hi", ENDLESS, stream=True)):
            wait_until(lambda: server.loaded()[0]["slots_in_use"])
        wait_until(lambda: server.log.count("neither answered nor ran") == 2, 30)


@pytest.mark.full
def test_an_engine_that_freezes_while_it_loads_is_given_up(start, tmp_path):
    mark, engine = shlex.quote(str(tmp_path / "froze")), shlex.join(embedded_program().command)
    script = f"""#!/bin/sh
case "$*" in *sha256-*) [ -e {mark} ] || {{ touch {mark}; kill -STOP $$; }} ;; esac
exec {engine} "$@"
"""
    program = write_program(tmp_path / "llama-server", script)
    with start(STOKER_ENGINE=program, STOKER_LOAD_TIMEOUT=2) as server:
        assert "made no progress for 2 s" in ask(server)
        wait_until(lambda: ask(server) == WHOLE)
        assert "less speculation" not in server.log


@pytest.mark.full
def test_a_silent_prefill_is_no_hang(start):
    with start("-c", 32768, "-b", 32768, "-np", 1, STOKER_HANG_TIMEOUT=0.6) as server:
        for tokens in (8000, 16000, 32000):
            body = {"model": "tiny", "prompt": "a" * tokens, "n_predict": 1, "cache_prompt": False}
            if (
                seconds := server.call("/completion", body).json["timings"]["prompt_ms"] / 1000
            ) > 2:
                break
        assert "killed" not in server.log
    if seconds <= 2:
        pytest.skip("no prefill is slow enough on this machine")


@pytest.mark.parametrize(
    ("batches", "longest_batch", "is_killed"),
    [("7", 0.2, True), ("7", 60, False), ("time.monotonic_ns()", 0, False)],
    ids=["spinning", "amid a long batch", "silent between batches"],
)
def test_a_busy_engine_is_killed_only_if_it_finishes_no_batch_in_time(
    tmp_path, batches, longest_batch, is_killed
):
    async def supervise():
        command = [sys.executable, "-c", BUSY_ENGINE.replace("BATCHES", batches)]
        process = EngineProcess(command, {}, EngineLog(tmp_path), hang_seconds=0.6)
        process.watchdog.longest_batch = lambda: longest_batch
        try:
            await process.wait_until_ready(60)
            with process.watchdog.expecting(), contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait_for_exit(), 30 if is_killed else 2)
            return process.describe_exit() if process.has_exited else ""
        finally:
            await process.stop()

    ending = asyncio.run(supervise())
    assert "without progress" in ending if is_killed else not ending


def test_a_blocked_engine_has_the_whole_timeout_and_only_while_a_request_waits(tmp_path):
    async def supervise():
        command, log = [sys.executable, "-c", BLOCKED_ENGINE], EngineLog(tmp_path)
        process = EngineProcess(command, {}, log, hang_seconds=0.3)
        try:
            await process.wait_until_ready(60)
            for _ in range(10):
                with process.watchdog.expecting():
                    await asyncio.sleep(0.07)
            assert not process.has_exited
            with process.watchdog.expecting(), contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait_for_exit(), 30)
            return process.describe_exit()
        finally:
            await process.stop()

    assert "did no work on a request for 0.3 s" in asyncio.run(supervise())
