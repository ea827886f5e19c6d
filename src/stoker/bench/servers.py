"""The servers in a benchmark: parsing `--against`, and starting and stopping them."""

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

from stoker.bench.timing import Api
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client
from stoker.client.wire import ContextFullError, ServerError
from stoker.engine.info import Engine
from stoker.errors import EngineError, InputError, StokerError
from stoker.files import locked
from stoker.models.model import Model
from stoker.processes import Child
from stoker.settings import CACHE_DIR, Settings

STOKER_COMMAND = (sys.executable, "-m", "stoker")
_URL_OPTIONS = ("model", "key-env", "label")
_PEER_FORMS = "Give a URL such as http://127.0.0.1:8080, llama-server[:ENGINE] or stoker[:ENGINE]."

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.005
_STOP_SECONDS = 60
_QUOTED_LINES = 8
_SCRATCH_PREFIX = "stoker-bench-"
_CACHE_VARIABLE = CACHE_DIR.names[0]


@dataclass(frozen=True)
class ExternalPeer:
    """A server that someone else started."""

    label: str
    model: str
    endpoint: Endpoint
    api: Api

    @property
    def is_stoker(self) -> bool:
        """Even a stoker counts as any other server when the benchmark did not start it."""
        return False


@dataclass(frozen=True)
class ManagedPeer:
    """A server that the benchmark starts. The command lacks only the address."""

    label: str
    model: str
    command: tuple[str, ...]
    engine: Engine
    variables: Mapping[str, str]
    api: Api = "openai"
    key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """It is the same at every start, since stoker keeps conversations apart by key."""

    @property
    def is_stoker(self) -> bool:
        return self.command[: len(STOKER_COMMAND)] == STOKER_COMMAND


Peer = ExternalPeer | ManagedPeer


@dataclass(frozen=True)
class LiveServer:
    """A peer that is ready for requests."""

    peer: Peer
    client: Client
    process_id: int | None
    started: float
    """The time of its start, by `time.perf_counter`."""

    @property
    def label(self) -> str:
        return self.peer.label


def stoker_peer(
    label: str, model: Model, engine: Engine, flags: Sequence[str], api: Api
) -> ManagedPeer:
    # The model is given by name where it has one, so that its stored settings apply.
    source = _file_flags(model) if model.origin == "file" else ("-m", model.name)
    # Otherwise a tuned profile could choose another engine than the peers have.
    variables = {"STOKER_ENGINE": engine.name}
    command = (*STOKER_COMMAND, "serve", *source, *flags)
    return ManagedPeer(label, model.name, command, engine, variables, api)


def parse_peer(
    text: str,
    model: Model,
    flags: Sequence[str],
    api: Api,
    find_engine: Callable[[str | None], Engine],
) -> Peer:
    """Parses one value of `--against`."""
    if "://" in text:
        return _external_peer(text, model.name, api)
    program, _, selector = text.partition(":")
    if program == "stoker":
        engine = find_engine(selector or None)
        return stoker_peer(text, model, engine, flags, api)
    if program == "llama-server":
        engine = find_engine(selector or None)
        return ManagedPeer(
            text, model.name, (*engine.command, *_file_flags(model), *flags), engine, engine.env
        )
    raise InputError(f"Cannot compare against {text!r}. {_PEER_FORMS}")


@asynccontextmanager
async def serving(peer: Peer, load_timeout: float) -> AsyncIterator[LiveServer]:
    """Starts a managed peer on a free loopback port, or connects to an external one."""
    if isinstance(peer, ExternalPeer):
        async with Client(peer.endpoint) as client:
            yield LiveServer(peer, client, None, time.perf_counter())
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
                    yield LiveServer(peer, client, child.process.pid, started)
                finally:
                    _stop(child)


@asynccontextmanager
async def naming_errors(server: LiveServer) -> AsyncIterator[None]:
    """Adds the server's label, and a hint, to the error of a failed request."""
    try:
        yield
    except ServerError as error:
        said, hint = str(error).rstrip("."), await _hint(server, error)
        raise StokerError(f"{server.label} failed: {said}. {hint}".strip()) from error


def require_timed(label: str, workload: str, value: float) -> float:
    """Returns the value if it is above 0, as a ratio needs it to be."""
    if value <= 0:
        raise StokerError(
            f"{label} ended its reply in {workload} too soon to be timed. "
            "Check that it has a chat model, or leave that workload out with --workload."
        )
    return value


