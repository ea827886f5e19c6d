"""The servers in a benchmark, from `--against` to a running one whose requests are timed.

A `Peer` says how to start or reach a server. `serving` turns it into a `LiveServer`.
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
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import msgspec

from stoker.bench.prompts import Message
from stoker.bench.report import Api, TimedRequest
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client, Report, raise_reported
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.errors import ContextFullError, EngineError, InputError, ServerError, StokerError
from stoker.files import locked
from stoker.models.model import OPTIONS, Model
from stoker.processes import Child
from stoker.settings import CACHE_DIR, Settings

STOKER_COMMAND = (sys.executable, "-m", "stoker")
_URL_OPTIONS = ("model", "key-env", "label")
_PEER_FORMS = "Give a URL such as http://127.0.0.1:8080, llama-server[:ENGINE] or stoker[:ENGINE]."

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.005
_STOP_SECONDS = 60
_UNLOAD_SECONDS = 60
_UNLOAD_POLL_SECONDS = 0.02
_QUOTED_LINES = 8
_SCRATCH_PREFIX = "stoker-bench-"
_CACHE_VARIABLE = CACHE_DIR.names[0]

# Servers have different defaults, so nothing is left to them.
SAMPLING = {
    "temperature": 0,
    "top_k": 1,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "mirostat": 0,
    "seed": 1,
    "ignore_eos": True,
}
# Text that never repeats itself gives n-gram speculation nothing to draft.
_UNPREDICTABLE = {**SAMPLING, "temperature": 10, "top_k": 40}


@dataclass(frozen=True)
class ExternalPeer:
    """A server that someone else started. Even a stoker is then treated as any other server."""

    label: str
    model: str
    endpoint: Endpoint
    api: Api
    is_stoker = False


@dataclass(frozen=True)
class ManagedPeer:
    """A server that the benchmark starts."""

    label: str
    model: str
    program: tuple[str, ...]
    """The start of the command."""
    flags: Sequence[str]
    """The user's engine flags. They come last, so they win."""
    engine: Engine
    variables: Mapping[str, str]
    api: Api = "openai"
    key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """It is the same at every start, since stoker keeps conversations apart by key."""

    @property
    def command(self) -> tuple[str, ...]:
        """The command, which lacks only the address."""
        return (*self.program, *self.flags)

    @property
    def is_stoker(self) -> bool:
        return self.program[: len(STOKER_COMMAND)] == STOKER_COMMAND

    @property
    def has_router(self) -> bool:
        """Whether it can load and unload models."""
        return self.is_stoker or (not self.engine.is_wheel and "--models-max" in self.engine.help)

    def snapshot_files(self) -> list[Path]:
        return list(Path(self.variables[_CACHE_VARIABLE]).rglob("*")) if self.is_stoker else []


Peer = ExternalPeer | ManagedPeer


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


def choose_peers(
    settings: Settings,
    engine: Engine,
    model: Model,
    against: Sequence[str],
    flags: Sequence[str],
    api: Api,
    scratch: Path,
) -> list[Peer]:
    """Returns stoker and then the servers of `--against`, each with a distinct label."""
    projector = ("--mmproj", str(model.projector)) if model.projector else ()
    files = ("-m", str(model.weights[0]), *projector)

    def parse(text: str, number: int) -> Peer:
        if "://" in text:
            return _external_peer(text, model.name, api)
        program, _, selector = text.partition(":")
        if program not in ("stoker", "llama-server"):
            raise InputError(f"Cannot compare against {text!r}. {_PEER_FORMS}")
        own = Engines(settings).get(selector) if selector else engine
        if program == "llama-server":
            return ManagedPeer(text, model.name, (*own.command, *files), flags, own, own.env)
        # The model is given by name where it has one, so that its stored settings apply.
        source = files if model.origin == "file" else ("-m", model.name)
        serve = (*STOKER_COMMAND, "serve", *source)
        variables = {
            # Otherwise a tuned profile could choose another engine than the peers have.
            "STOKER_ENGINE": own.name,
            # Each stoker keeps its snapshots away from the others' and from the user's.
            _CACHE_VARIABLE: str(scratch / f"snapshots-{number}"),
        }
        return ManagedPeer(text, model.name, serve, flags, own, variables, api)

    peers: list[Peer] = []
    for number, text in enumerate(("stoker", *against)):
        peer = parse(text, number)
        if any(other.label == peer.label for other in peers):
            peer = replace(peer, label=f"{peer.label}#{number + 1}")
        peers.append(peer)
    return peers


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


