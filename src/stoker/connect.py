"""Connects to a model: on the running server if that has it, or else on a private one.

A private server runs in this process, on a loopback port with a key of its own. Either way the
caller gets a `ModelClient`, so there is one path to inference. Nothing here uses the terminal.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, Protocol, TypeVar

from stoker.client.endpoint import Endpoint
from stoker.client.http import Client, explaining_refused_key
from stoker.client.management import follow
from stoker.client.model import ModelClient
from stoker.engine.info import Engine
from stoker.errors import NotFoundError, ServerError, StokerError
from stoker.models.model import Model, Options
from stoker.models.names import is_hub_address, plain_name
from stoker.models.store import DamagedModelError, Store
from stoker.notes import Note, OnProgress
from stoker.settings import DEFAULT_HOST, Settings

Result = TypeVar("Result")
ProgressScope = Callable[[], AbstractContextManager[OnProgress]]
"""Gives the callback for one download or conversion, for as long as that lasts."""

_PROBE_SECONDS = 2
_POLL_SECONDS = 0.05
_NOT_SERVED = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)
"""The statuses for a name that is invalid, unknown, or that of a damaged model."""


class Runner(Protocol):
    """Runs a coroutine to its end, always on the same event loop, as `asyncio.Runner` does."""

    def run(self, coro: Coroutine[Any, Any, Result]) -> Result: ...


@dataclass(frozen=True)
class FoundModel:
    name: str
    local: Model | None = None
    """The files for a private server to load. It is None if the running server has the model."""


def anchored(reference: str, settings: Settings) -> str:
    """Makes a path absolute and leaves a name as it is. A stored name outranks a file."""
    path = os.path.expanduser(reference)  # noqa: PTH111 - it leaves an unknown ~user be
    if not is_stored(reference, settings) and (os.path.lexists(path) or path.startswith(".")):
        return str(Path(path).absolute())
    return path


def is_stored(reference: str, settings: Settings) -> bool:
    try:
        Store(settings.paths).find(reference)
    except StokerError:
        return False
    return True


class Connector:
    """Finds models, and holds the connection to one at a time.

    Its methods block, and run their requests on `runner`. Downloads run between those steps of
    the event loop, where Ctrl-C reaches them.
    """

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        on_note: Callable[[Note], None],
        progress: ProgressScope,
        *,
        server_pulls: bool = False,
        key_in_url: bool = False,
    ) -> None:
        """With `server_pulls`, the running server pulls a missing model, if it keeps a store.

        With `key_in_url`, a private server's URL is all that another client needs.
        """
        self.settings = settings
        self.runner = runner
        self._server_pulls = server_pulls
        self._key_in_url = key_in_url
        self._on_note = on_note
        self._progress = progress
        self._running = AsyncExitStack()
        self._private = AsyncExitStack()

    def find(self, reference: str) -> FoundModel:
        """Finds a name or an absolute path. Raises NotFoundError if it would have to be pulled."""
        if served := self._served(reference):
            return served
        from stoker.fetch.pull import obtain

        with self._progress() as on_progress:
            model = obtain(reference, self.settings, on_progress, offline=True)
        return self._served_or_local(model, reference)

    def find_or_pull(self, reference: str, *, insecure: bool = False) -> FoundModel:
        """Pulls what `find` misses."""
        try:
            return self.find(reference)
        except DamagedModelError:
            if not is_hub_address(reference):
                raise
        except NotFoundError:
            from stoker.fetch.pull import is_pullable

            if not is_pullable(reference):
                raise
        from stoker.fetch.pull import pull_model

        puller = self._server if self._server_pulls else None
        with self._progress() as on_progress:
            if puller and self.runner.run(puller.keeps_a_store()):
                body = {"model": reference, "insecure": insecure}
                self.runner.run(follow(puller, "/api/pull", body, on_progress))
                return FoundModel(reference)
            model = pull_model(reference, self.settings, on_progress, insecure=insecure)
        return self._served_or_local(model, reference)

    def connect(
        self, found: FoundModel, parameters: Options | None = None, engine: Engine | None = None
    ) -> ModelClient:
        """Returns a client of the model, and starts a private server if it needs one.

        That server first loads the model for `parameters`, on `engine` or the machine's. Any
        earlier one is stopped first, so that two models are never loaded at once.
        """
        self.disconnect()
        if found.local:
            engine = engine or self._machines_engine()
            client = self.runner.run(self._start_private(found.local, parameters or {}, engine))
        else:
            assert self._server, "only a running server finds a model without files"
            client = self._server
        if self.settings.no_history:
            client.forbid_saving()
        return ModelClient(client, found.name)

    def disconnect(self) -> None:
        """Stops the private server, if there is one."""
        self.runner.run(self._private.aclose())

    async def aclose(self) -> None:
        async with self._running:
            await self._private.aclose()

    def _machines_engine(self) -> Engine:
        from stoker.engine.advisor import engine_for_machine

        with self._progress() as on_progress:
            engine, notes = engine_for_machine(self.settings, on_progress)
        for note in notes:
            self._on_note(note)
        return engine

    async def _start_private(self, model: Model, parameters: Options, engine: Engine) -> Client:
        from stoker.server.serve import private_server

        server = private_server(
            self.settings, engine, model, parameters, key_in_url=self._key_in_url
        )
        endpoint = await self._private.enter_async_context(server)
        return await self._private.enter_async_context(Client(endpoint))

    def _served_or_local(self, model: Model, reference: str) -> FoundModel:
        """Asks the server again: it may share the store, and so have what was just pulled."""
        if not Path(reference).is_absolute() and self._server:
            if served := self._served(model.name):
                return served
            self._note_private(f"The server at {self._server.url} does not serve it")
        return FoundModel(model.name, model)

    def _served(self, reference: str) -> FoundModel | None:
        if Path(reference).is_absolute() or not self._server:
            return None
        with explaining_refused_key(self._server.url):
            name = self.runner.run(_served_name(self._server, reference))
        return FoundModel(name) if name else None

    @cached_property
    def _server(self) -> Client | None:
        return self.runner.run(self._probe())

    async def _probe(self) -> Client | None:
        endpoint = Endpoint(self.settings.address.url, self.settings.api_key)
        client = await self._running.enter_async_context(Client(endpoint))
        if await client.is_stoker(_PROBE_SECONDS):
            return client
        if not endpoint.url.startswith(f"http://{DEFAULT_HOST}:"):
            self._note_private(f"No stoker server answers at {endpoint.url}")
        return None

    def _note_private(self, cause: str) -> None:
        self._on_note(Note("private-server", f"{cause}, so the model is loaded in this process."))


async def _served_name(server: Client, reference: str) -> str | None:
    """Returns the server's name for a model, or None if it does not have it.

    A server that was started with one model answers 503 until that is loaded, and then answers
    to any name, so its reply is compared.
    """
    while True:
        try:
            served = await server.model(reference)
        except ServerError as error:
            if error.status in _NOT_SERVED:
                return None
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
            await asyncio.sleep(_POLL_SECONDS)
        else:
            is_meant = plain_name(reference) in map(plain_name, (served.id, *served.aliases))
            return served.id if is_meant else None
