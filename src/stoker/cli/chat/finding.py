"""Finds a chat's model: with a running stoker, or else here. One that is missing is pulled."""

import asyncio
from contextlib import AsyncExitStack
from functools import cached_property
from http import HTTPStatus

from stoker.cli.chat.places import Local, Place, Served
from stoker.cli.progress import progress_display
from stoker.cli.terminal import show_note
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client, key_refused
from stoker.client.management import RemoteModels
from stoker.client.names import canonical, is_path
from stoker.client.wire import ServerError
from stoker.errors import NotFoundError
from stoker.models.model import Model
from stoker.models.names import is_hub_address
from stoker.models.store import DamagedModelError
from stoker.notes import Note
from stoker.settings import DEFAULT_HOST, Settings

_PROBE_SECONDS = 2
_POLL_SECONDS = 0.05
_NOT_SERVED = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)
"""For a name that is invalid, unknown, or that of a damaged model."""


class Finder:
    """Downloads and questions run between steps of the event loop, where Ctrl-C reaches them."""

    def __init__(
        self, settings: Settings, runner: asyncio.Runner, *, is_server_elsewhere: bool
    ) -> None:
        self._settings = settings
        self._runner = runner
        self._is_server_elsewhere = is_server_elsewhere
        self._resources = AsyncExitStack()

    def close(self) -> None:
        self._runner.run(self._resources.aclose())

    def find(self, reference: str) -> Place:
        """Raises NotFoundError for a model that would have to be pulled."""
        return self._served(reference) or self._place_of(self._obtain(reference), reference)

    def find_or_pull(self, reference: str, *, insecure: bool) -> Place:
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

        with progress_display() as on_progress:
            server = self._server if self._is_server_elsewhere else None
            if server and self._runner.run(server.keeps_a_store()):
                models = RemoteModels(self._settings)
                models.follow("/api/pull", {"model": reference, "insecure": insecure}, on_progress)
                return Served(reference, server, models)
            model = pull_model(reference, self._settings, on_progress, insecure=insecure)
        return self._place_of(model, reference)

    def _obtain(self, reference: str) -> Model:
        from stoker.fetch.pull import obtain

        with progress_display() as on_progress:
            return obtain(reference, self._settings, on_progress, offline=True)

    def _place_of(self, model: Model, reference: str) -> Place:
        """The server may share the store, and so have what was pulled just now."""
        if not is_path(reference) and self._server:
            if served := self._served(model.name):
                return served
            _say_private(f"The server at {self._server.url} does not serve it")
        return Local(model, self._settings)

    def _served(self, reference: str) -> Served | None:
        if is_path(reference) or not self._server:
            return None
        name = self._runner.run(_name_at(self._server, reference))
        return Served(name, self._server, RemoteModels(self._settings)) if name else None

    @cached_property
    def _server(self) -> Client | None:
        return self._runner.run(self._probe())

    async def _probe(self) -> Client | None:
        endpoint = Endpoint(self._settings.address.url, self._settings.api_key)
        client = await self._resources.enter_async_context(Client(endpoint))
        health = await client.health(_PROBE_SECONDS)
        if health and health.is_stoker:
            return client
        if not endpoint.url.startswith(f"http://{DEFAULT_HOST}:"):
            _say_private(f"No stoker server answers at {endpoint.url}")
        return None


def _say_private(cause: str) -> None:
    show_note(Note("private-server", f"{cause}, so the model is loaded in this process."))


async def _name_at(server: Client, reference: str) -> str | None:
    """A server that was started with a model answers 503 until that is loaded."""
    while True:
        try:
            return await _ask_for(server, reference)
        except ServerError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise key_refused(server.url) from error
            if error.status in _NOT_SERVED:
                return None
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _ask_for(server: Client, reference: str) -> str | None:
    """A server for one model answers to any name, so its reply is compared."""
    served = await server.model(reference)
    is_meant = canonical(reference) in map(canonical, (served.id, *served.aliases))
    return served.id if is_meant else None