@contextmanager
def scratch_folder(settings: Settings) -> Iterator[Path]:
    """Makes the run's temporary folder, and removes those that killed runs left.

    It is on the disk that holds the user's snapshots, so that restoring takes as long as it would.
    """
    real = settings.paths.conversations.resolve()
    # On Windows, Path.is_mount needs Python 3.12.
    parent = real if os.path.ismount(real) else real.parent
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_SCRATCH_PREFIX}*/lock"):
        with suppress(OSError), locked(lock, timeout=0):
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent) as name,
        locked(Path(name, "lock")),
    ):
        yield Path(name)


def with_own_caches(peers: Sequence[Peer], scratch: Path) -> list[Peer]:
    """Gives each stoker a snapshot folder of its own, away from the user's conversations."""

    def apart(peer: ManagedPeer, number: int) -> ManagedPeer:
        own = {_CACHE_VARIABLE: str(scratch / f"snapshots-{number}")}
        return replace(peer, variables={**peer.variables, **own})

    return [
        apart(peer, number) if isinstance(peer, ManagedPeer) and peer.is_stoker else peer
        for number, peer in enumerate(peers)
    ]


def snapshot_files(peer: ManagedPeer) -> list[Path]:
    return list(Path(peer.variables[_CACHE_VARIABLE]).rglob("*")) if peer.is_stoker else []


def _file_flags(model: Model) -> tuple[str, ...]:
    projector = ("--mmproj", str(model.projector)) if model.projector else ()
    return ("-m", str(model.weights[0]), *projector)


def _external_peer(text: str, model: str, api: Api) -> ExternalPeer:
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
    return ExternalPeer(
        options.get("label", url), options.get("model", model), Endpoint(url, key), api
    )


def _base_url(address: str) -> str:
    try:
        parts = urlsplit(address)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise InputError(f"Cannot compare against {address!r}. {_PEER_FORMS}")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "A URL for --against takes no password and no query, as it is shown in the report. "
            "Give a key with URL,key-env=VARIABLE."
        )
    path = re.sub(r"(/v1)?(/chat/completions)?$|/api(/chat)?$", "", parts.path.rstrip("/"), count=1)
    return f"{parts.scheme}://{parts.netloc}{path}"


async def _hint(server: LiveServer, error: ServerError) -> str:
    if isinstance(error, ContextFullError):
        return "Lower the workload's sizes or --rounds, or give it a larger context."
    if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "Put its key in a variable, and add ,key-env=VARIABLE to its URL."
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
        with suppress(ServerError):
            names = [model.id for model in await server.client.models()]
            if server.peer.model not in names and isinstance(server.peer, ExternalPeer):
                return f"Add ,model=NAME to its URL. It has: {', '.join(names) or 'no model'}."
    return ""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port: int = probe.getsockname()[1]
        return port


def _environment(peer: ManagedPeer, key: str) -> dict[str, str]:
    """Drops llama-server's variables, so that the command in the report says everything."""
    inherited = {
        name: text for name, text in os.environ.items() if not name.startswith("LLAMA_ARG")
    }
    own = {"LLAMA_API_KEY": key, "STOKER_API_KEY": key, "STOKER_TRAFFIC": "off"}
    # Another server's turn can outlast the time for which stoker keeps an idle model.
    own["STOKER_KEEP_ALIVE"] = "-1"
    return {**inherited, **peer.variables, **own}


async def _wait_until_ready(client: Client, child: Child, deadline: float) -> str | None:
    """Returns what went wrong, or None once the server is ready."""
    while not ((health := await client.health(seconds=1)) and health.status == HTTPStatus.OK):
        if (status := child.process.poll()) is not None:
            return f"ended with status {status} before it was ready"
        if time.perf_counter() > deadline:
            return "was not ready within STOKER_LOAD_TIMEOUT"
        await asyncio.sleep(_POLL_SECONDS)
    return None


def _stop(child: Child) -> None:
    """Lets the server stop its own engine, so that none is still exiting in the next sample."""
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.process.wait(_STOP_SECONDS)


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
    return "\n".join(log.read().decode(errors="replace").splitlines()[-_QUOTED_LINES:])