class _Timings(msgspec.Struct):
    prompt_n: int
    predicted_n: int
    draft_n_accepted: int = 0


class _Event(Report):
    stop: bool = False
    timings: _Timings | None = None


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Status(msgspec.Struct):
    value: str


class _Listed(msgspec.Struct):
    id: str
    status: _Status


class _Listing(msgspec.Struct):
    data: list[_Listed]


@dataclass(frozen=True)
class LiveServer:
    """A peer that is ready for requests, which it times by the client's clock."""

    peer: Peer
    client: Client
    process_id: int | None
    started: float
    """The time of its start, by `time.perf_counter`."""

    @property
    def label(self) -> str:
        return self.peer.label

    def for_model(self, name: str) -> "LiveServer":
        return replace(self, peer=replace(self.peer, model=name))

    async def ask(self, prompt: Sequence[Message], reply_tokens: int) -> TimedRequest:
        """Times a chat in which drafted tokens count as speed, as they do for a user."""
        timed, _ = await self.chat(prompt, reply_tokens)
        return replace(timed, drafted_tokens=0)

    async def chat(
        self,
        messages: Sequence[Message],
        reply_tokens: int,
        sampling: Mapping[str, float] = SAMPLING,
        tools: Sequence[object] = (),
    ) -> tuple[TimedRequest, str]:
        """Returns the timings, and the reply as a client would send it back: without thinking."""
        arrivals: list[float] = []
        pieces: list[str] = []

        def on_text(text: str, is_thinking: bool) -> None:
            arrivals.append(time.perf_counter())
            pieces.append("" if is_thinking else text)

        body: dict[str, object] = {"model": self.peer.model, "messages": messages}
        if tools:
            body["tools"] = tools
        async with self.naming_errors():
            sent = time.perf_counter()
            if self.peer.api == "ollama":
                options = {name: value for name, value in sampling.items() if name in OPTIONS}
                body["options"] = {**options, "num_predict": reply_tokens}
                summary = await self.client.ollama_chat(body, on_text)
                prompt, cached = summary.prompt_eval_count, summary.prompt_eval_cached_count
                reply, drafted = summary.eval_count, 0
            else:
                body |= {**sampling, "max_tokens": reply_tokens}
                ending = await self.client.chat(body, on_text)
                prompt, cached = ending.prompt_tokens, ending.cached_tokens
                reply, drafted = ending.completion_tokens, ending.drafted_tokens
            finished = time.perf_counter()
            if prompt < 1:
                raise ServerError("It reports no token counts, so it cannot be measured.")
        # A word is a token or more, so a server that counted fewer skipped part of the prompt.
        words = sum(len(message["content"].split()) for message in messages)
        timed = TimedRequest(
            sent=sent,
            # A single token may have no text: half a character, or the tag that opens thinking.
            first_token=arrivals[0] if arrivals else finished,
            finished=finished,
            prompt_tokens=prompt,
            cached_tokens=cached,
            reply_tokens=reply,
            read_whole_prompt=prompt - (cached or 0) >= words,
            drafted_tokens=drafted,
        )
        return timed, "".join(pieces)

    async def complete(self, prompt: Sequence[int], reply_tokens: int) -> TimedRequest:
        """Times tokens that go in with no chat template and no cache. Drafts do not count."""
        client = self.client
        body = {"model": self.peer.model, "prompt": prompt, "n_predict": reply_tokens}
        body |= {**_UNPREDICTABLE, "stream": True, "cache_prompt": False}
        sent, first_token = time.perf_counter(), None
        async with self.naming_errors(), client.request("/completion", body) as response:
            async for data in client.events(response):
                elapsed = time.perf_counter() - sent
                first_token = first_token or elapsed
                event = client.decoded(_Event, data, "/completion")
                raise_reported(event)
                if event.stop and (counts := event.timings):
                    return TimedRequest(
                        sent=0,
                        first_token=first_token,
                        finished=elapsed,
                        prompt_tokens=counts.prompt_n,
                        cached_tokens=None,
                        reply_tokens=counts.predicted_n,
                        read_whole_prompt=counts.prompt_n >= len(prompt),
                        drafted_tokens=counts.draft_n_accepted,
                    )
            raise client.cut_short()

    async def count_tokens(self, text: str) -> int:
        async with self.naming_errors():
            body = {"model": self.peer.model, "content": text}
            return len((await self.client.fetch(_Tokens, "/tokenize", body)).tokens)

    async def unload(self) -> None:
        """Returns when the model's process has ended. llama-server's router answers sooner."""
        client, model = self.client, self.peer.model
        async with self.naming_errors():
            if self.peer.is_stoker:
                await client.unload(model)
                return
            await client.fetch(dict, "/models/unload", {"model": model})
            for _ in range(round(_UNLOAD_SECONDS / _UNLOAD_POLL_SECONDS)):
                listing = await client.fetch(_Listing, "/models")
                if _Listed(model, _Status("unloaded")) in listing.data:
                    return
                await asyncio.sleep(_UNLOAD_POLL_SECONDS)
        raise EngineError(f"{self.label} did not unload its model. Run the benchmark again.")

    @asynccontextmanager
    async def naming_errors(self) -> AsyncIterator[None]:
        """Adds the server's label, and a hint, to the error of a failed request."""
        try:
            yield
        except ServerError as error:
            said, hint = str(error).rstrip("."), await self._hint(error)
            raise StokerError(f"{self.label} failed: {said}. {hint}".strip()) from error

    async def _hint(self, error: ServerError) -> str:
        if isinstance(error, ContextFullError):
            return "Lower the workload's sizes or --rounds, or give it a larger context."
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return "Put its key in a variable, and add ,key-env=VARIABLE to its URL."
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
            with suppress(ServerError):
                names = [model.id for model in await self.client.models()]
                if self.peer.model not in names and isinstance(self.peer, ExternalPeer):
                    return f"Add ,model=NAME to its URL. It has: {', '.join(names) or 'no model'}."
        return ""


