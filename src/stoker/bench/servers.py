"""Starts a peer on a free loopback port, or connects to one that runs."""

import asyncio
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import IO

from stoker.bench.peers import Launch, Peer, Running
from stoker.client.http import Client
from stoker.client.wire import ContextFullError, ServerError
from stoker.errors import EngineError, StokerError
from stoker.facts.endpoint import Endpoint
from stoker.processes import Child

# An engine's threads spin for a moment after a request, on the cores that the next server needs.
SETTLE_SECONDS = 0.05
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.005
_STOP_SECONDS = 60
_QUOTED_LINES = 8


@dataclass(frozen=True)
class Server:
    peer: Peer
    client: Client
    process_id: int | None
    started: float
    """On `time.perf_counter`."""


@asynccontextmanager
async def serving(peer: Peer, load_timeout: float) -> AsyncIterator[Server]:
    if isinstance(peer, Running):
        async with Client(peer.endpoint) as client:
            yield Server(peer, client, None, time.perf_counter())
        return
    port, key = _free_port(), peer.key
    command = (*peer.command, "--host", _LOOPBACK, "--port", str(port))
    async with Client(Endpoint(f"http://{_LOOPBACK}:{port}", key)) as client:
        with tempfile.TemporaryFile() as log:
            started = time.perf_counter()
            with closing(Child(command, output=log, env=_environment(peer, key))) as child:
                try:
                    if failure := await _wait_until_ready(client, child, started + load_timeout):
                        raise EngineError(f"{peer.label} {failure}. It said:\n{_tail(log)}")
                    yield Server(peer, client, child.process.pid, started)
                finally:
                    _stop(child)


@asynccontextmanager
async def blaming(server: Server) -> AsyncIterator[None]:
    """Names the server in the failure of a request, with what may help."""
    try:
        yield
    except ServerError as error:
        said, hint = str(error).rstrip("."), await _hint(server, error)
        raise StokerError(f"{server.peer.label} failed: {said}. {hint}".strip()) from error


def scored(server: Server, workload: str, value: float) -> float:
    """A ratio needs a value above 0."""
    if value <= 0:
        raise StokerError(
            f"{server.peer.label} ended its reply in {workload} too soon to be timed. "
            "Check that it has a chat model, or leave that workload out with --workload."
        )
    return value


async def _hint(server: Server, error: ServerError) -> str:
    if isinstance(error, ContextFullError):
        return "Lower the workload's sizes or --rounds, or give it a larger context."
    if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "Put its key in a variable, and add ,key-env=VARIABLE to its URL."
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
        with suppress(ServerError):
            names = [model.id for model in await server.client.models()]
            if server.peer.model not in names and isinstance(server.peer, Running):
                return f"Add ,model=NAME to its URL. It has: {', '.join(names) or 'no model'}."
    return ""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port: int = probe.getsockname()[1]
        return port


def _environment(peer: Launch, key: str) -> dict[str, str]:
    """Without llama-server's variables, the command in the report is all that was asked for."""
    inherited = {
        name: text for name, text in os.environ.items() if not name.startswith("LLAMA_ARG")
    }
    own = {"LLAMA_API_KEY": key, "STOKER_API_KEY": key, "STOKER_TRAFFIC": "off"}
    # Another server's turn can outlast the time for which stoker keeps an idle model.
    own["STOKER_KEEP_ALIVE"] = "-1"
    return {**inherited, **peer.variables, **own}


async def _wait_until_ready(client: Client, child: Child, deadline: float) -> str | None:
    """What went wrong, if anything did."""
    while not ((health := await client.health(seconds=1)) and health.status == HTTPStatus.OK):
        if (status := child.process.poll()) is not None:
            return f"ended with status {status} before it was ready"
        if time.perf_counter() > deadline:
            return "was not ready within STOKER_LOAD_TIMEOUT"
        await asyncio.sleep(_POLL_SECONDS)
    return None


def _stop(child: Child) -> None:
    """Lets it stop its own engine, so that nothing is still dying during the next sample."""
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.process.wait(_STOP_SECONDS)


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
    return "\n".join(log.read().decode(errors="replace").splitlines()[-_QUOTED_LINES:])
