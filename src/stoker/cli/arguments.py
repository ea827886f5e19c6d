"""What the commands' arguments share: shell completion, and the server that they address.

A command acts on this user's store, unless --host, --port or a variable names another server.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeVar
from urllib.parse import urlsplit

import click
from click.shell_completion import CompletionItem, get_completion_class

from stoker.cli.terminal import show_note
from stoker.errors import InputError, StokerError
from stoker.notes import Note

if TYPE_CHECKING:
    from stoker.client.management import RemoteModels
    from stoker.settings import Address, Settings

Command = TypeVar("Command", bound=Callable[..., None])

_host = click.option("--host", help="Where to look for a running stoker server.")
_port = click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Its port.")

_Located = tuple["Settings", "RemoteModels | None"]
_Target = Literal["store", "server", "unknown"]
"""`unknown` is a local port where nothing listens: a stopped stoker, or a tunnel that is down."""

_VARIABLE = "_STOKER_COMPLETE"


def address_options(command: Command) -> Command:
    return _host(_port(command))


def locate(host: str | None, port: int | None) -> _Located:
    """Returns the settings, and the named server unless it is that of this user's store."""
    return _located(*_target(host, port))


def locate_models(
    host: str | None, port: int | None, at_stake: Sequence[str] = (), *, pulls: bool = False
) -> _Located:
    """Works as `locate`, for a command that deletes, replaces or publishes the names `at_stake`.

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


def complete_model(
    context: click.Context, parameter: click.Parameter, begun: str
) -> list[CompletionItem]:
    """Offers the stored models, or else files, since most commands take either."""
    from stoker.models.store import Store
    from stoker.settings import load_settings

    try:
        names = [model.name for model in Store(load_settings().paths).models()]
    except (StokerError, OSError):
        names = []
    # bash ends a word at a colon.
    short = (name if ":" in begun else name.removesuffix(":latest") for name in names)
    found = [CompletionItem(name) for name in short if name.startswith(begun)]
    return found or complete_file(context, parameter, begun)


def complete_file(
    context: click.Context, parameter: click.Parameter, begun: str
) -> list[CompletionItem]:
    return [CompletionItem(begun, type="file")]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete in a shell.

    \b
    bash:  eval "$(stoker completion bash)"    in ~/.bashrc
    zsh:   eval "$(stoker completion zsh)"     in ~/.zshrc, after compinit
    fish:  stoker completion fish | source     in ~/.config/fish/config.fish
    """
    if script := get_completion_class(shell):
        click.echo(script(context.find_root().command, {}, "stoker", _VARIABLE).source())


def _with_address(settings: Settings, host: str | None, port: int | None) -> Settings:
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


def _located(settings: Settings, target: _Target) -> _Located:
    if target != "server":
        return settings, None
    from stoker.client.management import RemoteModels

    return settings, RemoteModels(settings)


def _target(host: str | None, port: int | None) -> tuple[Settings, _Target]:
    from stoker.client.endpoint import is_listening, is_own_server, is_this_machine
    from stoker.settings import DEFAULT_ADDRESS, load_settings

    settings = load_settings()
    if host is not None or port is not None:
        return _with_address(settings, host, port), "server"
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


def _is_wildcard(address: Address) -> bool:
    """`0.0.0.0` and `::` say where this machine's own server is to listen."""
    with suppress(ValueError):
        return ipaddress.ip_address(address.host).is_unspecified
    return False