@asynccontextmanager
async def serving(peer: Peer, load_timeout: float) -> AsyncIterator[LiveServer]:
    """Starts a managed peer on a free loopback port, or connects to an external one."""
    if isinstance(peer, ExternalPeer):
        async with Client(peer.endpoint) as client:
            yield LiveServer(peer, client, None, time.perf_counter())
        return
    port = _free_port()
    command = (*peer.command, "--host", _LOOPBACK, "--port", str(port))
    async with Client(Endpoint(f"http://{_LOOPBACK}:{port}", peer.key)) as client:
        with tempfile.TemporaryFile() as log:
            started = time.perf_counter()
            with closing(Child(command, output=log, env=_environment(peer))) as child:
                try:
                    if failure := await _wait_until_ready(client, child, started + load_timeout):
                        raise EngineError(f"{peer.label} {failure}. It said:\n{_tail(log)}")
                    yield LiveServer(peer, client, child.process.pid, started)
                finally:
                    _stop(child)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port: int = probe.getsockname()[1]
        return port


def _environment(peer: ManagedPeer) -> dict[str, str]:
    """Drops llama-server's variables, so that the command in the report says everything."""
    inherited = {
        name: text for name, text in os.environ.items() if not name.startswith("LLAMA_ARG")
    }
    own = {"LLAMA_API_KEY": peer.key, "STOKER_API_KEY": peer.key, "STOKER_TRAFFIC": "off"}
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
