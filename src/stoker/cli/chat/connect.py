"""Finds a running stoker that serves the chat's model, or starts a private one."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from http import HTTPStatus

import click

from stoker.cli.progress import progress_display
from stoker.cli.terminal import show_note
from stoker.client.chat import Chat
from stoker.client.http import Client
from stoker.client.names import canonical, is_path
from stoker.client.wire import ServerError
from stoker.errors import InputError, StokerError
from stoker.facts.endpoint import Endpoint
from stoker.facts.model import Model, ModelKind
from stoker.facts.reports import Note
from stoker.settings import DEFAULT_HOST, Settings

_PROBE_SECONDS = 2
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Connection:
    client: Client
    served_as: str
    kind: ModelKind
    sees_images: bool


def connect(
    settings: Settings, chat: Chat, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    """Downloads and questions run between steps of the event loop, where Ctrl-C reaches them."""
    running = None if is_path(chat.model) else runner.run(_find_server(settings, resources))
    if running and chat.context_size is None:
        with _loading():
            connection = runner.run(_join(running, chat.model))
        if connection:
            return _announced(connection, runner)
    model = _obtain(chat.model, settings)
    _require_not_reranker(chat.model, _kind(model))
    with _loading():
        if running and chat.context_size is None:
            connection = runner.run(_join(running, model.name))
        else:
            connection = None
    if connection is None:
        if running:
            why = "does not serve it" if chat.context_size is None else "has its own context size"
            _say_private(f"The server at {running.url} {why}")
        connection = _start_private(settings, chat, model, runner, resources)
    return _announced(connection, runner)


def _announced(connection: Connection, runner: asyncio.Runner) -> Connection:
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
    try:
        models = await client.models()
    except ServerError as error:
        if error.status != HTTPStatus.UNAUTHORIZED:
            raise
        raise StokerError(
            f"The server at {client.url} needs an API key, and got none that it accepts. "
            "Set STOKER_API_KEY to its key."
        ) from error
    for model in models:
        if canonical(reference) in map(canonical, (model.id, *model.aliases)):
            about = await client.describe(model.id)
            _require_not_reranker(reference, about.kind)
            return Connection(client, model.id, about.kind, about.modalities.vision)
    return None


def _obtain(reference: str, settings: Settings) -> Model:
    from stoker.pull import obtain

    with progress_display() as on_progress:
        return obtain(reference, settings, on_progress)


def _kind(model: Model) -> ModelKind:
    from stoker.gguf import model_facts

    return model_facts(model.weights).kind


def _require_not_reranker(name: str, kind: ModelKind) -> None:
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

    engine = choose_engine(settings)
    flags = () if chat.context_size is None else ("--ctx-size", str(chat.context_size))

    async def start() -> Client:
        server = private_server(settings, engine, model, flags)
        return await resources.enter_async_context(
            Client(await resources.enter_async_context(server))
        )

    with _loading():
        client = runner.run(start())
    return Connection(client, model.name, _kind(model), model.projector is not None)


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
