"""A model over two real RPC workers of the built engine, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
from dataclasses import dataclass

import psutil
import pytest

from stoker.units import MIB
from tests.support.commands import STOKER, stoker
from tests.support.requests import CAPITAL, user
from tests.support.server import serving, wait_until


@dataclass
class Worker:
    address: str
    process: subprocess.Popen
    log: str

    @property
    def program(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return next(child for child in children if "rpc-server" in child.name())


@contextlib.contextmanager
def working(engine, log_path):
    with log_path.open("wb") as log:
        command = [*STOKER, "engine", "worker", "--port", "0", "--threads", "1"]
        env = {**os.environ, "STOKER_ENGINE": str(engine)}
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def listening():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                for connection in child.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        return "{}:{}".format(*connection.laddr)
        return None

    try:
        yield Worker(wait_until(listening), process, log_path.read_text())
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def workers(built_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_ENGINE", str(built_engine))
    with working(built_engine, tmp_path / "a") as a, working(built_engine, tmp_path / "b") as b:
        yield a, b


def ask(server, model="chat", **options):
    options |= {"temperature": 0, "num_predict": 12}
    body = {"model": model, "messages": user(CAPITAL), "stream": False, "options": options}
    return server.call("/api/chat", body)


@pytest.mark.full
def test_a_model_that_does_not_fit_here_runs_on_two_workers(workers, models):
    weights, rpc = models["chat"].weights[0], ("--rpc", ",".join(w.address for w in workers))
    assert all(w.address.startswith("127.0.0.1:") and "no authentication" in w.log for w in workers)
    alone = json.loads(stoker("plan", weights, "-c", 512, "--json").stdout)["memory"]
    small = {"STOKER_MAX_MEMORY": f"{(alone['total'] - alone['weights'] // 3) // MIB}M"}
    assert "STOKER_MAX_MEMORY" in stoker("plan", weights, "-c", 512, env=small, status=1).stderr

    for name in ("chat", "other"):
        stoker("import", weights, name)
    planned = json.loads(stoker("plan", "chat", *rpc, "-c", 512, "--json", env=small).stdout)
    with serving(*rpc, "-c", 512, "-t", 1, env=small) as server:
        assert "Paris" in ask(server).json["message"]["content"]
        assert "no authentication" in server.log
        held = server.call("/stoker/ps").json["models"][0]["weights"]
        for worker, device in zip(workers, planned["devices"][1:], strict=True):
            assert held[f"RPC0[{worker.address}]"] == pytest.approx(device["weights"], rel=0.01)

        # A worker serves one engine, so another launch must take the place of the first.
        assert "Paris" in ask(server, "other", num_batch=64).json["message"]["content"]
        assert server.log.count("(log: ") == 2 and len(server.engines()) == 1

        workers[1].program.kill()
        assert workers[1].process.wait(30) == 1
        lost = ask(server, "other", num_batch=64)
        assert lost.status >= 500 and workers[1].address in lost.json["error"]


def test_the_embedded_engine_says_that_it_has_no_worker():
    assert "stoker engine build" in stoker("engine", "worker", status=2).stderr


@pytest.mark.full
def test_a_worker_that_is_absent_and_a_port_that_is_taken_are_named(built_engine, models):
    env = {"STOKER_ENGINE": built_engine}
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        rpc = ("--rpc", f"127.0.0.1:{port}")
        absent = stoker("plan", models["chat"].weights[0], *rpc, env=env, status=1)
        assert f"127.0.0.1:{port} cannot be reached" in absent.stderr
        refused = stoker("engine", "worker", "--port", port, env=env, status=2)
        assert f"Cannot listen on 127.0.0.1:{port}" in refused.stderr
