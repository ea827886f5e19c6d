"""The options that say where a running server is."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

from stoker.errors import InputError

if TYPE_CHECKING:
    from stoker.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])

_host = click.option("--host", help="Where to look for a running stoker server.")
_port = click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Its port.")


def address_options(command: Command) -> Command:
    return _host(_port(command))


def with_address(settings: "Settings", host: str | None, port: int | None) -> "Settings":
    from dataclasses import replace

    from stoker.settings import parse_address

    address = settings.address
    if host is not None:
        try:
            given = parse_address(host)
        except ValueError:
            raise InputError(f"--host is {host!r}. Set it to [scheme://]host[:port].") from None
        is_host_alone = given.host == host.lower().strip("[]")
        address = replace(address, host=given.host) if is_host_alone else given
    if port is not None:
        address = replace(address, port=port)
    return replace(settings, address=address)
