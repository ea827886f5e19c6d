"""Whose models a command means: this user's store, or those of a server."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from stoker.cli.address import with_address
from stoker.cli.terminal import show_note
from stoker.errors import StokerError
from stoker.notes import Note

if TYPE_CHECKING:
    from stoker.client.management import RemoteModels
    from stoker.settings import Address, Settings

_Located = tuple["Settings", "RemoteModels | None"]
_Target = Literal["store", "server", "unknown"]
"""`unknown` is a local port where nothing listens: a stopped stoker, or a tunnel that is down."""


def locate(host: str | None, port: int | None) -> _Located:
    """Gives the server that is named, unless that is the one of this user's store."""
    return _located(*_target(host, port))


def locate_models(
    host: str | None, port: int | None, at_stake: Sequence[str] = (), *, pulls: bool = False
) -> _Located:
    """As `locate`, for a command that deletes, replaces or publishes the names `at_stake`.

    Where the target is unknown, the store stands in only if it has none of those models.
    With `pulls`, a model that came from a pull is not at stake, since it is only updated.
    """
    settings, target = _target(host, port)
    if target == "unknown":
        from stoker.models.store import Store

        store = Store(settings.paths)
        cause = (
            f"No server answers at {settings.address.url}, which STOKER_HOST or OLLAMA_HOST names"
        )
        for name in at_stake:
            if store.has(name) and not (pulls and store.is_pullable(name)):
                raise StokerError(
                    f"{cause}, and '{name}' on this machine may not be the model that you mean. "
                    "Start the server or its tunnel, or unset the variable to act on this machine."
                )
        show_note(Note("no-server", f"{cause}, so this machine's models are used."))
    return _located(settings, target)


def _located(settings: "Settings", target: _Target) -> _Located:
    if target != "server":
        return settings, None
    from stoker.client.management import RemoteModels

    return settings, RemoteModels(settings)


def _target(host: str | None, port: int | None) -> tuple["Settings", _Target]:
    from stoker.client.endpoint import is_listening, is_own_server, is_this_machine
    from stoker.settings import DEFAULT_ADDRESS, load_settings

    settings = load_settings()
    if host is not None or port is not None:
        return with_address(settings, host, port), "server"
    address = settings.address
    # By identity: a variable that spells out the default address may still name a tunnel.
    if address is DEFAULT_ADDRESS:
        return settings, "store"
    if not is_this_machine(address):
        return settings, "server"
    if address.is_socket or address.port == 0:  # No command can connect to these.
        return settings, "store"
    if is_listening(replace(address, host=urlsplit(address.url).hostname or address.host)):
        return settings, "store" if is_own_server(settings.paths, address.port) else "server"
    return settings, "store" if _is_wildcard(address) else "unknown"


def _is_wildcard(address: "Address") -> bool:
    """`0.0.0.0` and `::` say where this machine's own server is to listen."""
    with suppress(ValueError):
        return ipaddress.ip_address(address.host).is_unspecified
    return False
