"""Whose models a command means: this machine's store, or those of a server."""

from typing import TYPE_CHECKING

from stoker.cli.address import with_address

if TYPE_CHECKING:
    from stoker.client.management import RemoteModels
    from stoker.settings import Settings


def locate(host: str | None, port: int | None) -> tuple["Settings", "RemoteModels | None"]:
    """A server is asked if a flag names it, or if the address is another machine's."""
    from stoker.client.machines import is_this_machine
    from stoker.settings import load_settings

    settings = with_address(load_settings(), host, port)
    if host is None and port is None and is_this_machine(settings.address):
        return settings, None
    from stoker.client.management import RemoteModels

    return settings, RemoteModels(settings)
