"""Joins the running server that has the chat's model, or starts a private one."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace

import click

from stoker.cli.chat.places import Local, Place, Served
from stoker.client.http import Client
from stoker.errors import InputError
from stoker.models.model import OPTIONS, Options


@dataclass(frozen=True)
class Connection:
    place: Place
    client: Client
    capabilities: tuple[str, ...]

    @property
    def embeds(self) -> bool:
        return "embedding" in self.capabilities

    @property
    def sees_images(self) -> bool:
        return "vision" in self.capabilities


def connect(
    place: Place, parameters: Options, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    if isinstance(place, Served):
        return Connection(place, place.client, place.description.capabilities)
    return _start_private(place, parameters, runner, resources)


def launch_options(parameters: Options) -> Options:
    return {name: value for name, value in parameters.items() if OPTIONS[name].shapes_launch}


def reranker_refused(name: str) -> InputError:
    return InputError(
        f"{name} is a reranker: it scores documents, and cannot chat. "
        "Start `stoker serve` and POST a query and documents to /v1/rerank."
    )


async def require_gpu(server: Client, name: str) -> None:
    """A running server loads by its own settings, so what it did is checked afterwards."""
    from stoker.scheduler.launcher import CPU_FALLBACK, GpuRequiredError

    loaded = [status for status in await server.statuses() if status.name == name]
    if not any(status.gpu_layers for status in loaded):
        notes = (note for status in loaded for note in status.notes)
        causes = (note.text for note in notes if note.code in (CPU_FALLBACK, "gpu-unused"))
        cause = next(causes, "`stoker doctor` on its machine says why.")
        raise GpuRequiredError(f"The server at {server.url} runs {name} on the CPU. {cause}")


def _start_private(
    place: Local, parameters: Options, runner: asyncio.Runner, resources: AsyncExitStack
) -> Connection:
    from stoker.cli.engine import choose_engine
    from stoker.describe import listed
    from stoker.gguf.model import model_facts
    from stoker.server.serve import private_server

    model, settings = place.model, place.settings
    facts, given = model_facts(model.weights), model.instructions
    if facts.kind == "rerank":
        raise reranker_refused(model.name)
    engine = choose_engine(settings)
    # The server logs its notes as warnings, and they are shown once already.
    logging.getLogger("stoker").setLevel(logging.ERROR)
    # A server for one model takes its launch from the model, not from requests.
    given = replace(given, parameters={**given.parameters, **launch_options(parameters)})

    async def start() -> Client:
        server = private_server(settings, engine, replace(model, instructions=given))
        return await resources.enter_async_context(
            Client(await resources.enter_async_context(server))
        )

    with loading():
        client = runner.run(start())
    abilities = listed(model, settings.go_template).capabilities
    return Connection(place, client, abilities)


@contextmanager
def loading() -> Iterator[None]:
    """A word in the terminal for as long as the wait lasts."""
    if not sys.stderr.isatty():
        yield
        return
    click.echo(click.style("Loading...", dim=True), nl=False, err=True)
    try:
        yield
    finally:
        click.echo("\r\x1b[K", nl=False, err=True)
