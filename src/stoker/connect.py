"""Connects to a model: on the running server if that has it, or else on a private one.

A private server runs in this process, on a loopback port with a key of its own. Either way the
caller gets a `ModelClient`, so there is one path to inference. Nothing here uses the terminal.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any, Protocol, TypeVar

from stoker.client.endpoint import Endpoint
from stoker.client.http import Client, explaining_refused_key
from stoker.client.management import follow
from stoker.client.model import ModelClient
from stoker.client.names import canonical, is_path
from stoker.client.wire import ServerError
from stoker.engine.info import Engine
from stoker.errors import NotFoundError
from stoker.models.model import Model, Options
from stoker.models.names import is_hub_address
from stoker.models.store import DamagedModelError
from stoker.notes import Note, OnProgress, ignore_progress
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


class Connector:
    """Finds models, and holds the connection to one at a time.

    Its methods block, and run their requests on `runner`. Downloads run between those steps of
    the event loop, where Ctrl-C reaches them.
    """

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        on_note: Callable[[Note], None] = lambda note: None,
        progress: ProgressScope = lambda: nullcontext(ignore_progress),
        *,
        key_in_url: bool = False,
    ) -> None:
        """With `key_in_url`, a private server's URL is all that another client needs."""
        self._key_in_url = key_in_url
        self._settings = settings
        self._runner = runner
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
            model = obtain(reference, self._settings, on_progress, offline=True)
        return self._served_or_local(model, reference)

    def find_or_pull(
        self, reference: str, *, insecure: bool = False, server_pulls: bool = False
    ) -> FoundModel:
        """Pulls what `find` misses: here, or with `server_pulls` on the running server."""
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

        with self._progress() as on_progress:
            if server_pulls and self._server and self._runner.run(self._server.keeps_a_store()):
                body = {"model": reference, "insecure": insecure}
                self._runner.run(follow(self._server, "/api/pull", body, on_progress))
                return FoundModel(reference)
            model = pull_model(reference, self._settings, on_progress, insecure=insecure)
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
            client = self._runner.run(self._start_private(found.local, parameters or {}, engine))
            return ModelClient(client, found.name)
        assert self._server, "only a running server finds a model without files"
        return ModelClient(self._server, found.name)

    def disconnect(self) -> None:
        """Stops the private server, if there is one."""
        self._runner.run(self._private.aclose())

    def close(self) -> None:
        self._runner.run(self.aclose())

    async def aclose(self) -> None:
        async with self._running:
            await self._private.aclose()

    def _machines_engine(self) -> Engine:
        from stoker.engine.advisor import engine_for_machine

        with self._progress() as on_progress:
            engine, notes = engine_for_machine(self._settings, on_progress)
        for note in notes:
            self._on_note(note)
        return engine

    async def _start_private(self, model: Model, parameters: Options, engine: Engine) -> Client:
        from stoker.server.serve import private_server

        server = private_server(
            self._settings, engine, model, parameters, key_in_url=self._key_in_url
        )
        endpoint = await self._private.enter_async_context(server)
        return await self._private.enter_async_context(Client(endpoint))

    def _served_or_local(self, model: Model, reference: str) -> FoundModel:
        """Asks the server again: it may share the store, and so have what was just pulled."""
        if not is_path(reference) and self._server:
            if served := self._served(model.name):
                return served
            self._note_private(f"The server at {self._server.url} does not serve it")
        return FoundModel(model.name, model)

    def _served(self, reference: str) -> FoundModel | None:
        if is_path(reference) or not self._server:
            return None
        with explaining_refused_key(self._server.url):
            name = self._runner.run(_served_name(self._server, reference))
        return FoundModel(name) if name else None

    @cached_property
    def _server(self) -> Client | None:
        return self._runner.run(self._probe())

    async def _probe(self) -> Client | None:
        endpoint = Endpoint(self._settings.address.url, self._settings.api_key)
        client = await self._running.enter_async_context(Client(endpoint))
        health = await client.health(_PROBE_SECONDS)
        if health and health.is_stoker:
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
            is_meant = canonical(reference) in map(canonical, (served.id, *served.aliases))
            return served.id if is_meant else None
