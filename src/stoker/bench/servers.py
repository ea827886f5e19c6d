"""Starts a peer on a free loopback port, or connects to one that runs.

The servers in a comparison, and what `--against` says about them.

A run's own folder, which keeps it away from the user's saved conversations.
"""

import asyncio
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import filelock

from stoker.bench.timing import Api
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client
from stoker.client.wire import ContextFullError, ServerError
from stoker.engine.info import Engine
from stoker.errors import EngineError, InputError, StokerError
from stoker.models.model import Model
from stoker.processes import Child
from stoker.settings import CACHE_DIR, Settings

STOKER_COMMAND = (sys.executable, "-m", "stoker")
_URL_OPTIONS = ("model", "key-env", "label")
_FORMS = "Give a URL such as http://127.0.0.1:8080, llama-server[:ENGINE] or stoker[:ENGINE]."


@dataclass(frozen=True)
class Running:
    """A server that someone else started."""

    label: str
    model: str
    endpoint: Endpoint
    api: Api


@dataclass(frozen=True)
class Launch:
    """A server that the benchmark starts. The command lacks only the address."""

    label: str
    model: str
    command: tuple[str, ...]
    engine: Engine
    variables: Mapping[str, str]
    api: Api = "openai"
    key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """The same at every start, since stoker keeps conversations apart by key."""

    @property
    def is_stoker(self) -> bool:
        return self.command[: len(STOKER_COMMAND)] == STOKER_COMMAND


Peer = Running | Launch


def stoker_launch(
    label: str, model: Model, engine: Engine, flags: Sequence[str], api: Api
) -> Launch:
    # By name where it has one, so that whatever is stored with the model applies.
    source = _file_flags(model) if model.origin == "file" else ("-m", model.name)
    # Or else a tuned profile could choose another engine than the one that is compared with.
    variables = {"STOKER_ENGINE": engine.name}
    command = (*STOKER_COMMAND, "serve", *source, *flags)
    return Launch(label, model.name, command, engine, variables, api)


def parse_peer(
    text: str,
    model: Model,
    flags: Sequence[str],
    api: Api,
    find_engine: Callable[[str | None], Engine],
) -> Peer:
    if "://" in text:
        return _running(text, model.name, api)
    program, _, selector = text.partition(":")
    if program == "stoker":
        engine = find_engine(selector or None)
        return stoker_launch(text, model, engine, flags, api)
    if program == "llama-server":
        engine = find_engine(selector or None)
        return Launch(text, model.name, (*engine.command, *_file_flags(model), *flags), engine, {})
    raise InputError(f"Cannot compare against {text!r}. {_FORMS}")


def _file_flags(model: Model) -> tuple[str, ...]:
    projector = ("--mmproj", str(model.projector)) if model.projector else ()
    return ("-m", str(model.weights[0]), *projector)


def _running(text: str, model: str, api: Api) -> Running:
    address, *pairs = (part.strip() for part in text.split(","))
    options = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if name not in _URL_OPTIONS or not value:
            raise InputError(
                f"--against has no option {name!r}, or its value is missing. "
                "Write URL,model=NAME,key-env=VARIABLE,label=TEXT; each is optional."
            )
        options[name] = value
    url = _base_url(address)
    key = None
    if (variable := options.get("key-env")) and not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"The variable named by key-env for {url} is not set. Put the key in it.")
    return Running(options.get("label", url), options.get("model", model), Endpoint(url, key), api)


def _base_url(address: str) -> str:
    try:
        parts = urlsplit(address)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise InputError(f"Cannot compare against {address!r}. {_FORMS}")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "A URL for --against takes no password and no query, as it is shown in the report. "
            "Give a key with URL,key-env=VARIABLE."
        )
    path = re.sub(r"(/v1)?(/chat/completions)?$|/api(/chat)?$", "", parts.path.rstrip("/"), count=1)
    return f"{parts.scheme}://{parts.netloc}{path}"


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


_PREFIX = "stoker-bench-"
_SNAPSHOTS = CACHE_DIR.names[0]


@contextmanager
def scratch_folder(settings: Settings) -> Iterator[Path]:
    """On the disk that holds the real snapshots. What a killed run left there is removed."""
    real = settings.paths.conversations.resolve()
    # On Windows, Path.is_mount needs Python 3.12.
    parent = real if os.path.ismount(real) else real.parent
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_PREFIX}*/lock"):
        with suppress(OSError), filelock.FileLock(lock, blocking=False):
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as name,
        filelock.FileLock(Path(name, "lock")),
    ):
        yield Path(name)


def isolated(peers: Sequence[Peer], scratch: Path) -> list[Peer]:
    """Each stoker with snapshots of its own."""

    def apart(peer: Launch, number: int) -> Launch:
        own = {_SNAPSHOTS: str(scratch / f"snapshots-{number}")}
        return replace(peer, variables={**peer.variables, **own})

    return [
        apart(peer, number) if isinstance(peer, Launch) and peer.is_stoker else peer
        for number, peer in enumerate(peers)
    ]


def snapshots_of(peer: Launch) -> list[Path]:
    return list(Path(peer.variables[_SNAPSHOTS]).rglob("*")) if peer.is_stoker else []
