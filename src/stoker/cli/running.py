"""The commands that look at a running server."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import click

from stoker.cli import terminal
from stoker.cli.address import address_options
from stoker.cli.completion import complete_model
from stoker.cli.remote import locate
from stoker.errors import StokerError

if TYPE_CHECKING:
    from stoker.client.http import Client
    from stoker.settings import Settings

Result = TypeVar("Result")

_UNLOAD_SECONDS = 5


@click.command()
@click.argument("prefix", default="")
@address_options
@terminal.json_option
def ps(prefix: str, host: str | None, port: int | None, as_json: bool) -> None:
    """List the loaded models: where they are, how busy and how fast."""
    from stoker.cli.running_views import show_loaded, show_statuses

    settings, remote = locate(host, port)
    if remote and remote.speaks_only_ollama():
        loaded = [model for model in remote.loaded() if model.name.startswith(prefix)]
        return terminal.show_json({"models": loaded}) if as_json else show_loaded(loaded)
    statuses = [s for s in _ask(settings, lambda c: c.statuses()) if s.name.startswith(prefix)]
    return terminal.show_json({"models": statuses}) if as_json else show_statuses(statuses)


@click.command()
@click.argument("model", shell_complete=complete_model)
@address_options
def stop(model: str, host: str | None, port: int | None) -> None:
    """Unload a model, once its running requests have ended."""
    settings, remote = locate(host, port)
    if remote and remote.speaks_only_ollama():
        remote.unload(model)
    else:
        _ask(settings, lambda client: client.unload(model))


def stop_if_loaded(settings: "Settings", model: str) -> None:
    """Does not wait long for running requests: the model goes once they have ended."""
    from stoker.client.endpoint import is_listening
    from stoker.client.names import canonical

    async def unload(client: "Client") -> None:
        import asyncio

        if canonical(model) in (canonical(status.name) for status in await client.statuses()):
            await asyncio.wait_for(client.unload(model), _UNLOAD_SECONDS)

    if is_listening(settings.address):
        with contextlib.suppress(StokerError, TimeoutError):
            _ask(settings, unload)


def _ask(settings: "Settings", question: Callable[["Client"], Awaitable[Result]]) -> Result:
    import asyncio

    from stoker.client.http import ask_running_server

    return asyncio.run(ask_running_server(settings, question))
