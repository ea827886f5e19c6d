"""Finds a running stoker that serves the chat's model, or starts a private one."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import click

from stoker.cli.progress import progress_display
from stoker.cli.terminal import show_note
from stoker.client.chat import Chat
from stoker.client.http import Client, ServedModel, key_refused
from stoker.client.names import canonical, is_path
from stoker.client.wire import ServerError
from stoker.errors import InputError
from stoker.facts.endpoint import Endpoint
from stoker.facts.model import Model
from stoker.facts.reports import Note
from stoker.settings import DEFAULT_HOST, Settings

_PROBE_SECONDS = 2
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Connection:
    client: Client
    served_as: str
    embeds: bool
    sees_images: bool


def connect(
    settings: Settings, chat: Chat, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    """Downloads and questions run between steps of the event loop, where Ctrl-C reaches them."""
    running = None if is_path(chat.model) else runner.run(_find_server(settings, resources))

    def join(reference: str) -> Connection | None:
        if running is None or chat.context_size is not None:
            return None
        with _loading():
            return runner.run(_join(running, reference))

    if (connection := join(chat.model)) is None:
        model = _obtain(chat.model, settings)
        # The server may share the store, and so have what was pulled just now.
        if (connection := join(model.name)) is None:
            if running:
                why = "does not serve it" if chat.context_size is None else "has its own context"
                _say_private(f"The server at {running.url} {why}")
            connection = _start_private(settings, chat, model, runner, resources)
    for note in runner.run(connection.client.notes(connection.served_as)):
        show_note(note)
    return connection


def _say_private(cause: str) -> None:
    show_note(Note("private-server", f"{cause}, so the model is loaded in this process."))


async def _find_server(settings: Settings, resources: AsyncExitStack) -> Client | None:
    endpoint = Endpoint(settings.address.url, settings.api_key)
    client = await resources.enter_async_context(Client(endpoint))
    health = await client.health(_PROBE_SECONDS)
    if health and health.is_stoker:
        return client
    if not endpoint.url.startswith(f"http://{DEFAULT_HOST}:"):
        _say_private(f"No stoker server answers at {endpoint.url}")
    return None


async def _join(client: Client, reference: str) -> Connection | None:
    if (served := await _listed(client, reference)) is None:
        return None
    media = await client.load(served.id)
    kind = (await _listed(client, reference) or served).kind
    _refuse_reranker(reference, kind)
    return Connection(client, served.id, kind == "embedding", "vision" in media)


async def _listed(client: Client, reference: str) -> ServedModel | None:
    wanted, models = canonical(reference), await _models(client)
    return next((m for m in models if wanted in map(canonical, (m.id, *m.aliases))), None)


async def _models(client: Client) -> list[ServedModel]:
    """A server that was started with a model answers 503 until that is loaded."""
    while True:
        try:
            return await client.models()
        except ServerError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise key_refused(client.url) from error
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
        await asyncio.sleep(_POLL_SECONDS)


def _obtain(reference: str, settings: Settings) -> Model:
    from stoker.pull import obtain

    with progress_display() as on_progress:
        return obtain(reference, settings, on_progress)


def _refuse_reranker(name: str, kind: str | None) -> None:
    if kind == "rerank":
        raise InputError(
            f"{name} is a reranker: it scores documents, and cannot chat. "
            "Start `stoker serve` and POST a query and documents to /v1/rerank."
        )


def _start_private(
    settings: Settings, chat: Chat, model: Model, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    from stoker.app import private_server
    from stoker.cli.engine import choose_engine
    from stoker.gguf import model_facts

    kind = model_facts(model.weights).kind
    _refuse_reranker(chat.model, kind)
    engine = choose_engine(settings)
    # The server logs its notes as warnings, and they are shown once already.
    logging.getLogger("stoker").setLevel(logging.ERROR)
    flags = () if chat.context_size is None else ("--ctx-size", str(chat.context_size))

    async def start() -> Client:
        server = private_server(settings, engine, model, flags)
        return await resources.enter_async_context(
            Client(await resources.enter_async_context(server))
        )

    with _loading():
        client = runner.run(start())
    return Connection(client, model.name, kind == "embedding", model.projector is not None)


@contextmanager
def _loading() -> Iterator[None]:
    """A word in the terminal for as long as the wait lasts."""
    if not sys.stderr.isatty():
        yield
        return
    click.echo(click.style("Loading...", dim=True), nl=False, err=True)
    try:
        yield
    finally:
        click.echo("\r\x1b[K", nl=False, err=True)
