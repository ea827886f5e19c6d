"""The commands that look at a running server."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import click

from stoker.cli import terminal
from stoker.cli.address import address_options, with_address

if TYPE_CHECKING:
    from stoker.client.http import Client

Result = TypeVar("Result")


@click.command()
@address_options
@terminal.json_option
def ps(host: str | None, port: int | None, as_json: bool) -> None:
    """List the loaded models: where they are, how busy and how fast."""
    from stoker.cli.running_views import show_statuses

    statuses = _ask(host, port, lambda client: client.statuses())
    if as_json:
        terminal.show_json({"models": statuses})
    else:
        show_statuses(statuses)


@click.command()
@click.argument("model")
@address_options
def stop(model: str, host: str | None, port: int | None) -> None:
    """Unload a model, once its running requests have ended."""
    _ask(host, port, lambda client: client.unload(model))


def _ask(
    host: str | None, port: int | None, question: Callable[["Client"], Awaitable[Result]]
) -> Result:
    import asyncio

    from stoker.client.http import ask_running_server
    from stoker.settings import load_settings

    return asyncio.run(ask_running_server(with_address(load_settings(), host, port), question))
